"""Looks at the host's files for the search of the home, and remembers what the answers rest on."""

import contextlib
import fnmatch
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from corral_daemon.base.errors import shortage
from corral_daemon.base.text import within_any
from corral_daemon.local.workspace import toolchains
from corral_daemon.local.workspace.git.folders import read_bytes

_MAX_LINKS = 40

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


@dataclass
class Opened:
    """The result of a search."""

    open: dict[str, tuple[str, int]] = field(default_factory=dict)  # With its origin and inode.
    settings: set[str] = field(default_factory=set)
    links: set[str] = field(default_factory=set)  # On the way to those.
    linked_credentials: set[str] = field(default_factory=set)  # They may lead out of the home.
    # Where tools look for their settings, and the host may add some at any moment.
    settings_folders: set[str] = field(default_factory=set)
    stamps: dict[str, Stamp] = field(default_factory=dict, compare=False)

    def is_current(self) -> bool:
        return all(stamp_of(path) == stamp for path, stamp in self.stamps.items())


class Entry(NamedTuple):
    path: str  # With no link in it.
    status: os.stat_result
    links: list[str]  # On the way to it.

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.status.st_mode)

    @property
    def is_program(self) -> bool:
        return self.is_file and bool(self.status.st_mode & stat.S_IXUSR)


class Lookup:
    def __init__(self, private: list[str], writable: list[str]) -> None:
        self.stamps: dict[str, Stamp] = {}
        self._private = private
        self._seen: dict[str, os.stat_result | None] = {}
        self._ever_writable = {"/": False, **dict.fromkeys(writable, True)}

    def is_private(self, path: str) -> bool:
        return within_any(path, self._private)

    def depend_on(self, path: str) -> None:
        if path not in self.stamps:
            self.stamps[path] = stamp_of(path)

    def look(self, path: str) -> os.stat_result | None:
        if path not in self._seen:
            folder = os.path.dirname(path)
            if folder not in self.stamps and self.is_private(folder):
                self.depend_on(folder)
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
        at, todo = "", path.split("/")[::-1]
        links: list[str] = []
        while todo:
            name = todo.pop()
            if name in ("", ".", ".."):
                at = at.rpartition("/")[0] if name == ".." else at
                continue
            folder, at = at, f"{at}/{name}"
            status = self.look(at)
            if not status:
                return None
            if stat.S_ISLNK(status.st_mode):
                if len(links) == _MAX_LINKS or (not any_link and self._is_suspect(at, status)):
                    return None
                try:
                    target = os.readlink(at)
                except OSError:
                    return None
                links.append(at)
                todo += target.split("/")[::-1]
                at = "" if target.startswith("/") else folder
        status = self.look(at or "/")
        return Entry(at or "/", status, links) if status else None

    def _is_suspect(self, link: str, status: os.stat_result) -> bool:
        if self.could_be_planted(os.path.dirname(link)):
            return True
        return not self.is_private(link) and toolchains.is_anyones(link, status)

    def names_in(self, folder: str) -> list[str]:
        self.depend_on(folder)
        with contextlib.suppress(PermissionError, FileNotFoundError, NotADirectoryError):
            return sorted(os.listdir(folder))
        return []

    def matching(self, pattern: str) -> Iterator[Entry]:
        """One part of `pattern` may have a `*`."""
        before, star, after = pattern.partition("*")
        folder, _, start = before.rpartition("/")
        end, slash, rest = after.partition("/")
        parent = self.follow(folder) if star else None
        names = fnmatch.filter(self.names_in(parent.path), f"{start}*{end}") if parent else []
        paths = [f"{folder}/{name}{slash}{rest}" for name in names] if star else [pattern]
        return filter(None, map(self.follow, paths))

    def read(self, file: Entry, most: int) -> bytes:
        self.depend_on(file.path)
        return read_bytes(file.path, most)
