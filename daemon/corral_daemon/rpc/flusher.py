"""Decides when the connections' outboxes, and the audit log, are written."""

from collections.abc import Callable
from typing import Protocol

import trio

from corral_daemon.audit.log import AuditLog


class Flushable(Protocol):
    def flush(self) -> None: ...


class Flusher(trio.abc.Instrument):
    """Just before the daemon sleeps, so that a call's events and its result are one write."""

    def __init__(self, audit: AuditLog) -> None:
        self.waiting: set[Flushable] = set()
        self.held: set[Flushable] = set()  # For one sleep.
        # Work that is needed only if a task does not finish at once. It must wake no task.
        self.before_sleep: set[Callable[[], None]] = set()
        self._audit = audit

    def flush(self) -> None:
        while self.waiting:
            self.waiting.pop().flush()
        self._audit.flush()  # While the clients read. What must come first has been committed.

    def before_io_wait(self, timeout: float) -> None:
        while self.before_sleep:
            self.before_sleep.pop()()
        if self.waiting or not self.held:
            self.flush()
        self.waiting, self.held = self.held, self.waiting
