"""`corral attach`: watch a process's terminal, or take it over."""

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

from .. import _dial, _wire
from .._link import Link
from ..errors import CorralError
from ._painter import Painter
from ._relay import ENDING
from ._report import Commands, running_daemon
from ._terminal import Terminal
from ._text import complain

DETACH = b"\x1d"  # Ctrl-]
INTERRUPT = b"\x03"
FRAME_SECONDS = 1 / 60


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "attach",
        help="watch or take over a process's terminal",
        description="Show a process's terminal. Typing takes it over, and Ctrl-] detaches.",
    )
    parser.add_argument("id", metavar="ID", type=int, help="as shown by `corral ps`")
    parser.add_argument("--watch", action="store_true", help="never send it a key")
    parser.set_defaults(main=attach)


def attach(options: Namespace) -> int:
    if (link := running_daemon()) is None:
        raise _dial.not_running()
    with link:
        picture = link.call("terminal.watch", process_id=options.id)
        if not (os.isatty(0) and os.isatty(1)):
            raise CorralError("not_a_terminal", "attach needs a terminal as its stdin and stdout")
        farewell = Attachment(link, options.id, picture, may_type=not options.watch).run()
    complain(farewell)
    return 0


class Attachment:
    """Keys, answers and signals all become jobs for the main thread."""

    def __init__(self, link: Link, id: int, picture: dict[str, Any], *, may_type: bool) -> None:
        self._link = link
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
                if (message := self._link.receive())[0] == _wire.RESPONSE:
                    self._jobs.put(partial(self._hear, *message[1:]))
                    if "lines" in (message[3] or ()):
                        time.sleep(FRAME_SECONDS)
        except CorralError as error:
            self._jobs.put(partial(_fail, error))

    def _ask(self, method: str, **params: object) -> None:
        self._asked[self._link.send(method, process_id=self._id, **params)] = method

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
            self._asked[self._link.send("hello")] = "hello"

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
