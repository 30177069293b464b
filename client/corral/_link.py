"""The plainest connection: one call at a time. For the handshake and the `corral` command."""

from __future__ import annotations

import _socket  # `socket` would add enum and selectors to every start.
import _thread

from . import _wire
from .errors import CorralError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Link:
    """Any thread may send, and one may receive."""

    def __init__(self, socket: _socket.socket, peer_pid: int = 0) -> None:
        self.socket = socket
        self.peer_pid = peer_pid
        self.unpacker = _wire.unpacker()
        # Used for every read. A new one of this size would be mapped and unmapped each time.
        self.buffer = memoryview(bytearray(_wire.READ_SIZE))
        self._sending = _thread.allocate_lock()
        self._last_number = 0

    def __enter__(self) -> Link:
        return self

    def __exit__(self, *exception: object) -> None:
        self.socket.close()

    def send(self, method: str, **params: object) -> int:
        """Sends a request, and returns its number."""
        with self._sending:
            self._last_number += 1
            self._transmit(_wire.request(self._last_number, method, params))
            return self._last_number

    def receive(self) -> list[Any]:
        """The next response or notification. The daemon's own requests are declined."""
        while True:
            try:
                message: list[Any] | None = next(self.unpacker, None)
            except ValueError as error:
                raise CorralError("bad_frame", "the peer is not a Corral daemon") from error
            if message is None:
                self._read()
            elif not isinstance(message, list) or len(message) not in (3, 4):
                raise CorralError("bad_frame", "the peer is not a Corral daemon")
            elif message[0] == _wire.REQUEST:
                with self._sending:
                    self._transmit(_wire.unhandled(message[1], message[2]))
            elif message[1] is None:
                raise _wire.error_from(message[2])
            else:
                return message

    def call(self, method: str, **params: object) -> Any:
        """Sends a request and returns its result, passing over whatever comes between."""
        number = self.send(method, **params)
        while (message := self.receive())[:2] != [_wire.RESPONSE, number]:
            pass
        if message[2] is not None:
            raise _wire.error_from(message[2])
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
            raise _wire.disconnected() from error

    def _read(self) -> None:
        try:
            count = self.socket.recv_into(self.buffer)
        except TimeoutError:
            message = f"the daemon (pid {self.peer_pid}) does not answer"
            raise CorralError("unresponsive", message) from None
        except OSError as error:
            raise _wire.disconnected() from error
        if not count:
            raise _wire.disconnected()
        self.unpacker.feed(self.buffer[:count])
