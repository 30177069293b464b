"""Opens a session on the caller's behalf. It is on the fast path of `corral run`."""

from __future__ import annotations

import os

from .. import _own_process
from .._wire import os_text
from ..errors import CorralError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .._link import Link


def current_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise CorralError("invalid_params", "the current folder no longer exists") from None


def settings(profile: object, workspace: str | None = None) -> dict[str, Any]:
    """With the caller's variables and umask."""
    variables = _own_process.initial_environment()
    given: dict[str, Any] = {
        "cwd": os_text(workspace or current_folder()),
        "env": {os_text(name): os_text(value) for name, value in variables.items()},
        "umask": _own_process.umask(),
    }
    if profile:
        given["profile"] = profile
    return given


def begin(link: Link, given: dict[str, Any], grant: object) -> str:
    session: str = link.call("session.open", **given)["session"]
    if grant:
        try:
            link.call("session.grant", session=session, grant=grant)
        except CorralError:
            link.call("session.close", session=session)
            raise
    return session
