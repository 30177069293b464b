"""What a broker says that it denied, and what it asks of the daemon."""

import os
from collections.abc import Callable
from typing import NamedTuple

from corral_daemon.base import limits
from corral_daemon.base.poller import Poller
from corral_daemon.local.sandbox.channel import Channel
from corral_daemon.local.workspace.git.guard import Guard
from corral_native.cell import Denied, Type

_OPERATIONS = set(Denied)
_BATCH = 64


class Report(NamedTuple):
    operation: Denied
    target: str  # Of a system call: its arguments in hex, if it was refused for them.
    call: int  # The system call's number.


class Reports:
    def __init__(self, poller: Poller, guard: Guard, *, tracing: bool) -> None:
        self.channel = Channel(Type.GUARDED)
        self.stale = False  # The broker has gone, or wants a new view to take over.
        self.on_broker_lost: Callable[[], None] | None = None
        self._poller = poller
        self._guard = guard
        self._most = limits.TRACED_DENIALS if tracing else limits.OBSERVED_DENIALS
        self._by_keeper: dict[int, dict[tuple[int, str, int], Report]] = {}
        poller.watch(self.channel.fd, self._read)

    def begin(self, keeper_pid: int) -> None:
        self._by_keeper[keeper_pid] = {}

    def end(self, keeper_pid: int) -> None:
        self._by_keeper.pop(keeper_pid, None)

    def of(self, keeper_pid: int) -> list[Report]:
        """All that was denied to the keeper's command up to now."""
        self._read(limits.TRACED_DENIALS)
        return list(self._by_keeper.get(keeper_pid, {}).values())

    def _read(self, most: int = _BATCH) -> None:
        for _ in range(most):
            try:
                message = self.channel.receive_nowait()
            except BlockingIOError:
                return
            if message and message.type == Type.GUARDED:
                self._guard.answer(message)
                continue
            if message is None or message.type != Type.DENIED:
                self.stale = True
                if message and message.type == Type.ALTERED:
                    continue
                if not self.channel.closed:
                    self.close()
                    if self.on_broker_lost:
                        self.on_broker_lost()
                return
            operation, keeper_pid, call = message.values[:3]
            seen = self._by_keeper.get(keeper_pid)
            if seen is not None and operation in _OPERATIONS:
                target = os.fsdecode(message.text)
                key = (operation, target, call if operation == Denied.SYSCALL else 0)
                if len(seen) >= self._most:  # The cause of a failure is among the latest.
                    del seen[next(iter(seen))]
                seen[key] = Report(Denied(operation), target, call)

    def close(self) -> None:
        if not self.channel.closed:
            self._poller.forget(self.channel.fd)
            self.channel.close()
