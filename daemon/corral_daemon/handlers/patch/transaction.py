"""Carries out a plan, all or nothing.

Names change first, each in a way that can be taken back: a deleted file is only set aside. Then
contents change. Until that begins, a cancel undoes the patch; from then on, it comes too late.
"""

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import BinaryIO, NamedTuple, TypeVar

import trio

from corral_daemon.base.errors import Refusal
from corral_daemon.handlers.patch.paths import Entry
from corral_daemon.handlers.patch.plan import Change
from corral_daemon.handlers.patch.rewrite import (
    CHANGED,
    Rewrite,
    WriteError,
    blaming,
    rewrite_all,
    stamp,
    write_all,
)
from corral_daemon.local.sandbox.files import Files

T = TypeVar("T")

_ATTEMPTS = 3


class _Chore(NamedTuple):
    path: str  # What is left behind if it fails.
    do: Callable[[Files], Awaitable[None]]


class Transaction:
    def __init__(
        self, files: Files, reopen: Callable[[], AbstractAsyncContextManager[Files]]
    ) -> None:
        """`reopen` is for tidying up, if a command kills the file server."""
        self._files = files
        self._reopen = reopen
        self._opened = contextlib.ExitStack()
        self._undo: list[_Chore] = []
        self._finish: list[_Chore] = []
        self.modes: dict[str, int] = {}  # Of the files that it made.
        self.left: list[str] = []  # What could not be put back, or cleared away.

    async def run(self, changes: list[Change]) -> None:
        """Raises WriteError."""
        chores = self._undo
        try:
            with self._opened:
                rewrites = []
                for change in changes:
                    await trio.lowlevel.checkpoint_if_cancelled()
                    with blaming(change.target or (change.source.path if change.source else "")):
                        if rewrite := await self._prepare(change):
                            rewrites.append(rewrite)
                await trio.to_thread.run_sync(rewrite_all, rewrites)
            chores = self._finish
        except WriteError as error:
            self.left += error.left
            raise
        finally:
            with trio.CancelScope(shield=True):
                await self._tidy(chores)

    async def _prepare(self, change: Change) -> Rewrite | None:
        source, target = change.source, change.target
        for folder in change.folders:
            with contextlib.suppress(FileExistsError):
                undo = _Chore(folder, partial(_remove, folder, True))
                await self._do(self._files.mkdir(folder), undo)
        if source is None:
            assert target
            await self._create(target, change.new, change.mode)
            return None
        if target is None:
            await self._set_aside(source)
            return None
        assert source.status and change.old is not None
        if target != source.path:
            try:
                await self._move(source, target)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                await self._create(target, change.new, stat.S_IMODE(source.status.st_mode))
                with blaming(source.path):
                    await self._set_aside(source)
                return None
        if change.new == change.old:
            return None
        file = self._opened.enter_context(await self._files.open(target, os.O_RDWR | os.O_NOFOLLOW))
        if not os.path.samestat(os.fstat(file.fileno()), source.status):
            raise WriteError(target, CHANGED)
        return Rewrite(target, file.fileno(), change.old, change.new)

    async def _create(self, path: str, data: bytes, mode: int | None) -> None:
        def fill(file: BinaryIO) -> None:
            with file:  # Some file systems report a failed write only here.
                write_all(file.fileno(), data)
                if mode is not None and stat.S_IMODE(os.fstat(file.fileno()).st_mode) != mode:
                    os.fchmod(file.fileno(), mode)
                self.modes[path] = os.fstat(file.fileno()).st_mode

        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        opening = self._files.open(path, flags, 0o666 if mode is None else mode & 0o777)
        with await self._do(opening, _Chore(path, partial(_remove, path, False))) as file:
            await trio.to_thread.run_sync(fill, file)

    async def _set_aside(self, source: Entry) -> None:
        aside = os.path.join(os.path.dirname(source.path), f".corral-{secrets.token_hex(8)}")
        await self._move(source, aside)
        self._finish.append(_Chore(aside, partial(_remove, aside, False)))

    async def _move(self, source: Entry, target: str) -> None:
        undo = _Chore(target, lambda files: files.move(target, source.path))
        await self._do(self._files.move(source.path, target), undo)
        assert source.status
        if stamp((await self._files.look(target))[0]) != stamp(source.status):
            raise WriteError(source.path, CHANGED)

    async def _do(self, action: Awaitable[T], undo: _Chore) -> T:
        try:
            result = await action
        except OSError as error:
            # With no answer, or no room for the descriptor, it may have been done all the same.
            if self._files.broken or error.errno == errno.EMFILE:
                self._undo.append(undo)
            raise
        self._undo.append(undo)
        return result

    async def _tidy(self, chores: list[_Chore]) -> None:
        await self._work_off(chores, self._files)
        for _ in range(_ATTEMPTS):
            if chores:
                with contextlib.suppress(Refusal):
                    async with self._reopen() as files:
                        await self._work_off(chores, files)
        self.left += (chore.path for chore in chores)

    async def _work_off(self, chores: list[_Chore], files: Files) -> None:
        """The last first, until the file server is gone."""
        while chores:
            try:
                await chores[-1].do(files)
            except FileNotFoundError:
                pass
            except OSError:
                if files.broken:
                    return
                self.left.append(chores[-1].path)
            chores.pop()


async def _remove(path: str, folder: bool, files: Files) -> None:
    await files.remove(path, folder=folder)
