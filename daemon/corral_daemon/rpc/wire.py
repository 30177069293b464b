"""MessagePack-RPC frames: bytes in, messages out, with no I/O."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgpack

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal

REQUEST, RESPONSE, NOTIFICATION = 0, 1, 2
_LENGTHS = {REQUEST: 4, RESPONSE: 4, NOTIFICATION: 3}

# A path that is not UTF-8 must not make a frame that no client can read.
_packer = msgpack.Packer(unicode_errors="backslashreplace")


class Packed(NamedTuple):
    """A result that is encoded already."""

    data: bytes


def pack(message: object) -> bytes:
    packed: bytes = _packer.pack(message)
    return packed


def pack_large(result: object) -> Packed:
    """The shared packer would keep a buffer of that size for good."""
    return Packed(msgpack.packb(result, unicode_errors="backslashreplace"))


def response(id: object, result: object) -> bytes:
    if type(result) is Packed:
        return pack((RESPONSE, id, None, None))[:-1] + result.data
    return pack((RESPONSE, id, None, result))


def error(id: object, refusal: Refusal) -> bytes:
    fields = {"code": refusal.code, "message": refusal.message, **refusal.details}
    return pack((RESPONSE, id, fields, None))


def event(fields: dict[str, Any]) -> bytes:
    return pack((NOTIFICATION, "event", (fields,)))


def output_prefix(fields: dict[str, Any]) -> bytes:
    """An event that lacks its last two entries, which the C core appends."""
    whole = event({**fields, "offset": 0, "data": b""})
    return whole.removesuffix(pack({"offset": 0, "data": b""})[1:])


class Decoder:
    def __init__(self) -> None:
        self._unpacker = msgpack.Unpacker(
            read_size=16 * limits.KIB,
            max_buffer_size=2 * limits.FRAME_BYTES,
            max_array_len=limits.FRAME_ITEMS,
            max_map_len=limits.FRAME_ITEMS,
        )
        self._fed = 0
        self._frame_start = 0
        self.size = 0  # Of the latest message.

    def feed(self, data: bytes) -> Iterator[list[Any]]:
        """After a Refusal there is no telling where the next frame begins."""
        self._unpacker.feed(data)
        self._fed += len(data)
        try:
            for message in self._unpacker:
                end = self._unpacker.tell()
                self._check_size(end)
                self.size, self._frame_start = end - self._frame_start, end
                yield _checked(message)
        except msgpack.StackError:
            raise Refusal("bad_frame", "the frame is nested too deeply") from None
        except (ValueError, TypeError, OverflowError) as error:
            reason = str(error) or type(error).__name__
            raise Refusal("bad_frame", f"the frame is not valid MessagePack: {reason}") from None
        self._check_size(self._fed)

    def _check_size(self, end: int) -> None:
        if end - self._frame_start > limits.FRAME_BYTES:
            message = f"the frame is larger than the limit of {limits.FRAME_BYTES >> 20} MiB"
            raise Refusal("bad_frame", message)


def _checked(message: Any) -> list[Any]:
    if (
        type(message) is list
        and message
        and type(message[0]) is int
        and len(message) == _LENGTHS.get(message[0])
    ):
        # The id is sent back, and not all that can be unpacked can be packed.
        if message[0] == REQUEST and type(message[1]) not in (int, str):
            raise Refusal("bad_frame", "a request's id must be an integer or a string")
        return message
    shapes = "[0, id, method, params], [1, id, error, result] or [2, method, params]"
    raise Refusal("bad_frame", f"a frame must be {shapes}")
