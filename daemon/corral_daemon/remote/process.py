"""The near side's copy of a command that runs on the far side.

Much of `Running` cannot wait for an answer: its status, its output and its screen are simply read.
So the far side sends all output as it comes, and a `State` at the exit, at the end, and before each
answer about the command. The buffers here are the same as a local command's.
"""

import contextlib
import math
import secrets
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import trio

from corral_daemon.base.errors import Refusal
from corral_daemon.executor.process import (
    STREAMS,
    ExecPlan,
    Finished,
    Observer,
    ProcessStatus,
    WaitCondition,
    WaitedUntil,
)
from corral_daemon.remote.forms import CALLS, Snapshot, Started, State
from corral_daemon.remote.link import Lease
from corral_native.output import RING_BYTES, Output

OpenSpill = Callable[[], tuple[int, str] | None]

_KILLED = 128 + signal.SIGKILL
_CUT_OFF = 255  # As ssh exits.
_PART_BYTES = RING_BYTES // 4


def _open_output(plan: ExecPlan, lease: Lease, open_spill: OpenSpill, far_folder: str) -> Output:
    def open_on_both_sides() -> tuple[int, str] | None:
        """A model is told where the whole output is, and reads it with a command on that side."""
        spill = open_spill()
        if spill is None or not plan.for_model:
            return spill
        name = f"output-{secrets.token_hex(4)}.log"
        lease.link.tell(CALLS["Far.save_output"], 0, lease.handle, name)
        return spill[0], f"{far_folder}/{name}"

    return Output(clean=plan.for_model, open_spill=open_on_both_sides)


class RemoteProcess:
    """Implements `Running`. It is made before the start, as output may precede that answer."""

    def __init__(
        self,
        plan: ExecPlan,
        lease: Lease,
        observer: Observer | None,
        streams: int,
        open_spill: OpenSpill,
        far_folder: str,
    ) -> None:
        self.exit_code: int | None = None
        self.exited = trio.Event()
        self.gone = trio.Event()
        self.sandbox: Mapping[str, Any] = {}
        self.outputs = [_open_output(plan, lease, open_spill, far_folder) for _ in range(streams)]
        self.stdin = _Input(lease) if plan.stdin or plan.tty else None
        self.terminal = _Terminal(lease) if plan.tty else None
        self.lease = lease
        self._link = link = lease.link
        self._observer = observer
        self._id = observer.id if observer else 0
        self._began = time.monotonic()
        self._status = ProcessStatus(None, 0.0, gone=False)
        self._has_started = False
        self._is_cut_off = False
        self._notice: str | None = None
        self._activity = trio.lowlevel.ParkingLot()
        self._prefixes: Sequence[bytes] = ()
        if plan.stream:
            self._prefixes = [link.peer.output_prefix(plan.call_id, self._id, s) for s in STREAMS]
        link.mirrors[lease.handle] = self
        if observer:
            link.observers[lease.handle] = observer

    def begin(self, started: Started) -> Finished | None:
        self.sandbox, self._has_started = started.sandbox, True
        if started.finished and not self.gone.is_set():
            status, streams = started.finished
            for index, data in zip(range(len(self.outputs)), streams, strict=False):
                self._add_output(index, data)
            self.take_state(State(status))
            return Finished(status, self.outputs, self.sandbox)
        if self._is_cut_off:  # Between the answer and now.
            self.cut_off(self._notice)
        return None

    # What the link hears: see `Mirror`.

    def take_output(self, index: int, offset: int, data: bytes) -> None:
        if not 0 <= index < len(self.outputs) or offset != self.outputs[index].size:
            raise ValueError("output is out of order")
        self._add_output(index, data)

    def _add_output(self, index: int, data: bytes) -> None:
        output = self.outputs[index]
        # The client is sent each part before the next can push it out of the buffer.
        for start in range(0, len(data), _PART_BYTES):
            sent = output.size
            output.feed(data[start : start + _PART_BYTES])
            if self._prefixes:
                self._link.stream(output.frame(self._prefixes[index], sent)[0])
        self._activity.unpark_all()

    def take_state(self, state: State) -> None:
        status, observer, had_exited = state.status, self._observer, self.exit_code is not None
        if had_exited and status.exit_code != self.exit_code:
            raise ValueError("a command's exit code has changed")
        self._status, self.exit_code = status, status.exit_code
        if self.terminal:
            self.terminal.show(state)
        if status.gone:
            for output in self.outputs:
                output.finish()
            self._link.forget(self.lease.handle, linger=True)
            self._observer = None  # It refers to this, and the cycle would keep files open.
            self.gone.set()
        if status.exit_code is not None and not had_exited:
            if observer:
                observer.exited(status)
            self.exited.set()
        elif status.gone and observer:
            observer.background_ended(status)
        self._activity.unpark_all()

    def cut_off(self, notice: str | None) -> None:
        """With no `notice`, this side has closed the link."""
        self._is_cut_off, self._notice = True, notice
        if not self._has_started:
            return
        status = self.status._replace(gone=True)
        if status.exit_code is None:
            status = status._replace(
                exit_code=_CUT_OFF if notice else _KILLED, cut_off=bool(notice)
            )
        if notice and self._observer:
            self._observer.noticed(notice)
        self.take_state(State(status))

    # `Running`

    @property
    def status(self) -> ProcessStatus:
        if self.exit_code is not None:
            return self._status
        return self._status._replace(wall_time=time.monotonic() - self._began)

    def require_terminal(self) -> "_Terminal":
        if self.terminal is None:
            raise Refusal("not_a_terminal", f"process {self._id} was started without tty")
        return self.terminal

    def signal(self, number: int) -> None:
        self._link.tell(CALLS["Running.signal"], self.lease.handle, number)

    def collect_denials(self) -> None:
        """For those that `collect_changes` has not brought."""
        self._link.tell(CALLS["Running.collect_denials"], self.lease.handle)

    async def collect_changes(self) -> None:
        await self._call_unless_lost("Running.collect_changes")

    async def kill(self) -> None:
        if not self.gone.is_set():
            with trio.CancelScope(shield=True):
                await self._call_unless_lost("Running.kill")
                if not self.gone.is_set():
                    self._link.reject("a command that it killed has not gone")
                    await self.gone.wait()

    async def changed(self) -> None:
        await self._activity.park()

    async def wait_for(
        self, condition: WaitCondition, stream: int, offset: int, deadline: float
    ) -> WaitedUntil:
        arguments = condition, stream, offset, deadline
        reason: WaitedUntil | None = await self._call_unless_lost("Running.wait_for", *arguments)
        return reason or "exit"

    async def next_picture(self, seen: int | None) -> dict[str, Any]:
        self.require_terminal()
        picture: dict[str, Any] = await _call(self.lease, "Running.next_picture", seen)
        return picture

    async def _call_unless_lost(self, name: str, *arguments: Any) -> Any:
        """The loss of the link is the command's end, which its status and notice explain."""
        try:
            return await _call(self.lease, name, *arguments)
        except Refusal:
            if not self._link.is_up:
                await self.gone.wait()
            elif name != "Running.kill":
                raise
            return None


async def _call(lease: Lease, name: str, *arguments: Any) -> Any:
    return await lease.link.call(CALLS[name], lease.handle, arguments)


class _Input:
    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._turn = trio.StrictFIFOLock()  # The far side starts calls in no particular order.

    async def write(self, data: bytes, *, close: bool, deadline: float = math.inf) -> int:
        try:
            self._turn.acquire_nowait()  # Even a deadline of now gets one try.
        except trio.WouldBlock:
            with trio.move_on_at(deadline) as scope:
                await self._turn.acquire()
            if scope.cancelled_caught:
                return 0
        try:
            accepted: int = await _call(self._lease, "Input.write", data, close, deadline)
        finally:
            self._turn.release()
        if not 0 <= accepted <= len(data):
            raise self._lease.link.reject("it accepted more input than was sent")
        return accepted

    def close(self) -> None:
        self._lease.link.tell(CALLS["Input.close"], self._lease.handle)


class _Terminal:
    """Implements `Terminal`, and its `Screen` too. Who holds it is known only on this side."""

    def __init__(self, lease: Lease) -> None:
        self.holder: object = None
        self.alternate = False
        self._lease = lease
        self._snapshot: Snapshot | None = None
        self._handed_back = trio.lowlevel.ParkingLot()

    @property
    def screen(self) -> "_Terminal":
        return self

    def show(self, state: State) -> None:
        self.alternate = state.alternate
        self._snapshot = state.screen or self._snapshot

    def plain(self) -> Snapshot:
        if self._snapshot is None:
            raise Refusal("no_screen", "the remote environment has sent no picture of this screen")
        return self._snapshot

    async def settle(self) -> None:
        try:
            await _call(self._lease, "Terminal.settle")
        except Refusal:
            if self._lease.link.is_up or self._snapshot is None:
                raise

    def resize(self, rows: int, cols: int, by: object = None) -> None:
        self._tell("Far.resize_terminal", rows, cols, by is not None and by is self.holder)

    @contextlib.contextmanager
    def taken_over(self, by: object) -> Iterator[None]:
        if self.holder is not None:
            raise Refusal("taken_over", "someone else has taken over this terminal")
        self.holder = by
        self._tell("Far.hold_terminal", True)
        try:
            yield
        finally:
            self.holder = None
            self._tell("Far.hold_terminal", False)
            self._handed_back.unpark_all()

    async def wait_until_free(self, deadline: float) -> bool:
        while self.holder is not None and trio.current_time() < deadline:
            with trio.move_on_at(deadline):
                await self._handed_back.park()
        return self.holder is None

    def _tell(self, name: str, *arguments: Any) -> None:
        self._lease.link.tell(CALLS[name], 0, self._lease.handle, *arguments)


class ServiceStdout(trio.abc.ReceiveStream):
    def __init__(self, lease: Lease) -> None:
        self._lease = lease

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        arguments = self._lease.handle, max_bytes
        data: bytes = await self._lease.link.call(CALLS["Far.receive_stdout"], 0, arguments)
        return data

    async def aclose(self) -> None:
        """The far side closes its end when the service is released."""
        await trio.lowlevel.checkpoint()
