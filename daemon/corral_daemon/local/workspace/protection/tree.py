"""An index of the paths in one folder that matter by their names.

Undo's watcher leaves out `node_modules` and `.git`, gives up on a large workspace and can be turned
off, and none of that may lift a protection. This one hears only of names that come and go, so a
write to an ordinary file causes no event. Each file that matters has a watch of its own, which also
reports a write through another hard link. What cannot be watched is compared before each look.
"""

import contextlib
import errno
import fcntl
import os
import re
import select
import stat
import struct
import termios
import time
from collections.abc import Callable, Container, Iterable, Iterator
from enum import Enum, auto
from typing import ClassVar, NamedTuple

from corral_daemon.base.errors import shortage
from corral_daemon.local.sandbox.paths import with_parents
from corral_daemon.local.workspace.checkpoints.watcher import allowance, is_remote
from corral_daemon.local.workspace.protection.entries import Permissions
from corral_daemon.policy import protected
from corral_daemon.policy.patterns import Pattern, name_expression
from corral_native.descriptors import inotify_add_watch, inotify_init, inotify_rm_watch

_OVERFLOW_OR_UNMOUNT, _IS_FOLDER = 0x6000, 0x40000000
_ONLY_FOLDER, _NO_LINK, _ADD = 0x1000000, 0x2000000, 0x20000000
_FOLDER_MASK = 0xFC0 | _ONLY_FOLDER | _NO_LINK  # Names come or go, or the folder itself does.
_FILE_MASK = 0xE | _NO_LINK | _ADD  # Its contents or its mode change.
_EVENT = struct.Struct("iIII")
_POLLED_ON_THE_LOOP = 8
_TICK_NS = 20_000_000  # Two changes within this may leave the same time.

# Git takes a folder for its own by these, whatever its name.
_MARKS_OF_GIT = ("head", "objects", "commondir")
_HOLDING_SETTINGS = ("hooks", "modules", "worktrees")  # Of a git folder.
_EXACT_NAMES = (*protected.SETTINGS_NAMES, *protected.REGISTRY_SETTINGS, *_MARKS_OF_GIT, ".git")
_NAMES = "|".join(map(re.escape, _EXACT_NAMES))
_NAMES = rf"(?ais:(?=[.hoc])(?:{_NAMES}|\.(?:env|flaskenv|dev\.vars).*)|.*+(?<=\.env))\Z"


class Kind(Enum):
    SETTINGS = auto()  # Or a hook.
    CONFIG = auto()  # Of a git folder.
    POINTER = auto()  # To a git folder.
    ENV = auto()  # Or a registry's settings.


_IN_GIT = {
    "config": Kind.CONFIG,
    "config.worktree": Kind.CONFIG,
    "commondir": Kind.POINTER,
    "hooks": Kind.SETTINGS,
}


class Entry(NamedTuple):
    kind: Kind
    part: str  # The protected name or git folder that it is, or lies in. A grant names this.


class _Folder:
    __slots__ = ("is_git", "names", "part")

    def __init__(self, part: str | None) -> None:
        self.part = part  # Set if all that it holds is protected.
        self.is_git = False
        self.names: set[str] = set()  # Of its folders, entries and matches.


def _is_git(names: Container[str]) -> bool:
    return "head" in names and ("objects" in names or "commondir" in names)


def _times(path: str) -> tuple[int, int]:
    try:
        status = os.lstat(path)
    except OSError:
        return 0, 0
    return status.st_ino, status.st_ctime_ns


class Tree:
    """For one thread at a time."""

    _all_watches: ClassVar[int] = 0

    def __init__(self, root: str, excluded: Container[str], *, only_patterns: bool) -> None:
        self.root = root
        self.entries: dict[str, Entry] = {}
        self.folders: dict[str, _Folder] = {}
        self.git_folders: set[str] = set()
        self.matches: set[str] = set()
        self.changes = 0
        self.match_changes = 0
        self.index_changes = 0  # Of any repository.
        self.patterns: frozenset[Pattern] = frozenset()
        self.programs: frozenset[str] = frozenset()
        self.dirty = {root}
        self.unwatched: dict[str, tuple[int, int]] = {}
        self.permissions = Permissions(root)
        self.fd: int | None = None
        self._excluded = excluded
        self.only_patterns = only_patterns
        self._may_matter = re.compile(_NAMES).match
        self._above_programs: set[str] = set()
        self._routes: set[str] = set()  # Where a link would change what another path means.
        self._watches: dict[str, int] = {}
        self._watched: dict[int, set[str]] = {}
        self._most_watches = 0
        self._touched: set[str] = set()
        self._queue = select.poll()
        with contextlib.suppress(OSError):
            self.fd = inotify_init()
            self._queue.register(self.fd, select.POLLIN)

    def close(self) -> None:
        """It can take the kernel some milliseconds."""
        if self.fd is not None:
            fd, self.fd = self.fd, None
            Tree._all_watches -= len(self._watched)
            os.close(fd)

    def add_patterns(self, patterns: Iterable[Pattern]) -> None:
        if not self.patterns.issuperset(patterns):
            self.patterns = self.patterns.union(patterns)
            names = {name_expression(pattern.parts[-1]) for pattern in self.patterns}
            self._may_matter = re.compile("|".join((_NAMES, *names))).match
            self.dirty.add(self.root)

    def set_programs(self, programs: frozenset[str], pointed_to: Iterable[str]) -> None:
        self.dirty |= programs ^ self.programs
        self.programs, self._above_programs = programs, with_parents(programs)
        self._routes = self._above_programs | with_parents(pointed_to)

    # Events

    def has_events(self) -> bool:
        return bool(self._queue.poll(0))

    def is_stale(self) -> bool:
        """For the loop, so it does bounded work. An ordinary file's coming or going ends here."""
        if self._queue.poll(0):
            self._read_events(16 << 10)
            if self._queue.poll(0):
                return True
        if self.unwatched:
            if len(self.unwatched) > _POLLED_ON_THE_LOOP:
                return True
            if any(_times(path) != seen for path, seen in self.unwatched.items()):
                return True
        return bool(self.dirty)

    def _read_events(self, most: int) -> None:
        assert self.fd is not None
        events, at = os.read(self.fd, most), 0
        while at < len(events):
            watch, mask, _, length = _EVENT.unpack_from(events, at)
            at += _EVENT.size + length
            name = os.fsdecode(events[at - length : at].rstrip(b"\0"))
            if mask & _OVERFLOW_OR_UNMOUNT:
                self.dirty.add(self.root)
            for path in self._watched.get(watch, ()):
                if not name:
                    self.dirty.add(path)
                elif path in self.folders:
                    self._note(path, name, bool(mask & _IS_FOLDER))

    def _note(self, parent: str, name: str, is_folder: bool) -> None:
        folder, path = self.folders[parent], f"{parent.rstrip('/')}/{name}"
        if folder.is_git and name == "index":
            self.index_changes += 1
            return
        if name == "HEAD" and parent.endswith("/.git"):  # Each switch replaces it.
            return
        is_notable = self._may_matter(name) or (folder.is_git and name.lower() in _IN_GIT)
        is_protected = folder.part or path in self._routes
        if is_notable or is_protected or (is_folder and self._descends(parent, name)):
            self.dirty.add(path)

    # Looking

    def refresh(self, pause: Callable[[], None]) -> set[str]:
        """Gives the entries, git folders and routes that may have come, gone or changed."""
        if self.root in self.dirty:
            self._most_watches = allowance("watches")
        if self.fd is not None and self.has_events():
            # Only what is queued by now, or a busy process would keep it going.
            (queued,) = struct.unpack("i", fcntl.ioctl(self.fd, termios.FIONREAD, bytes(4)))
            self._read_events(queued)
        for path, seen in list(self.unwatched.items()):
            if _times(path) != seen:
                self._compare(path)
        dirty, self.dirty = self.dirty, set()
        self.changes += len(dirty)
        for path in list(dirty):
            parent, name = os.path.split(path)
            folder = self.folders.get(parent) if name.lower() in _MARKS_OF_GIT else None
            if folder and self._is_git_now(parent) != folder.is_git:
                dirty.add(parent)
        self._touched |= dirty & self._routes
        # A folder that has moved keeps its watch, so its old place is dropped first.
        for path in dirty:
            self._drop(path)
        for path in sorted(dirty):
            parent, name = os.path.split(path)
            todo: list[tuple[str, str | None]] = [(path, None)] if path == self.root else []
            if path != self.root and parent in self.folders and path not in self.folders:
                with self._tolerating():
                    todo = self._add(parent, name, self._is_folder(path))
            while todo:
                pause()
                try:
                    todo += self._list(*todo.pop())
                except OSError as error:  # As `_tolerating` does, which would slow the walk.
                    if shortage(error):
                        raise
        touched, self._touched = self._touched, set()
        return touched

    @contextlib.contextmanager
    def _tolerating(self) -> Iterator[None]:
        """What has gone will cause an event, and what the user cannot reach does no harm."""
        try:
            yield
        except OSError as error:
            if shortage(error):
                raise

    def _is_folder(self, path: str) -> bool:
        return stat.S_ISDIR(self.permissions.attempt(path, lambda: os.lstat(path)).st_mode)

    def _is_git_now(self, folder: str) -> bool:
        names = set()
        for name in ("HEAD", "objects", "commondir"):
            with self._tolerating():
                self._is_folder(f"{folder}/{name}")
                names.add(name.lower())
        return folder.endswith("/.git") or _is_git(names)

    def _compare(self, path: str) -> None:
        """Does for an unwatched path what its events would have done."""
        if path not in self.folders or _times(path)[0] != self.unwatched[path][0]:
            self.dirty.add(path)
            return
        self._poll(path)
        with self._tolerating():
            listing = self.permissions.attempt(f"{path}/.", lambda: _listing(path))
            for name in self.folders[path].names - listing.keys():
                self.dirty.add(f"{path}/{name}")
            for name, is_folder in listing.items():
                if not (is_folder and f"{path}/{name}" in self.folders):
                    self._note(path, name, is_folder)

    def _descends(self, parent: str, name: str) -> bool:
        path = f"{parent.rstrip('/')}/{name}"
        if path in self._excluded:
            return False
        if self.only_patterns:
            return any(pattern.may_match_in(path) for pattern in self.patterns)
        if self.folders[parent].is_git and "/.git/" in path[len(self.root) :]:
            return name.lower() in _HOLDING_SETTINGS or path in self._above_programs
        return True

    def _list(self, path: str, part: str | None) -> list[tuple[str, str | None]]:
        def watch_and_list() -> dict[str, bool]:
            self._watch(path, _FOLDER_MASK)  # First, or a new entry could slip in between.
            return _listing(path)

        listing = self.permissions.attempt(f"{path}/.", watch_and_list)
        self.folders[path] = folder = _Folder(part)
        notable = set(filter(self._may_matter, listing))
        if path.endswith("/.git") or (notable and _is_git({name.lower() for name in notable})):
            folder.is_git = True
            self.git_folders.add(path)
            self._touched.add(path)
        takes_all = part or folder.is_git or path in self._above_programs
        todo = []
        for name, is_folder in listing.items():
            if is_folder or takes_all or name in notable:
                todo += self._add(path, name, is_folder)
        return todo

    def _add(self, parent: str, name: str, is_folder: bool) -> list[tuple[str, str | None]]:
        """Gives the folder that is to be listed, if it is one."""
        folder, path = self.folders[parent], f"{parent.rstrip('/')}/{name}"
        may_match = self.patterns and self._may_matter(name)
        if may_match and any(pattern.matches(path) for pattern in self.patterns):
            folder.names.add(name)
            self.matches.add(path)
            self.match_changes += 1
        entry = None if self.only_patterns else self._entry(parent, name, is_folder)
        if is_folder:
            if not self._descends(parent, name):
                return []
            folder.names.add(name)
            is_whole = entry and not protected.holds_checkouts(path)
            return [(path, entry.part if entry and is_whole else None)]
        if entry:
            folder.names.add(name)
            self.entries[path] = entry
            self._touched.add(path)
            try:
                self._watch(path, _FILE_MASK)
            except OSError:  # Only a file that can be read can be watched.
                self._poll(path)
        return []

    def _entry(self, parent: str, name: str, is_folder: bool) -> Entry | None:
        folder, path, name = self.folders[parent], f"{parent}/{name}", name.lower()
        if folder.is_git and name in _IN_GIT and (name == "hooks" or not is_folder):
            return Entry(_IN_GIT[name], folder.part or parent)
        if folder.part:
            is_harmless = protected.is_harmless(path)
            return None if is_harmless and not is_folder else Entry(Kind.SETTINGS, folder.part)
        if name in protected.SETTINGS_NAMES or path in self.programs:
            return Entry(Kind.SETTINGS, path)
        if is_folder:
            return None
        if name == ".git":
            return Entry(Kind.POINTER, path)
        if path in self._above_programs and os.path.islink(path):
            return Entry(Kind.SETTINGS, path)
        return Entry(Kind.ENV, path) if protected.may_hold_secrets(path) else None

    def _drop(self, top: str) -> None:
        parent, name = os.path.split(top)
        if parent in self.folders:
            self.folders[parent].names.discard(name)
        todo = [top]
        for path in todo:
            self._unwatch(path)
            folder = self.folders.pop(path, None)
            if folder:
                todo += (f"{path.rstrip('/')}/{name}" for name in folder.names)
            if self.entries.pop(path, None) or path in self.git_folders:
                self.git_folders.discard(path)
                self._touched.add(path)
            if path in self.matches:
                self.matches.remove(path)
                self.match_changes += 1
        if top == self.root:
            self._poll(top)  # It may not exist just now.

    # Watches

    def _watch(self, path: str, mask: int) -> None:
        self._unwatch(path)
        if path == self.root and is_remote(os.stat(path).st_dev):
            self._most_watches = 0  # Another machine's changes cause no event.
        if self.fd is None or Tree._all_watches >= self._most_watches:
            self._poll(path)
            return
        try:
            watch = inotify_add_watch(self.fd, os.fsencode(path), mask)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.ENOMEM):
                raise
            self._poll(path)
            return
        Tree._all_watches += watch not in self._watched
        self._watches[path] = watch
        self._watched.setdefault(watch, set()).add(path)

    def _poll(self, path: str) -> None:
        inode, changed = _times(path)
        self.unwatched[path] = inode, changed if time.time_ns() - changed > _TICK_NS else -1

    def _unwatch(self, path: str) -> None:
        self.unwatched.pop(path, None)
        watch = self._watches.pop(path, None)
        if watch is None or self.fd is None:
            return
        self._watched[watch].remove(path)
        if not self._watched[watch]:
            del self._watched[watch]
            Tree._all_watches -= 1
            with contextlib.suppress(OSError):  # It went with its file.
                inotify_rm_watch(self.fd, watch)


def _listing(folder: str) -> dict[str, bool]:
    """Each name, and whether it is a folder's."""
    with os.scandir(folder) as entries:
        return {entry.name: entry.is_dir(follow_symlinks=False) for entry in entries}
