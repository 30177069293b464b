"""`corral serve`, `stop` and `status`."""

import os
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from .. import _dial, _own_process
from ..errors import CorralError
from ..version import VERSION
from ._report import Commands, add_json_flag, duration, print_json, print_table, running_daemon
from ._text import printable

NOT_RUNNING = 3  # As for systemctl and init scripts.


def register(commands: Commands) -> None:
    commands.add_parser("serve", help="run the daemon in the foreground").set_defaults(main=serve)

    parser = commands.add_parser("stop", help="stop the daemon and all that it runs")
    parser.add_argument(
        "--drain", action="store_true", help="first give what runs some time to finish"
    )
    add_json_flag(parser)
    parser.set_defaults(main=stop)

    parser = commands.add_parser("status", help="show the daemon, its sessions and its tools")
    add_json_flag(parser)
    parser.set_defaults(main=status)


def serve(options: Namespace) -> int:
    from .._launch import daemon_command

    if _own_process.is_confined() and not _dial.is_named():
        raise CorralError(
            "confined",
            "this process is confined, and the shared daemon would pass that on to every client. "
            "Set CORRAL_SOCKET to serve another socket",
        )
    command = daemon_command()
    os.execv(command[0], command)


def stop(options: Namespace) -> int:
    """Uses only `hello` and `daemon.stop`, which every version has."""
    pid = None
    if found := _dial.find():
        link, hello = found
        pid = hello["pid"]
        # Across PID namespaces the two differ, and the number would mean another process here.
        with link, _until_exit(pid) if pid == link.peer_pid else nullcontext():
            try:
                link.call("daemon.stop", **({"drain": True} if options.drain else {}))
            except CorralError as error:
                if error.code not in _dial.EXITING:
                    raise
            link.wait_closed()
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
    if (link := running_daemon()) is None:
        if options.json:
            print_json({"running": False})
        else:
            print(printable(str(_dial.not_running())))
        return NOT_RUNNING
    with link:
        report = link.call("daemon.status")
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
