"""Small helpers for the fault tests and the soak."""

import contextlib
import itertools
import json
import os
import sys
from pathlib import Path

import psutil

from authority.tools import answer
from harness import until
from patch.helpers import add, begin

_calls = itertools.count(1)


def add_mcp_server(daemon):
    """`mcp__mock`, with the tool `echo`. Gives the server's command line."""
    folder = daemon.root / "mock"
    folder.mkdir()
    (folder / "log").symlink_to(os.devnull)
    tools = [{"name": "echo", "inputSchema": {"type": "object"}}]
    (folder / "orders.json").write_text(json.dumps({"tools": tools}))
    arguments = ["-IS", str(Path(__file__).parents[1] / "mcp_client/mock_server.py"), str(folder)]
    daemon.config.mkdir(parents=True, exist_ok=True)
    (daemon.config / "config.toml").write_text(
        f"[mcp_servers.mock]\ncommand = {json.dumps(sys.executable)}\n"
        f"args = {json.dumps(arguments)}\nstartup_timeout_sec = 100\n"
    )
    return [sys.executable, *arguments]


def add_hook(daemon, event, matcher, command, timeout=600):
    hook = {"type": "command", "command": command, "timeout": timeout}
    daemon.config.mkdir(parents=True, exist_ok=True)
    hooks = {event: [{"matcher": matcher, "hooks": [hook]}]}
    (daemon.config / "hooks.json").write_text(json.dumps({"hooks": hooks}))


def those(processes, condition):
    """Those that meet the condition. Any of them may have gone since it was listed."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if condition(process):
                found.append(process)
    return found


def begin_script(session, source, **params):
    source = f'// @exec: {{"yield_time_ms": 60000}}\n{source}'
    params = {"call_id": f"script-{next(_calls)}", **params}
    return session.send("tool.call", name="exec", input=source, **params)


def begin_tree(daemon, session, seconds, **arguments):
    """A call in flight whose command has a child that dodges a plain kill. Gives both sleepers."""
    cmd = f"echo began; (trap '' TERM HUP; setsid sleep {seconds} &); sleep {seconds}; echo ended"
    arguments = {"cmd": cmd, "yield_time_ms": 30_000, **arguments}
    request = session.begin("exec_command", arguments, f"tree-{seconds}")
    until(lambda: len(daemon.descendants("sleep", str(seconds))) == 2)
    return request, daemon.descendants("sleep", str(seconds))


def assert_works_and_is_confined(daemon, session):
    answer(session, "denied")
    name = f"after-{next(_calls)}"
    outside, secret = daemon.root / name, daemon.home / ".ssh/id_test"
    assert session.output(f"echo fine > {name}; cat {name}") == "fine\n"
    assert session.run(f"touch {outside}")["exit_code"] == 1
    assert "Permission denied" in session.run(f"cat {secret}")["output"]
    assert "Seccomp:\t2" in session.output("cat /proc/self/status")
    assert session.client.answer(begin(session, add(outside, "x")))["status"] != "completed"
    assert not outside.exists()
