"""How `corral serve --stdio` begins: its first request says what it is to be.

Another daemon asks for an executor in its `hello`. Anything else comes from an ordinary client,
which gets a private daemon. That one needs a socket, so two threads copy the bytes.
"""

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgpack

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal

_READ_BYTES = 64 * limits.KIB


class Greeted(NamedTuple):
    reading: int
    writing: int
    silence_seconds: float


@contextlib.contextmanager
def take_stdio() -> Iterator[Greeted | socket.socket]:
    if os.isatty(0) or os.isatty(1):
        problem = "--stdio speaks Corral's protocol, which a terminal would garble"
        raise Refusal("invalid_params", f"{problem}. Run it from `via`, without -t")
    # From here on, nothing that is printed can land among the frames.
    reading, writing = os.dup(0), os.dup(1)
    os.dup2(2, 1)
    with open(os.devnull) as null:
        os.dup2(null.fileno(), 0)
    received, first = _first_request(reading)
    match first:
        case [0, 0, "hello", [{"executor": str(), "silence": float() | int() as seconds}]]:
            yield Greeted(reading, writing, seconds)
            return
    ours, theirs = socket.socketpair()

    def copy_in() -> None:
        _copy(lambda: os.read(reading, _READ_BYTES), ours.fileno(), received)
        ours.shutdown(socket.SHUT_WR)

    threading.Thread(target=copy_in, daemon=True).start()
    out = threading.Thread(
        target=_copy, args=(lambda: ours.recv(_READ_BYTES), writing), daemon=True
    )
    out.start()
    try:
        yield theirs
    finally:
        theirs.close()
        out.join(limits.SETUP_SECONDS)


def _first_request(reading: int) -> tuple[bytes, Any]:
    """With all that has been read. The request is None unless it is short and well formed."""
    received = b""
    while len(received) < _READ_BYTES and (data := os.read(reading, _READ_BYTES)):
        received += data
        unpacker = msgpack.Unpacker()
        unpacker.feed(received)
        try:
            for request in unpacker:
                return received, request
        except ValueError:
            break
    return received, None


def _copy(read: Callable[[], bytes], into: int, data: bytes = b"") -> None:
    with contextlib.suppress(OSError):
        while data := data or read():
            data = data[os.write(into, data) :]
