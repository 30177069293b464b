"""Compares paths of the workspace with the stored tree, and saves what differs.

This runs with no sandbox, beside commands that can swap a folder for a link to `~/.ssh` at any
moment. So nothing is opened by a whole path: each folder is opened from the one above it, and no
link is followed. It looks first and reads afterwards, so that a workspace past the limits is known
before any of it is copied.
"""

import contextlib
import errno
import hashlib
import os
import stat
import time
from collections.abc import Callable, Container, Iterator
from itertools import chain, groupby
from operator import itemgetter

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.local.workspace.checkpoints.history import (
    Author,
    Change,
    Entry,
    History,
    Row,
    Update,
    entry_of,
    join,
    parents,
    split,
)
from corral_daemon.local.workspace.checkpoints.store import Version, is_folder
from corral_daemon.local.workspace.checkpoints.watcher import Dirty, Look, Watcher

_REBUILT = frozenset(
    b"node_modules __pycache__ .mypy_cache .pytest_cache .ruff_cache .tox .nox .gradle .next "
    b".nuxt .svelte-kit .turbo .parcel-cache".split()
)
# Some projects keep sources under these names. So they count only where a .gitignore has them.
_BUILD_OUTPUT = frozenset(b"build _build dist out target obj".split())
_REBUILT_MARKERS = (b"CACHEDIR.TAG", b"pyvenv.cfg", b"conda-meta", b"CMakeCache.txt")
_LONGEST_PATH = 4096
_ROW_BYTES = 256
_BATCH_FILES = 2000
_BATCH_BYTES = 8 << 20
_READ, _ENTRIES, _TREE = int(Look.READ), int(Look.ENTRIES), int(Look.TREE)
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_UNREACHABLE = (*_GONE, errno.EACCES, errno.EPERM)
_PASS = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY

# Whose a path's change is, given its new entry.
Attribute = Callable[[bytes, Entry | None], Author | None]


@contextlib.contextmanager
def opened(path: bytes, start: int | None = None) -> Iterator[int]:
    """A folder's O_PATH descriptor, reached through no link. With no `start`, from the root."""
    fd = os.open(b"/", _PASS) if start is None else os.dup(start)
    try:
        for name in filter(None, path.split(b"/")):
            inner = os.open(name, _PASS, dir_fd=fd)
            os.close(fd)
            fd = inner
        yield fd
    finally:
        os.close(fd)


def _read(folder: int, name: bytes, most: int) -> tuple[os.stat_result, bytes | None]:
    """The status from before the read. No data, unless it is a file of at most that size."""
    fd = os.open(name, _FILE, dir_fd=folder)
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode) or status.st_size > most:
            return status, None
        data = os.read(fd, status.st_size)
        while len(data) < status.st_size and (more := os.read(fd, status.st_size - len(data))):
            data += more
        return status, data
    finally:
        os.close(fd)


def _entry(version: Version, status: os.stat_result) -> Entry:
    changed = status.st_ctime_ns
    # Two writes within one tick of the file system's clock leave the same time.
    tick = 20_000_000 if changed % 10**9 else 2 * 10**9
    is_settled = time.time_ns() - changed > tick
    return Entry(version, _inode(status), _modified(status), changed if is_settled else None)


def _inode(status: os.stat_result) -> int:
    return status.st_ino & (2**63 - 1)


def _modified(status: os.stat_result) -> int:
    return status.st_mtime_ns & (2**63 - 1)


def _not_kept(status: os.stat_result) -> Version:
    if not stat.S_ISREG(status.st_mode):
        return Version(status.st_mode, kept=False)
    identity = b"%d %d" % (status.st_ino, status.st_mtime_ns)
    return Version(status.st_mode, status.st_size, False, identity)


def _is_same(fd: int, name: bytes, row: Row) -> bool:
    """A short cut for the plain, unchanged files that most of a walk meets."""
    try:
        status = os.lstat(name, dir_fd=fd)
    except FileNotFoundError:
        return False
    return status.st_nlink == 1 and row[1:] == (
        status.st_ino,
        status.st_mtime_ns,
        status.st_ctime_ns,
    )


class Scan:
    """One look at some paths."""

    def __init__(
        self,
        history: History,
        watcher: Watcher,
        excluded: Container[bytes],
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
        self._pause = pause
        self._room = limits.RECORDED_FILES - history.files
        self._found: list[Update] = []
        # To read, by folder: each one's path, old entry and size.
        self._files: dict[bytes, list[tuple[bytes, Entry | None, int]]] = {}
        self._seen: set[bytes] = set()  # Paths that were compared.
        self._folders: list[tuple[bytes, bool]] = []  # To list, and whether with all beneath.
        self._linked: set[int] = set()
        # Folders that were left out until now. What they hold is not new, and is no call's work.
        self._adopted: set[bytes] = set()
        self._dirty: Dirty = {}

    def run(self, dirty: Dirty, attribute: Attribute) -> None:
        self._dirty = dirty
        with opened(self._history.root) as self._root:
            self._look_at(dirty)
            for inode in list(self._linked):
                self._look_at(dict.fromkeys(self._history.names_of(inode), _READ))
            self._save(attribute)

    # Looking

    def _look_at(self, dirty: Dirty) -> None:
        for path in sorted(dirty):  # A folder comes before what it holds.
            look = dirty[path]
            if path and path not in self._seen:
                self._look_at_one(path, look)
            elif not path:
                self._folders.append((b"", bool(look & _TREE)))
            while self._folders:
                self._list(*self._folders.pop())

    def _look_at_one(self, path: bytes, look: int) -> None:
        folder, name = split(path)
        if folder:
            above = self._history.version(folder)
            if not (above and above.kept and is_folder(above)):
                return  # If it is new, it has been listed whole.
        try:
            with opened(folder, self._root) as fd:
                self._compare(fd, path, name, self._history.entry(path), look)
        except OSError as error:
            if error.errno not in _UNREACHABLE:
                raise

    def _list(self, folder: bytes, deep: bool) -> None:
        self._pause()
        try:
            with opened(folder, self._root) as passed:
                fd = os.open(b".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=passed)
        except OSError as error:
            if error.errno not in _UNREACHABLE:
                raise
            return  # What it held counts as unchanged, until an event says otherwise.
        try:
            self._watcher.watch(folder, fd)
            known = self._history.entries(folder)
            prefix, look = join(folder, b""), _TREE if deep else 0
            for name in {*os.listdir(b"/proc/self/fd/%d" % fd), *known}:
                path, row = prefix + name, known.get(name)
                if path in self._seen or (
                    row and path not in self._dirty and _is_same(fd, name, row)
                ):
                    continue
                old = entry_of(row) if row else None
                self._compare(fd, path, name, old, look | self._dirty.get(path, 0))
        finally:
            os.close(fd)

    def _compare(self, fd: int, path: bytes, name: bytes, old: Entry | None, look: int) -> None:
        if path in self._excluded:
            return
        try:
            status = os.lstat(name, dir_fd=fd)
        except FileNotFoundError:
            status = None
        self._seen.add(path)
        mode = status.st_mode if status else 0
        if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):  # They hold no data.
            status = None
        if old and is_folder(old.version) and not stat.S_ISDIR(mode):
            self._drop_beneath(path)
        if status is None:
            if old:
                self._room += 1
                self._found.append(Update(path, old.version, None))
            return
        if old is None:
            if self._room <= 0:
                self._crowd()
                return
            self._room -= 1

        if stat.S_ISREG(mode) and name != b".git":
            self._compare_file(path, status, old, look)
            return
        if stat.S_ISDIR(mode):
            version = self._compare_folder(fd, path, mode, old.version if old else None, look)
        elif stat.S_ISLNK(mode) and name != b".git":
            try:
                version = Version(mode, content=os.readlink(name, dir_fd=fd))
            except OSError:  # Replaced just now, so an event is on its way.
                return
        else:
            version = _not_kept(status)
        if old is None or old.version != version:
            entry = Entry(version, 0, 0, status.st_ctime_ns)
            self._found.append(Update(path, old.version if old else None, entry))

    def _compare_file(
        self, path: bytes, status: os.stat_result, old: Entry | None, look: int
    ) -> None:
        if status.st_nlink > 1:
            self._watcher.watch_link(path, status)
        if (
            old is None
            or look & _READ
            or old.changed != status.st_ctime_ns
            or old.inode != _inode(status)
            or old.modified != _modified(status)
            or old.version[:2] != (status.st_mode, status.st_size)
        ):
            self._files.setdefault(path.rpartition(b"/")[0], []).append((path, old, status.st_size))
            if self._history.files and (status.st_nlink > 1 or old is None):
                self._linked.add(_inode(status))

    def _compare_folder(
        self, fd: int, path: bytes, mode: int, old: Version | None, look: int
    ) -> Version:
        # What is recorded stays so. Or a command could plant a marker, and then delete at will.
        is_known = old is not None and old.kept and is_folder(old)
        if not is_known and self._is_left_out(fd, path):
            return Version(mode, kept=False)
        if not is_known and is_folder(old):
            self._adopted.add(path)
        version = Version(mode)
        if look & _TREE or old != version:  # A new mode may have let us in.
            self._folders.append((path, True))
        elif look & _ENTRIES:
            self._folders.append((path, False))
        return version

    def _is_left_out(self, fd: int, path: bytes) -> bool:
        name = split(path)[1]
        if name == b".git" or name in _REBUILT or len(path) > _LONGEST_PATH:
            return True
        if name in _BUILD_OUTPUT and self._is_ignored(path):
            return True
        return any(os.access(name + b"/" + each, os.F_OK, dir_fd=fd) for each in _REBUILT_MARKERS)

    def _is_ignored(self, path: bytes) -> bool:
        """Only by a line that spells the folder out. If in doubt, it is recorded."""
        name = split(path)[1]
        for folder in (*parents(path), b""):
            with contextlib.suppress(OSError), opened(folder, self._root) as fd:
                text = _read(fd, b".gitignore", 1 << 20)[1] or b""
                lines = {line.strip().rstrip(b"/") for line in text.splitlines()}
                inner = path[len(folder) :].lstrip(b"/")
                if any(line.startswith(b"!") and name in line for line in lines):
                    return False
                if lines & {name, b"**/" + name, inner, b"/" + inner}:
                    return True
        return False

    def _drop_beneath(self, folder: bytes) -> None:
        """Innermost first, so that a kill between two batches leaves no entry without a folder."""
        self._watcher.forget(folder)
        for path, version in reversed(list(self._history.beneath(folder))):
            if is_folder(version):
                self._watcher.forget(path)
            self._seen.add(path)
            self._room += 1
            self._found.append(Update(path, version, None))

    def _crowd(self) -> None:
        self.is_crowded = True
        self.shortfall = f"it has more than {limits.RECORDED_FILES:,} files and folders"
        if not self._history.files:
            raise Refusal("no_checkpoints", self.shortfall)

    # Reading

    def _budget(self) -> int:
        """How many bytes of files may be stored."""
        history, most = self._history, limits.RECORDED_FILE_BYTES
        files = list(chain.from_iterable(self._files.values()))
        wanted = sum(size for _, _, size in files if size <= most)
        replaced = [
            *(each.old for each in self._found),
            *(old.version for _, old, _ in files if old),
        ]
        freed = sum(version.size for version in replaced if version and version.kept)
        disk = os.statvfs(history.store.folder)
        budgets = {
            f"it holds more than {limits.RECORDED_BYTES >> 30} GiB": (
                limits.RECORDED_BYTES - history.bytes + freed
            ),
            # Each byte is written twice, and commands need the disk too.
            f"the disk of {history.store.folder} is too full": disk.f_bavail * disk.f_frsize // 4,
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
        batch: list[Update] = []
        size = 0
        for update in self._updates(self._budget()):
            batch.append(update)
            added = len(update.data or b"") + _ROW_BYTES
            size += added
            self.stored_bytes += added
            if len(batch) >= _BATCH_FILES or size >= _BATCH_BYTES:
                self._commit(batch, attribute)
                batch, size = [], 0
        self._commit(batch, attribute)

    def _commit(self, batch: list[Update], attribute: Attribute) -> None:
        def author_of(update: Update) -> Author | None:
            if self._adopted and not self._adopted.isdisjoint((update.path, *parents(update.path))):
                return None
            return attribute(update.path, update.entry)

        for author, updates in groupby(batch, author_of):
            changes = self._history.save(list(updates), author)
            if author and changes:
                self.changes.append((author, changes))

    def _updates(self, budget: int) -> Iterator[Update]:
        yield from self._found
        for folder, files in self._files.items():
            if self.shortfall:  # It is the large files that go without.
                files.sort(key=itemgetter(2))
            try:
                with opened(folder, self._root) as fd:
                    for path, old, _ in files:
                        self._pause()
                        most = min(limits.RECORDED_FILE_BYTES, max(budget, 0))
                        update = self._read_file(fd, path, old, most)
                        if update and update.entry != old:
                            budget -= len(update.data or b"")
                            yield update
            except OSError as error:
                if error.errno not in _UNREACHABLE:
                    raise

    def _read_file(self, fd: int, path: bytes, old: Entry | None, most: int) -> Update | None:
        """None if it has just been replaced, so that an event is on its way."""
        name, was = path.rpartition(b"/")[2], old.version if old else None
        try:
            try:
                status, data = _read(fd, name, most)
            except PermissionError:
                status, data = os.lstat(name, dir_fd=fd), None
        except OSError as error:
            if error.errno not in (*_GONE, errno.ENXIO):
                raise
            return None
        if not stat.S_ISREG(status.st_mode):
            return None
        if data is not None:
            version = Version(status.st_mode, len(data), True, hashlib.sha256(data).digest())
            if was and was.digest == version.digest:
                data = None
        elif old and (old.inode, old.modified, old.version.size) == (
            _inode(status),
            _modified(status),
            status.st_size,
        ):
            version = old.version._replace(mode=status.st_mode)  # As after `chmod 0`.
        else:
            version = _not_kept(status)
        return Update(path, was, _entry(version, status), data)
