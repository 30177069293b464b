"""`corral run`. Its start-up time is part of every command's, so it imports little."""

from __future__ import annotations

import os

from .. import _own_process
from .._dial import dial
from .._wire import os_text
from ..errors import CorralError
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
    parser = commands.add_parser(
        "run",
        help="run a command in the sandbox",
        usage="%(prog)s [options] -- ARGV...",
        description="Run a command in the sandbox, with the current folder as its workspace.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--profile", metavar="NAME|FILE", help="a FILE has a slash or ends in .toml"
    )
    parser.add_argument(
        "--write", metavar="PATH", action="append", default=[], help="also allow writing there"
    )
    parser.add_argument("--tty", action="store_true", help="give the command a terminal")
    parser.add_argument(
        "--timeout", metavar="S", type=seconds, help="end it after S seconds, and exit with 124"
    )
    parser.add_argument("argv", metavar="ARGV", nargs="...", help="the program and its arguments")

    def main(options: Namespace) -> int:
        argv = options.argv[1:] if options.argv[:1] == ["--"] else options.argv
        if not argv:
            parser.error("a command is required")
        # An unset shell variable must not turn into the current folder or the default profile.
        if "" in (options.profile, *options.write):
            parser.error("--profile and --write cannot be empty")
        run(argv, _profile(options.profile, options.write), options.tty, options.timeout)

    parser.set_defaults(main=main, failure=OWN_FAILURE, misuse=OWN_FAILURE)


def seconds(text: str) -> float:
    value = float(text)
    if not 0 < value < float("inf"):
        raise ValueError(text)
    return value


def _profile(name: str | None, writable: Sequence[str]) -> object:
    # Going by what exists would let a file in the workspace stand in for a built-in profile.
    is_file = name is not None and ("/" in name or name.endswith(".toml"))
    profile = name and os_text(os.path.abspath(name) if is_file else name)
    if not writable:
        return profile
    paths = [os_text(os.path.abspath(os.path.expanduser(path))) for path in writable]
    return {"extends": profile or "workspace", "files": {"write": paths}}


def run(
    argv: Sequence[str], profile: object = None, tty: bool = False, timeout: float | None = None
) -> NoReturn:
    try:
        workspace = os.getcwdb()
    except FileNotFoundError:
        raise CorralError("invalid_params", "the current folder no longer exists") from None
    variables = _own_process.initial_environment()
    settings: dict[str, object] = {
        "cwd": os_text(workspace),
        "env": {os_text(name): os_text(value) for name, value in variables.items()},
        "umask": _own_process.umask(),
    }
    if profile:
        settings["profile"] = profile
    command: dict[str, object] = {"argv": [os_text(argument) for argument in argv]}
    if timeout:
        command["timeout"] = timeout

    link = dial()
    session = link.call("session.open", **settings)["session"]
    try:
        status = Relay(link, session, tty).run(command)
    except CorralError as error:
        complain(error.message)
        status = LAUNCH_FAILURES.get(error.code, OWN_FAILURE)
    # The relay's threads are blocked in system calls, and nothing is buffered.
    os._exit(status)
