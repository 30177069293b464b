"""The connection under the blocking SDK.

A reader thread would add two thread switches to every call. Instead the callers take turns:
one that waits reads the socket for everyone until its own answer comes, then hands over.

KeyboardInterrupt can strike between any two bytecodes, and losing bytes or a count there would
ruin the stream just when it is needed to cancel the call. So each system call is chained, by
`map`, to the C function that stores its result, with no bytecode between them.
"""

import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

from .. import _wire
from .._wire import SimpleConnection
from ..errors import CorralError
from .connection import Connection, Request

T = TypeVar("T")

# How long the idle reader stands back when it finds a caller reading.
STAND_BACK = 0.02


def complete(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that awaits only a `BlockingConnection`, and so never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("a blocking call suspended")


class BlockingConnection(Connection):
    is_async = False

    def __init__(self, daemon: SimpleConnection) -> None:
        super().__init__()
        self._socket = daemon.socket
        self._unpacker = daemon.unpacker
        counts = iter(partial(daemon.socket.recv_into, daemon.buffer), 0)
        self._feeds = map(daemon.unpacker.feed, map(daemon.buffer.__getitem__, map(slice, counts)))
        self._inbox: deque[list[Any]] = deque()
        self._outbox: deque[tuple[bytes, list[int]]] = deque()  # Frames, and the counts sent.
        self._sending = threading.Lock()
        self._lock = threading.RLock()
        self._turn = threading.Condition(self._lock)
        self._reader: int | None = None
        self._idle_reader: threading.Thread | None = None

    async def close(self) -> None:
        self._fail(CorralError("disconnected", "the client is closed"))
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # Wakes the threads that use it.
        if self._idle_reader and self._reader != threading.get_ident():
            self._idle_reader.join()
        self._socket.close()

    def _transmit(self, frame: bytes) -> None:
        self._outbox.append((frame, []))
        with self._sending:
            while self._outbox:
                frame, sent = self._outbox[0]
                try:
                    while rest := memoryview(frame)[sum(sent) :]:
                        sent.extend(map(self._socket.send, [rest], [socket.MSG_NOSIGNAL]))
                except ConnectionError:
                    pass  # The reader reports it, after the answers that did arrive.
                except OSError:
                    if self._failure is None:  # Not from closing: a signal handler raised it.
                        raise
                self._outbox.popleft()

    async def _wait(self, request: Request) -> None:
        me = threading.get_ident()
        nested = self._reader == me  # An `on_event` callback is making a call.
        try:
            with self._lock:
                while not nested and self._reader is not None:
                    request.wake = self._wake
                    if request.done:
                        return
                    self._turn.wait()
                self._reader = me
            while not request.done:
                self._read()
        finally:
            if not nested:
                self._hand_over(me)

    def _wake(self) -> None:
        with self._lock:
            self._turn.notify_all()

    def _hand_over(self, me: int) -> None:
        if self._reader == me:
            self._reader = None
            if self._pending:  # Whoever waits for a turn has a request there.
                self._wake()

    def _read(self) -> None:
        """Routes at least one message, or takes in part of one."""
        self._inbox.extend(self._unpacker)  # Whatever an interrupted read left.
        if not self._inbox:
            try:
                next(self._feeds)
            except (StopIteration, ConnectionError):
                self._fail(_wire.disconnected())
            except OSError:
                if self._failure is None:  # Not from closing: a signal handler raised it.
                    raise
            self._inbox.extend(self._unpacker)
        while self._inbox:
            # Routing an answer twice is harmless, and losing one would hang its caller.
            if self._inbox[0][0] == _wire.RESPONSE:
                self._route(self._inbox[0])
                self._inbox.popleft()
            else:
                self._route(self._inbox.popleft())

    def _keep_reading(self) -> None:
        with self._lock:
            if self._idle_reader is None and self._failure is None:
                self._idle_reader = threading.Thread(
                    target=self._read_while_idle, name="corral-events", daemon=True
                )
                self._idle_reader.start()

    def _read_while_idle(self) -> None:
        """Takes a turn only for what has already arrived, so callers never wait behind it."""
        me = threading.get_ident()
        readable = select.poll()
        readable.register(self._socket.fileno(), select.POLLIN)
        while self._failure is None:
            readable.poll()
            with self._lock:
                if self._reader is None:
                    self._reader = me
            if self._reader != me:
                time.sleep(STAND_BACK)
                continue
            try:
                if readable.poll(0):
                    self._read()
            finally:
                self._hand_over(me)

    async def _checkpoint(self) -> None:
        pass

    def _shield(self) -> AbstractContextManager[object]:
        return nullcontext()  # A second Ctrl-C gives up on the cleanup.

    def cancellable(self) -> AbstractContextManager[Callable[[], object]]:
        return nullcontext(lambda: None)  # A thread cannot be stopped.

    async def run(self, function: Callable[[], Any]) -> Any:
        return function()

    def spawn(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        threading.Thread(
            target=lambda: complete(work()), name="corral-handler", daemon=True
        ).start()
