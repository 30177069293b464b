"""Joins this process's streams and signals to a command in the daemon.

The standard streams are shared with other programs, so they cannot be made non-blocking. Output,
input and signals therefore each have a thread, and none holds up another.
"""

import _thread
import errno
import os
import time

from .. import _wire
from .._wire import SimpleConnection
from ..errors import CorralError

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable
    from typing import Any

    from ._terminal import Terminal
else:
    import _signal as signal  # `signal` would bring enum, and slow every `corral run`.

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
BROKEN_PIPE = 128 + signal.SIGPIPE
STUCK_SECONDS = 1.0
DESCRIPTORS = {"stdout": 1, "stderr": 2}
USUAL_PIPE = 64 << 10
FLOOD_PIPE = 1 << 20
FOREGROUND_POLL = 0.1


def die_on_ctrl_c() -> None:
    """As any other command does, with no traceback."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


class Relay:
    def __init__(
        self,
        daemon: SimpleConnection,
        session: str,
        tty: bool,
        *,
        may_ask: bool = False,
        closes: bool = True,
    ) -> None:
        self._handled = "approval.request" if may_ask else None
        self._closes = closes
        self._daemon = daemon
        self._session = session
        self._terminal: Terminal | None = None
        if tty:
            from . import _terminal

            self._terminal = _terminal.Terminal()
        self._process_id: int | None = None
        self.end: dict[str, Any] | None = None
        self._output_error: OSError | None = None
        self._writing_since: float | None = None
        self._input = _Input(self._tell, self._terminal)

    def run(self, command: dict[str, object]) -> int:
        """Returns the exit status, and unless the session lasts, only once nothing is left."""
        if self._terminal:
            relayed = os.isatty(0) and os.isatty(1)  # Else nobody here would answer its queries.
            command = {**command, "tty": True, "relayed": relayed, **self._terminal.size()}
        try:
            start = self._daemon.send(
                "process.start", session=self._session, stdin=True, stream=True, **command
            )
            # A failed launch has an end event too, but only the answer says how it failed.
            answer = self._await_answer(start)
            if answer[2] is None and self.end is None:
                self._attach(answer[3]["process_id"])
                while self.end is None and self._output_error is None:
                    self._handle(self._daemon.receive(self._handled))
            if self._closes:
                self._close_session()
        finally:
            if self._terminal:
                self._terminal.release()
        if answer[2] is not None:
            raise _wire.error_from(answer[2])
        if isinstance(self._output_error, BrokenPipeError):
            return BROKEN_PIPE
        if self._output_error:
            raise CorralError("io", f"cannot write the output: {self._output_error.strerror}")
        assert self.end is not None
        if self.end["error"]:
            raise CorralError("internal", self.end["error"])
        status: int = self.end["exit_code"]
        return status

    def listen(self) -> "Callable[[], bytes]":
        """The command does not get the next input. After a Ctrl-C, that is nothing."""
        if self._process_id is None:
            return lambda: os.read(0, USUAL_PIPE)
        return self._input.divert()

    def _close_session(self) -> None:
        try:
            self._await_answer(self._daemon.send("session.close", session=self._session))
        except CorralError as error:
            if error.code != "disconnected":  # A daemon that stops closes the session itself.
                raise

    def _await_answer(self, number: int) -> "list[Any]":
        while True:
            message = self._daemon.receive(self._handled)
            if message[:2] == [_wire.RESPONSE, number]:
                return message
            self._handle(message)

    def _handle(self, message: "list[Any]") -> None:
        if message[0] == _wire.RESPONSE:
            self._input.note_answer(*message[1:])
        elif message[0] == _wire.REQUEST:
            from ._asking import decide

            self._daemon.answer(message[1], decide(message[3][0], self.listen))
        elif message[1] == "event":
            self._note_event(message[2][0])

    def _note_event(self, event: "dict[str, Any]") -> None:
        if event["type"] == "exec.output":
            self._attach(event["process_id"])
            self._write(DESCRIPTORS[event["stream"]], event["data"])
        elif event["type"] == "exec.end":
            self.end = event

    def _write(self, descriptor: int, data: bytes) -> None:
        if self._output_error is None:
            self._writing_since = time.monotonic()
            try:
                write_all(descriptor, data)
            except OSError as error:
                self._output_error = error
            self._writing_since = None

    def _attach(self, process_id: int) -> None:
        """Until now a signal ends this process, and with it the session."""
        if self._process_id is not None:
            return
        self._process_id = process_id
        numbers = [*ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP]
        # What our parent ignores (nohup, a script's `&`) the command would have ignored too.
        taken = {number for number in numbers if signal.getsignal(number) != signal.SIG_IGN}
        if self._terminal:
            taken |= {signal.SIGWINCH, signal.SIGCONT}
        # With SIGTTIN blocked, reading the terminal from the background fails and does not stop us.
        signal.pthread_sigmask(signal.SIG_BLOCK, {*taken, signal.SIGTTIN})
        if self._terminal:
            self._follow_terminal(self._terminal)
        _in_thread(lambda: self._forward_signals(taken))
        _in_thread(self._input.forward)

    def _tell(self, method: str, **params: object) -> int:
        return self._daemon.send(
            method, session=self._session, process_id=self._process_id, **params
        )

    def _forward_signals(self, taken: "set[signal.Signals]") -> None:
        while True:
            number = signal.sigwait(taken)
            if number == signal.SIGTSTP:
                self._suspend()
            elif self._terminal and number in (signal.SIGWINCH, signal.SIGCONT):
                self._follow_terminal(self._terminal)
            else:
                self._tell("process.signal", signal=number)
                if number in ENDING:
                    self._input.hand_over(b"")
                    _thread.start_new_thread(self._exit_if_stuck, (number,))

    def _follow_terminal(self, terminal: "Terminal") -> None:
        terminal.make_raw()
        if size := terminal.size():
            self._tell("process.resize", **size)

    def _suspend(self) -> None:
        # The command leads its own session, where the kernel would discard SIGTSTP.
        self._tell("process.signal", signal=signal.SIGSTOP)
        if self._terminal:
            self._terminal.restore()
        signal.raise_signal(signal.SIGTSTP)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTSTP])  # We stop here.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTSTP])
        self._tell("process.signal", signal=signal.SIGCONT)
        if self._terminal:
            self._follow_terminal(self._terminal)

    def _exit_if_stuck(self, number: int) -> None:
        """The command's exit is reported after its output, so never while nobody reads that."""
        time.sleep(STUCK_SECONDS)
        since = self._writing_since
        time.sleep(STUCK_SECONDS)
        if since is not None and since == self._writing_since:
            if self._terminal:
                self._terminal.release()
            os._exit(128 + number)


def _in_thread(function: "Callable[[], None]") -> None:
    def run() -> None:
        try:
            function()
        except CorralError:
            return  # The connection is lost, which the main thread reports.

    _thread.start_new_thread(run, ())


def write_all(descriptor: int, data: bytes) -> None:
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


class _Input:
    """One write is in flight at a time, so a command that does not read slows its producer."""

    def __init__(self, tell: "Callable[..., int]", terminal: "Terminal | None") -> None:
        self._tell = tell
        self._terminal = terminal
        self._sending = _thread.allocate_lock()
        self._request: int | None = None
        self._accepted = 0
        self._answered = _thread.allocate_lock()
        self._answered.acquire()
        self._askers: list[Callable[[bytes], None]] = []
        self._has_ended = False

    def divert(self) -> "Callable[[], bytes]":
        """Claims the next input. The thread that forwards it may be in a read already."""
        from queue import SimpleQueue

        typed: SimpleQueue[bytes] = SimpleQueue()
        self._askers.append(typed.put)
        if self._has_ended:
            self.hand_over(b"")
        return typed.get

    def hand_over(self, data: bytes) -> bool:
        try:
            self._askers.pop()(data)
        except IndexError:
            return False
        return True

    def forward(self) -> None:
        try:
            self._forward()
        finally:
            self._has_ended = True
            self.hand_over(b"")

    def _forward(self) -> None:
        while data := self._read():
            if self.hand_over(data):
                continue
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
