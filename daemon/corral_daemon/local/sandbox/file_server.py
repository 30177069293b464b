"""File operations done by a process in the cell, so that the kernel judges them as a command's.

Starting that process costs as much as a command does, so each view keeps one between calls.
"""

import errno
import os
import stat
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import BinaryIO

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.poller import Poller
from corral_daemon.executor.files import FileStatus
from corral_daemon.local.sandbox.channel import Channel, SetupError
from corral_daemon.local.sandbox.sandbox import Sandbox
from corral_daemon.local.sandbox.view import Keeper, ServerProcess, View
from corral_daemon.policy.profile import Profile
from corral_native.cell import Message, SpawnMode, Type, pack_strings

_RENAME_NOREPLACE = 1
_AT_REMOVEDIR = 0x200
_PATH_MAX = 4096


class FileServer:
    """One operation at a time, on absolute paths. Each raises OSError as its system call would.

    An operation that has begun is never cancelled, so the caller always knows what was done.
    """

    def __init__(self, channel: Channel, view: View, poller: Poller | None = None) -> None:
        """With a `poller`, the first answer is awaited in place, as most calls need no other."""
        self._channel = channel
        self._poller = poller
        self.view = view

    @property
    def broken(self) -> bool:
        """The server has gone. The operation that found that out may have been done, or not."""
        return self._channel.closed

    async def open(self, path: str, flags: int = os.O_RDONLY, mode: int = 0) -> BinaryIO:
        """Regular files only."""
        fd, _ = await self.open_regular(path, flags, mode)
        return open(fd, "rb" if flags & os.O_ACCMODE == os.O_RDONLY else "wb")

    async def open_regular(
        self, path: str, flags: int, mode: int = 0
    ) -> tuple[int, os.stat_result]:
        fd = await self.descriptor(path, flags, mode)
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            os.close(fd)
            if stat.S_ISDIR(status.st_mode):
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
            raise OSError(errno.EINVAL, "Not a regular file", path)
        return fd, status

    async def status(self, path: str, *, follow: bool = False) -> FileStatus:
        fd = await self.descriptor(path, os.O_PATH | (0 if follow else os.O_NOFOLLOW))
        try:
            return status_of(os.fstat(fd), "", fd)
        finally:
            os.close(fd)

    async def mkdir(self, path: str) -> None:
        await self._ask(Type.FILE_MKDIR, (), path)

    async def remove(self, path: str, *, folder: bool = False) -> None:
        await self._ask(Type.FILE_REMOVE, (_AT_REMOVEDIR if folder else 0,), path)

    async def move(self, source: str, target: str, *, overwrite: bool = False) -> None:
        flags = 0 if overwrite else _RENAME_NOREPLACE
        try:
            await self._ask(Type.FILE_RENAME, (flags,), source, target)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            # NFS and some FUSE file systems lack the flag. By now the kernel has seen no target.
            await self._ask(Type.FILE_RENAME, (0,), source, target)

    async def descriptor(self, path: str, flags: int, mode: int = 0) -> int:
        fd = await self._ask(Type.FILE_OPEN, (flags, mode), path)
        if fd is None:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE), path)
        return fd

    async def _ask(self, type: Type, values: tuple[int, ...], *paths: str) -> int | None:
        for path in paths:
            if "\0" in path:
                raise OSError(errno.EINVAL, "A path cannot hold a NUL character", path)
            if len(os.fsencode(path)) >= _PATH_MAX:
                raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG), path)
        sent = self._channel.send(type, values, pack_strings(paths))
        answer = await self._receive() if sent else None
        if answer is None:
            self._channel.close()
            raise OSError(errno.EIO, "The sandbox's file server was stopped or killed", paths[0])
        if answer.type != Type.DONE:
            raise OSError(answer.values[0], os.strerror(answer.values[0]), paths[0])
        if answer.fd is not None and type != Type.FILE_OPEN:
            os.close(answer.fd)
            return None
        return answer.fd

    async def _receive(self) -> Message | None:
        poller, self._poller = self._poller, None
        if poller and poller.wait_in_place(self._channel.fd):
            return self._channel.receive_nowait()
        with trio.move_on_after(limits.FILE_SECONDS, shield=True):
            return await self._channel.receive()
        return None


def status_of(status: os.stat_result, name: str, folder: int) -> FileStatus:
    link = os.readlink(name, dir_fd=folder) if stat.S_ISLNK(status.st_mode) else None
    return FileStatus(
        status.st_mode, status.st_size, status.st_mtime_ns, status.st_dev, status.st_ino, link
    )


@asynccontextmanager
async def open_file_server(
    sandbox: Sandbox, profile: Profile, umask: int
) -> AsyncIterator[FileServer]:
    view = sandbox.current_view(profile)
    process = view.take_file_server(umask) if view else None
    process = process or await _start(sandbox, profile, umask)
    view = process.keeper.view
    try:
        yield FileServer(process.channel, view, sandbox.poller)
    finally:
        if not view.keep_file_server(process):
            process.channel.close()
            await _dismiss(process.keeper)


async def _start(sandbox: Sandbox, profile: Profile, umask: int) -> ServerProcess:
    # Each idle keeper may have been killed or altered since it was last used.
    for _ in range(limits.IDLE_KEEPERS + 2):
        keeper = await sandbox.keeper(profile)
        channel, has_started = None, False
        try:
            channel = Channel()
            with channel.far:
                values = (SpawnMode.FILE_SERVER, 0, umask)
                sent = keeper.channel.send(Type.SPAWN, values, fds=[channel.far.fileno()])
            answer = await keeper.channel.receive() if sent else None
            if answer and answer.type == Type.FAILED:
                raise SetupError(f"could not fork: {os.strerror(answer.values[0])}")
            if answer and answer.type == Type.DONE:
                has_started = True
                return ServerProcess(keeper, channel, umask)
        finally:
            if not has_started:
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
