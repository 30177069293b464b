"""This process's standard streams, whatever they are and whoever else shares them."""

from __future__ import annotations

import _thread
import errno
import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ._terminal import Terminal

USUAL_PIPE = 64 << 10
FLOOD_PIPE = 1 << 20
FOREGROUND_POLL = 0.1


def write(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            _wait([], [descriptor])


def _wait(reading: list[int], writing: list[int]) -> None:
    """For a stream that another program has made non-blocking."""
    import select

    select.select(reading, writing, [])


class Input:
    """One write is in flight at a time, so a command that does not read slows its producer."""

    def __init__(self, tell: Callable[..., int], terminal: Terminal | None) -> None:
        self._tell = tell
        self._terminal = terminal
        self._sending = _thread.allocate_lock()
        self._request: int | None = None
        self._accepted = 0
        self._answered = _thread.allocate_lock()
        self._answered.acquire()

    def forward(self) -> None:
        while data := self._read():
            if len(data) == USUAL_PIPE:
                _grow_input_pipe()
            with self._sending:
                self._request = self._tell("process.write", data=data)
            self._answered.acquire()
            if self._accepted < len(data):
                # The command has closed its input. Closing ours tells the producer.
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                return
        self._tell("process.write", close_stdin=True)

    def note_answer(self, number: int, error: object, result: dict[str, int]) -> None:
        with self._sending:  # The answer may come before `forward` has noted the number.
            if number == self._request:
                self._accepted = 0 if error else result["accepted_bytes"]
                self._answered.release()

    def _read(self) -> bytes:
        while True:
            if self._terminal:
                self._terminal.make_raw()
            try:
                return os.read(0, FLOOD_PIPE)
            except BlockingIOError:
                _wait([0], [])
            except OSError as error:
                if error.errno != errno.EIO or not _has_job_control():
                    return b""  # Unreadable, as under nohup.
                time.sleep(FOREGROUND_POLL)  # No signal says that a running job is in front again.


def _has_job_control() -> bool:
    try:
        return os.tcgetpgrp(0) > 0
    except OSError:
        return False


def _grow_input_pipe() -> None:
    """Each read costs a round trip to the daemon, so a flood should come in large reads."""
    import fcntl

    try:
        if fcntl.fcntl(0, fcntl.F_GETPIPE_SZ) == USUAL_PIPE:
            fcntl.fcntl(0, fcntl.F_SETPIPE_SZ, FLOOD_PIPE)
    except OSError:
        return  # Not a pipe, or past the user's allowance.
