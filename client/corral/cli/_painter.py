"""Draws an emulated screen on the user's terminal, above a status line.

The command's own bytes never get here, so it cannot query that terminal or reach its clipboard.
"""

from typing import Any

from . import _streams

CSI = "\x1b["
CURSOR_VISIBLE = 25
KEY_MODES = {1, 2004}
MOUSE_MODES = {1000, 1002, 1003, 1006}


class Painter:
    def __init__(self) -> None:
        self._drawn: dict[int, str] = {}
        self._modes: set[int] = set()
        self._top = 0  # The first row in view, of a screen that is too tall.

    def open(self) -> None:
        _write(f"{CSI}?1049h{CSI}?7l")  # The alternate screen, with long lines cut off.

    def forget(self) -> None:
        self._drawn.clear()

    def paint(
        self, picture: dict[str, Any], rows: int, cols: int, status: str, *, in_control: bool
    ) -> None:
        row, column = picture["cursor"]
        self._top = max(min(self._top, row, picture["rows"] - rows), row - rows + 1, 0)
        lines = picture["lines"][self._top : self._top + rows]
        lines += [""] * (rows - len(lines)) + [f"{CSI}7m{status[:cols].ljust(cols)}"]
        parts = [f"{CSI}?{CURSOR_VISIBLE}l"]
        for number, line in enumerate(lines):
            if self._drawn.get(number) != line:
                self._drawn[number] = line
                parts.append(f"{CSI}{number + 1}H{CSI}2K{line}{CSI}m")
        # A click or a turn of the wheel must not take the terminal over.
        shared = KEY_MODES | MOUSE_MODES if in_control else KEY_MODES
        parts.append(self._switch_to(shared.intersection(picture["modes"])))
        parts.append(f"{CSI}{row - self._top + 1};{column + 1}H")
        if CURSOR_VISIBLE in picture["modes"]:
            parts.append(f"{CSI}?{CURSOR_VISIBLE}h")
        _write("".join(parts))

    def close(self, keep: list[str]) -> None:
        """Puts the terminal back as it was, and leaves the lines of `keep` on it."""
        restore = f"{self._switch_to(set())}{CSI}?7h{CSI}?{CURSOR_VISIBLE}h{CSI}?1049l"
        _write(restore + "".join(f"{line}{CSI}m\r\n" for line in keep))

    def _switch_to(self, modes: set[int]) -> str:
        old, self._modes = self._modes, modes
        off = [f"{CSI}?{mode}l" for mode in sorted(old - modes)]
        return "".join(off + [f"{CSI}?{mode}h" for mode in sorted(modes - old)])


def _write(text: str) -> None:
    _streams.write(1, text.encode())
