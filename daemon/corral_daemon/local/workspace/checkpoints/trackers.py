"""All of a daemon's workspaces: which stay warm, and when their store is tidied."""

import contextlib
import logging
import math
import os
from collections.abc import Sequence

import trio

from corral_daemon.base import limits
from corral_daemon.base.poller import Poller
from corral_daemon.local.workspace.checkpoints import retention
from corral_daemon.local.workspace.checkpoints.notices import Listener
from corral_daemon.local.workspace.checkpoints.store import Store
from corral_daemon.local.workspace.checkpoints.tracker import Services, Tracker, reason_of

log = logging.getLogger(__name__)

_TIDY_DELAY = 0.5
_FLUSH_BYTES = 4 << 20  # Of the database's log.
_COMMIT_BYTES = 96 << 10  # What the least of transactions adds to it.


class Trackers:
    """The daemon's workspaces. One stays warm after its last session, as `corral run` needs."""

    def __init__(
        self, folder: str, own_paths: Sequence[str], poller: Poller, nursery: trio.Nursery
    ) -> None:
        """`own_paths` are never recorded."""
        self._store = Store(folder)
        self._nursery = nursery
        # Not trio's own few, which long scans would take from every other session.
        threads = trio.CapacityLimiter(limits.SESSIONS)
        self._services = Services(
            self._store, own_paths, poller, nursery, threads, self._note_write
        )
        self._trackers: dict[str, Tracker] = {}
        self._idle: dict[Tracker, None] = {}  # Oldest first.
        self._unflushed_bytes = 0
        self._to_trim: set[str] = set()
        self._is_tidying = False

    def attach(self, root: str, listener: Listener) -> Tracker:
        tracker = self._trackers.get(root)
        if tracker is None:
            tracker = self._trackers[root] = Tracker(self._services, root)
        if tracker in self._idle:
            del self._idle[tracker]
            if tracker.expiry:
                tracker.expiry.deadline = math.inf
        tracker.listeners.add(listener)
        tracker.check_root()
        return tracker

    def detach(self, tracker: Tracker, listener: Listener) -> None:
        tracker.listeners.discard(listener)
        if tracker.listeners:
            return
        if tracker.expiry is None:
            tracker.expiry = trio.CancelScope()
            self._nursery.start_soon(self._expire, tracker, tracker.expiry)
        tracker.expiry.deadline = trio.current_time() + limits.WARM_SECONDS
        self._idle[tracker] = None
        for oldest in list(self._idle)[: -limits.WARM_WORKSPACES]:
            if oldest.expiry:
                oldest.expiry.cancel()

    async def _expire(self, tracker: Tracker, expiry: trio.CancelScope) -> None:
        with expiry:
            await trio.sleep_forever()
        tracker.expiry = None
        if tracker not in self._idle:  # It was wanted again at the last moment.
            return
        del self._idle[tracker], self._trackers[tracker.root]
        await tracker.aclose()
        if not self._trackers:
            with contextlib.suppress(RuntimeError):  # No thread to be had.
                await trio.to_thread.run_sync(self._store.close)

    def close(self) -> None:
        """Once its nursery has ended."""
        for tracker in self._trackers.values():
            tracker.stop_listening()
            tracker.recorder.close()
        self._store.close()

    def _note_write(self, size: int, trim: str | None) -> None:
        """`trim` is a workspace whose history is due to be cut to its bounds."""
        self._unflushed_bytes += size + _COMMIT_BYTES
        if trim:
            self._to_trim.add(trim)
        if not self._is_tidying and (trim or self._unflushed_bytes > _FLUSH_BYTES):
            self._is_tidying = True
            self._nursery.start_soon(self._tidy)

    async def _tidy(self) -> None:
        await trio.sleep(_TIDY_DELAY)
        while self._to_trim or self._unflushed_bytes > _FLUSH_BYTES:
            root = os.fsencode(self._to_trim.pop()) if self._to_trim else None
            self._unflushed_bytes = 0
            try:
                await trio.to_thread.run_sync(retention.tidy, self._store, root)
            except Exception as error:
                log.warning("cannot tidy the store of checkpoints, as %s", reason_of(error))
        self._is_tidying = False
