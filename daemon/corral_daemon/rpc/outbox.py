"""What a connection has yet to send. Nobody ever waits on a slow client but its own streams."""

import itertools
import socket
from collections import deque
from collections.abc import Callable

import trio

from corral_daemon.base import limits
from corral_daemon.base.poller import Poller
from corral_daemon.rpc.flusher import Flusher

_FLAGS = int(socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
_BATCH = 512


class Outbox:
    def __init__(self, client: socket.socket, poller: Poller, flusher: Flusher) -> None:
        self._socket = client.dup()  # The poller takes one callback for each descriptor.
        self._poller = poller
        self.flusher = flusher
        self._frames: deque[bytes | memoryview] = deque()
        self._urgent = False
        self._blocked = False
        self._closed = False
        self._paused: dict[Callable[[], None], None] = {}
        self._sent = 0  # Numbers the first of `_frames`.
        self._if_unsent: deque[tuple[int, Callable[[], None]]] = deque()
        self.backlog = 0

    def put(self, frame: bytes | memoryview, *, urgent: bool = True) -> None:
        if not self._closed:
            self._urgent |= urgent
            self._frames.append(frame)
            self.backlog += len(frame)
            self.flusher.waiting.add(self)

    def unless_sent(self, callback: Callable[[], None]) -> None:
        """`callback` is called if the connection closes before the next frame has gone whole."""
        self._if_unsent.append((self._sent + len(self._frames), callback))

    def hold(self) -> bool:
        """More is about to come, so spare the client a wake-up for what is not urgent.

        True if no client at all is then waiting for anything.
        """
        if not self._urgent:
            self.flusher.waiting.discard(self)
            self.flusher.held.add(self)
        return not self.flusher.waiting

    def has_room(self, limit: int, resume: Callable[[], None]) -> bool:
        """If not, `resume` is called once the client has caught up, or has gone."""
        if self.backlog > limit:
            self.flush()
        if self.backlog <= limit:
            return True
        self._paused[resume] = None
        return False

    async def wait_for_room(self, limit: int) -> None:
        while not self.has_room(limit, (room := trio.Event()).set):
            await room.wait()

    def flush(self) -> None:
        """Wakes no task, as trio has already decided how long to sleep."""
        self._urgent = False
        if self._blocked:
            return
        self.flusher.held.discard(self)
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
                sent = self._socket.sendmsg(itertools.islice(frames, _BATCH), (), _FLAGS)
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
