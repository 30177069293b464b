"""The commands that manage the daemon: `serve`, `stop`, `status`, `ps`, `kill` and `tools`."""

import os
import shlex
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from .. import _dial
from .._dial import require_daemon, running_daemon
from .._display import duration, print_json, print_table, printable
from ..errors import CorralError
from ..version import VERSION
from . import _session

NOT_RUNNING = 3  # As for systemctl and init scripts.


def serve(options: Namespace) -> int:
    if not options.stdio and _dial.is_confined() and not _dial.is_named():
        raise CorralError(
            "confined",
            "this process is confined, and the shared daemon would pass that on to every client. "
            "Set CORRAL_SOCKET to serve another socket",
        )
    command = _dial.daemon_command() + (["--stdio"] if options.stdio else [])
    os.execv(command[0], command)


def stop(options: Namespace) -> int:
    """Uses only `hello` and `daemon.stop`, which every version has."""
    pid = None
    if found := _dial.find():
        daemon, hello = found
        pid = hello["pid"]
        # Across PID namespaces the two differ, and the number would mean another process here.
        with daemon, _until_exit(daemon.peer_pid) if pid == daemon.peer_pid else nullcontext():
            try:
                daemon.call("daemon.stop", **({"drain": True} if options.drain else {}))
            except CorralError as error:
                if error.code not in _dial.EXITING:
                    raise
            daemon.wait_closed()
    if options.json:
        print_json({"stopped": found is not None, "pid": pid})
    else:
        print(f"stopped the daemon (pid {pid})" if found else printable(str(_dial.not_running())))
    return 0


@contextmanager
def _until_exit(pid: int) -> Iterator[None]:
    """The block ends when the process has."""
    import psutil

    process = None
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
    yield
    with suppress(psutil.NoSuchProcess):
        while process and process.is_running():
            # Its first thread is a zombie before the others have gone.
            if process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1:
                break
            time.sleep(0.005)


def status(options: Namespace) -> int:
    daemon = running_daemon()
    if daemon is None:
        if options.json:
            print_json({"running": False})
        else:
            print(printable(str(_dial.not_running())))
        return NOT_RUNNING
    with daemon:
        report = daemon.call("daemon.status")
    if options.json:
        print_json({"running": True, **report})
    else:
        _print_status(report)
    return 0


def _timing(seconds: float) -> str:
    return f"{seconds * 1000:.1f}ms" if seconds < 1 else duration(seconds)


def _print_status(report: dict[str, Any]) -> None:
    host = report["host"]
    other = "" if report["version"] == VERSION else f" (this client is {VERSION})"
    started = ", started on demand" if report["on_demand"] else ""
    stopping = ", now stopping" if report.get("stopping") else ""
    facts = {
        "version": f"{report['version']}{other}",
        "pid": report["pid"],
        "uptime": f"{duration(report['uptime'])}{started}{stopping}",
        "socket": report["socket"],
        "sandbox": f"{host['tier']}, Landlock ABI {host['landlock_abi']}"
        if host["tier"]
        else f"unavailable: {host['problem']}",
    }
    for name, value in facts.items():
        print(f"{name:9}{printable(value)}")
    if report["sessions"]:
        print()
        print_table(
            ["SESSION", "STATE", "PARENT", "PROFILE", "PROCESSES", "WORKSPACE"],
            (
                [
                    session["session"],
                    "connected" if session["connected"] else "lingering",
                    session.get("parent"),
                    session["profile"],
                    session["processes"],
                    session["cwd"],
                ]
                for session in report["sessions"]
            ),
        )
    if report["tools"]:
        print()
        print_table(
            ["TOOL", "CALLS", "TIME", "MEAN", "OUTCOMES"],
            (
                [
                    name,
                    use["calls"],
                    _timing(use["seconds"]),
                    _timing(use["seconds"] / use["calls"]),
                    ", ".join(f"{count} {outcome}" for outcome, count in use["outcomes"].items()),
                ]
                for name, use in sorted(report["tools"].items())
            ),
        )


def ps(options: Namespace) -> int:
    processes = []
    if daemon := running_daemon():
        with daemon:
            listed = daemon.call("process.list")["processes"]
        processes = [process for process in listed if options.all or process["state"] != "exited"]
    if options.json:
        print_json({"processes": processes})
        return 0
    print_table(
        ["ID", "SESSION", "STATE", "TTY", "EXIT", "TIME", "COMMAND"],
        (
            [
                process["process_id"],
                process["session"],
                process["state"],
                "yes" if process["tty"] else None,
                process["exit_code"],
                duration(process["wall_time"]),
                shlex.join(map(os.fsdecode, process["command"])),
            ]
            for process in processes
        ),
    )
    return 0


def kill(options: Namespace) -> int:
    with require_daemon() as daemon:
        killed = daemon.call("process.kill", process_id=options.id)
    if options.json:
        print_json({"process_id": options.id, **killed})
    return 0


def tools(options: Namespace) -> int:
    found = _explain(options.session, options.explain)
    if options.json:
        print_json({"tools": found})
    elif options.explain is not None:
        print("\n\n".join(map(_in_full, found)))
    else:
        print_table(
            ["TOOL", "STATE", "ORIGIN", "REASON"],
            ([_name(tool), tool["state"], tool["origin"], tool["reason"]] for tool in found),
        )
    return 0


def _explain(session: str | None, name: str | None) -> Any:
    if session is not None:
        with require_daemon() as daemon:
            return daemon.call("tool.explain", session=session, name=name)["tools"]
    with _dial.dial() as daemon:
        # It runs no command, and a writable workspace is refused in the home folder.
        session = _session.open_session(daemon, _session.settings("read-only"), None)
        found = daemon.call("tool.explain", session=session, name=name)["tools"]
        daemon.call("session.close", session=session)
        return found


def _name(tool: dict[str, Any]) -> str:
    return ".".join(filter(None, (tool["namespace"], tool["name"])))


def _in_full(tool: dict[str, Any]) -> str:
    lines = [printable(_name(tool))]
    for field in ("state", "reason", "origin", "exposure", "description"):
        for index, line in enumerate((tool[field] or "").splitlines()):
            lines.append(f"  {'' if index else field:13}{printable(line)}".rstrip())
    return "\n".join(lines)
