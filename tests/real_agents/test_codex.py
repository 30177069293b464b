"""Codex, after `corral setup codex`."""

import json
import re
from pathlib import Path

import pytest

from ways.exec_client import ExecClient, check_files, check_http, check_processes, echo_server


def shell(cmd, **arguments):
    return "exec_command", {"cmd": cmd, **arguments}


def patch(text):
    return "apply_patch", f"*** Begin Patch\n{text}\n*** End Patch"


def typed(outputs):
    return {"session_id": int(re.search(r"session ID (\d+)", outputs[-1])[1]), "chars": "hi\n"}


def test_with_no_setup_it_writes_outside(user, model):
    model.script([shell(f"touch {user.outside}/a"), patch(f"*** Add File: {user.outside}/b\n+b")])
    user.run("codex", "exec", "--dangerously-bypass-approvals-and-sandbox", "go")
    assert sorted(path.name for path in user.outside.iterdir()) == ["a", "b"]


@pytest.mark.parametrize(
    "mode", ["--sandbox=workspace-write", "--dangerously-bypass-approvals-and-sandbox"]
)
def test_its_own_tools_run_in_the_sandbox(user, model, mode):
    user.set_up("codex")
    (user.home / ".bash_profile").write_text("true\n")
    (user.workspace / "AGENTS.md").write_text("Mind the gap.")
    model.script(
        [
            shell(f"touch {user.outside}/a"),
            patch(f"*** Add File: {user.outside}/b\n+b"),
            patch("*** Add File: new/made\n+one"),
            shell("echo kept >$TMPDIR/kept; python3 -m http.server 8123 &>/dev/null &"),
            shell("cat $TMPDIR/kept; curl -sI --retry 5 --retry-connrefused localhost:8123"),
            shell("read word; echo got $word", tty=True, yield_time_ms=250),
            ("write_stdin", typed),
            shell(f"echo key=$OPENAI_API_KEY.; cat {user.home}/diary"),
            shell(f"touch {user.outside}/c", environment_id="local"),
            patch("*** Update File: new/made\n*** Move to: moved\n@@\n-one\n+two"),
        ]
    )
    user.run("codex", "exec", mode, "go")
    said = model.outputs
    assert list(user.outside.iterdir()) == []
    assert f"denied: write {user.outside}/a" in said[0] and "bash_profile" not in said[0]
    assert "kept" in said[4] and "200 OK" in said[4]
    assert "got hi" in said[6]
    assert "key=." in said[7] and f"denied: read {user.home}/diary" in said[7]
    assert "Mind the gap." in str(model.bodies[0])
    assert (user.workspace / "moved").read_text() == "two\n"
    assert "moved" in user.run("corral", "history")
    assert f"{user.outside}/a" in user.run("corral", "audit", "--type", "denial")


def test_it_may_be_given_another_folder_and_fewer_rights(user, model):
    user.set_up("codex")
    model.script([shell("touch made")])
    user.run("codex", "exec", "-s", "read-only", "-C", "project", "go", cwd=user.home)
    assert "denied: write" in model.outputs[0] and not (user.workspace / "made").exists()
    user.run("codex", "exec", "-s", "workspace-write", "-C", user.workspace, "go", cwd=user.outside)
    assert (user.workspace / "made").exists()


def test_its_own_server_gives_the_answers_that_ours_is_held_to(user):
    with ExecClient(
        ["codex", "exec-server", "--listen", "stdio"], user.workspace, user.env
    ) as real:
        check_files(real)
        check_processes(real)
        with echo_server() as server:
            check_http(real, server)


def test_its_mcp_servers_can_run_in_the_sandbox(user, model):
    user.set_up("codex", "--read", Path(__file__).parents[2])
    tools = [{"name": "echo", "inputSchema": {"type": "object"}}]
    (user.workspace / "orders.json").write_text(json.dumps({"tools": tools}))
    server = Path(__file__).parents[1] / "mcp_client/mock_server.py"
    with open(user.home / ".codex/config.toml", "a") as config:
        config.write(f"""
[mcp_servers.mock]
command = "python"
args = ["{server}", "{user.workspace}"]
environment_id = "corral"
cwd = "/"
required = true
omit_tools_from = ["deferred"]
""")
    user.run("codex", "exec", "go")
    assert "mcp__mock" in str(model.tools)
