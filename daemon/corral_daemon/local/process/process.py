"""A command and all its descendants."""

import math
import os
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.peer import Peer
from corral_daemon.base.poller import Poller
from corral_daemon.local.process.command import Command
from corral_daemon.local.process.launch import Launched
from corral_daemon.local.process.meter import Meter
from corral_daemon.local.process.streams import Reader, TerminalReader, Writer
from corral_daemon.local.process.watchdog import Watchdog
from corral_daemon.local.sandbox.reports import Report
from corral_daemon.local.terminal.terminal import Terminal
from corral_daemon.policy.denial import Denial
from corral_native.cell import Message, Type
from corral_native.output import Output

STREAMS = ("stdout", "stderr")
_TIMED_OUT = 124
_KILLED = 128 + signal.SIGKILL
_ENDINGS = (Type.EXITED, Type.EMPTY)


@dataclass(frozen=True, slots=True)
class Surroundings:
    """What the processes of one session have in common."""

    peer: Peer
    poller: Poller
    nursery: trio.Nursery
    open_spill: Callable[[], tuple[int, str]]
    watchdog: Watchdog


class Process:
    def __init__(
        self, id: int, command: Command, launched: Launched, began: float, around: Surroundings
    ) -> None:
        self.id = id
        self.command = command
        self.exit_code: int | None = None
        self.timed_out = False
        self.meter = Meter(launched.keeper, began)
        self.lost = False  # Whether it was ended because its keeper or its cell had died.
        self.exited = trio.Event()  # The command itself.
        self.gone = trio.Event()  # Its whole tree, with all output read.
        self.gone_at = math.inf
        self.activity = trio.lowlevel.ParkingLot()  # Woken by output, and by both of those.
        self.enforced = launched.keeper.view.enforced
        self.end_reported = False  # Whether the model has read the exit code.
        self.bytes_reported = 0  # How much of the output it has read.
        self.terminal: Terminal | None = None
        self.survey = launched.keeper.view.found
        self._absent = self.survey.absent
        self._denials_taken = 0
        self._notices = command.notices
        self.reports: list[Report] = []  # A broker's, up to the exit. Only if they are of use.
        self._around = around
        self._keeper = launched.keeper
        self._began = began
        self._ended: float | None = None
        self._terminated = False
        self._over_limit = False
        self._destroying = False
        self._readers = [
            (TerminalReader if command.tty else Reader)(
                fd,
                Output(clean=command.for_model, open_spill=around.open_spill),
                around.poller,
                self.activity.unpark_all,
                around.peer,
                around.peer.output_prefix(command.call_id, id, name) if command.stream else None,
            )
            for name, fd in zip(STREAMS, launched.outputs, strict=False)
        ]
        self.outputs = [reader.output for reader in self._readers]
        self.stdin: Writer | None = None
        if launched.input is not None:
            self.stdin = Writer(launched.input, around.nursery, terminal=command.tty)
            if launched.screen and isinstance(reader := self._readers[0], TerminalReader):
                answer_to = None if command.relayed else self.stdin
                self.terminal = Terminal(
                    launched.input, launched.screen, reader, answer_to, around.nursery
                )
        if launched.exited:
            self._heed(launched.exited)
        if not self.gone.is_set():
            around.poller.watch(self._keeper.channel.fd, self._hear_keeper)
            for reader in self._readers:
                reader.listen()
            around.watchdog.watch(self.meter, self._stop_at_limit)
        if command.timeout is not None and self.exit_code is None:
            around.nursery.start_soon(self._enforce_timeout, command.timeout - self.wall_time)

    @property
    def wall_time(self) -> float:
        return (self._ended or time.monotonic()) - self._began

    @property
    def state(self) -> str:
        if self.exit_code is None:
            return "running"
        return "exited" if self.gone.is_set() else "background"

    def ending(self) -> dict[str, Any]:
        return {
            "exit_code": self.exit_code,
            "wall_time": self.wall_time,
            "timed_out": self.timed_out,
            "background": self.state == "background",
            "denials": [denial._asdict() for denial in self.command.denials],
            "notices": self.command.notices,
            **self.meter.fields(),
        }

    def take_created(self) -> list[str]:
        """The protected names that have appeared since this was last asked."""
        if created := self._created():
            self._absent = [path for path in self._absent if path not in created]
        return created

    def take_denials(self) -> list[Denial]:
        """Those that are new since this was last asked."""
        taken, self._denials_taken = self._denials_taken, len(self.command.denials)
        return self.command.denials[taken:]

    def take_notices(self) -> Sequence[str]:
        notices, self._notices = self._notices, ()
        return notices

    def collect_git_denials(self) -> None:
        """Git often exits with 0 after a refusal, so these count whatever the exit code is."""
        if watcher := self.command.watcher:
            for denial in self._keeper.take_git_denials():
                watcher.denied(denial)

    def signal(self, number: int) -> None:
        if not self.gone.is_set():
            self._keeper.channel.send(Type.SIGNAL, (number,))

    def require_terminal(self) -> Terminal:
        if self.terminal is None:
            raise Refusal("not_a_terminal", f"process {self.id} was started without tty")
        return self.terminal

    async def kill(self) -> None:
        """SIGTERM, a grace period, SIGKILL. Returns once the whole tree is gone."""
        if self.gone.is_set():
            return
        with trio.CancelScope(shield=True):
            if not self._terminated:
                self._terminated = True
                self._keeper.terminate_tree()
                with trio.move_on_after(limits.GRACE_SECONDS):
                    await self.gone.wait()
                await self._destroy()
            if not self.gone.is_set():
                await self.gone.wait()

    async def _enforce_timeout(self, seconds: float) -> None:
        with trio.move_on_after(max(seconds, 0)):
            await self.exited.wait()
        if self.exit_code is None:
            self.timed_out = not self._terminated
            await self.kill()

    def _stop_at_limit(self) -> None:
        """With no grace: a runaway would use it to grow."""
        if self._destroying:
            return
        self._over_limit = True
        self.signal(signal.SIGKILL)  # Its group needs no walk, which a fork bomb would slow down.
        self._keeper.terminate_tree(signal.SIGKILL)
        self._around.nursery.start_soon(self.kill)

    def _hear_keeper(self) -> None:
        try:
            message = self._keeper.channel.receive_nowait()
        except BlockingIOError:
            return
        self._heed(message)

    def _heed(self, message: Message | None) -> None:
        if message and message.type in _ENDINGS:
            self.meter.hear(message.values)
        # What Corral has ended is reported once the whole tree is gone.
        ended = self.timed_out or self._over_limit
        if message and message.type == Type.EXITED and self.exit_code is None:
            code, empty = message.values[:2]
            if empty:
                self._finish(code & 0xFF)
            elif not ended:
                for reader in self._readers:
                    reader.drain()
                self._take_reports(code)
                self.meter.settle(code, self.outputs)
                self._exit(code & 0xFF)
        elif message and message.type == Type.EMPTY and ended:
            self._finish(_KILLED)
        elif message and message.type == Type.EMPTY and self.exit_code is not None:
            self._finish(self.exit_code)
        else:
            self.lost = not (self._terminated or ended)
            self._around.poller.forget(self._keeper.channel.fd)
            self._around.nursery.start_soon(self._destroy)

    async def _destroy(self) -> None:
        if not self.gone.is_set() and not self._destroying:
            self._destroying = True
            self._around.poller.forget(self._keeper.channel.fd)
            await self._keeper.destroy()
            self._finish(_KILLED)

    def _finish(self, code: int) -> None:
        self._take_reports(code)
        if self.stdin:
            self.stdin.close()
        for reader in self._readers:
            reader.drain()
            reader.close()
        if self.terminal:
            self.terminal.close()
        self._around.watchdog.forget(self.meter)
        self.meter.settle(code, self.outputs)
        if not self._destroying:
            self._around.poller.forget(self._keeper.channel.fd)
            # The reaper may not have sent that SIGTERM yet, and it must not hit the next command.
            self._keeper.release(reusable=not (self._terminated or self.meter.met))
        if self.command.watcher:
            if self.exit_code is not None:
                self.command.watcher.background_ended(self)
            self.command.watcher.gone()
        self.gone.set()
        self.gone_at = time.monotonic()
        if self.exit_code is None:
            self._exit(code)
        elif self.activity:
            self.activity.unpark_all()
        self.command.watcher = None  # They refer to each other, and need not wait for a collection.

    def _take_reports(self, code: int) -> None:
        self.collect_git_denials()
        if self.exit_code is None and (code or self.command.profile.trace):
            self.reports = self._keeper.reports()

    def _exit(self, code: int) -> None:
        self._ended = time.monotonic()
        self.exit_code = _TIMED_OUT if self.timed_out else _KILLED if self._over_limit else code
        if self.command.watcher:
            self.command.watcher.exited(self)
        self.exited.set()
        if self.activity:
            self.activity.unpark_all()
        if not (self.command.silent or self._around.peer.quiet):
            fields = {
                "process_id": self.id,
                "created": self._created(),
                "error": None,
            }
            self._around.peer.emit(self.command.call_id, "exec.end", fields | self.ending())

    def _created(self) -> list[str]:
        return [path for path in self._absent if os.access(path, os.F_OK, follow_symlinks=False)]
