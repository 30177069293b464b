"""`corral run`. Its start-up time is part of every command's, so it imports little."""

import os

from .._dial import dial
from .._display import complain
from .._wire import os_text
from ..errors import CorralError
from . import _session
from ._relay import Relay

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import Namespace
    from typing import Any, NoReturn

OWN_FAILURE = 125
LAUNCH_FAILURES = {"not_executable": 126, "command_not_found": 127}


def main(options: "Namespace") -> "NoReturn":
    from . import _flags

    profile, grant = _flags.profile(options), _flags.grant(options)
    run(options.argv, profile, grant, options.tty, options.timeout, options.trace)


def run(
    argv: list[str],
    profile: object = None,
    grant: object = None,
    tty: bool = False,
    timeout: float | None = None,
    trace: bool = False,
) -> "NoReturn":
    settings = _session.settings(profile)
    if "/" in argv[0]:  # It may lie in the private home, and the user has named it.
        program = os.path.join(_session.current_folder(), argv[0])
        settings["env"]["CORRAL_PROGRAM"] = os_text(program)
    if trace:
        settings["trace"] = True
    command: dict[str, object] = {"argv": [os_text(argument) for argument in argv]}
    if timeout:
        command["timeout"] = timeout

    daemon = dial()
    relay = Relay(daemon, _session.open_session(daemon, settings, grant), tty)
    try:
        status = relay.run(command)
    except CorralError as error:
        complain(error.message)
        status = LAUNCH_FAILURES.get(error.code, OWN_FAILURE)
        if error.code == "command_not_found" and _is_for_a_shell(argv[0]):
            complain("no shell reads the command. For that, use: corral run -- sh -c '...'")
    if relay.end:
        _report(relay.end, timeout, trace)
    # The relay's threads are blocked in system calls, and nothing is buffered.
    os._exit(status)


def _is_for_a_shell(program: str) -> bool:
    return program in ("cd", "export", "source") or not set(program).isdisjoint(" =|&;<>")


def _report(end: "dict[str, Any]", timeout: float | None, trace: bool) -> None:
    """What Corral has to add to the command's own output."""
    if end["timed_out"] and os.isatty(2):
        complain(f"the command was ended at its timeout of {timeout:g} s")
    if end.get("limit"):
        complain(end["limit"]["message"])
    if not (trace or end["denials"] or end["created"] or end["notices"]):
        return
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
