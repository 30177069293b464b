"""Whole operations on files, made of a file server's single system calls.

Every name is looked up by the server, inside the sandbox. The daemon only uses the descriptors
that it gets back.
"""

import contextlib
import errno
import itertools
import os
import stat
from collections.abc import Callable
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.text import visible, within
from corral_daemon.executor.files import Entry, Piece
from corral_daemon.local.sandbox.file_server import FileServer, status_of
from corral_daemon.local.sandbox.paths import MAX_LINKS
from corral_daemon.local.workspace.journal.rollback import write_all

T = TypeVar("T")

_THREAD_BYTES = 256 << 10  # Less is copied sooner than a thread wakes.
# By device and inode, so that two writes to one file never leave a mixture of both.
_being_written: WeakValueDictionary[tuple[int, int], trio.Lock] = WeakValueDictionary()


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


async def _copy(work: Callable[[], T], size: int, path: str) -> T:
    try:
        return work() if size <= _THREAD_BYTES else await trio.to_thread.run_sync(work)
    except OSError as error:
        raise _error(error.errno or errno.EIO, path) from None


async def read_at(server: FileServer, path: str, offset: int, limit: int) -> Piece:
    fd, status = await server.open_regular(path, os.O_RDONLY)
    try:
        expected = min(max(status.st_size - offset, 0), limit)
        data, eof = await _copy(partial(_read, fd, offset, limit, expected), expected, path)
    finally:
        os.close(fd)
    return Piece(data, eof, status.st_ino)


def _read(fd: int, offset: int, limit: int, expected: int) -> tuple[bytes, bool]:
    """The size is only a guess: the file may grow, and those in /proc claim to be empty."""
    parts: list[bytes] = []
    count = 0
    while count < limit:
        part = os.pread(fd, min(max(expected - count, 4096), limit - count), offset + count)
        if not part:
            return b"".join(parts), True
        parts.append(part)
        count += len(part)
    return b"".join(parts), not os.pread(fd, 1, offset + count)


async def entries(server: FileServer, path: str) -> list[Entry]:
    fd = await server.descriptor(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        return await trio.to_thread.run_sync(_entries, fd, path)
    finally:
        os.close(fd)


def _entries(fd: int, path: str) -> list[Entry]:
    with os.scandir(fd) as scan:
        names = [entry.name for entry in itertools.islice(scan, limits.LISTED_FILES + 1)]
    if len(names) > limits.LISTED_FILES:
        raise Refusal("limit", f"{visible(path)} has more than {limits.LISTED_FILES:,} entries")
    found = []
    for name in sorted(names):
        with contextlib.suppress(FileNotFoundError):  # It has just gone.
            found.append(Entry(name, status_of(os.lstat(name, dir_fd=fd), name, fd)))
    return found


async def locate(server: FileServer, path: str, *, follow: bool) -> str:
    """Not `realpath`: the commands' /tmp is not the host's."""
    at, links = "/", 0
    todo = [name for name in reversed(path.split("/")) if name]
    while todo:
        folder, at = at, os.path.normpath(os.path.join(at, todo.pop()))
        if not (todo or follow):
            break
        try:
            link = (await server.status(at)).link
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            continue
        if link is not None:
            links += 1
            if links > MAX_LINKS:
                raise _error(errno.ELOOP, path)
            todo += [name for name in reversed(link.split("/")) if name]
            at = "/" if link.startswith("/") else folder
    return at


async def write(
    server: FileServer, path: str, data: bytes, *, append: bool, mode: int | None
) -> None:
    if within(path, "/proc"):  # The kernel would judge the write by the daemon's own rights.
        raise _error(errno.EACCES, path)
    flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | (os.O_APPEND if append else 0)
    open_file = partial(server.open_regular, path, flags, 0o666 if mode is None else mode)
    try:
        fd, status = await open_file()
    except FileNotFoundError:
        with contextlib.suppress(FileExistsError):  # Another call has just made it.
            await make_folder(server, os.path.dirname(path))
        fd, status = await open_file()
    try:
        async with _being_written.setdefault((status.st_dev, status.st_ino), trio.Lock()):
            await _copy(partial(_write, fd, data, append, mode), len(data), path)
    finally:
        os.close(fd)


def _write(fd: int, data: bytes, append: bool, mode: int | None) -> None:
    """In place, which keeps links and owner. It grows first, so a full disk overwrites nothing."""
    status = os.fstat(fd)
    if mode is not None and mode != stat.S_IMODE(status.st_mode):
        os.fchmod(fd, mode)
    try:
        write_all(fd, data, 0 if append else status.st_size)
    except OSError:
        os.ftruncate(fd, status.st_size)
        raise
    if not append:
        write_all(fd, data, 0, status.st_size)
        if len(data) < status.st_size:
            os.ftruncate(fd, len(data))


async def make_folder(server: FileServer, path: str) -> None:
    missing = [path]
    while missing:
        try:
            await server.mkdir(missing[-1])
        except FileNotFoundError:
            parent = os.path.dirname(missing[-1])
            if not await _is_missing(server, parent):  # As in /proc, where nothing can be made.
                raise
            missing.append(parent)
            continue
        except FileExistsError:
            if len(missing) == 1:
                raise
        missing.pop()


async def _is_missing(server: FileServer, path: str) -> bool:
    try:
        await server.status(path)
    except FileNotFoundError:
        return True
    return False


async def remove(server: FileServer, path: str, *, recursive: bool) -> None:
    # Each with whether it is a folder, and whether that is still to be emptied.
    is_folder = (await server.status(path)).is_folder
    todo = [(path, is_folder, is_folder and recursive)]
    while todo:
        await trio.lowlevel.checkpoint_if_cancelled()
        at, is_folder, is_full = todo.pop()
        if not is_full:
            await server.remove(at, folder=is_folder)
            continue
        todo.append((at, True, False))
        fd = await server.descriptor(at, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            inside = await trio.to_thread.run_sync(_kinds, fd)
        finally:
            os.close(fd)
        todo += [(f"{at}/{name}", is_folder, is_folder) for name, is_folder in inside]


def _kinds(fd: int) -> list[tuple[str, bool]]:
    with os.scandir(fd) as scan:
        return [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in scan]
