"""The daemon's ends of a command's pipes, or of its terminal."""

import math
import os
import termios
from collections.abc import Callable

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.peer import Peer
from corral_daemon.base.poller import Poller
from corral_native.output import Output

# The most that a pipe can hold. Whatever comes after that much is a background process's.
_PIPE_BYTES = limits.MIB


class Reader:
    """Moves one stream into its buffer as it arrives, and on to the client if asked."""

    __slots__ = ("_fd", "_on_data", "_peer", "_poller", "_prefix", "_sent", "output")

    def __init__(
        self,
        fd: int,
        output: Output,
        poller: Poller,
        on_data: Callable[[], object],
        peer: Peer,
        prefix: bytes | None,
    ) -> None:
        self.output = output
        self._fd = fd
        self._poller = poller
        self._on_data = on_data
        self._peer = peer
        self._prefix = prefix
        self._sent = 0
        self._resume()

    def _resume(self) -> None:
        if self._fd >= 0:
            self._poller.watch(self._fd, self._pump)

    def _pump(self) -> None:
        listening = self.output.pump(self._fd)
        while self._prefix and self._sent < self.output.size:
            frame, self._sent = self.output.frame(self._prefix, self._sent)
            listening &= self._peer.stream(frame, self._resume)
        if not listening:
            self._poller.forget(self._fd)
        self._on_data()

    def drain(self) -> None:
        """Take in all that has been written so far, even for a client that is behind."""
        if self._fd < 0:
            return
        size = self.output.size
        enough = size + _PIPE_BYTES
        while size < enough:
            self._pump()
            before, size = size, self.output.size
            if size == before:
                return

    def close(self) -> None:
        self._poller.forget(self._fd)
        os.close(self._fd)
        self._fd = -1
        self.output.finish()


class Writer:
    """A command's stdin. Writes never interleave."""

    def __init__(self, fd: int, *, terminal: bool) -> None:
        self._fd = fd
        self._terminal = terminal  # Then the reader owns the descriptor.
        self._turn = trio.StrictFIFOLock()
        self._line_open = False

    async def write(self, data: bytes, *, close: bool, deadline: float = math.inf) -> int:
        """How many bytes were accepted by the deadline. Closes only if that is all of them."""
        self._require_open()
        rest = memoryview(data)
        with trio.move_on_at(deadline):
            # Even a deadline of now gets one try.
            try:
                self._turn.acquire_nowait()
            except trio.WouldBlock:
                await self._turn.acquire()
            try:
                while rest:
                    rest = rest[await self._write_some(rest) :]
                if close:
                    await self._end_input()
            except Refusal:
                if len(rest) == len(data):
                    raise
            finally:
                self._turn.release()
        return len(data) - len(rest)

    async def _write_some(self, data: memoryview) -> int:
        while True:
            self._require_open()
            try:
                count = os.write(self._fd, data)
            except BlockingIOError:
                try:
                    await trio.lowlevel.wait_writable(self._fd)
                except trio.ClosedResourceError:
                    continue
            except OSError:
                raise Refusal("stdin_closed", "the process has closed its stdin") from None
            else:
                self._line_open = data[count - 1] not in b"\r\n"
                return count

    async def _end_input(self) -> None:
        if not self._terminal:
            self.close()
            return
        # A terminal cannot be half closed. The first end-of-file key only sends an open line.
        self._require_open()
        key = termios.tcgetattr(self._fd)[6][termios.VEOF]
        for _ in range(1 + self._line_open):
            await self._write_some(memoryview(key))
        self._line_open = False

    def _require_open(self) -> None:
        if self._fd < 0:
            raise Refusal("stdin_closed", "stdin is closed")

    def close(self) -> None:
        if self._fd >= 0:
            trio.lowlevel.notify_closing(self._fd)
            if not self._terminal:
                os.close(self._fd)
            self._fd = -1
