"""File operations done by a process in the cell, so that the kernel judges them as a command's."""

import errno
import os
import stat
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import BinaryIO

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.executor.files import FileStatus
from corral_daemon.local.sandbox.channel import Channel, SetupError
from corral_daemon.local.sandbox.sandbox import Sandbox
from corral_daemon.local.sandbox.view import Keeper, View
from corral_daemon.policy.profile import Profile
from corral_native.cell import SpawnMode, Type, pack_strings

_RENAME_NOREPLACE = 1
_AT_REMOVEDIR = 0x200
_PATH_MAX = 4096


class FileServer:
    """One operation at a time, on absolute paths. Each raises OSError as its system call would.

    An operation that has begun is never cancelled, so the caller always knows what was done.
    """

    def __init__(self, channel: Channel, view: View) -> None:
        self._channel = channel
        self.view = view

    @property
    def broken(self) -> bool:
        """The server has gone. The operation that found that out may have been done, or not."""
        return self._channel.closed

    async def open(self, path: str, flags: int = os.O_RDONLY, mode: int = 0) -> BinaryIO:
        """Regular files only."""
        fd = await self._descriptor(path, flags, mode)
        kind = os.fstat(fd).st_mode
        if not stat.S_ISREG(kind):
            os.close(fd)
            if stat.S_ISDIR(kind):
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
            raise OSError(errno.EINVAL, "Not a regular file", path)
        return open(fd, "rb" if flags & os.O_ACCMODE == os.O_RDONLY else "wb")

    async def status(self, path: str) -> FileStatus:
        fd = await self._descriptor(path, os.O_PATH | os.O_NOFOLLOW, 0)
        try:
            status = os.fstat(fd)
            link = os.readlink("", dir_fd=fd) if stat.S_ISLNK(status.st_mode) else None
        finally:
            os.close(fd)
        return FileStatus(
            status.st_mode, status.st_size, status.st_mtime_ns, status.st_dev, status.st_ino, link
        )

    async def mkdir(self, path: str) -> None:
        await self._ask(Type.FILE_MKDIR, (), path)

    async def remove(self, path: str, *, folder: bool = False) -> None:
        await self._ask(Type.FILE_REMOVE, (_AT_REMOVEDIR if folder else 0,), path)

    async def move(self, source: str, target: str) -> None:
        """Never over another file."""
        try:
            await self._ask(Type.FILE_RENAME, (_RENAME_NOREPLACE,), source, target)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            # NFS and some FUSE file systems lack the flag. By now the kernel has seen no target.
            await self._ask(Type.FILE_RENAME, (0,), source, target)

    async def _descriptor(self, path: str, flags: int, mode: int) -> int:
        fd = await self._ask(Type.FILE_OPEN, (flags, mode), path)
        if fd is None:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE), path)
        return fd

    async def _ask(self, type: Type, values: tuple[int, ...], *paths: str) -> int | None:
        if any("\0" in path for path in paths):
            raise OSError(errno.EINVAL, "A path cannot hold a NUL character", paths[0])
        if any(len(os.fsencode(path)) >= _PATH_MAX for path in paths):
            raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG), paths[0])
        answer = None
        with trio.move_on_after(limits.FILE_SECONDS, shield=True):
            if self._channel.send(type, values, pack_strings(paths)):
                answer = await self._channel.receive()
        if answer is None:
            self._channel.close()
            raise OSError(errno.EIO, "The sandbox's file server was stopped or killed", paths[0])
        if answer.type != Type.DONE:
            raise OSError(answer.values[0], os.strerror(answer.values[0]), paths[0])
        if answer.fd is not None and type != Type.FILE_OPEN:
            os.close(answer.fd)  # A command can trace the server, and speak for it.
            return None
        return answer.fd


@asynccontextmanager
async def open_file_server(
    sandbox: Sandbox, profile: Profile, umask: int
) -> AsyncIterator[FileServer]:
    # Each idle keeper may have been killed or altered since it was last used.
    for _ in range(limits.IDLE_KEEPERS + 2):
        keeper = await sandbox.keeper(profile)
        channel = None
        try:
            channel = Channel()
            with channel.far:
                values = (SpawnMode.FILE_SERVER, 0, umask)
                sent = keeper.channel.send(Type.SPAWN, values, fds=[channel.far.fileno()])
            answer = await keeper.channel.receive() if sent else None
            if answer and answer.type == Type.FAILED:
                raise SetupError(f"could not fork: {os.strerror(answer.values[0])}")
            if answer and answer.type == Type.DONE:
                yield FileServer(channel, keeper.view)
                return
        finally:
            if channel:
                channel.close()
            await _dismiss(keeper)
    raise Refusal("launch_failed", "another command keeps killing or altering the keepers")


async def _dismiss(keeper: Keeper) -> None:
    ended = None
    with trio.move_on_after(limits.GRACE_SECONDS, shield=True):
        ended = await keeper.channel.receive()
    if ended and ended.type == Type.EXITED and ended.values[1]:
        keeper.release()
    else:
        await keeper.destroy()
