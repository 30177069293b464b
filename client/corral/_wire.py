"""MessagePack-RPC frames, and the plainest connection that carries them.

Every `corral run` imports this, so it avoids the modules that are slow to load.
"""

import _socket  # `socket` would bring enum and selectors.
import _thread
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


def os_text(value: "str | bytes | os.PathLike[str] | os.PathLike[bytes]") -> str | bytes:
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
    details = {name: value for name, value in error.items() if name not in ("code", "message")}
    return CorralError(error["code"], error["message"], details)


def disconnected() -> CorralError:
    return CorralError("disconnected", "the connection to the daemon was lost")


class SimpleConnection:
    """One call at a time, for the handshake and the `corral` command.

    Any thread may send, and one may receive.
    """

    def __init__(self, socket: _socket.socket, peer_pid: int = 0) -> None:
        self.socket = socket
        self.peer_pid = peer_pid
        self.unpacker = msgpack.Unpacker(
            read_size=READ_SIZE, max_buffer_size=0, strict_map_key=False
        )
        # Used for every read. A new one of this size would be mapped and unmapped each time.
        self.buffer = memoryview(bytearray(READ_SIZE))
        self._sending = _thread.allocate_lock()
        self._last_number = 0

    def __enter__(self) -> "SimpleConnection":
        return self

    def __exit__(self, *exception: object) -> None:
        self.socket.close()

    def send(self, method: str, **params: object) -> int:
        """Sends a request, and returns its number."""
        with self._sending:
            self._last_number += 1
            self._transmit(request(self._last_number, method, params))
            return self._last_number

    def answer(self, number: int, result: object) -> None:
        with self._sending:
            self._transmit(response(number, result))

    def receive(self, handled: str | None = None) -> "list[Any]":
        """The next message. The daemon's own requests are declined, but for that method."""
        while True:
            try:
                message: list[Any] | None = next(self.unpacker, None)
            except ValueError as error:
                raise CorralError("bad_frame", "the peer is not a Corral daemon") from error
            if message is None:
                self._read()
            elif not isinstance(message, list) or len(message) not in (3, 4):
                raise CorralError("bad_frame", "the peer is not a Corral daemon")
            elif message[0] == REQUEST and message[2] != handled:
                with self._sending:
                    self._transmit(unhandled(message[1], message[2]))
            elif message[1] is None:
                raise error_from(message[2])
            else:
                return message

    def call(self, method: str, **params: object) -> "Any":
        """Sends a request and returns its result, passing over whatever comes between."""
        number = self.send(method, **params)
        message = self.receive()
        while message[:2] != [RESPONSE, number]:
            message = self.receive()
        if message[2] is not None:
            raise error_from(message[2])
        return message[3]

    def wait_closed(self) -> None:
        try:
            while True:
                self.receive()
        except CorralError as error:
            if error.code != "disconnected":
                raise

    def _transmit(self, frame: bytes) -> None:
        try:
            self.socket.sendall(frame, _socket.MSG_NOSIGNAL)
        except OSError as error:
            raise disconnected() from error

    def _read(self) -> None:
        try:
            count = self.socket.recv_into(self.buffer)
        except TimeoutError:
            message = f"the daemon (pid {self.peer_pid}) does not answer"
            raise CorralError("unresponsive", message) from None
        except OSError as error:
            raise disconnected() from error
        if not count:
            raise disconnected()
        self.unpacker.feed(self.buffer[:count])
