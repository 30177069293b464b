"""Compares paths of the workspace with the stored tree, and saves what differs.

It looks first and reads afterwards, so that a workspace past the limits is known before any of it
is copied. A first scan meets tens of thousands of files, so the common cases take few steps, and
one thread reads the next batch while another stores the last.
"""

import contextlib
import os
import stat
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from itertools import chain, groupby

from msgspec.structs import replace

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.local.workspace.checkpoints.history import (
    UNKNOWN,
    Author,
    Change,
    Entry,
    History,
    Update,
    entry_of,
    join,
    parents,
    split,
)
from corral_daemon.local.workspace.checkpoints.left_out import TOOLS_OWN, is_left_out
from corral_daemon.local.workspace.checkpoints.opening import UNREACHABLE, Folders, opened
from corral_daemon.local.workspace.checkpoints.store import Version, is_folder
from corral_daemon.local.workspace.checkpoints.watcher import Dirty, Look, Watcher
from corral_native.folder import ABSENT, Lister, Status, read_files, status_of

_ROW_BYTES = 256
_BATCH_FILES = 2000
_BATCH_BYTES = 8 << 20
_READ_AT_ONCE = 256
# Two writes within one tick of the file system's clock leave the same time.
_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000
_READ, _ENTRIES, _TREE = int(Look.READ), int(Look.ENTRIES), int(Look.TREE)

# Whose all the changes are, or whose each is, given its path and its new entry.
Attribute = Author | None | Callable[[bytes, Entry | None], Author | None]


def _not_kept(status: Status) -> Version:
    if not stat.S_ISREG(status.mode):
        return Version(status.mode, kept=False)
    return Version(status.mode, status.size, False, b"%d %d" % (status.inode, status.modified))


def _is_as_read(status: Status, old: Entry) -> bool:
    times = old.inode, old.modified, old.changed, old.version.mode, old.version.size
    return times == (status.inode, status.modified, status.changed, status.mode, status.size)


def _unread(status: Status, old: Entry | None) -> Version:
    """Of a file that is too large, or closed."""
    same = status.inode, status.modified, status.size
    if old and (old.inode, old.modified, old.version.size) == same:
        return replace(old.version, mode=status.mode)  # As after `chmod 0`.
    return _not_kept(status)


class Scan:
    """One look at some paths."""

    def __init__(
        self,
        history: History,
        watcher: Watcher,
        excluded: Collection[bytes],
        pause: Callable[[], None],
    ) -> None:
        """`pause` is called between steps, and may raise."""
        self.changes: list[tuple[Author | None, list[Change]]] = []
        self.stored_bytes = 0
        self.shortfall: str | None = None  # Why the tree is not whole.
        self.is_crowded = False  # New paths were passed over.
        self._history = history
        self._watcher = watcher
        self._excluded = excluded
        self._around_excluded = {split(path)[0] for path in excluded}
        self._pause = pause
        self._room = limits.RECORDED_FILES - history.files
        self._found: list[Update] = []
        self._files: dict[bytes, dict[bytes, Status]] = {}  # To read, by folder and name.
        self._old_files: dict[bytes, dict[bytes, Entry]] = {}  # Those of them that are not new.
        self._seen: set[bytes] = set()  # Paths that were compared.
        self._to_list: list[tuple[bytes, bool]] = []  # To list, and whether with all beneath.
        self._new_folders: set[bytes] = set()  # The stored tree has nothing in them.
        self._linked: set[int] = set()  # Files that may have had another name.
        self._lister: Lister | None = None
        # Folders that were left out until now. What they hold is not new, and is no call's work.
        self._adopted: set[bytes] = set()
        self._dirty: Dirty = {}

    def run(self, dirty: Dirty, attribute: Attribute) -> None:
        self._dirty = dirty
        with contextlib.closing(Folders(self._history.root)) as self._folders:
            self._look_at(dirty)
            if self._linked:
                self._look_at(dict.fromkeys(self._history.names_of(list(self._linked)), _READ))
            self._save(attribute)

    # Looking

    def _look_at(self, dirty: Dirty) -> None:
        for path in sorted(dirty):  # A folder comes before what it holds.
            look = dirty[path]
            if path and path not in self._seen and split(path)[0] not in self._new_folders:
                self._look_at_one(path, look)
            elif not path:
                self._to_list.append((b"", bool(look & _TREE)))
            while self._to_list:
                self._list(*self._to_list.pop())

    def _look_at_one(self, path: bytes, look: int) -> None:
        folder, name = split(path)
        if folder:
            above = self._history.version(folder)
            if not (above and is_folder(above)):
                return  # If it is new, it has been listed whole.
            if not above.kept:
                if look & Look.GONE:
                    self._look_for_left_out(folder, name)
                return
        with self._open(folder) as fd:
            if fd is not None:
                self._compare(fd, path, status_of(fd, name), self._history.entry(path), look)

    def _look_for_left_out(self, folder: bytes, name: bytes) -> None:
        with self._open(folder) as fd:
            if fd is not None and not status_of(fd, name).mode:
                self._found.append(Update(folder, name, UNKNOWN, None))

    @contextlib.contextmanager
    def _open(self, folder: bytes, *, to_list: bool = False) -> Iterator[int | None]:
        """What an unreachable one holds counts as unchanged, until an event says otherwise."""
        fd = None
        try:
            fd = self._folders.open(folder, to_list=to_list)
            yield fd
        except OSError as error:
            if error.errno not in UNREACHABLE:
                raise
            if fd is None:
                yield None
        finally:
            if fd is not None:
                os.close(fd)

    def _list(self, folder: bytes, deep: bool) -> None:
        self._pause()
        with self._open(folder, to_list=True) as fd:
            if fd is None:
                return
            self._watcher.watch(folder, fd)
            self._lister = self._lister or Lister()
            statuses = self._lister.entries(fd)
            known = {}
            if folder in self._new_folders:
                self._take_plain_files(folder, statuses)
            else:
                known = self._history.entries(folder)
                statuses |= dict.fromkeys(known.keys() - statuses.keys(), ABSENT)
            prefix, look = join(folder, b""), _TREE if deep else 0
            for name, status in statuses.items():
                path, row = prefix + name, known.get(name)
                is_same = row and row[1:] == (status.inode, status.modified, status.changed)
                if path in self._seen or (
                    is_same and status.links == 1 and path not in self._dirty
                ):
                    continue
                old = entry_of(row) if row else None
                self._compare(fd, path, status, old, look | self._dirty.get(path, 0))

    def _take_plain_files(self, folder: bytes, statuses: dict[bytes, Status]) -> None:
        """Those of a new folder, which need no comparing. The rest stays in `statuses`."""
        plain = {n: s for n, s in statuses.items() if s.links == 1 and stat.S_ISREG(s.mode)}
        if len(plain) > self._room or b".git" in plain or folder in self._around_excluded:
            return
        self._room -= len(plain)
        self._files[folder] = plain
        for name in plain:
            del statuses[name]
        if self._history.files:
            self._linked.update(status.inode for status in plain.values())

    def _compare(self, fd: int, path: bytes, status: Status, old: Entry | None, look: int) -> None:
        if path in self._excluded:
            return
        self._seen.add(path)
        folder, _, name = path.rpartition(b"/")
        kind = stat.S_IFMT(status.mode)
        if old and kind != stat.S_IFDIR and is_folder(old.version):
            self._drop_beneath(path)
        if kind in (0, stat.S_IFIFO, stat.S_IFSOCK):  # They hold no data.
            if old:
                self._room += 1
                self._found.append(Update(folder, name, old.version, None))
            return
        if old is None:
            if self._room <= 0:
                self._crowd()
                return
            self._room -= 1

        if kind == stat.S_IFREG and name != b".git":
            if status.links > 1:
                self._watcher.watch_link(path, status)
            if old is None or look & _READ or not _is_as_read(status, old):
                self._files.setdefault(folder, {})[name] = status
                if old:
                    self._old_files.setdefault(folder, {})[name] = old
                if self._history.files and (status.links > 1 or old is None):
                    self._linked.add(status.inode)
            return
        was = old.version if old else None
        if kind == stat.S_IFDIR:
            version = self._compare_folder(fd, path, status.mode, was, look)
        elif kind == stat.S_IFLNK and name != b".git":
            try:
                version = Version(status.mode, content=os.readlink(name, dir_fd=fd))
            except OSError:  # Replaced just now, so an event is on its way.
                return
        else:
            version = _not_kept(status)
        if was != version:
            self._found.append(Update(folder, name, was, Entry(version, 0, 0, status.changed)))

    def _compare_folder(
        self, fd: int, path: bytes, mode: int, old: Version | None, look: int
    ) -> Version:
        # What is recorded stays so. Or a command could plant a marker, and then delete at will.
        is_known = old is not None and old.kept and is_folder(old)
        if not is_known and is_left_out(self._history.root, self._folders.root, fd, path):
            name = split(path)[1]
            if name not in TOOLS_OWN:
                with contextlib.suppress(OSError), opened(name, fd) as folder:
                    self._watcher.watch(path, folder, left_out=True)
            return Version(mode, kept=False)
        if not is_known and is_folder(old):
            self._adopted.add(path)
        if old is None:
            self._new_folders.add(path)
        version = Version(mode)
        if look & _TREE or old != version:  # A new mode may have let us in.
            self._to_list.append((path, True))
        elif look & _ENTRIES:
            self._to_list.append((path, False))
        return version

    def _drop_beneath(self, folder: bytes) -> None:
        """Innermost first, so that a kill between two batches leaves no entry without a folder."""
        self._watcher.forget(folder)
        for path, version in reversed(list(self._history.beneath(folder))):
            if is_folder(version):
                self._watcher.forget(path)
            self._seen.add(path)
            self._room += 1
            self._found.append(Update(*split(path), version, None))

    def _crowd(self) -> None:
        self.is_crowded = True
        self.shortfall = f"it has more than {limits.RECORDED_FILES:,} files and folders"
        if not self._history.files:
            raise Refusal("no_checkpoints", self.shortfall)

    # Reading

    def _budget(self) -> int:
        """How many bytes of files may be stored."""
        history, most = self._history, limits.RECORDED_FILE_BYTES
        statuses = chain.from_iterable(files.values() for files in self._files.values())
        wanted = sum(status.size for status in statuses if status.size <= most)
        replaced = [
            *(each.old for each in self._found),
            *(old.version for files in self._old_files.values() for old in files.values()),
        ]
        freed = sum(version.size for version in replaced if version and version.kept)
        budgets = {
            f"it holds more than {limits.RECORDED_BYTES >> 30} GiB": (
                limits.RECORDED_BYTES - history.bytes + freed
            ),
            # Each byte is written twice, and commands need the disk too.
            f"the disk of {history.store.folder} is too full": history.store.free_bytes() // 4,
        }
        if wanted > _BATCH_BYTES:
            room = limits.STORE_BYTES - history.store.used_bytes(history.db)
            budgets[f"the store has reached {limits.STORE_BYTES >> 30} GiB"] = room
        reason = min(budgets, key=budgets.__getitem__)
        if wanted > max(budgets[reason], 0):
            if not history.files:
                raise Refusal("no_checkpoints", reason)
            self.shortfall = self.shortfall or reason
        return budgets[reason]

    def _save(self, attribute: Attribute) -> None:
        if not (self._found or self._files):
            return
        batches = self._batches(self._budget())
        first, second = next(batches, []), next(batches, None)
        if second is None:
            self._commit(first, attribute)
            return
        with ThreadPoolExecutor(1) as writer:
            stored = writer.submit(self._commit, first, attribute)
            for batch in chain([second], batches):
                stored.result()
                stored = writer.submit(self._commit, batch, attribute)
            stored.result()

    def _batches(self, budget: int) -> Iterator[list[Update]]:
        found = self._found
        starts = range(0, len(found), _BATCH_FILES)
        batch: list[Update] = []
        size = 0
        for updates in chain((found[at : at + _BATCH_FILES] for at in starts), self._read(budget)):
            batch += updates
            added = len(updates) * _ROW_BYTES + sum(len(each.data or b"") for each in updates)
            size += added
            self.stored_bytes += added
            if len(batch) >= _BATCH_FILES or size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _commit(self, batch: list[Update], attribute: Attribute) -> None:
        def author_of(update: Update) -> Author | None:
            path = join(update.folder, update.name)
            if self._adopted and not self._adopted.isdisjoint((path, *parents(path))):
                return None
            return attribute(path, update.entry) if callable(attribute) else attribute

        groups: Iterable[tuple[Author | None, Iterable[Update]]] = groupby(batch, author_of)
        if not (callable(attribute) or self._adopted):
            groups = [(attribute, batch)]
        for author, updates in groups:
            changes = self._history.save(list(updates), author)
            if author and changes:
                self.changes.append((author, changes))

    def _read(self, budget: int) -> Iterator[list[Update]]:
        for folder, files in self._files.items():
            names, olds = list(files), self._old_files.get(folder, {})
            if self.shortfall:  # It is the large files that go without.
                names.sort(key=lambda name: files[name].size)
            with self._open(folder) as fd:
                while fd is not None and names:
                    self._pause()
                    now, some = time.time_ns(), names[:_READ_AT_ONCE]
                    read = read_files(fd, some, limits.RECORDED_FILE_BYTES, max(budget, 0))
                    del names[: len(read)]
                    updates = []
                    for name, (status, data) in zip(some, read, strict=False):
                        update = _update(folder, name, olds.get(name), status, data, now)
                        if update:
                            budget -= len(update.data or b"")
                            updates.append(update)
                    yield updates


def _update(
    folder: bytes, name: bytes, old: Entry | None, status: Status, data: bytes | None, now: int
) -> Update | None:
    """For a file that was read at `now`, if it could be. None if there is nothing to save."""
    if data is not None:
        version = Version(status.mode, len(data), True, sha256(data).digest())
    elif stat.S_ISREG(status.mode):
        version = _unread(status, old)
    else:
        return None  # Replaced just now, so an event is on its way.
    changed = status.changed
    is_settled = now - changed > (_TICK_NS if changed % 10**9 else _COARSE_TICK_NS)
    entry = Entry(version, status.inode, status.modified, changed if is_settled else None)
    if old is None:
        return Update(folder, name, None, entry, data)
    if old == entry:
        return None
    is_stored = old.version.digest == version.digest
    return Update(folder, name, old.version, entry, None if is_stored else data)
