"""Changes the contents of several open files, all or none.

The files are written in place. A new file renamed over the old one would lose its hard links, owner
and attributes, and cannot be put over a mount point or in a folder that is read-only. So that a
full disk finds nothing overwritten, and an undo needs no new space, all files first grow, then
change, and only then shrink. Meanwhile their old contents are also on disk, in case of a kill.
"""

import contextlib
import os
import stat
from collections.abc import Iterator

from corral_daemon.handlers.patch import originals

_BLOCK = 256 << 10
CHANGED = "it changed while the patch was being applied"
# Each session has its own gate, and two that share a file could both pass the check.
_writers: dict[tuple[int, int], "Rewrite"] = {}


class WriteError(Exception):
    def __init__(self, path: str, why: str) -> None:
        self.path = path
        self.why = why
        self.left: list[str] = []  # What could not be put back.
        self.originals: str | None = None  # The folder that has what those held.


@contextlib.contextmanager
def blaming(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(path, error.strerror or str(error)) from None


def write_all(fd: int, data: bytes, start: int = 0, end: int | None = None) -> None:
    rest = memoryview(data)[start:end]
    while rest:
        count = os.pwrite(fd, rest, start)
        rest, start = rest[count:], start + count


def holds(fd: int, data: bytes) -> bool:
    blocks = range(0, len(data) + 1, _BLOCK)
    return all(os.pread(fd, _BLOCK, at) == data[at : at + _BLOCK] for at in blocks)


class Rewrite:
    def __init__(self, path: str, fd: int, old: bytes, new: bytes) -> None:
        self.path = path
        self.touched = False
        self._fd = fd
        self.old = old
        self._new = new
        self._before = self._left_as = os.fstat(fd)
        self.inode = self._before.st_dev, self._before.st_ino

    def check(self) -> None:
        self._before = self._left_as = os.fstat(self._fd)
        if not holds(self._fd, self.old):
            raise WriteError(self.path, CHANGED)

    def grow(self) -> None:
        if len(self._new) > len(self.old):
            with self._writing():
                write_all(self._fd, self._new, len(self.old))

    def overwrite(self) -> None:
        shared = min(len(self.old), len(self._new))
        with self._writing():
            for start in range(0, shared, _BLOCK):
                end = min(start + _BLOCK, shared)
                if self.old[start:end] != self._new[start:end]:
                    write_all(self._fd, self._new, start, end)

    def shrink(self) -> None:
        with self._writing():
            os.ftruncate(self._fd, len(self._new))
            self._restore_mode()

    def undo(self) -> None:
        """What someone else has written since is not overwritten."""
        with self._writing():
            os.ftruncate(self._fd, len(self.old))
            for start in range(0, len(self.old), _BLOCK):
                if os.pread(self._fd, _BLOCK, start) != self.old[start : start + _BLOCK]:
                    write_all(self._fd, self.old, start, start + _BLOCK)
            self._restore_mode()
            with contextlib.suppress(PermissionError):  # Only its owner may.
                os.utime(self._fd, ns=(self._before.st_atime_ns, self._before.st_mtime_ns))

    def _restore_mode(self) -> None:
        """A write clears the set-user-ID and set-group-ID bits."""
        if os.fstat(self._fd).st_mode != self._before.st_mode:
            with contextlib.suppress(PermissionError):
                os.fchmod(self._fd, stat.S_IMODE(self._before.st_mode))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        if stamp(os.fstat(self._fd)) != stamp(self._left_as):
            raise WriteError(self.path, CHANGED)
        self.touched = True
        try:
            yield
        finally:
            self._left_as = os.fstat(self._fd)


def stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def rewrite_all(rewrites: list[Rewrite]) -> None:
    """Raises WriteError."""
    if not rewrites:
        return
    copies = originals.save({rewrite.path: rewrite.old for rewrite in rewrites})
    try:
        _rewrite_or_undo(rewrites)
    except WriteError as error:
        if error.left:
            error.originals = copies
        else:
            originals.discard(copies)
        raise
    originals.discard(copies)


def _rewrite_or_undo(rewrites: list[Rewrite]) -> None:
    try:
        for rewrite in rewrites:
            if _writers.setdefault(rewrite.inode, rewrite) is not rewrite:
                raise WriteError(rewrite.path, CHANGED)
        for step in (Rewrite.check, Rewrite.grow, Rewrite.overwrite, Rewrite.shrink):
            for rewrite in rewrites:
                with blaming(rewrite.path):
                    step(rewrite)
    except WriteError as error:
        for rewrite in reversed(rewrites):
            try:
                if rewrite.touched:
                    rewrite.undo()
            except (OSError, WriteError):
                error.left.append(rewrite.path)
        raise
    finally:
        for rewrite in rewrites:
            if _writers.get(rewrite.inode) is rewrite:
                del _writers[rewrite.inode]
