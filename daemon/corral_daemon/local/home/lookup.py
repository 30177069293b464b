"""Looks at the host's files for the search of the home, and remembers what the answers rest on."""

import contextlib
import fnmatch
import functools
import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from corral_daemon.base import links
from corral_daemon.base.errors import shortage
from corral_daemon.base.links import Entry
from corral_daemon.base.text import within_any
from corral_daemon.local.workspace import toolchains
from corral_daemon.local.workspace.git.folders import read_bytes

# An inode and its time of change, or None for what is absent.
Stamp = tuple[int, int] | None


def stamp_of(path: str) -> Stamp:
    status = _lstat(path)
    return (status.st_ino, status.st_ctime_ns) if status else None


def _lstat(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError as error:
        if shortage(error):
            raise
    except ValueError:  # A NUL, in a path that a file gave.
        pass
    return None


def _identity(status: os.stat_result | None) -> tuple[int, ...] | None:
    """A new link may get the inode of the one that it replaces."""
    if not status:
        return None
    return status.st_ino, status.st_mode, status.st_ctime_ns if stat.S_ISLNK(status.st_mode) else 0


def _listing(folder: str) -> list[str]:
    with contextlib.suppress(PermissionError, FileNotFoundError, NotADirectoryError):
        return sorted(os.listdir(folder))
    return []


@dataclass
class Opened:
    """The result of a search."""

    open: dict[str, tuple[str, int]] = field(default_factory=dict)  # With its origin and inode.
    settings: set[str] = field(default_factory=set)
    names_home_to_git: set[str] = field(default_factory=set)  # Those of them with `gitdir:~/`.
    links: set[str] = field(default_factory=set)  # On the way to those.
    linked_credentials: set[str] = field(default_factory=set)  # They may lead out of the home.
    # The private folders and those where tools look for settings, with each one's inode or None.
    watched: dict[str, int | None] = field(default_factory=dict)
    stamps: dict[str, Stamp] = field(default_factory=dict, compare=False)

    def is_current(self) -> bool:
        return all(stamp_of(path) == stamp for path, stamp in self.stamps.items())


Match = Callable[[str], object]


class Lookup:
    def __init__(self, private: list[str], writable: list[str]) -> None:
        self.stamps: dict[str, Stamp] = {}
        # Folders of which only some entries matter, with the listings that were made of each.
        self._partly: dict[str, list[tuple[Match, list[str]]]] = {}
        self._private = private
        self._seen: dict[str, os.stat_result | None] = {}
        self._ever_writable = {"/": False, **dict.fromkeys(writable, True)}

    def is_private(self, path: str) -> bool:
        return within_any(path, self._private)

    def depend_on(self, path: str, *, whole: bool = True) -> None:
        if whole:
            self._partly.pop(path, None)
        elif path not in self.stamps:
            self._partly[path] = []
        if path not in self.stamps:
            self.stamps[path] = stamp_of(path)

    def still_holds(self) -> bool:
        """Whether each answer would be the same. A folder may have changed in other entries."""
        for path, then in self.stamps.items():
            now = stamp_of(path)
            if now == then:
                continue
            if not (now and then and now[0] == then[0] and self._has_same_entries(path)):
                return False
            self.stamps[path] = now
        return True

    def _has_same_entries(self, folder: str) -> bool:
        if folder not in self._partly:
            return False
        names = _listing(folder) if self._partly[folder] else []
        return all(
            list(filter(match, names)) == then for match, then in self._partly[folder]
        ) and all(
            _identity(_lstat(path)) == _identity(then)
            for path, then in self._seen.items()
            if path.rpartition("/")[0] == folder
        )

    def has_looked_in(self, folders: list[str]) -> bool:
        return any(folder in self._seen for folder in folders)

    def look(self, path: str) -> os.stat_result | None:
        if path not in self._seen:
            folder = os.path.dirname(path)
            if folder not in self.stamps and self.is_private(folder):
                self.depend_on(folder, whole=False)
            self._seen[path] = _lstat(path)
        return self._seen[path]

    def could_be_planted(self, path: str) -> bool:
        """Whether commands can write there, or could in an earlier session."""
        if path not in self._ever_writable:
            status = self.look(path)
            self._ever_writable[path] = self.could_be_planted(os.path.dirname(path)) or bool(
                status and toolchains.was_writable(path, status)
            )
        return self._ever_writable[path]

    def follow(self, path: str, *, any_link: bool = False) -> Entry | None:
        """None if it is absent, or lies behind a link that a command could have made."""
        return links.follow(path, self.look, (lambda *_: False) if any_link else self._is_suspect)

    def _is_suspect(self, link: str, status: os.stat_result) -> bool:
        if self.could_be_planted(os.path.dirname(link)):
            return True
        return not self.is_private(link) and toolchains.is_anyones(link, status)

    def names_in(self, folder: str, match: Match = bool) -> list[str]:
        self.depend_on(folder, whole=False)
        names = list(filter(match, _listing(folder)))
        if folder in self._partly:
            self._partly[folder].append((match, names))
        return names.copy()

    def matching(self, pattern: str) -> Iterator[Entry]:
        """One part of `pattern` may have a `*`."""
        before, star, after = pattern.partition("*")
        folder, _, start = before.rpartition("/")
        end, slash, rest = after.partition("/")
        parent = self.follow(folder) if star else None
        match = functools.partial(fnmatch.fnmatchcase, pat=f"{start}*{end}")
        names = self.names_in(parent.path, match) if parent else []
        paths = [f"{folder}/{name}{slash}{rest}" for name in names] if star else [pattern]
        return filter(None, map(self.follow, paths))

    def read(self, file: Entry, most: int) -> bytes:
        self.depend_on(file.path)
        return read_bytes(file.path, most)
