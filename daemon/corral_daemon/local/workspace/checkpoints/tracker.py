"""Decides when a workspace is looked at.

It is looked at just before a call, where what has changed is the user's, and just after, where it
is the call's. For most commands the event queue is empty both times, and that is all they pay.
Only a command that lives on needs more: it is followed, so that the user's edits meanwhile are told
from its own.

Nothing here may stop a command. A failure becomes one notice, and recording is tried again later.
"""

import contextlib
import itertools
import logging
import math
import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import trio

from corral_daemon.base.errors import Refusal
from corral_daemon.base.poller import Poller
from corral_daemon.base.text import within
from corral_daemon.executor.checkpoints import ChangeObserver, PathChange
from corral_daemon.local.workspace.checkpoints.activity import FIRST_PAUSE, IDLE_PAUSE
from corral_daemon.local.workspace.checkpoints.history import (
    History,
    listed,
    net,
)
from corral_daemon.local.workspace.checkpoints.notices import Listener, some_of
from corral_daemon.local.workspace.checkpoints.ownership import Owner, Ownership
from corral_daemon.local.workspace.checkpoints.recorder import Recorder
from corral_daemon.local.workspace.checkpoints.store import Store

log = logging.getLogger(__name__)
T = TypeVar("T")

_BUSY_PAUSE = 0.25  # Between two looks at live commands, while they write.
_CLAIM_MARGIN = 0.03
# Recording is tried again after this many times as long as it took to fail, or at once if cheap.
_RETRY_FACTOR, _CHEAP_SECONDS = 100, 0.1
_TRIM_BYTES = 128 << 20
_TRIM_SECONDS = 3600
_TURN_SECONDS = 0.001


class Services(NamedTuple):
    """What a daemon's trackers have in common."""

    store: Store
    own_paths: Sequence[str]
    poller: Poller
    nursery: trio.Nursery
    threads: trio.CapacityLimiter
    note_write: Callable[[int, str | None], None]


class Call(Owner):
    """A command or a patch, from just before it starts until its last process has gone."""

    _is_sampled = False

    def __init__(
        self,
        tracker: "Tracker",
        listener: Listener,
        observer: ChangeObserver,
        call_id: str,
        what: Sequence[str] | str,
    ) -> None:
        super().__init__(listener.session, call_id, what)
        self.tracker = tracker
        self.listener = listener
        self.observer = observer

    def follow(self, find_keeper: Callable[[], int | None], printed: Callable[[], int]) -> None:
        """For a command that did not end at once, and again when it leaves processes behind."""
        self.find_keeper, self.printed, self._is_sampled = find_keeper, printed, False
        self.sample_at, self.sample_pause = 0.0, FIRST_PAUSE
        self.tracker.follow()

    async def settle(self) -> None:
        """The call has just been at work, so what has changed is its own. Never cancelled."""
        if self.tracker.is_due():
            with trio.CancelScope(shield=True):
                await self.tracker.catch_up(self)

    async def catch_up(self) -> None:
        """For a result of a call that lives on."""
        # The user may edit as soon as they see the result, and by then it needs a sample.
        if self.tracker.is_due() or not (self._is_sampled or self.tracker.problem):
            self._is_sampled, self.sample_at = True, 0.0
            await self.tracker.catch_up()

    async def before_kill(self) -> None:
        """Dying counts as work. So what has changed until now is first judged by itself."""
        if self.tracker.is_due():
            with trio.move_on_after(_BUSY_PAUSE):
                await self.tracker.glance()

    def end(self) -> None:
        self.tracker.remove(self)
        if self.listener.notices:
            self.listener.tell_problem(self.observer)


class Tracker:
    """One workspace, for all of a daemon's sessions."""

    def __init__(self, services: Services, root: str) -> None:
        self.root = root
        self.listeners: set[Listener] = set()
        self.calls: dict[Call, None] = {}  # Oldest first.
        self.problem: str | None = None  # Why calls are not being recorded.
        self.expiry: trio.CancelScope | None = None
        self._services = services
        own = (os.path.realpath(path) for path in (*services.own_paths, services.store.folder))
        excluded = {os.fsencode(os.path.relpath(path, root)) for path in own if within(path, root)}
        self.recorder = Recorder(services.store, os.fsencode(root), excluded, self._pause)
        self._ownership = Ownership(
            self.recorder, os.fsencode(root), self.calls, lambda: bool(self.problem)
        )
        self._lock = trio.StrictFIFOLock()
        self._holders = 0  # Of the lock, with those that wait for it.
        self._news: list[tuple[Call, list[PathChange], str]] = []
        self._retry_at = 0.0
        self._inode: int | None = None
        self._is_listening = False
        self._is_following = False
        self._stirred = trio.Event()
        self._pause_seconds = FIRST_PAUSE
        self._may_cancel = False
        self._turn_ends = 0.0
        self._untrimmed_bytes = 0
        self._trimmed_at = -math.inf

    def is_due(self) -> bool:
        """Whether `catch_up` has anything to do."""
        if self.problem:
            return False
        recorder, ownership = self.recorder, self._ownership
        if self._holders or ownership.pending or ownership.removers or recorder.is_stale:
            return True
        return not recorder.watcher.is_quiet()

    def check_root(self) -> None:
        """No event tells when a folder above it is renamed, and another takes its place."""
        with contextlib.suppress(OSError):
            inode, self._inode = self._inode, os.stat(self.root).st_ino
            self.recorder.is_stale |= inode != self._inode

    async def prepare(self) -> None:
        """Before a call."""
        if self.is_due() or (self.problem and time.monotonic() >= self._retry_at):
            await self.catch_up()

    def add(self, call: Call) -> None:
        self.calls[call] = None
        if not self._is_listening:
            self._listen()
        if self.recorder.watcher.unwatched:  # No event may come.
            self.recorder.claim(call.author, IDLE_PAUSE)

    def remove(self, call: Call) -> None:
        del self.calls[call]
        self._ownership.removers.discard(call)
        if not self._holders:
            self._ownership.drop_ended_owner()
        if call.find_keeper and not self.calls:
            self._stirred.set()

    async def catch_up(self, ending: Call | None = None) -> None:
        with contextlib.suppress(Refusal):  # The listeners have been told.
            await self._run(
                partial(self._ownership.look, ending, record=True), may_cancel=not self.calls
            )

    async def glance(self) -> None:
        """Notes whose the changes so far are, and records them unless their owner is still busy."""
        if not self.problem:
            with contextlib.suppress(Refusal):
                await self._run(partial(self._ownership.look, None, record=False), may_cancel=False)

    async def use(self, work: Callable[[History], T], *, create: bool = False) -> T:
        """Runs `work` in a thread, on a history that is up to date.

        Only with `create` is a workspace that has no history copied for that.
        """
        refusals: list[Refusal] = []

        def update_and_work() -> list[T]:
            if not (create or self._services.store.knows(os.fsencode(self.root))):
                message = f"no call has changed anything with {self.root} as its workspace"
                refusals.append(Refusal("unknown_checkpoint", message))
                return []
            self._ownership.look(None, record=True)
            with self.recorder.updated({}, None) as history:
                try:
                    return [work(history)]
                except Refusal as refusal:  # The caller's mistake, and no failure of recording.
                    refusals.append(refusal)
                    return []

        results = await self._run(update_and_work, may_cancel=False)
        if refusals:
            raise refusals[0]
        return results[0]

    async def read(self, work: Callable[[History], T]) -> T:
        """Like `use`. But if the history cannot be brought up to date, it is taken as it is."""
        store, root = self._services.store, os.fsencode(self.root)

        def as_it_is() -> T:
            with store.connection() as db, store.locked(root):
                return work(History(store, db, root))

        try:
            return await self.use(work)
        except Refusal as refusal:
            if refusal.code == "no_checkpoints":
                with contextlib.suppress(OSError, sqlite3.Error):
                    return await trio.to_thread.run_sync(as_it_is)
            raise

    async def aclose(self) -> None:
        async with self._lock:
            self.stop_listening()
            try:
                await trio.to_thread.run_sync(self.recorder.close)
            except RuntimeError:  # No thread to be had.
                self.recorder.close()

    async def _run(self, work: Callable[[], T], *, may_cancel: bool) -> T:
        self._holders += 1
        try:
            try:
                self._lock.acquire_nowait()  # `acquire` would cost a turn of the loop.
            except trio.WouldBlock:
                await self._lock.acquire()
            began, self._may_cancel = time.monotonic(), may_cancel
            try:
                result = await trio.to_thread.run_sync(
                    self._with_news, work, limiter=self._services.threads
                )
            except Exception as error:
                reason = reason_of(error)
                self._fail(reason, time.monotonic() - began)
                message = f"{self.root} cannot be recorded, as {reason}"
                raise Refusal("no_checkpoints", message) from None
            else:
                self._succeed(time.monotonic() - began)
                return result
            finally:
                self._deliver()
                self._lock.release()
        finally:
            self._holders -= 1

    def _succeed(self, seconds: float) -> None:
        shortfall, self.recorder.shortfall = self.recorder.shortfall, None
        if shortfall and self.recorder.is_stale:
            self._fail(shortfall, seconds)
            return
        self.problem = None
        self._ownership.drop_ended_owner()
        if not self._ownership.pending:
            self.recorder.release_claim()
        if self.calls and not self._is_listening:
            self._listen()
        if shortfall:
            for listener in self.listeners:
                listener.add_problem(f"Undo has no copy of some files here, as {shortfall}.")

    def _fail(self, reason: str, seconds: float) -> None:
        self.problem = f"Changes to this workspace cannot be undone for now, as {reason}."
        self.recorder.is_stale = True
        self.recorder.abandon_claim()
        self._ownership.pending, self._ownership.owner = {}, None
        self._retry_at = time.monotonic() + (seconds > _CHEAP_SECONDS) * seconds * _RETRY_FACTOR
        for listener in self.listeners:
            listener.add_problem(self.problem)

    def _deliver(self) -> None:
        """Tells each call what it has changed, and each session what was restored."""
        news, self._news = self._news, []
        for call, changes, lost in news:
            call.observer.changed(changes)
            if lost:
                call.observer.noticed(f"Undo cannot bring back what it does not record: {lost}")
        recorder = self.recorder
        restores, recorder.restores = recorder.restores, []
        for notice, listener in itertools.product(restores, self.listeners):
            listener.add(notice)
        if recorder.stored_bytes:
            self._untrimmed_bytes += recorder.stored_bytes
            is_old = time.monotonic() > self._trimmed_at + _TRIM_SECONDS
            trim = is_old or self._untrimmed_bytes > _TRIM_BYTES
            if trim:
                self._untrimmed_bytes, self._trimmed_at = 0, time.monotonic()
            self._services.note_write(recorder.stored_bytes, self.root if trim else None)
            recorder.stored_bytes = 0

    # In a thread

    def _with_news(self, work: Callable[[], T]) -> T:
        try:
            return work()
        finally:
            batches, self.recorder.changes = self.recorder.changes, []
            for call in list(self.calls) if batches else ():
                own = net(c for author, some in batches if author == call.author for c in some)
                lost = sorted(os.fsdecode(c.path) for c in own if c.destroys_unrecorded)
                shown = listed(own)
                if shown:
                    self._news.append((call, shown, some_of(lost)))

    def _pause(self) -> None:
        """A thread that computes keeps the interpreter from the loop for 5 ms at a time."""
        if time.monotonic() > self._turn_ends:
            if self._may_cancel:
                trio.from_thread.check_cancelled()
            time.sleep(0)
            self._turn_ends = time.monotonic() + _TURN_SECONDS

    # Live commands

    def follow(self) -> None:
        self._pause_seconds = FIRST_PAUSE
        if self._is_following:
            self._stirred.set()
        else:
            self._is_following = True
            self._services.nursery.start_soon(self._follow)

    async def _follow(self) -> None:
        await trio.sleep(FIRST_PAUSE)
        while any(call.find_keeper for call in self.calls):
            self._stirred = trio.Event()
            if self.recorder.claimant:  # No event is heard during the look, which may be slow.
                self.recorder.claim(self.recorder.claimant, _BUSY_PAUSE)
            await self.glance()
            if self._ownership.owner and self._ownership.pending:
                self._pause_seconds = min(2 * self._pause_seconds, _BUSY_PAUSE)
                self.recorder.claim(self._ownership.owner.author, _CLAIM_MARGIN)
                await trio.sleep(self._pause_seconds)
                continue
            self._pause_seconds = min(2 * self._pause_seconds, IDLE_PAUSE)
            with trio.move_on_after(self._pause_seconds):
                await self._stirred.wait()
                self._pause_seconds = FIRST_PAUSE / 2
        self._is_following = False

    def _listen(self) -> None:
        if self.recorder.watcher.fd is not None:
            self._is_listening = True
            self._services.poller.watch(self.recorder.watcher.fd, self._hear_event)

    def stop_listening(self) -> None:
        if self._is_listening and self.recorder.watcher.fd is not None:
            self._is_listening = False
            self._services.poller.forget(self.recorder.watcher.fd)

    def _hear_event(self) -> None:
        """Only the first is heard, so that the user's own work does not keep waking the daemon."""
        self.stop_listening()
        if self.calls and not self.problem:
            call = self._ownership.owner or next(reversed(self.calls))
            pause = self._pause_seconds if self._ownership.pending else FIRST_PAUSE
            self.recorder.claim(call.author, min(pause, _BUSY_PAUSE) + _CLAIM_MARGIN)
            self._stirred.set()


def reason_of(error: Exception) -> str:
    if isinstance(error, Refusal):
        return error.message
    if isinstance(error, OSError):
        return f"recording failed: {error.strerror or error}"
    if isinstance(error, sqlite3.Error):
        return f"the store cannot be used: {error}"
    log.error("recording failed", exc_info=error)
    return "recording met a fault in Corral, which the daemon's log shows"
