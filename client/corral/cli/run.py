"""`corral run`. Its start-up time is part of every command's, so it imports little."""

from __future__ import annotations

import os

from .._dial import dial
from .._wire import os_text
from ..errors import CorralError
from . import _session
from ._relay import Relay
from ._text import complain

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import Namespace
    from collections.abc import Sequence
    from typing import Any, NoReturn

    from ._report import Commands

OWN_FAILURE = 125
LAUNCH_FAILURES = {"not_executable": 126, "command_not_found": 127}


def register(commands: Commands) -> None:
    from . import _flags

    parser = commands.add_parser(
        "run",
        help="run a command in the sandbox",
        usage="%(prog)s [options] -- ARGV...",
        description="Run a command in the sandbox, with the current folder as its workspace.",
        allow_abbrev=False,
    )
    _flags.add_to(parser)
    parser.add_argument("--tty", action="store_true", help="give the command a terminal")
    parser.add_argument(
        "--trace", action="store_true", help="report every denial, also those that it hides"
    )
    _flags.add_command_to(parser)

    def main(options: Namespace) -> int:
        argv = _flags.command(parser, options)
        profile, grant = _flags.profile(options), _flags.grant(options)
        run(argv, profile, grant, options.tty, options.timeout, options.trace)

    parser.set_defaults(main=main, failure=OWN_FAILURE, misuse=OWN_FAILURE)


def run(
    argv: Sequence[str],
    profile: object = None,
    grant: object = None,
    tty: bool = False,
    timeout: float | None = None,
    trace: bool = False,
) -> NoReturn:
    settings = _session.settings(profile)
    if trace:
        settings["trace"] = True
    command: dict[str, object] = {"argv": [os_text(argument) for argument in argv]}
    if timeout:
        command["timeout"] = timeout

    link = dial()
    relay = Relay(link, _session.begin(link, settings, grant), tty)
    try:
        status = relay.run(command)
    except CorralError as error:
        complain(error.message)
        status = LAUNCH_FAILURES.get(error.code, OWN_FAILURE)
        if error.code == "command_not_found" and _is_for_a_shell(argv[0]):
            complain("no shell reads the command. For that, use: corral run -- sh -c '...'")
    if relay.end and relay.end["timed_out"] and os.isatty(2):
        complain(f"the command was ended at its timeout of {timeout:g} s")
    if relay.end and (limit := relay.end.get("limit")):
        complain(limit["message"])
    if relay.end and (
        trace or relay.end["denials"] or relay.end["created"] or relay.end["notices"]
    ):
        _report(relay.end, trace)
    # The relay's threads are blocked in system calls, and nothing is buffered.
    os._exit(status)


def _is_for_a_shell(program: str) -> bool:
    return program in ("cd", "export", "source") or not set(program).isdisjoint(" =|&;<>")


def _report(end: dict[str, Any], trace: bool) -> None:
    from . import _flags

    lines: list[str] = []
    if trace or os.isatty(2):  # A program that reads stderr expects only the command's.
        lines += _flags.hints(end)
        if trace and not lines and not end["error"]:
            lines.append("nothing was denied")
        lines += _flags.warnings(end)
    lines += _flags.notices(end)
    for line in lines:
        complain(line)
