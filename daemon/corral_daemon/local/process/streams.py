"""The daemon's ends of a command's pipes, or of its terminal.

A pipe takes what fits, and can be closed to end the input. A terminal that edits lines does
neither: it silently drops the end of a long line, and cannot be half closed. So `Writer` keeps
track of the open line, and presses the end-of-file key both to hand a long line over in parts and
to end the input.
"""

import contextlib
import math
import os
import re
import termios
from collections.abc import Callable

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.peer import Peer
from corral_daemon.base.poller import Poller
from corral_native.output import Output

# The most that a pipe can hold. Whatever comes after that much is a background process's.
PIPE_BYTES = limits.MIB
# A terminal that edits lines silently drops all past the 4095th byte of one.
_LINE_BYTES = 4000
_MAY_END_A_LINE = re.compile(rb"[\0-\x08\n-\x1f\x7f]")


class Reader:
    """Moves one stream into its buffer as it arrives, and on to the client if asked."""

    __slots__ = ("_fd", "_peer", "_poller", "_prefix", "_sent", "on_data", "output", "size")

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
        self.size = 0  # The output's, for other threads.
        self._fd = fd
        self._poller = poller
        self.on_data = on_data
        self._peer = peer
        self._prefix = prefix
        self._sent = 0

    def listen(self) -> None:
        if self._fd >= 0:
            self._poller.watch(self._fd, self._pump)

    def _pump(self) -> None:
        listening = self.output.pump(self._fd)
        self.size = self.output.size
        while self._prefix and self._sent < self.output.size:
            frame, self._sent = self.output.frame(self._prefix, self._sent)
            listening &= self._peer.stream(frame, self.listen)
        if not listening:
            self._pause()
        self.on_data()

    def _pause(self) -> None:
        self._poller.forget(self._fd)

    def drain(self) -> None:
        """Take in all that has been written so far, even for a client that is behind."""
        if self._fd < 0:
            return
        size = self.output.size
        enough = size + PIPE_BYTES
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


class TerminalReader(Reader):
    """Its screen can hold it up too. It reads only while neither that nor the client is behind."""

    _held = _paused = False

    def listen(self) -> None:
        self._paused = False
        if not self._held:
            super().listen()

    def _pause(self) -> None:
        self._paused = True
        super()._pause()

    def hold(self) -> None:
        self._held = True
        super()._pause()

    def release(self) -> None:
        self._held = False
        if not self._paused:
            super().listen()


class Writer:
    """A command's stdin. Writes never interleave."""

    def __init__(self, fd: int, nursery: trio.Nursery, *, terminal: bool) -> None:
        self._fd = fd
        self._nursery = nursery
        self._terminal = terminal  # Then the reader owns the descriptor.
        self._turn = trio.StrictFIFOLock()
        self._line_open = False
        self._column = 0  # How much of the open line the terminal holds, at least.
        self._answers = b""

    async def write(self, data: bytes, *, close: bool, deadline: float = math.inf) -> int:
        """How many bytes were accepted by the deadline. Closes only if that is all of them."""
        self._require_open()
        rest = memoryview(data)
        with trio.move_on_at(deadline) as scope:
            # Even a deadline of now gets one try.
            try:
                self._turn.acquire_nowait()
            except trio.WouldBlock:
                await self._turn.acquire()
            try:
                while rest:
                    write = self._type if self._edits_lines() else self._write_some
                    rest = rest[await write(rest) :]
                    if self._column >= _LINE_BYTES:
                        await self._press_end_of_file()
                if close:
                    await self._end_input()
            except Refusal:
                if len(rest) == len(data):
                    raise
            finally:
                self._turn.release()
        if close and scope.cancelled_caught and not rest:
            # The count cannot say that only the end of input is missing, so it must follow.
            self._nursery.start_soon(self._close_in_turn)
        return len(data) - len(rest)

    def answer(self, data: bytes) -> None:
        """Sends a terminal's answers to queries, or drops them if the command takes none."""
        if self._fd >= 0 and len(self._answers) + len(data) <= limits.ANSWER_BYTES:
            if not self._answers:
                self._nursery.start_soon(self._send_answers)
            self._answers += data

    async def _send_answers(self) -> None:
        with contextlib.suppress(Refusal):
            while self._answers:
                count = await self.write(self._answers, close=False)
                self._answers = self._answers[count:]

    async def _close_in_turn(self) -> None:
        with contextlib.suppress(Refusal):
            await self.write(b"", close=True)

    def _edits_lines(self) -> bool:
        self._require_open()
        return self._terminal and bool(termios.tcgetattr(self._fd)[3] & termios.ICANON)

    async def _type(self, data: memoryview) -> int:
        """Writes no more than the open line has room for."""
        column = self._column
        count = await self._write_some(data[: max(_LINE_BYTES - column, 1)])
        *ended, last = _MAY_END_A_LINE.split(bytes(data[:count]))
        self._column = len(last) + (0 if ended else column)
        return count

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
                self._column = 0
                return count

    async def _end_input(self) -> None:
        if not self._terminal:
            self.close()
            return
        for _ in range(1 + self._line_open):  # A terminal cannot be half closed.
            await self._press_end_of_file()

    async def _press_end_of_file(self) -> None:
        """On an open line, the key only hands that line to the reader."""
        self._require_open()
        await self._write_some(memoryview(termios.tcgetattr(self._fd)[6][termios.VEOF]))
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
