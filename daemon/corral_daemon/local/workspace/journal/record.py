"""A patch's journal: what it is about to do, what its files held, and how far it has come.

Journals are in the state folder. Beside the files they would need a folder that can be written,
wake file watchers, escape any rule that names the file, and be open to forgery by a command.

A journal is one file. Its first two lines will mean the same in every version:

    corral patch journal 1
    ["/the/workspace", "/a/file/outside/it"]
    PROGRESS     one letter for the whole patch, and then one for each entry
    CHECKSUM     of the second line, the entries and the old contents
    ENTRIES      as JSON
    the old contents of each entry, and then the new, less the ends that it shares with the old

It is written whole before any file is touched. After that only the letters change, in place, so
that progress needs no disk space and cannot be half written. Its daemon holds a lock on it, which
the kernel drops when the daemon dies: that tells a live patch from an interrupted one.
"""

import contextlib
import enum
import fcntl
import json
import os
import secrets
import time
import zlib
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

import msgspec

from corral import paths
from corral_daemon.base.text import within
from corral_daemon.executor.files import FileStatus

WHOLE, PARTIAL = ".journal", ".partial"
README = "README.txt"

_TITLE, _VERSION = b"corral patch journal ", b"1\n"
_APPLYING, _COMMITTED = b"A", b"C"
_NAME_BYTES = 240
_BLOCK = 64 << 10


class Progress(enum.Enum):
    """An "-ing" is noted before the work and an "-ed" after it, so only the first is in doubt."""

    UNTOUCHED = b"-"
    RENAMING = b"n"  # Or making folders.
    CREATING = b"c"
    CREATED = b"C"
    REWRITING = b"w"
    REWRITTEN = b"W"


class Entry(NamedTuple):
    """A change, with the name that its source gets while it is deleted but can still come back."""

    source: str | None
    target: str | None
    aside: str | None
    folders: tuple[str, ...]
    status: FileStatus | None
    old: bytes | None
    new: bytes


class _Row(NamedTuple):
    """An entry as it is stored."""

    source: str | None
    target: str | None
    aside: str | None
    folders: tuple[str, ...]
    status: FileStatus | None
    old_size: int | None
    head: int  # The new contents are this much of the start of the old,
    middle: int  # this much of their own,
    tail: int  # and this much of the end of the old.


class DamagedJournal(Exception):
    pass


class Heading(NamedTuple):
    scope: list[str]  # The workspace first. It is "/" if that cannot be read.
    is_other_version: bool


def folder() -> str:
    return os.path.join(paths.state_folder(), "journal")


def read_heading(file: BinaryIO) -> Heading:
    title = file.readline(256)
    try:
        scope = msgspec.convert(json.loads(file.readline()), list[str])
    except (ValueError, msgspec.ValidationError):
        scope = []
    version = title.removeprefix(_TITLE)
    return Heading(scope or ["/"], version != _VERSION and version.strip().isdigit())


class Journal:
    def __init__(self, name: str, fd: int, letters_at: int, entries: list[Entry]) -> None:
        self.name = name
        self.entries = entries
        self.progress = [Progress.UNTOUCHED] * len(entries)
        self.committed = False
        self._fd = fd
        self._letters_at = letters_at

    @classmethod
    def create(cls, workspace: str, entries: list[Entry]) -> "Journal":
        """Raises OSError, and then leaves nothing."""
        named = (path for entry in entries for path in (entry.source, entry.target) if path)
        scope = _line([workspace, *(path for path in named if not within(path, workspace))])
        listed = list(map(_row_of, entries))
        rows = _line(listed)
        olds = [entry.old for entry in entries if entry.old]
        heading = _TITLE + _VERSION + scope
        letters = _APPLYING + Progress.UNTOUCHED.value * len(entries) + b"\n"
        checksum = _checksum([scope, rows, *olds])
        name, fd = _open_locked()
        path = os.path.join(folder(), name)
        try:
            with open(fd, "wb", closefd=False) as file:
                file.writelines([heading, letters, checksum, rows, *olds])
                for entry, row in zip(entries, listed, strict=True):
                    file.write(memoryview(entry.new)[row.head : row.head + row.middle])
            os.rename(path + PARTIAL, path + WHOLE)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(path + PARTIAL)
            os.close(fd)
            raise
        return cls(name, fd, len(heading), entries)

    @classmethod
    def load(cls, name: str, file: BinaryIO) -> "Journal":
        """`file` is open for reading and writing, and stays the caller's to close."""
        title, scope = file.readline(), file.readline()
        letters_at = file.tell()
        letters, checksum, rows = file.readline(), file.readline(), file.readline()
        try:
            listed = msgspec.convert(json.loads(rows), list[_Row])
            progress = [Progress(bytes([letter])) for letter in letters[1:-1]]
        except (ValueError, msgspec.ValidationError):
            raise DamagedJournal from None
        size = file.tell() + sum((row.old_size or 0) + row.middle for row in listed)
        if size != os.fstat(file.fileno()).st_size or len(progress) != len(listed):
            raise DamagedJournal
        olds = [None if row.old_size is None else file.read(row.old_size) for row in listed]
        if (
            title != _TITLE + _VERSION
            or letters[:1] not in (_APPLYING, _COMMITTED)
            or checksum != _checksum([scope, rows, *filter(None, olds)])
        ):
            raise DamagedJournal
        entries = []
        for row, old in zip(listed, olds, strict=True):
            shared = old or b""
            new = shared[: row.head] + file.read(row.middle) + shared[len(shared) - row.tail :]
            entries.append(Entry(*row[:5], old, new))
        journal = cls(name, file.fileno(), letters_at, entries)
        journal.progress, journal.committed = progress, letters[:1] == _COMMITTED
        return journal

    def note(self, index: int, progress: Progress) -> None:
        if self.progress[index] is not progress:
            os.pwrite(self._fd, progress.value, self._letters_at + 1 + index)
            self.progress[index] = progress

    def commit(self) -> None:
        """From here on an interrupted patch is finished, and not rolled back."""
        os.pwrite(self._fd, _COMMITTED, self._letters_at)
        self.committed = True

    def discard(self) -> None:
        try:
            os.unlink(os.path.join(folder(), self.name + WHOLE))
        except OSError:
            # An empty journal is as good as none.
            with contextlib.suppress(OSError):
                os.ftruncate(self._fd, 0)

    def close(self) -> None:
        os.close(self._fd)


class KeptFolder:
    """Originals that could not be put back. They stay until the user deletes them."""

    def __init__(self, journal_name: str) -> None:
        self.path = os.path.join(paths.state_folder(), f"patch-{journal_name}")

    def place_for(self, index: int, original: str) -> str:
        name = os.fsdecode(os.fsencode(original)[-_NAME_BYTES:]).replace("/", "%")
        return f"{self.path}/{index + 1}{name}"

    def make(self) -> None:
        os.makedirs(self.path, 0o700, exist_ok=True)

    def write(self, place: str, data: bytes) -> None:
        """Under another name at first, so that nobody restores half a copy."""
        self.make()
        draft = f"{self.path}/unfinished"
        try:
            with open(draft, "wb") as file:
                file.write(data)
            os.rename(draft, place)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)


def _row_of(entry: Entry) -> _Row:
    old, new = entry.old or b"", memoryview(entry.new)
    room = min(len(old), len(new)) - _BLOCK
    head = tail = 0
    while head <= room and old.startswith(new[head : head + _BLOCK], head):
        head += _BLOCK
    while head + tail <= room:
        end = len(new) - tail
        if not old.endswith(new[end - _BLOCK : end], 0, len(old) - tail):
            break
        tail += _BLOCK
    old_size = None if entry.old is None else len(old)
    return _Row(*entry[:5], old_size, head, len(new) - head - tail, tail)


def _open_locked() -> tuple[str, int]:
    while True:
        # Names sort by age.
        name = f"{time.time_ns() // 1000}-{secrets.token_hex(4)}"
        path = os.path.join(folder(), name + PARTIAL)
        try:
            fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        except FileNotFoundError:
            os.makedirs(folder(), 0o700, exist_ok=True)
            continue
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(fd).st_nlink:
                return name, fd
        except BlockingIOError:
            pass
        except OSError:
            os.close(fd)
            os.unlink(path)
            raise
        # Before it was locked, another session took it for a dead daemon's, and removes it.
        os.close(fd)


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _checksum(parts: Iterable[bytes]) -> bytes:
    value = 0
    for part in parts:
        value = zlib.crc32(part, value)
    return b"%08x\n" % value
