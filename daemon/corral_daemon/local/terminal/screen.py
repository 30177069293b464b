"""What a terminal shows. No I/O: bytes in, answers and rows out."""

import re
import time
from typing import NamedTuple

from corral_daemon.base.errors import Refusal
from corral_daemon.executor.process import SHARED_MODES
from corral_daemon.local.terminal import ghostty
from corral_daemon.local.terminal.fallback import CursorTracker

_SLICE_SECONDS = 0.0003
# The emulator cannot be interrupted, and eight bytes can ask it to repeat a character 65,535
# times. So it is fed in pieces, each with at most one sequence that is not known to be cheap.
_PIECE = re.compile(rb"\x1b?(?:[^\x1b]+|\x1b\[[0-9;]*[mHKA-DG])*")
_PIECE_BYTES = 1024
_CONTROL = re.compile(r"[\0-\x1f\x7f-\x9f]")
_STYLE_OR_CONTROL = re.compile(rf"(\x1b\[[0-9;:]*m)|{_CONTROL.pattern}")


class Snapshot(NamedTuple):
    rows: int
    cols: int
    cursor: tuple[int, int]  # Its row and column, from 0.
    lines: list[str]  # Up to the last that has text.

    @property
    def text(self) -> str:
        return "\n".join(self.lines)


def require_emulator() -> None:
    """For whoever will want the screen, and must be refused before a command starts."""
    ghostty.library()


class Screen:
    """With no emulator it still answers queries, but `plain` and `styled` raise a Refusal."""

    def __init__(self, rows: int, cols: int) -> None:
        self._emulator: ghostty.Emulator | CursorTracker
        try:
            self._emulator = ghostty.Emulator(rows, cols)
        except Refusal as no_screen:
            self._emulator = CursorTracker(rows, cols, no_screen)
        self._size = rows, cols

    def feed(self, data: bytes) -> tuple[int, bytes]:
        """Works for one slice of time. Returns how much it used, and the answers to queries."""
        until = time.perf_counter() + _SLICE_SECONDS
        used, answers = 0, []
        while piece := _PIECE.match(data, used, used + _PIECE_BYTES):
            answers += self._emulator.feed(piece[0])
            used = piece.end()
            if used == len(data) or time.perf_counter() > until:
                break
        return used, b"".join(answers)

    def resize(self, rows: int, cols: int) -> None:
        if (rows, cols) != self._size:
            self._size = rows, cols
            self._emulator.resize(rows, cols)

    @property
    def alternate(self) -> bool:
        """Whether a full-screen program has it."""
        return self._emulator.alternate

    @property
    def modes(self) -> list[int]:
        return list(filter(self._emulator.mode, SHARED_MODES))

    def plain(self) -> Snapshot:
        row, column = self._emulator.cursor
        written = [_CONTROL.sub(" ", line) for line in self._emulator.dump(styled=False)]
        lines = [line.rstrip(" ") for line in written]
        if row < len(lines) and len(lines[row]) < column:
            lines[row] = written[row][:column]  # A prompt keeps the space that ends it.
        while lines and not lines[-1]:
            lines.pop()
        return Snapshot(*self._emulator.size, (row, column), lines)

    def styled(self) -> Snapshot:
        """Lines that set colours and attributes, and can do nothing else to a terminal."""
        lines = [
            _STYLE_OR_CONTROL.sub(lambda found: found[1] or " ", line.removesuffix("\r"))
            for line in self._emulator.dump(styled=True)
        ]
        return Snapshot(*self._emulator.size, self._emulator.cursor, lines)
