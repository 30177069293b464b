"""`corral attach`: watch a process's terminal, or take it over.

It draws the daemon's emulated screen, and never relays the command's own bytes: with those, the
command could query the user's terminal or reach its clipboard.
"""

import os
import queue
import signal
import threading
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from .. import _wire
from .._dial import require_daemon
from .._display import complain
from .._wire import SimpleConnection
from ..errors import CorralError
from ._relay import ENDING, write_all
from ._terminal import Terminal

DETACH = b"\x1d"  # Ctrl-]
INTERRUPT = b"\x03"
FRAME_SECONDS = 1 / 60

CSI = "\x1b["
CURSOR_VISIBLE = 25
KEY_MODES = {1, 2004}
MOUSE_MODES = {1000, 1002, 1003, 1006}


def main(options: Namespace) -> int:
    with require_daemon() as daemon:
        picture = daemon.call("terminal.watch", process_id=options.id)
        if not (os.isatty(0) and os.isatty(1)):
            raise CorralError("not_a_terminal", "attach needs a terminal as its stdin and stdout")
        farewell = Attachment(daemon, options.id, picture, may_type=not options.watch).run()
    complain(farewell)
    return 0


class Attachment:
    """Keys, answers and signals all become jobs for the main thread."""

    def __init__(
        self, daemon: SimpleConnection, id: int, picture: dict[str, Any], *, may_type: bool
    ) -> None:
        self._daemon = daemon
        self._id = id
        self._picture = picture
        self._may_type = may_type
        self._terminal = Terminal()
        self._painter = Painter()
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._asked: dict[int, str] = {}
        self._in_control = False
        self._state = "watching; type to take over" if may_type else "watching"
        self._farewell = ""

    def run(self) -> str:
        for number in ENDING:
            signal.signal(number, lambda *_: self._jobs.put(self._leave))
        signal.signal(signal.SIGWINCH, lambda *_: self._jobs.put(self._fit))
        self._terminal.make_raw()
        try:
            self._painter.open()
            for source in (self._read_keys, self._read_answers):
                threading.Thread(target=source, daemon=True).start()
            self._show(self._picture)
            while not self._farewell:
                self._jobs.get()()
        finally:
            with suppress(OSError):  # The terminal may have hung up.
                ended = self._picture["exit_code"] is not None
                self._painter.close(self._picture["lines"] if ended else [])
            self._terminal.release()
        return self._farewell

    def _read_keys(self) -> None:
        with suppress(OSError):
            while keys := os.read(0, 65_536):
                self._jobs.put(partial(self._press, keys))
        self._jobs.put(self._leave)

    def _read_answers(self) -> None:
        try:
            while True:
                message = self._daemon.receive()
                if message[0] == _wire.RESPONSE:
                    self._jobs.put(partial(self._hear, *message[1:]))
                    if "lines" in (message[3] or ()):
                        time.sleep(FRAME_SECONDS)
        except CorralError as error:
            self._jobs.put(partial(_fail, error))

    def _ask(self, method: str, **params: object) -> None:
        self._asked[self._daemon.send(method, process_id=self._id, **params)] = method

    def _hear(self, number: int, error: dict[str, str] | None, result: Any) -> None:
        method = self._asked.pop(number)
        if method == "hello":
            self._leave()
        elif error is None:
            if method == "terminal.watch":
                self._show(result)
        elif error["code"] == "taken_over":
            self._in_control, self._state = False, "watching; someone else has taken over"
            self._paint()
        elif error["code"] == "unknown_process":  # Its owner has read the exit already.
            self._farewell = f"process {self._id} has ended"
        elif error["code"] not in ("not_taken", "stdin_closed"):
            raise _wire.error_from(error)

    def _show(self, picture: dict[str, Any]) -> None:
        self._picture = picture
        self._paint()
        if picture["exit_code"] is None:
            self._ask("terminal.watch", seen=picture["version"])
        else:
            self._farewell = f"process {self._id} exited with code {picture['exit_code']}"

    def _press(self, keys: bytes) -> None:
        keys, detach, _ = keys.partition(DETACH)
        if not self._may_type:
            if detach or INTERRUPT in keys:
                self._leave()
            return
        if keys:
            if not self._in_control:
                self._in_control, self._state = True, "you have taken over"
                self._ask("terminal.take")
                self._fit()
            self._ask("terminal.type", data=keys)
        if detach:  # Not at once: the daemon must first get to the keys before it.
            self._asked[self._daemon.send("hello")] = "hello"

    def _fit(self) -> None:
        if self._in_control:
            rows, cols = self._room()
            self._ask("terminal.resize", rows=rows, cols=cols)
        self._painter.forget()
        self._paint()

    def _room(self) -> tuple[int, int]:
        """All but the status line."""
        size = self._terminal.size()
        return max(size.get("rows", 24) - 1, 1), size.get("cols", 80)

    def _paint(self) -> None:
        status = f"corral {self._id}: {self._state}. Ctrl-] detaches"
        self._painter.paint(self._picture, *self._room(), status, in_control=self._in_control)

    def _leave(self) -> None:
        self._farewell = f"detached from process {self._id}"


def _fail(error: CorralError) -> None:
    raise error


class Painter:
    """Draws a screen on the user's terminal, above a status line."""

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
    write_all(1, text.encode())
