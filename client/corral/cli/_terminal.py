"""The user's terminal, while a command that has its own is relayed to it."""

import os
import termios
import threading
import tty
from contextlib import suppress
from typing import Any

MAX_ROWS, MAX_COLS = 500, 1000  # What the daemon takes.


class Terminal:
    """Does nothing where there is no terminal, or while another job is in front."""

    def __init__(self) -> None:
        self._descriptor = os.dup(0) if os.isatty(0) else 0  # Input may be closed early.
        self._lock = threading.Lock()
        self._saved: list[Any] | None = None
        self._released = False

    def size(self) -> dict[str, int]:
        for descriptor in (self._descriptor, 1, 2):
            with suppress(OSError):
                cols, rows = os.get_terminal_size(descriptor)
                if rows and cols:
                    return {"rows": min(rows, MAX_ROWS), "cols": min(cols, MAX_COLS)}
        return {}

    def make_raw(self) -> None:
        """Keys, Ctrl-C among them, then reach the command's terminal as they are."""
        with self._lock, suppress(termios.error):
            if self._saved is None and not self._released and self._is_in_front():
                self._saved = termios.tcgetattr(self._descriptor)
                tty.setraw(self._descriptor, termios.TCSANOW)

    def restore(self) -> None:
        with self._lock, suppress(termios.error):  # It may have hung up.
            saved, self._saved = self._saved, None
            if saved is not None and self._is_in_front():
                termios.tcsetattr(self._descriptor, termios.TCSANOW, saved)

    def release(self) -> None:
        """Restores it for good."""
        self._released = True
        self.restore()

    def _is_in_front(self) -> bool:
        try:
            return os.tcgetpgrp(self._descriptor) == os.getpgrp()
        except OSError:
            return True  # It is not the controlling terminal, so there are no jobs.
