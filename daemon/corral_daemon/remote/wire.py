"""The frames between the two sides.

The greeting is the client protocol's `hello`, so that any two versions can name each other. After
it, a frame is its length in four bytes and then a MessagePack array. The length comes first so
that a frame that is too large is refused before any of it is kept.
"""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import IntEnum
from typing import Any

import msgpack
import msgspec

from corral_daemon.base import limits
from corral_daemon.base.poller import Poller

# How the answer to the greeting begins. No text does, so a banner before it can be skipped.
GREETING_ANSWER = b"\x94\x01\x00"
# Each side sends this many beats in the time that the other waits for a sign of life.
BEATS = 8

_HEADER = 4
_READ_BYTES = 256 * limits.KIB
_VALUES = 1 << 22  # In one frame. Each takes a byte there, and up to a hundred once decoded.


class ToFar(IntEnum):
    CALL = 0  # id (0 wants no answer), target, method, arguments, handles that are released
    CANCEL = 1  # id
    PROFILE = 2  # slot, profile. Calls name a profile by its slot.
    REPLY = 3  # id of a question, value
    PAUSE = 4  # whether output is to wait
    BEAT = 5  # handles that are released


class ToNear(IntEnum):
    ANSWER = 0  # id, failure, value
    EVENT = 1  # handle, method of its observer, arguments, id if it is a question
    WITHDRAW = 2  # id of a question
    STATE = 3  # handle, state of its command
    OUTPUT = 4  # handle, index of the stream, {offset, data}
    BEAT = 5


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, msgspec.Struct):
        return msgspec.to_builtins(value, enc_hook=str)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterable):
        return list(value)
    raise TypeError(f"a value of the type {type(value).__name__} cannot be sent")


# A path need not be UTF-8, which msgspec's own encoder insists on.
_packer = msgpack.Packer(default=_plain, unicode_errors="surrogatepass")


def pack(message: object) -> bytes:
    packed: bytes = _packer.pack(message)
    return packed


def output_prefix(handle: int, index: int) -> bytes:
    """An OUTPUT frame up to the two entries that `Output.frame` appends."""
    return pack((ToNear.OUTPUT, handle, index, {}))[:-1] + b"\x82"


def unpack(frame: bytes | bytearray) -> Any:
    """Raises ValueError."""
    values = 0

    def counted(items: list[Any]) -> list[Any]:
        nonlocal values
        values += len(items)
        if values > _VALUES:
            raise ValueError(f"a frame holds more than {_VALUES} values")
        return items

    def as_map(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
        return {tuple(key) if type(key) is list else key: value for key, value in counted(pairs)}

    try:
        return msgpack.unpackb(
            frame,
            list_hook=counted,
            object_pairs_hook=as_map,
            strict_map_key=False,
            unicode_errors="surrogatepass",
            max_array_len=min(len(frame), _VALUES // 16),
            max_map_len=min(len(frame), _VALUES // 16),
            max_ext_len=0,
        )
    except (ValueError, TypeError) as error:
        raise ValueError(f"a frame is not valid: {str(error) or type(error).__name__}") from None


class Channel:
    """Never blocks. What the descriptor does not take at once is kept, and sent when it can be."""

    def __init__(self, reading: int, writing: int, poller: Poller) -> None:
        self.reading = reading
        self.received = bytearray()  # What is not yet a whole frame.
        self.unsent = bytearray()
        self.missed_beats = 0  # The owner counts them, and any byte resets the count.
        self.on_drained: Callable[[], None] = lambda: None
        self._writing = writing
        self._poller = poller
        os.set_blocking(reading, False)
        os.set_blocking(writing, False)

    def send(self, *message: object) -> None:
        self.send_packed(pack(message))

    def send_packed(self, frame: bytes | memoryview) -> None:
        self.write(len(frame).to_bytes(_HEADER) + frame)

    def write(self, data: bytes) -> None:
        if self._writing < 0:
            return
        if not self.unsent:
            count = self._write_some(data)
            if count == len(data):
                return
            data = data[count:]
            self._poller.watch(self._writing, self._flush, write=True)
        self.unsent += data

    def _flush(self) -> None:
        del self.unsent[: self._write_some(self.unsent)]
        if not self.unsent:
            self._poller.forget(self._writing)
            self.on_drained()

    def _write_some(self, data: bytes | bytearray) -> int:
        try:
            return os.write(self._writing, data)
        except BlockingIOError:
            return 0
        except OSError:
            return len(data)  # The other side has gone, which reading will show.

    def receive(self) -> None:
        """Takes in what has come. Raises EOFError."""
        try:
            data = os.read(self.reading, _READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            raise EOFError from None
        if not data:
            raise EOFError
        self.missed_beats = 0
        self.received += data

    def messages(self, most_bytes: int) -> Iterator[Any]:
        """Those that have come whole. Raises ValueError."""
        received = self.received
        while len(received) >= _HEADER:
            size = int.from_bytes(received[:_HEADER])
            if size > most_bytes:
                raise ValueError(f"a frame is larger than the limit of {most_bytes >> 20} MiB")
            end = _HEADER + size
            if len(received) < end:
                return
            frame = received[_HEADER:end]
            del received[:end]
            yield unpack(frame)

    def close(self) -> None:
        if self._writing >= 0:
            for fd in (self.reading, self._writing):
                self._poller.forget(fd)
                os.close(fd)
            self.reading = self._writing = -1
            self.received.clear()
            self.unsent.clear()
