"""Brings one workspace's history up to date, whatever another daemon did or a dead one left.

A change that no call owns is the user's, and is never undone. So a daemon that dies in the middle
of `rm -r` must leave word of whose the deletions were, and a live one must tell the other daemons.
Each has a claim file for that, which it keeps locked. It is written only once a call has caused an
event, so a command that changes nothing writes nothing.
"""

import contextlib
import fcntl
import os
import secrets
import time
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import msgspec

from corral_daemon.base import limits
from corral_daemon.local.workspace.checkpoints.history import Author, Change, Entry, History, split
from corral_daemon.local.workspace.checkpoints.notices import restore_notice
from corral_daemon.local.workspace.checkpoints.opening import opened
from corral_daemon.local.workspace.checkpoints.restore import (
    Targets,
    remove_temporaries,
    temporary_name,
    write,
)
from corral_daemon.local.workspace.checkpoints.scan import Attribute, Scan
from corral_daemon.local.workspace.checkpoints.store import Store, Version, is_folder
from corral_daemon.local.workspace.checkpoints.watcher import Dirty, Look, Watcher, merge
from corral_native.folder import read_files

_CLAIM_BYTES = 4096
_BLOCK_BYTES = 512
_DAY = 86_400


class _Claim(NamedTuple):
    author: Author
    until: float  # A live daemon would have renewed it by then.


class _Step(NamedTuple):
    path: bytes
    old: Version | None
    target: Version | None


class _Restoring(NamedTuple):
    author: Author
    steps: list[_Step]


class Recorder:
    """Only `claim` is for the loop. The rest is for one thread at a time."""

    def __init__(
        self, store: Store, root: bytes, excluded: Collection[bytes], pause: Callable[[], None]
    ) -> None:
        self.watcher = Watcher(root)
        self.is_stale = True  # Events may have been missed, so the whole tree is to be walked.
        # What has happened since the tracker last took these.
        self.changes: list[tuple[Author | None, list[Change]]] = []
        self.restores: list[str] = []  # As notices.
        self.shortfall: str | None = None
        self.stored_bytes = 0
        self._store = store
        self._root = root
        self._excluded = excluded
        self._pause = pause
        self._claim_fd: int | None = None
        self._claim_name = ""
        self.claimant: Author | None = None
        self._workspace_id = 0
        self._last_mark: int | None = None

    def claim(self, author: Author, seconds: float) -> None:
        """Says that the changes not yet recorded, and those of the next seconds, are `author`'s."""
        if self._claim_fd is not None:
            self.claimant = author
            self._write_claim(msgspec.msgpack.encode(_Claim(author, time.time() + seconds)))

    def _write_claim(self, packed: bytes) -> None:
        if self._claim_fd is not None:
            with contextlib.suppress(OSError):
                os.pwrite(self._claim_fd, len(packed).to_bytes(2) + packed, 0)

    def release_claim(self) -> None:
        if self.claimant:
            self.claimant = None
            self._write_claim(b"")

    def abandon_claim(self) -> None:
        """After a failure: the next look then treats it as a dead daemon's."""
        if self._claim_fd is not None:
            fd, self._claim_fd = self._claim_fd, None
            os.close(fd)

    def close(self) -> None:
        if self._claim_fd is not None and not self.claimant:
            with contextlib.suppress(OSError):
                os.unlink(f"{self._store.folder}/running/{self._claim_name}")
        self.abandon_claim()
        self.watcher.close()

    @contextlib.contextmanager
    def updated(self, dirty: Dirty, author: Author | None) -> Iterator[History]:
        """The history, locked, once what has changed among `dirty` is on record as `author`'s."""
        with self._store.connection() as db, self._store.locked(self._root):
            history = History(self._store, db, self._root)
            self.is_stale |= history.id != self._workspace_id  # It was dropped, and is new again.
            self._workspace_id = history.id
            if self._last_mark is None:
                self._last_mark = history.last_mark
            if history.restoring:
                self._resume(history, history.restoring)
            self._record(history, dirty, author)
            yield history
            for mark in history.marks(
                "AND id > ? AND kind = 'restore' ORDER BY id", self._last_mark
            ):
                self.restores.append(restore_notice(mark.author, history.made_by(mark)))
            self._last_mark = history.last_mark

    def _record(self, history: History, dirty: Dirty, author: Author | None) -> None:
        merge(dirty, dict.fromkeys(self.watcher.unwatched, Look.ENTRIES))
        claim, is_live, dead = (None, False, []) if author else self._others_claims()
        if self.is_stale:
            dirty[b""] = Look.TREE

        def attribute(path: bytes, entry: Entry | None) -> Author | None:
            assert claim
            # A deletion has no time. Bringing a file back is the mistake that loses nothing.
            changed = (entry.changed or entry.modified) / 1e9 if entry else 0
            return claim.author if is_live or changed <= claim.until else None

        self.is_stale = True
        self.is_stale = self.scan(history, dirty, attribute if claim else author).is_crowded
        for path in dead:
            os.unlink(path)
        if self._claim_fd is None:
            self._open_claim()
        if history.used < time.time() - _DAY:
            history.save([], None)  # A workspace that is only read is still in use.

    def scan(self, history: History, dirty: Dirty, attribute: Attribute) -> Scan:
        scan = Scan(history, self.watcher, self._excluded, self._pause)
        try:
            scan.run(dirty, attribute)
        finally:
            self.changes += scan.changes
            self.stored_bytes += scan.stored_bytes
        self.shortfall = scan.shortfall or self.shortfall
        return scan

    def has_new_data(self, events: Dirty) -> bool:
        """Whether they took a write. Emptying a file takes none, nor does changing its size."""
        written = [path for path, look in events.items() if look & Look.WRITTEN]
        if not written:
            return False
        with self._store.connection() as db, self._store.locked(self._root):
            history = History(self._store, db, self._root)
            try:
                return not all(_is_only_resized(history, path) for path in written)
            except OSError:
                return True

    def _open_claim(self) -> None:
        self._claim_name = f"{self._store.key(self._root)}.{secrets.token_hex(6)}"
        path = f"{self._store.folder}/running/{self._claim_name}"
        self._claim_fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        fcntl.flock(self._claim_fd, fcntl.LOCK_EX)
        self._write_claim(b"")  # Takes its block now, as the disk may be full by then.

    def _others_claims(self) -> tuple[_Claim | None, bool, list[str]]:
        """The latest, whether its daemon lives, and the files of the daemons that do not."""
        folder, key = f"{self._store.folder}/running", self._store.key(self._root)
        found: list[tuple[_Claim, bool]] = []
        dead = []
        for name in os.listdir(folder):
            if not name.startswith(key) or (
                name == self._claim_name and self._claim_fd is not None
            ):
                continue
            with contextlib.suppress(FileNotFoundError), open(f"{folder}/{name}", "rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    is_live = True
                else:
                    is_live = False
                    dead.append(file.name)
                data = file.read(_CLAIM_BYTES)
                packed = data[2 : 2 + int.from_bytes(data[:2])]
                with contextlib.suppress(msgspec.DecodeError):  # It claims nothing.
                    found.append((msgspec.msgpack.decode(packed, type=_Claim), is_live))
        if not found:
            return None, False, dead
        return *max(found, key=lambda each: each[0].until), dead

    def restore(self, history: History, author: Author, targets: Targets) -> dict[bytes, str]:
        """Gives the paths that failed. From the first write on, a kill only delays it."""
        steps = [_Step(path, history.version(path), target) for path, target in targets.items()]
        # What is about to be overwritten must be on the disk, and not only in its cache.
        history.db.execute("PRAGMA synchronous = FULL")
        try:
            history.set_restoring(msgspec.msgpack.encode(_Restoring(author, steps)))
        finally:
            history.db.execute("PRAGMA synchronous = NORMAL")
        return self._write(history, author, targets)

    def _write(self, history: History, author: Author, targets: Targets) -> dict[bytes, str]:
        with opened(self._root) as root:
            failed = write(history, root, targets, temporary_name(author.token))
        dirty: Dirty = dict.fromkeys(targets, Look.READ)
        self.scan(history, dirty, lambda path, _: author if path in targets else None)
        history.set_restoring(None)
        return failed

    def _resume(self, history: History, packed: bytes) -> None:
        """Finishes a restore that was killed, but for the paths that the user has edited since."""
        author, listed = msgspec.msgpack.decode(packed, type=_Restoring)
        steps = {step.path: step for step in listed}

        def is_underway(path: bytes, now: Version | None) -> bool:
            step = steps.get(path)
            if step is None:
                return False
            return now in (None, step.old, step.target) or (
                is_folder(now) and is_folder(step.target)
            )

        def attribute(path: bytes, entry: Entry | None) -> Author | None:
            return author if is_underway(path, entry.version if entry else None) else None

        with opened(self._root) as root:
            remove_temporaries(root, steps, temporary_name(author.token))
        self.scan(history, dict.fromkeys(steps, Look.READ), attribute)
        targets = {}
        for path, _, target in listed:
            now = history.version(path)
            if now != target and is_underway(path, now):
                targets[path] = target
        self._write(history, author, targets)


def _is_only_resized(history: History, path: bytes) -> bool:
    folder, name = split(path)
    most = limits.RECORDED_FILE_BYTES
    with opened(history.root + b"/" + folder) as fd:
        [(status, new)] = read_files(fd, [name], most, most)
        if new is None:  # Closed, too large, or an editor's temporary file that is renamed by now.
            return status.size > max(most, os.lstat(name, dir_fd=fd).st_blocks * _BLOCK_BYTES)
    version = history.version(path)
    old = history.data(version) if new and version and version.digest else b""
    return not new or (old != new and old[: len(new)].ljust(len(new), b"\0") == new)
