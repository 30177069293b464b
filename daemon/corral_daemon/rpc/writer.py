"""Sends what the connections have queued, and then writes the audit log.

Writing each frame as it is made would cost a system call and wake the client every time, and one
quick command makes five frames and several audit records. So they are queued, and go out together:

- at once, when a request ends and the daemon is not busy. The connection calls `flush` itself,
  which saves a turn of trio's loop;
- in the next turn of that loop, for any other frame. A busy daemon thus writes once a turn;
- within `HOLD_SECONDS`, for audit records and the events of a call's start and end. A quick command
  has usually been answered by then, and they have gone with its answer.

A write never blocks. What a slow client does not take stays in its own outbox.
"""

import itertools
import logging
import math
import os
import socket
from collections import deque
from collections.abc import Callable

import trio

from corral_daemon.audit.log import AuditLog
from corral_daemon.base import limits
from corral_daemon.base.poller import Poller

log = logging.getLogger(__name__)

HOLD_SECONDS = 0.025
_FLAGS = int(socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
_FRAMES_PER_WRITE = 512


class Writer:
    """Its task sleeps until a deadline. Moving that costs far less than waking the task does."""

    def __init__(self, audit: AuditLog) -> None:
        self.queued: set[Outbox] = set()  # Those that have frames for the next flush.
        self.is_due = False  # Whether a client is waiting for one of these.
        self._has_deadline = False
        self._sleep = trio.CancelScope()
        self._audit = audit
        audit.on_waiting = self.flush_later
        self.flush_later()  # For the records of the daemon's start.

    def flush_soon(self) -> None:
        if not self.is_due:
            self.is_due = self._has_deadline = True
            self._sleep.deadline = trio.current_time()

    def flush_later(self) -> None:
        if not self._has_deadline:
            self._has_deadline = True
            self._sleep.deadline = trio.current_time() + HOLD_SECONDS

    def flush(self) -> None:
        if self.queued:
            while self.queued:
                self.queued.pop().flush()
            os.sched_yield()  # The kernel may have woken a client on this very processor.
        try:
            # Last, so that the clients read meanwhile. What must come first has been committed.
            self._audit.flush()
        except Exception:
            log.exception("audit records were lost")
        if self.is_due:  # A later deadline can stay, and serve the calls that follow too.
            self.is_due = self._has_deadline = False
            self._sleep.deadline = math.inf

    async def run(self) -> None:
        while True:
            with self._sleep:
                await trio.sleep_forever()
            self._sleep = trio.CancelScope()
            self._has_deadline = False
            self.flush()


class Outbox:
    """What one connection has yet to send."""

    def __init__(self, client: socket.socket, poller: Poller, writer: Writer) -> None:
        self._socket = client.dup()  # The poller takes one callback for each descriptor.
        self._poller = poller
        self._writer = writer
        self._frames: deque[bytes | memoryview] = deque()
        self._blocked = False  # Whether the socket is full, and the poller has taken over.
        self._closed = False
        self._paused: dict[Callable[[], None], None] = {}  # A set that keeps its order.
        self._sent = 0  # The number of the first of `_frames`, for `_if_unsent`.
        self._if_unsent: deque[tuple[int, Callable[[], None]]] = deque()
        self.backlog = 0

    def put(self, frame: bytes | memoryview) -> None:
        """The caller tells the writer how soon to flush."""
        if not self._closed:
            self._frames.append(frame)
            self.backlog += len(frame)
            self._writer.queued.add(self)

    def unless_sent(self, callback: Callable[[], None]) -> None:
        """`callback` is called if the connection closes before the next frame has gone whole."""
        self._if_unsent.append((self._sent + len(self._frames), callback))

    def has_room(self, limit: int, resume: Callable[[], None]) -> bool:
        """If not, `resume` is called once the client has caught up, or has gone."""
        if self.backlog > limit:
            self.flush()
        if self.backlog <= limit:
            return True
        self._paused[resume] = None
        return False

    async def wait_for_room(self, limit: int) -> None:
        room = trio.Event()
        while not self.has_room(limit, room.set):
            await room.wait()
            room = trio.Event()

    def flush(self) -> None:
        if self._blocked:
            return
        self._send()
        if self._frames:
            self._blocked = True
            self._poller.watch(self._socket.fileno(), self._on_writable, write=True)

    def _on_writable(self) -> None:
        self._send()
        if not self._frames:
            self._blocked = False
            self._poller.forget(self._socket.fileno())
        if self.backlog <= limits.STREAM_BACKLOG // 2:
            self._resume()

    def _send(self) -> None:
        frames = self._frames
        while frames:
            try:
                sent = self._socket.sendmsg(itertools.islice(frames, _FRAMES_PER_WRITE), (), _FLAGS)
            except BlockingIOError:
                return
            except OSError:  # The client has gone, as the connection is about to read.
                self.backlog = 0
                frames.clear()
                return
            self.backlog -= sent
            if not self.backlog:
                frames.clear()
                self._if_unsent.clear()
                return
            while sent >= len(frames[0]):
                sent -= len(frames.popleft())
                self._sent += 1
            while self._if_unsent and self._if_unsent[0][0] < self._sent:
                self._if_unsent.popleft()
            if sent:
                frames[0] = memoryview(frames[0])[sent:]
                return

    def _resume(self) -> None:
        paused, self._paused = self._paused, {}
        for resume in paused:
            resume()

    def close(self) -> None:
        if self._closed:
            return
        self._send()
        self._closed = True
        self._poller.forget(self._socket.fileno())
        self._socket.close()
        self._frames.clear()
        self.backlog = 0
        while self._if_unsent:
            self._if_unsent.popleft()[1]()
        self._resume()
