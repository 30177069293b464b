"""The connection under the async SDK.

Only the connection's own tasks wait on the socket, so no cancelled caller leaves half a frame.
"""

import inspect
import socket
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from .. import _wire
from .._core.connection import Connection, Request
from .._wire import SimpleConnection
from ..errors import CorralError

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, None]]


class Flag(Protocol):
    def set(self) -> None: ...
    async def wait(self) -> object: ...


class AsyncConnection(Connection):
    """A subclass for each event loop supplies the waiting, and the tasks."""

    is_async = True

    def __init__(self, daemon: SimpleConnection) -> None:
        super().__init__()
        self._socket = daemon.socket
        self._socket.setblocking(False)
        self._unpacker = daemon.unpacker
        self._buffer = daemon.buffer
        self._outbox: deque[memoryview] = deque()
        self.spawn(self._read)

    @staticmethod
    @abstractmethod
    async def in_thread(function: Callable[[], T]) -> T: ...

    @abstractmethod
    def _new_flag(self) -> Flag: ...

    @abstractmethod
    async def _readable(self) -> None: ...

    @abstractmethod
    async def _writable(self) -> None: ...

    @abstractmethod
    async def _stop_tasks(self) -> None:
        """Cancels what `spawn` started, and waits for all but the current task."""

    async def close(self) -> None:
        self._fail(CorralError("disconnected", "the client is closed"))
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        try:
            with self._shield():
                await self._stop_tasks()
        finally:
            self._socket.close()

    async def _read(self) -> None:
        try:
            while True:
                await self._readable()
                with suppress(BlockingIOError):
                    count = self._socket.recv_into(self._buffer)
                    if not count:
                        return
                    self._unpacker.feed(self._buffer[:count])
                for message in self._unpacker:
                    self._route(message)
        except OSError:
            return
        finally:
            self._fail(_wire.disconnected())

    def _transmit(self, frame: bytes) -> None:
        self._outbox.append(memoryview(frame))
        if len(self._outbox) == 1:
            self._send_what_fits()
            if self._outbox:
                self.spawn(self._send_the_rest)

    def _send_what_fits(self) -> None:
        try:
            while self._outbox:
                sent = self._socket.send(self._outbox[0], socket.MSG_NOSIGNAL)
                self._outbox[0] = self._outbox[0][sent:]
                if not self._outbox[0]:
                    self._outbox.popleft()
        except BlockingIOError:
            pass
        except OSError:
            self._outbox.clear()  # The reader reports it, after the answers that did arrive.

    async def _send_the_rest(self) -> None:
        while self._outbox and self._failure is None:
            await self._writable()
            self._send_what_fits()

    async def _wait(self, request: Request) -> None:
        if not request.done:
            answered = self._new_flag()
            request.wake = answered.set
            await answered.wait()

    async def run(self, function: Callable[[], Any]) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function()
        result = await self.in_thread(function)
        return await result if inspect.isawaitable(result) else result

    def _keep_reading(self) -> None:
        pass  # The reader always does.
