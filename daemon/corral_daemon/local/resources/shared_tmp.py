"""How much a session keeps in the host's /tmp and /dev/shm, where it has no mounts of its own.

No quota applies there, and others write there too. The broker notes each name that the session
creates as a claim, and counting walks those. A walk is slow, so between walks the growth of the
whole file system serves as an upper bound.
"""

import contextlib
import os
import shutil
import stat

from corral_daemon.local.resources.tree import Sizes

_FOLDERS = {"tmp-file": "/tmp", "shm-file": "/dev/shm"}  # By the kind of claim.
FOLDERS = tuple(f"{folder}/" for folder in _FOLDERS.values())


def _used() -> list[int]:
    """For each folder apart, or space that is freed under one would hide growth under the other."""
    return [shutil.disk_usage(at).used if os.path.isdir(at) else 0 for at in _FOLDERS.values()]


class SharedTmp:
    def __init__(self, private: str) -> None:
        self._private = private
        self.counted = 0
        self.sizes: Sizes = {}  # Of each file, as last counted.
        self._used = _used()

    def at_most(self) -> int:
        """Counting takes a walk. This is what was counted, and all that anyone has added since."""
        used = _used()
        self._used = list(map(min, self._used, used))
        return self.counted + sum(used) - sum(self._used)

    def count(self) -> int:
        self._used = _used()
        todo = [f"{self._private}/tmp", f"{self._private}/claims/shadow"]
        for kind, folder in _FOLDERS.items():
            with contextlib.suppress(FileNotFoundError):
                for claim in list(os.scandir(f"{self._private}/claims/{kind}")):
                    with contextlib.suppress(OSError):
                        path = f"{folder}/{claim.name}"
                        # The name may since have passed to someone else's file.
                        if os.readlink(claim).startswith(f"{os.lstat(path).st_ino}:"):
                            todo.append(path)
        sizes = {}
        while todo:
            path = todo.pop()
            with contextlib.suppress(OSError):
                status = os.lstat(path)
                sizes[status.st_dev, status.st_ino] = status.st_blocks * 512
                if stat.S_ISDIR(status.st_mode):
                    todo += (f"{path}/{name}" for name in os.listdir(path))
        self.sizes, self.counted = sizes, sum(sizes.values())
        return self.counted

    def has_allocated(self, keeper: int, since: float) -> bool:
        """Whether its command has used `fallocate` here (native/src/cell/broker/space.c)."""
        try:
            return float(os.readlink(f"{self._private}/claims/allocation/{keeper}")) > since
        except FileNotFoundError:
            return False
