"""Reads and replaces files of the workspace with no sandbox, beside hostile commands.

No link is followed. And a command can take the user's permissions from a folder to hide what it
holds, while git can still enter it, so those are lent back for the length of one look.
"""

import contextlib
import errno
import hashlib
import os
import secrets
import stat
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple, TypeVar

from corral_daemon.base.errors import Refusal, shortage
from corral_daemon.base.text import within_any

T = TypeVar("T")

KEPT_BYTES = 1 << 20
_HASHED_BYTES = 32 << 20
_ATTEMPTS = 16
_PASS = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


class Contents(NamedTuple):
    mode: int
    digest: bytes
    data: bytes | None  # A link's is its target. None if it is large, special or unreadable.
    changed: float


@contextlib.contextmanager
def parent_of(path: str, visit: Callable[[str, int], None] | None = None) -> Iterator[int]:
    """`visit` gets each folder on the way, before it is entered."""
    at, fd = "", os.open("/", _PASS)
    try:
        for name in path.split("/")[1:-1]:
            at, inner = f"{at}/{name}", os.open(name, _PASS, dir_fd=fd)
            os.close(fd)
            fd = inner
            if visit:
                visit(at, fd)
        yield fd
    finally:
        os.close(fd)


class Permissions:
    def __init__(self, root: str) -> None:
        self._root = root
        self._lent: list[tuple[int, int]] = []
        self._is_last_ours = False  # Of the folders on the way.

    def attempt(self, path: str, work: Callable[[], T]) -> T:
        """`work` needs the folders above `path`.

        A live command can take a permission away again at once. That must not pass for a folder
        that is out of everyone's reach, so it is a RuntimeError.
        """
        with contextlib.suppress(PermissionError):
            return work()
        lent = []
        while True:
            try:
                with parent_of(path, self._lend):
                    return work()
            except PermissionError:
                lent.append(len(self._lent))
                if self._is_last_ours and len(lent) < _ATTEMPTS:
                    continue
                if lent[0] == lent[-1]:
                    raise
                raise RuntimeError(f"a command keeps locking a folder above {path}") from None

    def _lend(self, folder: str, fd: int) -> None:
        status = os.fstat(fd)
        self._is_last_ours = len(folder) >= len(self._root) and status.st_uid == os.geteuid()
        if self._is_last_ours and ~status.st_mode & stat.S_IRWXU:
            self._lent.append((os.dup(fd), stat.S_IMODE(status.st_mode)))
            os.chmod(f"/proc/self/fd/{fd}", self._lent[-1][1] | stat.S_IRWXU)

    def take_back(self) -> None:
        while self._lent:
            fd, mode = self._lent.pop()
            with contextlib.suppress(OSError):
                os.chmod(f"/proc/self/fd/{fd}", mode)
            os.close(fd)

    def read(self, path: str) -> Contents | None:
        """None if it has gone, or is a folder."""
        try:
            return self.attempt(path, lambda: _read(path))
        except OSError as error:
            if shortage(error):
                raise
            return None if error.errno in _GONE else Contents(0, b"", None, 0)


def mode_behind_locks(path: str, writable: Collection[str]) -> int:
    """For a path that cannot be reached. 0 if it is absent, or commands cannot reach it either.

    A command can take the permission to enter a folder away, and the next one can give it back. So
    what lies there must not count as absent. The folder stays open, for the view to be built.
    """
    ours = ""  # The last folder on the way, if commands can change its mode.

    def unlock(folder: str, fd: int) -> None:
        nonlocal ours
        status = os.fstat(fd)
        ours = folder if status.st_uid == os.geteuid() and within_any(folder, writable) else ""
        if ours and not status.st_mode & stat.S_IXUSR:
            os.chmod(f"/proc/self/fd/{fd}", stat.S_IMODE(status.st_mode) | stat.S_IXUSR)

    try:
        with parent_of(path, unlock) as folder:
            return os.lstat(os.path.basename(path), dir_fd=folder).st_mode
    except OSError as error:
        if shortage(error):
            raise
        if ours and error.errno not in _GONE:
            message = f"{path} cannot be protected, as {ours} cannot be entered: {error.strerror}"
            raise Refusal("exhausted", message) from None
        return 0


def read_plain(path: str) -> bytes:
    """Empty unless it is a plain file, with no link on the way."""
    with contextlib.suppress(OSError):
        found = _read(path)
        if found and stat.S_ISREG(found.mode):
            return found.data or b""
    return b""


def _read(path: str) -> Contents | None:
    with parent_of(path) as folder:
        # Merely opening a device or a FIFO acts on it.
        fd = os.open(os.path.basename(path), os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
    try:
        status = os.fstat(fd)
        if stat.S_ISDIR(status.st_mode):
            return None
        data = None
        if stat.S_ISLNK(status.st_mode):
            data = os.readlink(b"", dir_fd=fd)
        elif stat.S_ISREG(status.st_mode) and status.st_size <= _HASHED_BYTES:
            with contextlib.suppress(PermissionError), open(f"/proc/self/fd/{fd}", "rb") as file:
                data = file.read(status.st_size)
    finally:
        os.close(fd)
    if data is None:
        identity = b"%d %d" % (status.st_ino, status.st_ctime_ns)
        return Contents(status.st_mode, identity, None, status.st_ctime)
    kept = data if len(data) <= KEPT_BYTES else None
    return Contents(status.st_mode, hashlib.sha256(data).digest(), kept, status.st_ctime)


def write(path: str, mode: int, data: bytes) -> None:
    """By a rename, as a hard link or an open descriptor may lead to what is there."""
    draft = f".corral-{secrets.token_hex(4)}"
    with parent_of(path) as folder:
        try:
            if stat.S_ISLNK(mode):
                os.symlink(data, draft, dir_fd=folder)
            else:
                fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
                with open(fd, "wb") as file:
                    file.write(data)
                    os.fchmod(fd, stat.S_IMODE(mode))
            os.rename(draft, os.path.basename(path), src_dir_fd=folder, dst_dir_fd=folder)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(draft, dir_fd=folder)
            raise


def remove_empty(folder: str, top: str) -> None:
    """From `folder` up to `top`."""
    with contextlib.suppress(OSError):
        while len(folder) >= len(top):
            with parent_of(folder) as parent:
                os.rmdir(os.path.basename(folder), dir_fd=parent)
            folder = os.path.dirname(folder)
