"""A process's terminal: keeps the screen up with the output, and knows who has the keyboard.

A command decides what emulating its output costs, and the daemon has one thread. So the screen is
fed in short slices, and while it is behind nothing more is read: a flood slows only itself.
"""

import termios
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.local.terminal.screen import Screen
from corral_native.output import Output

_READ_BYTES = 16 * limits.KIB
_SETTLE_SECONDS = 1.0


def is_expensive(cpu_seconds: float) -> bool:
    return cpu_seconds > 0.002


async def give_way(cpu_seconds: float) -> None:
    """Call it after a slice of work. Expensive slices get a tenth of the daemon's time."""
    await trio.sleep(cpu_seconds * 9 if is_expensive(cpu_seconds) else 0)


class OutputReader(Protocol):
    output: Output
    on_data: Callable[[], object]

    def hold(self) -> None: ...

    def release(self) -> None: ...


class InputWriter(Protocol):
    def answer(self, data: bytes) -> None: ...


class Terminal:
    def __init__(
        self,
        fd: int,
        screen: Screen,
        reader: OutputReader,
        answer_to: InputWriter | None,
        nursery: trio.Nursery,
    ) -> None:
        self.screen = screen
        self.version = 0  # Rises whenever the screen may have changed.
        self.holder: object = None  # Whoever has taken it over.
        self._fd = fd
        self._reader = reader
        self._output = reader.output
        self._answer_to = answer_to
        self._nursery = nursery
        self._on_change = reader.on_data
        self._shown = 0  # How much of the output the screen has had.
        self._following: trio.CancelScope | None = None
        self._own_size = 0, 0  # What it goes back to after a takeover.
        self._handed_back = trio.lowlevel.ParkingLot()
        reader.on_data = self._on_data

    @property
    def is_behind(self) -> bool:
        return self._following is not None

    def resize(self, rows: int, cols: int, by: object = None) -> None:
        """During a takeover, anyone else's size takes effect only afterwards."""
        if by is not self.holder:
            self._own_size = rows, cols
        elif self._fd >= 0:
            termios.tcsetwinsize(self._fd, (rows, cols))
            self._advance()

    async def settle(self) -> None:
        """Brings the screen up to what has been read, unless that would take very long."""
        size, deadline = self._output.size, time.monotonic() + _SETTLE_SECONDS
        while self._shown < size and time.monotonic() < deadline:
            await give_way(self._advance())

    @contextmanager
    def taken_over(self, by: object) -> Iterator[None]:
        if self.holder is not None:
            raise Refusal("taken_over", "someone else has taken over this terminal")
        self.holder = by
        if self._fd >= 0:
            self._own_size = termios.tcgetwinsize(self._fd)
        try:
            yield
        finally:
            self.holder = None
            self.resize(*self._own_size)
            self._handed_back.unpark_all()

    async def wait_until_free(self, deadline: float) -> bool:
        while self.holder is not None and trio.current_time() < deadline:
            with trio.move_on_at(deadline):
                await self._handed_back.park()
        return self.holder is None

    def close(self) -> None:
        """What the screen still lacks is left until someone looks at it."""
        self._fd = -1
        self._reader.on_data = self._on_change  # No cycle then keeps the buffers.
        if self._following:
            self._following.cancel()

    def _on_data(self) -> None:
        if self._following:
            self._on_change()
            return
        spent = self._advance()
        if self._shown < self._output.size or is_expensive(spent):
            self._reader.hold()
            self._following = trio.CancelScope()
            self._nursery.start_soon(self._follow, self._following, spent)

    async def _follow(self, scope: trio.CancelScope, spent: float) -> None:
        with scope:
            await give_way(spent)
            while self._shown < self._output.size:
                await give_way(self._advance())
            self._following = None
            self._reader.release()

    def _advance(self) -> float:
        """One slice of work. Returns the processor time that it took."""
        began = time.thread_time()
        if self._fd >= 0:
            rows, cols = termios.tcgetwinsize(self._fd)  # The command can set it too.
            if rows and cols:
                self.screen.resize(min(rows, limits.SCREEN_ROWS), min(cols, limits.SCREEN_COLS))
        offset, data = self._output.read(self._shown, _READ_BYTES)
        used, answers = self.screen.feed(data)
        self._shown = offset + used
        if answers and self._answer_to:
            self._answer_to.answer(answers)
        self.version += 1
        self._on_change()
        return time.thread_time() - began
