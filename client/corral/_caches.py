"""The workspaces' caches on disk: which there are, which are in use, and removing them.

Commands write in a cache, so what is known about it lies elsewhere, in a record in the state
folder. A record holds the workspace's path, and its time is that of the last use. A session keeps a
shared lock on it, which tells every daemon and `corral cache` to leave that cache alone.
"""

import contextlib
import fcntl
import os
import re
import stat
from collections.abc import Iterator
from typing import NamedTuple

from . import paths

DEFAULT_LIMIT_GIB = 20
_NAME = re.compile(r"[0-9a-f]{16}")
_TRASH = "removed-"


class Cache(NamedTuple):
    path: str
    workspace: str | None  # None if it has no record.
    last_used: float

    @property
    def is_orphaned(self) -> bool:
        return self.workspace is not None and _is_gone(self.workspace)


def _is_gone(path: str) -> bool:
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return True
    except OSError:  # It may be out of reach for now.
        pass
    return False


def limit() -> int:
    """The bytes that all caches may hold together."""
    text = os.environ.get("CORRAL_CACHE_GIB") or str(DEFAULT_LIMIT_GIB)
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text):
        raise ValueError(f"CORRAL_CACHE_GIB must be a number, not {text!r}")
    return int(float(text) * 2**30)


def _records() -> str:
    return os.path.join(paths.state_folder(), "caches")


def _record_of(cache: str) -> str:
    return os.path.join(_records(), os.path.basename(cache))


def _lock(cache: str, how: int) -> int:
    """Opens the record, and makes it if need be. Its remover may have had the lock first."""
    os.makedirs(_records(), 0o700, exist_ok=True)
    while True:
        record = os.open(_record_of(cache), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(record, how)
            if os.fstat(record).st_nlink:
                return record
        except OSError:
            os.close(record)
            raise
        os.close(record)


def hold(cache: str, workspace: str) -> int:
    """Makes the cache. It stays until the descriptor that this returns is closed."""
    record = _lock(cache, fcntl.LOCK_SH)
    try:
        os.makedirs(cache, 0o700, exist_ok=True)
        with contextlib.suppress(OSError):  # On a full disk the lock is what matters.
            os.pwrite(record, os.fsencode(workspace), 0)
    except OSError:
        os.close(record)
        raise
    return record


def is_in_use(cache: Cache) -> bool:
    with contextlib.suppress(FileNotFoundError), open(_record_of(cache.path), "rb") as record:
        try:
            fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _names_in(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) else []


def find() -> list[Cache]:
    """The one that was used last comes first."""
    found = []
    for name in filter(_NAME.fullmatch, _names_in(paths.cache_folder())):
        path = os.path.join(os.path.realpath(paths.cache_folder()), name)
        with contextlib.suppress(FileNotFoundError):
            cache = Cache(path, None, os.lstat(path).st_mtime)
            with contextlib.suppress(FileNotFoundError), open(_record_of(path), "rb") as record:
                workspace = os.fsdecode(record.read()) or None
                cache = Cache(path, workspace, os.fstat(record.fileno()).st_mtime)
            found.append(cache)
    return sorted(found, key=lambda cache: cache.last_used, reverse=True)


def _walk(top: str) -> Iterator[tuple[str, os.stat_result]]:
    """Each folder comes before what it holds. It follows no link, and needs no recursion."""
    todo = [top]
    while todo:
        path = todo.pop()
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            yield path, status
            if stat.S_ISDIR(status.st_mode):
                todo += (f"{path}/{name}" for name in os.listdir(path))


def size_of(cache: Cache) -> int:
    """Its bytes on disk. A file with several names has only its share counted for each."""
    return sum(
        status.st_blocks * 512 // (1 if stat.S_ISDIR(status.st_mode) else status.st_nlink or 1)
        for _, status in _walk(cache.path)
    )


def remove(cache: Cache) -> bool:
    """False if it is in use. It is moved aside first, so that no session finds half of it."""
    try:
        record = _lock(cache.path, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    # A rename needs no room on a full disk, as a new folder would.
    trash = os.path.join(os.path.dirname(cache.path), f"{_TRASH}{os.urandom(8).hex()}")
    try:
        with contextlib.suppress(FileNotFoundError):
            os.rename(cache.path, trash)
        os.unlink(_record_of(cache.path))
    finally:
        os.close(record)
    _delete(trash)
    return True


def _delete(top: str) -> None:
    folders = []
    for path, status in _walk(top):
        with contextlib.suppress(OSError):
            if stat.S_ISDIR(status.st_mode):
                folders.append(path)
                os.chmod(path, 0o700)  # Go makes its modules read-only.
            else:
                os.unlink(path)
    for folder in reversed(folders):
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def remove_orphans() -> list[Cache]:
    """Those of deleted workspaces, and what an interrupted removal has left."""
    folder = paths.cache_folder()
    for name in _names_in(folder):
        if name.startswith(_TRASH):
            _delete(os.path.join(folder, name))
    for name in set(_names_in(_records())).difference(_names_in(folder)):
        if _NAME.fullmatch(name) and not os.path.lexists(os.path.join(folder, name)):
            remove(Cache(os.path.join(folder, name), None, 0))
    return [cache for cache in find() if cache.is_orphaned and remove(cache)]


def remove_beyond(most: int, sizes: dict[Cache, int]) -> list[Cache]:
    """Those unused for longest, until the rest have at most `most` bytes."""
    total, removed = sum(sizes.values()), []
    for cache in sorted(sizes, key=lambda cache: cache.last_used):
        if (total > most or not most) and remove(cache):
            total -= sizes[cache]
            removed.append(cache)
    return removed
