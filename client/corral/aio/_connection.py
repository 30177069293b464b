"""The connection under the async SDK.

Only the connection's own tasks wait on the socket, so no cancelled caller leaves half a frame.
"""

import inspect
import socket
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from .. import _wire
from .._core.connection import Connection, Request
from .._link import Link
from ..errors import CorralError
from ._runtime import Runtime, Work


class AsyncConnection(Connection):
    is_async = True

    def __init__(self, link: Link, runtime: Runtime) -> None:
        super().__init__()
        self._socket = link.socket
        self._socket.setblocking(False)
        self._unpacker = link.unpacker
        self._buffer = link.buffer
        self._runtime = runtime
        self._outbox: deque[memoryview] = deque()
        runtime.spawn(self._read)

    async def close(self) -> None:
        self._fail(CorralError("disconnected", "the client is closed"))
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        try:
            with self._runtime.shield():
                await self._runtime.stop()
        finally:
            self._socket.close()

    async def _read(self) -> None:
        try:
            while True:
                await self._runtime.readable(self._socket.fileno())
                with suppress(BlockingIOError):
                    if not (count := self._socket.recv_into(self._buffer)):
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
                self._runtime.spawn(self._send_the_rest)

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
            await self._runtime.writable(self._socket.fileno())
            self._send_what_fits()

    async def _wait(self, request: Request) -> None:
        if not request.done:
            answered = self._runtime.flag()
            request.wake = answered.set
            await answered.wait()

    async def _checkpoint(self) -> None:
        await self._runtime.checkpoint()

    def _shield(self) -> AbstractContextManager[object]:
        return self._runtime.shield()

    def cancellable(self) -> AbstractContextManager[Callable[[], object]]:
        return self._runtime.cancellable()

    async def run(self, function: Callable[[], Any]) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function()
        result = await self._runtime.in_thread(function)
        return await result if inspect.isawaitable(result) else result

    def spawn(self, work: Work) -> None:
        self._runtime.spawn(work)

    def _stay_attentive(self) -> None:
        pass  # The reader always is.
