"""Opens folders of the workspace with no sandbox.

A command beside this can swap a folder for a link to `~/.ssh` at any moment. So nothing is opened
by a whole path: each folder is opened from the one above it, and no link is followed.
"""

import contextlib
import errno
import os
from collections.abc import Iterator

# The errors of a folder that has gone or is closed. An event will tell if that changes.
UNREACHABLE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES, errno.EPERM)
_PASS = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
_LIST = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def _open(path: bytes, start: int | None) -> int:
    fd = os.open(b"/", _PASS) if start is None else os.dup(start)
    for name in filter(None, path.split(b"/")):
        try:
            inner = os.open(name, _PASS, dir_fd=fd)
        finally:
            os.close(fd)
        fd = inner
    return fd


@contextlib.contextmanager
def opened(path: bytes, start: int | None = None) -> Iterator[int]:
    """A folder's O_PATH descriptor. With no `start`, from the root."""
    fd = _open(path, start)
    try:
        yield fd
    finally:
        os.close(fd)


class Folders:
    """Opens one folder of a tree after another. Most have the same parent as the last."""

    def __init__(self, root: bytes) -> None:
        self.root = self._parent_fd = _open(root, None)
        self._parent = b""

    def open(self, path: bytes, *, to_list: bool = False) -> int:
        """The caller closes it."""
        parent, _, name = path.rpartition(b"/")
        if parent != self._parent:
            fd = _open(parent, self.root)
            self._close_parent()
            self._parent, self._parent_fd = parent, fd
        return os.open(name or b".", _LIST if to_list else _PASS, dir_fd=self._parent_fd)

    def close(self) -> None:
        self._close_parent()
        os.close(self.root)

    def _close_parent(self) -> None:
        if self._parent_fd != self.root:
            os.close(self._parent_fd)
