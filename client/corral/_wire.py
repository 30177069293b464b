"""MessagePack-RPC frames. No I/O."""

from __future__ import annotations

import os

import msgpack

from .errors import CorralError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

REQUEST, RESPONSE, NOTIFICATION = 0, 1, 2
READ_SIZE = 256 << 10
# The daemon hangs up on a larger frame, which would cost the client all its sessions.
MAX_FRAME = 32 << 20


def os_text(value: str | bytes | os.PathLike[str] | os.PathLike[bytes]) -> str | bytes:
    """A path, argument or variable as it travels: text if it is UTF-8, else bytes."""
    raw = os.fsencode(value)
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os_text(value)
    from collections.abc import Mapping

    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a value of type {type(value).__name__} cannot be sent")


def _pack(what: str, message: object) -> bytes:
    try:
        frame: bytes = msgpack.packb(message, default=_plain, buf_size=4096)
    except (TypeError, ValueError, OverflowError) as error:
        raise CorralError("invalid_params", f"{what}: {error}") from None
    if len(frame) > MAX_FRAME:
        raise CorralError("limit", f"{what}: {len(frame)} bytes is over the limit of {MAX_FRAME}")
    return frame


def request(number: int, method: str, params: object) -> bytes:
    return _pack(method, (REQUEST, number, method, (params,)))


def response(number: int, result: object) -> bytes:
    return _pack("the answer", (RESPONSE, number, None, result))


def refusal(number: int, error: CorralError) -> bytes:
    message = error.message.encode(errors="backslashreplace").decode()
    return _pack("the answer", (RESPONSE, number, {"code": error.code, "message": message}, None))


def unhandled(number: int, method: str) -> bytes:
    return refusal(number, CorralError("unknown_method", f"this client does not handle {method}"))


def error_from(error: dict[str, str]) -> CorralError:
    return CorralError(error["code"], error["message"])


def disconnected() -> CorralError:
    return CorralError("disconnected", "the connection to the daemon was lost")


def unpacker() -> Any:
    """Takes bytes through `feed`, and yields messages."""
    return msgpack.Unpacker(read_size=READ_SIZE, max_buffer_size=0, strict_map_key=False)
