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
    from typing import NoReturn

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
        "--timeout", metavar="S", type=seconds, help="end it after S seconds, and exit with 124"
    )
    parser.add_argument("argv", metavar="ARGV", nargs="...", help="the program and its arguments")

    def main(options: Namespace) -> int:
        argv = options.argv[1:] if options.argv[:1] == ["--"] else options.argv
        if not argv:
            parser.error("a command is required")
        run(argv, _flags.profile(options), _flags.grant(options), options.tty, options.timeout)

    parser.set_defaults(main=main, failure=OWN_FAILURE, misuse=OWN_FAILURE)


def seconds(text: str) -> float:
    value = float(text)
    if not 0 < value < float("inf"):
        raise ValueError(text)
    return value


def run(
    argv: Sequence[str],
    profile: object = None,
    grant: object = None,
    tty: bool = False,
    timeout: float | None = None,
) -> NoReturn:
    settings = _session.settings(profile)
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
    if relay.end and (relay.end["denials"] or relay.end["created"]) and os.isatty(2):
        from ._flags import hints

        for hint in hints(relay.end):
            complain(hint)
    # The relay's threads are blocked in system calls, and nothing is buffered.
    os._exit(status)
