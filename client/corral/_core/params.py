"""Turns Python values into the protocol's."""

import os
from collections.abc import Mapping
from typing import Any

from .._wire import os_text
from .connection import Message, Params

OsText = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Environment = Mapping[str, str] | Mapping[bytes, bytes]


def given(**params: object) -> Params:
    return {name: value for name, value in params.items() if value is not None}


def environment(env: Environment) -> dict[str | bytes, str | bytes]:
    return {os_text(name): os_text(value) for name, value in env.items()}


def settings(values: Mapping[str, Any]) -> Params:
    """The daemon has another working folder, so paths are made absolute."""
    params = given(**values)
    if "cwd" in params:
        params["cwd"] = os_text(os.path.abspath(params["cwd"]))
    if "env" in params:
        params["env"] = environment(params["env"])
    if isinstance(params.get("profile"), os.PathLike):
        params["profile"] = os_text(os.path.abspath(params["profile"]))
    return params


def new_call_id() -> str:
    # Random, since a resumed session may have calls of an earlier client.
    return f"call_{os.urandom(8).hex()}"


def cancellation(session: str, call_id: str) -> Message:
    return "tool.cancel", {"session": session, "call_id": call_id}


def killing(session: str, process_id: int) -> Message:
    return "process.kill", {"session": session, "process_id": process_id}
