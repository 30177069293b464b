"""Decides whose a workspace's changes are: the user's, or one of the calls that are at work.

An event does not name its process. What changed while a call ended is that call's, and at other
times `activity` tells which calls can have done it. Everything here blocks, and runs in a thread.
"""

import functools
import itertools
import shlex
import time
from collections.abc import Callable, Collection, Sequence

from corral_daemon.base import limits
from corral_daemon.executor.checkpoints import CheckpointKind
from corral_daemon.local.workspace.checkpoints.activity import Sampled
from corral_daemon.local.workspace.checkpoints.history import Author, new_author
from corral_daemon.local.workspace.checkpoints.left_out import not_rebuilt, only_removed
from corral_daemon.local.workspace.checkpoints.recorder import Recorder
from corral_daemon.local.workspace.checkpoints.watcher import Dirty, Look, merge


class Owner(Sampled):
    """A call, as far as its changes go."""

    # Defaults, which few calls change.
    paths: frozenset[bytes] = frozenset()  # Some that it has changed while it lived on.
    turnover: dict[bytes, int] | None = None  # As the watcher's, for its whole life. No zeros.
    _author: Author | None = None

    def __init__(self, session: str, call_id: str, what: Sequence[str] | str) -> None:
        """`what` is a command's argv, or a patch's summary."""
        self._session = session
        self._call_id = call_id
        self._what = what
        self._began = time.time()

    @property
    def author(self) -> Author:
        if self._author is None:
            what = self._what
            kind: CheckpointKind = "patch" if isinstance(what, str) else "command"
            if not isinstance(what, str):
                is_script = len(what) == 3 and what[1] == "-c" and what[0].endswith("sh")
                what = what[2] if is_script else shlex.join(what)
            self._author = new_author(kind, what, self._call_id, self._session, self._began)
        return self._author


class Ownership:
    def __init__(
        self, recorder: Recorder, root: bytes, calls: Collection[Owner], has_gap: Callable[[], bool]
    ) -> None:
        """The loop keeps `calls` current, oldest first. `has_gap`: recording has failed of late."""
        self.pending: Dirty = {}  # Heard of, and not recorded until its owner pauses.
        self.owner: Owner | None = None
        self.removers: set[Owner] = set()  # Whose end is to tell what left-out folders have lost.
        self._recorder = recorder
        self._root = root
        self._calls = calls
        self._has_gap = has_gap

    def drop_ended_owner(self) -> None:
        """It would keep its process, with the output, for as long as the workspace stays warm."""
        if not self.pending and self.owner not in self._calls:
            self.owner = None

    def look(self, ending: Owner | None, *, record: bool) -> None:
        """Without `record`, a busy call's changes are only noted: it may change them again."""
        calls = list(self._calls)
        owner = ending
        if ending:
            events = self._recorder.watcher.drain()
            sharing = (c for c in calls if c is not ending and not c.paths.isdisjoint(events))
            self._leave_to([call for call in sharing if call.ran_until(call.activity())], events)
        else:
            events, busy = self._drain(calls)
            owner = busy[-1] if busy else None
            self._leave_to(busy[:-1], events)
        self._count_turnover(calls, owner)
        if ending and ending.turnover and ending in self.removers:
            removed, root = only_removed(ending.turnover), self._root
            events |= dict.fromkeys(not_rebuilt(root, removed, ending.author.time), Look.GONE)
            self.removers.discard(ending)
            ending.turnover = None
        if self.pending and not owner:
            # An editor empties a file and then writes it, and the last look may have come between.
            for path in events.keys() & self.pending.keys():
                if events[path] & Look.WRITTEN:
                    events[path] |= self.pending.pop(path)
        if self.pending and owner is not self.owner:
            self._record()
        merge(self.pending, events)
        if record and not events and self._recorder.watcher.unwatched:
            owner = owner or next((call for call in reversed(calls) if call.has_run), None)
        self.owner = owner
        if owner and owner is not ending and len(owner.paths) < limits.LISTED_CHANGES:
            owner.paths = owner.paths.union(itertools.islice(events, limits.LISTED_CHANGES))
        if record or (self.pending and not owner):
            self._record()
            for call in calls:
                call.has_run = False

    def _count_turnover(self, calls: list[Owner], owner: Owner | None) -> None:
        """A temporary file can come and go many looks apart, so only a call's end can tell."""
        turnover = self._recorder.watcher.turnover
        for call in calls if turnover else ():
            total = call.turnover = call.turnover or {}
            for path, count in turnover.items():
                if count > 0 or call is owner or path in total:
                    total[path] = total.get(path, 0) + count
                    if not total[path]:
                        del total[path]
            if only_removed(total) and call in self._calls:
                self.removers.add(call)
            else:
                self.removers.discard(call)

    def _leave_to(self, others: list[Owner], events: Dirty) -> None:
        """A server's log must not become the work of every command that runs beside it."""
        for call in others:
            usual = events.keys() & call.paths
            if usual:
                if self.pending and self.owner is not call:
                    self._record()
                merge(self.pending, {path: events.pop(path) for path in usual})
                self.owner = call

    def _drain(self, calls: list[Owner]) -> tuple[Dirty, list[Owner]]:
        """The events since the last drain, and the calls that may have caused them."""
        watcher, began = self._recorder.watcher, time.monotonic()
        # Otherwise each start would cost as much as there are live commands.
        due = [call for call in calls if call.sample_at <= began] if watcher.is_quiet() else calls
        earlier = {call: call.activity() for call in due}
        events = watcher.drain()
        has_new_data = functools.cache(lambda: self._recorder.has_new_data(events))
        busy = []
        for call in calls if events else due:
            before = earlier.get(call)
            now = call.activity() if events else before
            has_run = call.ran_until(now)
            if call.wrote_until(now) or (has_run and not has_new_data()):
                busy.append(call)
            call.note_sample(before, began, has_run=has_run)
        return events, busy

    def _record(self) -> None:
        dirty, self.pending = self.pending, {}
        recorder = self._recorder
        if dirty or recorder.is_stale or recorder.watcher.unwatched:
            # After a gap in the record, nobody knows whose the changes are.
            author = self.owner.author if self.owner and not self._has_gap() else None
            with recorder.updated(dirty, author):
                pass
        self.owner = None
