"""Opens a session on the caller's behalf. Every `corral run` imports this."""

import os

from .._dial import umask
from .._wire import SimpleConnection, os_text
from ..errors import CorralError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def current_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise CorralError("invalid_params", "the current folder no longer exists") from None


def settings(profile: object, workspace: str | None = None) -> "dict[str, Any]":
    """With the caller's variables and umask."""
    variables = _initial_environment()
    given: dict[str, Any] = {
        "cwd": os_text(workspace or current_folder()),
        "env": {os_text(name): os_text(value) for name, value in variables.items()},
        "umask": umask(),
    }
    if profile:
        given["profile"] = profile
    return given


def open_session(daemon: SimpleConnection, given: "dict[str, Any]", grant: object) -> str:
    session: str = daemon.call("session.open", **given)["session"]
    if grant:
        try:
            daemon.call("session.grant", session=session, grant=grant)
        except CorralError:
            daemon.call("session.close", session=session)
            raise
    return session


def _initial_environment() -> dict[bytes, bytes]:
    """The variables as they were passed in: in the C locale, Python adds one of its own."""
    with open("/proc/self/environ", "rb", buffering=0) as file:
        entries = (entry.partition(b"=") for entry in file.read().split(b"\0"))
    return {name: value for name, equals, value in entries if name and equals}
