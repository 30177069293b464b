"""A folder of its own for one sample or rollout, with a session on it and the diff of its work.

The folders lie in /tmp, because no session sees the host's /tmp, and so none sees another's work.
A process that is killed cannot remove its folders. So each is locked while it is in use, and the
next process removes those that are not.
"""

import fcntl
import functools
import os
from collections.abc import Callable
from contextlib import suppress

from ..errors import CorralError
from ..results import CheckpointDiff
from .connection import Connection
from .resource import Resource
from .session import Session

# A folder to copy, or a function that fills the new one.
Source = str | os.PathLike[str] | Callable[[str], object]

_PARENT, _PREFIX = "/tmp", "corral-workspace-"
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Folder:
    def __init__(self) -> None:
        import tempfile  # It is slow to import, as are shutil and subprocess.

        self._outer = tempfile.mkdtemp(prefix=_PREFIX, dir=_PARENT)
        self._lock: int | None = os.open(self._outer, _FOLDER)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.path = f"{os.path.realpath(self._outer)}/workspace"
        os.mkdir(self.path)

    def fill(self, source: Source | None) -> None:
        import shutil

        _remove_abandoned()
        if callable(source):
            source(self.path)
        elif source is not None:
            shutil.copytree(source, self.path, symlinks=True, dirs_exist_ok=True)

    def remove(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            _remove(self._outer)
            os.close(lock)


def _remove(folder: str) -> None:
    """Not `rmtree`: a command can leave folders that are read-only, or thousands deep."""
    import subprocess

    script = 'rm -rf "$0" || { chmod -R u+rwX "$0"; rm -rf "$0"; }'
    argv, env = ["/bin/sh", "-c", script, folder], {"PATH": os.defpath}
    subprocess.run(argv, env=env, stderr=subprocess.DEVNULL, check=False)


@functools.cache
def _remove_abandoned() -> None:
    for name in os.listdir(_PARENT):
        if name.startswith(_PREFIX):
            with suppress(OSError):
                fd = os.open(f"{_PARENT}/{name}", _FOLDER)
                try:
                    # An empty one has just been made, and is about to be locked.
                    if os.fstat(fd).st_uid == os.geteuid() and os.listdir(fd):
                        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        _remove(f"{_PARENT}/{name}")
                finally:
                    os.close(fd)


class Workspace(Resource):
    """`path` is the folder, and `session` works in it. Closing removes both."""

    def __init__(self, connection: Connection, folder: Folder, session: Session) -> None:
        self._connection = connection
        self._folder = folder
        self._start: str | CorralError = ""  # A checkpoint, or why there is none.
        self.path = folder.path
        self.session = session

    async def mark(self) -> None:
        """Makes `diff` start from here, as after a task's setup."""
        try:
            self._start = await self.session.checkpoint()
        except CorralError as error:
            if error.code != "no_checkpoints":
                raise
            self._start = error

    async def diff(self) -> CheckpointDiff:
        """All that has changed since it was made, or since the latest `mark`."""
        if isinstance(self._start, CorralError):
            raise self._start
        return await self.session.checkpoint_diff(self._start)

    async def close(self) -> None:
        try:
            await self.session.close()
        finally:
            await self._connection.run_shielded(self._folder.remove)
