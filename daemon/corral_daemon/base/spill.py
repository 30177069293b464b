"""Files that hold the output that did not fit in memory or in a result.

They lie under the host's /tmp, which no session sees. Each session's own folder is shown to it,
read-only, at the same path: the name in a truncation notice works inside and outside.
"""

import contextlib
import fcntl
import glob
import os
import shutil
import tempfile
from collections import deque

from corral_daemon.base import limits

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Scratch:
    """The daemon's folder. Its lock shows that the daemon lives, and keeps tmpfiles away."""

    def __init__(self) -> None:
        prefix = f"corral-{os.geteuid()}-"  # Short, as sockets under it have little room.
        for folder in glob.glob(f"/tmp/{prefix}*"):
            _remove_if_abandoned(folder)
        self.path = os.path.realpath(tempfile.mkdtemp(prefix=prefix, dir="/tmp"))
        self._lock = os.open(self.path, _FOLDER)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        os.mkdir("locked", dir_fd=self._lock)

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def _remove_if_abandoned(folder: str) -> None:
    with contextlib.suppress(OSError):
        fd = os.open(folder, _FOLDER)
        try:
            # A daemon that is starting has made its folder, and is about to lock it.
            if os.stat("locked", dir_fd=fd).st_uid == os.geteuid():
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
        finally:
            os.close(fd)


class Spills:
    """One session's files. The oldest make way for new ones."""

    def __init__(self, scratch: Scratch) -> None:
        os.makedirs(scratch.path, 0o700, exist_ok=True)
        self.path = tempfile.mkdtemp(prefix="", dir=scratch.path)
        self._files: deque[str] = deque()
        self._count = 0

    def open(self) -> tuple[int, str]:
        sizes = deque(map(_size, self._files))
        while len(sizes) >= limits.SPILL_FILES or sum(sizes) >= limits.SPILL_BYTES:
            sizes.popleft()
            _discard(self._files.popleft())
        self._count += 1
        path = f"{self.path}/{self._count}.log"
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        self._files.append(path)
        return fd, path

    def close(self) -> None:
        try:
            os.rmdir(self.path)  # This works with no descriptor to spare.
        except OSError:
            shutil.rmtree(self.path, ignore_errors=True)


def _size(path: str) -> int:
    try:
        return os.lstat(path).st_size
    except OSError:
        return 0


def _discard(path: str) -> None:
    with contextlib.suppress(OSError):
        # Emptied first, as its process may still hold it open.
        os.close(os.open(path, os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK))
        os.unlink(path)
