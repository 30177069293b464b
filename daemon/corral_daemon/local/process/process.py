"""A launched command and all its descendants, up to the moment when the last has gone.

A command ends twice: it exits, and later the last process that it left behind does. Its keeper
reports both, but the command can kill the keeper, or trace it and speak for it. So any message
that the state does not allow counts as the keeper's loss, and the cell's reaper then ends the
tree. `_TRANSITIONS` has every case.
"""

import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.peer import Peer
from corral_daemon.base.poller import Poller
from corral_daemon.executor.process import (
    STREAMS,
    ExecPlan,
    Finished,
    ProcessStatus,
    WaitCondition,
    WaitedUntil,
)
from corral_daemon.local.denials.collector import DenialCollector
from corral_daemon.local.process.launch import Launched
from corral_daemon.local.process.meter import Meter
from corral_daemon.local.process.streams import PIPE_BYTES, Reader, TerminalReader, Writer
from corral_daemon.local.process.watchdog import Watchdog
from corral_daemon.local.resources.tree import pid_of
from corral_daemon.local.sandbox.view import Keeper
from corral_daemon.local.terminal.screen import Screen
from corral_daemon.local.terminal.terminal import Terminal, give_way
from corral_daemon.local.terminal.waiting import Condition
from corral_daemon.local.workspace.checkpoints.tracker import Call
from corral_native.cell import Message, Type
from corral_native.output import Output

_TIMED_OUT = 124
_KILLED = 128 + signal.SIGKILL


@dataclass(frozen=True, slots=True)
class ProcessServices:
    """What the processes of one runtime have in common."""

    peer: Peer
    poller: Poller
    nursery: trio.Nursery
    open_spill: Callable[[], tuple[int, str] | None]
    watchdog: Watchdog


class _State(Enum):
    RUNNING = auto()
    STOPPING = auto()  # Corral is ending it, and reports the exit only once the tree is gone.
    BACKGROUND = auto()  # It has exited, and descendants live on.
    DESTROYING = auto()  # The keeper is being killed, and is no longer listened to.
    GONE = auto()


_ENDED = (_State.DESTROYING, _State.GONE)


class _Event(Enum):
    EXITED_LAST = auto()  # The command exited, and left nothing behind.
    EXITED_FIRST = auto()  # It exited before its descendants.
    EMPTY = auto()  # The last of those has gone.
    KEEPER_LOST = auto()


class _Do(Enum):
    FINISH = auto()  # To GONE.
    REPORT_EXIT = auto()  # To BACKGROUND.
    DESTROY = auto()  # To DESTROYING, and then GONE.
    WAIT = auto()


# fmt: off
_TRANSITIONS = {
    #                   EXITED_LAST  EXITED_FIRST     EMPTY        KEEPER_LOST
    _State.RUNNING:    (_Do.FINISH,  _Do.REPORT_EXIT, _Do.DESTROY, _Do.DESTROY),
    _State.STOPPING:   (_Do.FINISH,  _Do.WAIT,        _Do.FINISH,  _Do.DESTROY),
    _State.BACKGROUND: (_Do.DESTROY, _Do.DESTROY,     _Do.FINISH,  _Do.DESTROY),
    _State.DESTROYING: (_Do.WAIT,    _Do.WAIT,        _Do.WAIT,    _Do.WAIT),
    _State.GONE:       (_Do.WAIT,    _Do.WAIT,        _Do.WAIT,    _Do.WAIT),
}
# fmt: on
_COLUMN = {event: column for column, event in enumerate(_Event)}


def _decode(message: Message | None) -> tuple[_Event, int]:
    """With the exit code that the command gets if this is the end of it."""
    if message and message.type == Type.EXITED:
        code, empty = message.values[:2]
        return (_Event.EXITED_LAST if empty else _Event.EXITED_FIRST), code & 0xFF
    if message and message.type == Type.EMPTY:
        return _Event.EMPTY, _KILLED
    return _Event.KEEPER_LOST, _KILLED


def finish_at_once(
    launched: Launched, began: float, denials: DenialCollector, services: ProcessServices
) -> Finished | None:
    """None unless the whole tree was gone by the keeper's first message."""
    keeper, fds, _, message, _ = launched
    event, code = _decode(message)
    if message is None or event is not _Event.EXITED_LAST:
        return None
    outputs = []
    for fd in fds:
        output = Output(clean=len(fds) == 1, open_spill=services.open_spill)  # One is a model's.
        # Another command may have been handed the pipe, so its end may never come.
        size = 0
        while output.pump(fd) and size < output.size < PIPE_BYTES:
            size = output.size
        os.close(fd)
        output.finish()
        outputs.append(output)

    meter = Meter(keeper, began)
    meter.hear(message.values)
    meter.settle(code, outputs)
    denials.hear_keeper(keeper, code, outputs)
    keeper.release(reusable=not meter.met)
    denials.close_proxy()
    wall_time = time.monotonic() - began
    denials.explain_exit(keeper, code, outputs)
    status = ProcessStatus(code, wall_time, True, meter.usage(), _created(keeper))
    denials.observer.exited(status)
    return Finished(status, outputs, keeper.view.enforced)


def _created(keeper: Keeper) -> list[str]:
    absent = keeper.view.paths.absent
    return [path for path in absent if os.access(path, os.F_OK, follow_symlinks=False)]


class Process:
    """The local form of `Running`, which describes its public part."""

    def __init__(
        self,
        plan: ExecPlan,
        launched: Launched,
        screen: Screen | None,
        began: float,
        denials: DenialCollector | None,
        services: ProcessServices,
        call: Call | None = None,
    ) -> None:
        """`denials` is None for a command of Corral's own, which has no observer."""
        self.exit_code: int | None = None
        self.exited = trio.Event()
        self.gone = trio.Event()
        self.activity = trio.lowlevel.ParkingLot()  # Woken by output, and by both of those.
        self.sandbox = launched.keeper.view.enforced
        self.stdin: Writer | None = None
        self.terminal: Terminal | None = None
        self._id = denials.observer.id if denials else 0
        self._state = _State.RUNNING
        self._keeper = launched.keeper
        self._meter = Meter(launched.keeper, began)
        self._denials = denials
        self._services = services
        self._began = began
        self._ended: float | None = None
        self._forced_code: int | None = None  # Once it has met its timeout or a limit.
        self._terminated = False  # Whether SIGTERM has been sent.
        self._lost = False
        self._call = call  # Which records its changes.
        self._watched = launched.watched
        self._held: list[Message | None] = []  # The keeper's messages, while it does.

        self._readers = [
            self._open_reader(plan, name, fd)
            for name, fd in zip(STREAMS, launched.outputs, strict=False)
        ]
        self.outputs = [reader.output for reader in self._readers]
        if launched.input is not None:
            self.stdin = Writer(launched.input, services.nursery, terminal=plan.tty)
            reader = self._readers[0]
            if screen and isinstance(reader, TerminalReader):
                answer_to = None if plan.relayed else self.stdin
                self.terminal = Terminal(
                    launched.input, screen, reader, answer_to, services.nursery
                )

        services.poller.watch(self._keeper.channel.fd, self._hear_keeper)
        for reader in self._readers:
            reader.listen()
        services.watchdog.watch(self._meter, self._stop_at_limit)
        self._follow_call()
        if self._watched:
            stop = partial(services.nursery.start_soon, self.kill)
            self._watched.follow(partial(pid_of, self._keeper.pidfd), stop)
        if launched.exited:
            self._handle(launched.exited)
        if plan.timeout is not None and self.exit_code is None:
            services.nursery.start_soon(self._enforce_timeout, began + plan.timeout)

    def _open_reader(self, plan: ExecPlan, stream: str, fd: int) -> Reader:
        services = self._services
        output = Output(clean=plan.for_model, open_spill=services.open_spill)
        prefix = None
        if plan.stream or plan.paced:
            prefix = services.peer.output_prefix(plan.call_id, self._id, stream)
        kind = TerminalReader if plan.tty else Reader
        return kind(fd, output, services.poller, self.activity.unpark_all, services.peer, prefix)

    def _follow_call(self) -> None:
        readers = self._readers
        if self._call:
            keeper = partial(pid_of, self._keeper.pidfd)
            self._call.follow(keeper, lambda: sum(reader.size for reader in readers))

    @property
    def status(self) -> ProcessStatus:
        return ProcessStatus(
            self.exit_code,
            (self._ended or time.monotonic()) - self._began,
            self._state is _State.GONE,
            self._meter.usage(),
            _created(self._keeper),
            timed_out=self._forced_code == _TIMED_OUT,
            lost=self._lost,
        )

    def require_terminal(self) -> Terminal:
        if self.terminal is None:
            raise Refusal("not_a_terminal", f"process {self._id} was started without tty")
        return self.terminal

    def signal(self, number: int) -> None:
        if self._state is not _State.GONE:
            self._keeper.channel.send(Type.SIGNAL, (number,))

    def collect_denials(self) -> None:
        if self._denials:
            self._denials.hear_keeper(self._keeper)

    async def collect_changes(self) -> None:
        if self._watched and not await self._watched.before_result():
            await self.kill()
        if self._call:
            await self._call.catch_up()

    async def changed(self) -> None:
        await self.activity.park()

    async def wait_for(
        self, condition: WaitCondition, stream: int, offset: int, deadline: float
    ) -> WaitedUntil:
        waiter = Condition(condition.pattern, condition.quiet_seconds)
        output = self.outputs[stream]
        return await waiter.wait(self, output, offset, deadline, on_screen=condition.on_screen)

    async def next_picture(self, seen: int | None) -> dict[str, Any]:
        terminal = self.require_terminal()
        while terminal.version == seen and not self.gone.is_set():
            await self.activity.park()
        ended = self.gone.is_set()
        await terminal.settle()
        began = time.thread_time()
        picture = terminal.screen.styled()._asdict() | {
            "version": terminal.version,
            "modes": terminal.screen.modes,
            "exit_code": self.exit_code if ended else None,
        }
        await give_way(time.thread_time() - began)
        return picture

    async def kill(self) -> None:
        if self._state is _State.GONE:
            return
        with trio.CancelScope(shield=True):
            if self._call and not self._terminated:
                await self._call.before_kill()
            if not self._terminated and self._state not in _ENDED:
                self._terminated = True
                self._keeper.terminate_tree()
                with trio.move_on_after(limits.GRACE_SECONDS):
                    await self.gone.wait()
                self._handle(None)  # Give up on the keeper, unless it has finished.
            if not self.gone.is_set():
                await self.gone.wait()

    async def _enforce_timeout(self, at: float) -> None:
        with trio.move_on_after(max(at - time.monotonic(), 0)):
            await self.exited.wait()
        if self._state is _State.RUNNING and not (self._terminated or self._held):
            self._state, self._forced_code = _State.STOPPING, _TIMED_OUT
            await self.kill()

    def _stop_at_limit(self) -> None:
        """With no grace: a runaway would use it to grow."""
        if self._state is _State.DESTROYING:
            return
        if self._state is _State.RUNNING:
            self._state = _State.STOPPING
        self._forced_code = self._forced_code or _KILLED
        self.signal(signal.SIGKILL)  # Its group needs no walk, which a fork bomb would slow down.
        self._keeper.terminate_tree(signal.SIGKILL)
        self._services.nursery.start_soon(self.kill)

    def _hear_keeper(self) -> None:
        try:
            message = self._keeper.channel.receive_nowait()
        except BlockingIOError:
            return
        self._handle(message)

    def _handle(self, message: Message | None) -> None:
        """An end is told only once the changes that came before it are on record."""
        if self._held:
            self._held.append(message)
        elif message and self._state not in _ENDED and self._has_changes():
            self._held.append(message)
            self._services.poller.forget(self._keeper.channel.fd)
            self._services.nursery.start_soon(self._record_changes)
        else:
            self._step(message)

    def _has_changes(self) -> bool:
        if self._watched and self._watched.is_due():
            return True
        return self._call is not None and self._call.tracker.is_due()

    async def _settle(self) -> None:
        """What is set aside goes first, so that undo does not record it."""
        if self._watched:
            await self._watched.settle()
        if self._call:
            await self._call.settle()

    async def _record_changes(self) -> None:
        await self._settle()
        self._services.poller.watch(self._keeper.channel.fd, self._hear_keeper)
        held, self._held = self._held, []
        for message in held:
            self._step(message)

    def _step(self, message: Message | None) -> None:
        event, code = _decode(message)
        if message and event is not _Event.KEEPER_LOST:
            self._meter.hear(message.values)
        match _TRANSITIONS[self._state][_COLUMN[event]]:
            case _Do.FINISH:
                self._services.poller.forget(self._keeper.channel.fd)
                self._finish(code if self.exit_code is None else self.exit_code)
            case _Do.REPORT_EXIT:
                self._state = _State.BACKGROUND
                if self._watched:
                    self._watched.has_exited = True
                self._take_stock(code)
                self._report_exit(code)
                self._follow_call()
            case _Do.DESTROY:
                self._state = _State.DESTROYING
                self._lost = not (self._terminated or self._forced_code)
                self._services.poller.forget(self._keeper.channel.fd)
                self._services.nursery.start_soon(self._destroy)

    async def _destroy(self) -> None:
        await self._keeper.destroy()
        await self._settle()
        self._finish(_KILLED)

    def _take_stock(self, code: int) -> None:
        """While the keeper is still this command's."""
        for reader in self._readers:
            reader.drain()
        self._meter.settle(code, self.outputs)
        if self._denials:
            exit_code = code if self.exit_code is None else None
            self._denials.hear_keeper(self._keeper, exit_code, self.outputs)

    def _finish(self, code: int) -> None:
        if self._watched:
            self._watched.end()
            self._watched = None
        if self._call:
            self._call.end()
            self._call = None
        if self.stdin:
            self.stdin.close()
        self._take_stock(code)
        for reader in self._readers:
            reader.close()
        if self.terminal:
            self.terminal.close()
        self._services.watchdog.forget(self._meter)
        if self._state is not _State.DESTROYING:
            # The reaper may not have sent that SIGTERM yet, and it must not hit the next command.
            self._keeper.release(reusable=not (self._terminated or self._meter.met))
        self._state = _State.GONE
        self.gone.set()
        if self._denials:
            self._denials.close_proxy()
        if self.exit_code is None:
            self._report_exit(code)
        elif self._denials:
            self._denials.observer.background_ended(self.status)
        self.activity.unpark_all()
        self._denials = None  # The observer refers to this, and the cycle would keep files open.

    def _report_exit(self, code: int) -> None:
        self._ended = time.monotonic()
        self.exit_code = self._forced_code or code
        if self._denials:
            self._denials.explain_exit(self._keeper, self.exit_code, self.outputs)
            self._denials.observer.exited(self.status)
        self.exited.set()
        self.activity.unpark_all()
