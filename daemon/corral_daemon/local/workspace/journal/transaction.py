"""Applies a patch inside the sandbox, all or nothing.

Names change first, each in a way that can be taken back: a deleted file is only set aside. Then
contents change. Until that begins, a cancel undoes the patch; from then on, it comes too late.

Files are rewritten in place. A new file renamed over the old one would lose its hard links, owner
and attributes, and cannot be put over a mount point or in a folder that is read-only. So that a
full disk finds nothing overwritten, and an undo needs no new space, all files first grow, then
change, and only then shrink. `rollback.is_half_written` relies on that order.
"""

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import BinaryIO, NamedTuple, TypeVar

import trio

from corral_daemon.base.errors import Refusal
from corral_daemon.base.text import visible
from corral_daemon.executor.files import CHANGED, Change, WriteError
from corral_daemon.local.sandbox.file_server import FileServer
from corral_daemon.local.workspace.journal import record
from corral_daemon.local.workspace.journal.record import Entry, Journal, KeptFolder, Progress
from corral_daemon.local.workspace.journal.rollback import BLOCK, holds, restore, write_all

T = TypeVar("T")

_TIDY_ATTEMPTS = 3
_THREAD_BYTES = 256 << 10  # A smaller journal is written sooner than a thread wakes.
# A deleted file's original is the file itself, set aside. A small one is also copied, in case a
# `git clean` comes between the kill and the recovery.
_DELETED_COPY_BYTES = 1 << 20
# By device and inode. Each session has its own gate, so two could both pass the check of one file.
_being_rewritten: dict[tuple[int, int], "_Rewrite"] = {}


class _Chore(NamedTuple):
    path: str  # What is left behind if it fails.
    do: Callable[[FileServer], Awaitable[None]]


class Transaction:
    def __init__(
        self,
        server: FileServer,
        reopen: Callable[[], AbstractAsyncContextManager[FileServer]],
        is_private: Callable[[str], bool],
    ) -> None:
        """`reopen` is for tidying up, if a command kills the file server.

        `is_private` says whether a path is the session's own, and so ends with the daemon.
        """
        self._server = server
        self._reopen = reopen
        self._is_private = is_private
        self._opened = contextlib.ExitStack()
        self._undo: list[_Chore] = []
        self._finish: list[_Chore] = []
        self.modes: dict[str, int] = {}  # Of the files that it made.
        self.left: list[str] = []  # What could not be put back, or cleared away.

    async def run(self, workspace: str, changes: list[Change]) -> None:
        """Raises WriteError. After a fault of Corral's own, the journal stays for recovery."""
        asides = [_aside_name(change) for change in changes]
        self._journal = await self._save(workspace, changes, asides)
        with contextlib.closing(self._journal) as journal:
            try:
                await self._change_all(changes, asides)
            except WriteError as error:
                await self._tidy(self._undo)
                error.left = self.left
                with contextlib.suppress(OSError):  # The journal then stays, with the originals.
                    error.originals = self._keep_originals()
                    journal.discard()
                raise
            except trio.Cancelled:
                await self._tidy(self._undo)
                if not self.left:  # No result could name them, so recovery will.
                    journal.discard()
                raise
            await self._tidy(self._finish)
            journal.discard()

    async def _save(
        self, workspace: str, changes: list[Change], asides: list[str | None]
    ) -> Journal:
        entries = [self._entry(*pair) for pair in zip(changes, asides, strict=True)]
        try:
            if sum(len(entry.old or b"") + len(entry.new) for entry in entries) < _THREAD_BYTES:
                return Journal.create(workspace, entries)
            return await trio.to_thread.run_sync(Journal.create, workspace, entries)
        except OSError as error:
            why = (
                f"the originals cannot be saved in {visible(record.folder())} ({error.strerror}). "
                "Make room there, or start the daemon with an XDG_STATE_HOME that it can write"
            )
            raise WriteError(_path_of(changes[0]), why) from None

    def _entry(self, change: Change, aside: str | None) -> Entry:
        """Without the private paths. On the host, their names mean other files."""
        source, target, status, old, new, folders, _ = change
        if source is None or self._is_private(source):
            source, aside, status, old = None, None, None, None
        if target is None or self._is_private(target):
            target, folders, new = None, (), b""
            if status and (status.link is not None or status.size > _DELETED_COPY_BYTES):
                old = None
        return Entry(source, target, aside, folders, status, old, new)

    def _keep_originals(self) -> str | None:
        kept, saved = KeptFolder(self._journal.name), False
        for index, entry in enumerate(self._journal.entries):
            if entry.source and entry.old is not None and entry.target in self.left:
                kept.write(kept.place_for(index, entry.source), entry.old)
                saved = True
        return kept.path if saved else None

    async def _change_all(self, changes: list[Change], asides: list[str | None]) -> None:
        with self._opened:
            rewrites = []
            for index, change in enumerate(changes):
                await trio.lowlevel.checkpoint_if_cancelled()
                with _blaming(_path_of(change)):
                    if await self._change_names(index, change, asides[index]):
                        rewrites.append(await self._open_for_rewrite(index, change))
            if rewrites:
                await trio.to_thread.run_sync(self._rewrite_and_commit, rewrites)
            else:
                await trio.lowlevel.checkpoint_if_cancelled()
                self._rewrite_and_commit([])

    async def _change_names(self, index: int, change: Change, aside: str | None) -> bool:
        """Whether the contents are still to be changed."""
        if change.source == change.target:
            return change.new != change.old
        self._journal.note(index, Progress.RENAMING)
        for folder in change.folders:
            with contextlib.suppress(FileExistsError):
                await self._do(self._server.mkdir(folder), _removal(folder, folder=True))
        if change.source and change.target and await self._try_move(change):
            return change.new != change.old
        if change.target:
            await self._create(index, change)
        if change.source and aside:
            with _blaming(change.source):
                await self._rename(change, aside)
            self._finish.append(_removal(aside))
        return False

    async def _try_move(self, change: Change) -> bool:
        """False if the file has to be copied."""
        assert change.source and change.target
        if self._is_private(change.source) != self._is_private(change.target):
            return False  # The only original must never be in a folder that ends with the daemon.
        try:
            await self._rename(change, change.target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            return False
        return True

    async def _rename(self, change: Change, name: str) -> None:
        source = change.source
        assert source
        undo = _Chore(name, lambda server: server.move(name, source))
        await self._do(self._server.move(source, name), undo)
        if await self._server.status(name) != change.status:
            raise WriteError(source, CHANGED)

    async def _create(self, index: int, change: Change) -> None:
        path = _path_of(change)
        mode = stat.S_IMODE(change.status.mode) if change.status else change.mode

        def fill(file: BinaryIO) -> None:
            with file:  # Some file systems report a failed write only here.
                write_all(file.fileno(), change.new)
                if mode is not None and stat.S_IMODE(os.fstat(file.fileno()).st_mode) != mode:
                    os.fchmod(file.fileno(), mode)
                self.modes[path] = os.fstat(file.fileno()).st_mode

        self._journal.note(index, Progress.CREATING)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        opening = self._server.open(path, flags, 0o666 if mode is None else mode & 0o777)
        with await self._do(opening, _removal(path)) as file:
            await trio.to_thread.run_sync(fill, file)
        self._journal.note(index, Progress.CREATED)

    async def _open_for_rewrite(self, index: int, change: Change) -> "_Rewrite":
        assert change.target and change.status
        file = await self._server.open(change.target, os.O_RDWR | os.O_NOFOLLOW)
        rewrite = _Rewrite(self._journal, index, change, self._opened.enter_context(file).fileno())
        if rewrite.identity != (change.status.device, change.status.inode):
            raise WriteError(change.target, CHANGED)
        return rewrite

    def _rewrite_and_commit(self, rewrites: list["_Rewrite"]) -> None:
        try:
            for rewrite in rewrites:
                if _being_rewritten.setdefault(rewrite.identity, rewrite) is not rewrite:
                    raise WriteError(rewrite.path, CHANGED)
            for step in (_Rewrite.check, _Rewrite.grow, _Rewrite.overwrite, _Rewrite.shrink):
                for rewrite in rewrites:
                    with _blaming(rewrite.path):
                        step(rewrite)
            with _blaming(record.folder()):
                self._journal.commit()
        except WriteError:
            for rewrite in reversed(rewrites):
                try:
                    rewrite.undo()
                except (OSError, WriteError):
                    self.left.append(rewrite.path)
            raise
        finally:
            for rewrite in rewrites:
                if _being_rewritten.get(rewrite.identity) is rewrite:
                    del _being_rewritten[rewrite.identity]

    async def _do(self, action: Awaitable[T], undo: _Chore) -> T:
        try:
            result = await action
        except OSError as error:
            # With no answer, or no room for the descriptor, it may have been done all the same.
            if self._server.broken or error.errno == errno.EMFILE:
                self._undo.append(undo)
            raise
        self._undo.append(undo)
        return result

    async def _tidy(self, chores: list[_Chore]) -> None:
        with trio.CancelScope(shield=True):
            await self._work_off(chores, self._server)
            for _ in range(_TIDY_ATTEMPTS):
                if chores:
                    with contextlib.suppress(Refusal):
                        async with self._reopen() as server:
                            await self._work_off(chores, server)
        self.left += (chore.path for chore in chores)

    async def _work_off(self, chores: list[_Chore], server: FileServer) -> None:
        """The last first, until the file server is gone."""
        while chores:
            try:
                await chores[-1].do(server)
            except FileNotFoundError:
                pass
            except OSError:
                if server.broken:
                    return
                self.left.append(chores[-1].path)
            chores.pop()


class _Rewrite:
    """The steps that change one open file. Each stops if someone else has written to it."""

    def __init__(self, journal: Journal, index: int, change: Change, fd: int) -> None:
        assert change.old is not None
        self.path = _path_of(change)
        self._journal = journal
        self._index = index
        self._old, self._new = change.old, change.new
        self._fd = fd
        self._touched = False
        self._before = self._left_as = os.fstat(fd)
        self.identity = self._before.st_dev, self._before.st_ino

    def check(self) -> None:
        self._before = self._left_as = os.fstat(self._fd)
        if not holds(self._fd, self._old):
            raise WriteError(self.path, CHANGED)

    def grow(self) -> None:
        if len(self._new) > len(self._old):
            with self._writing():
                write_all(self._fd, self._new, len(self._old))

    def overwrite(self) -> None:
        shared = min(len(self._old), len(self._new))
        with self._writing():
            for start in range(0, shared, BLOCK):
                end = min(start + BLOCK, shared)
                if not self._old.startswith(memoryview(self._new)[start:end], start):
                    write_all(self._fd, self._new, start, end)

    def shrink(self) -> None:
        with self._writing():
            if len(self._new) < len(self._old):
                os.ftruncate(self._fd, len(self._new))
            self._restore_mode()
        self._journal.note(self._index, Progress.REWRITTEN)

    def undo(self) -> None:
        if self._touched:
            with self._writing():
                restore(self._fd, self._old)
                self._restore_mode()
                with contextlib.suppress(PermissionError):  # Only its owner may.
                    os.utime(self._fd, ns=(self._before.st_atime_ns, self._before.st_mtime_ns))

    def _restore_mode(self) -> None:
        """A write clears the set-user-ID and set-group-ID bits."""
        if os.fstat(self._fd).st_mode != self._before.st_mode:
            with contextlib.suppress(PermissionError):
                os.fchmod(self._fd, stat.S_IMODE(self._before.st_mode))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        now = os.fstat(self._fd)
        if (now.st_size, now.st_mtime_ns) != (self._left_as.st_size, self._left_as.st_mtime_ns):
            raise WriteError(self.path, CHANGED)
        self._journal.note(self._index, Progress.REWRITING)
        self._touched = True
        try:
            yield
        finally:
            self._left_as = os.fstat(self._fd)


def _path_of(change: Change) -> str:
    return change.target or change.source or ""


def _aside_name(change: Change) -> str | None:
    if change.source is None or change.source == change.target:
        return None
    return os.path.join(os.path.dirname(change.source), f".corral-{secrets.token_hex(8)}")


def _removal(path: str, *, folder: bool = False) -> _Chore:
    return _Chore(path, lambda server: server.remove(path, folder=folder))


@contextlib.contextmanager
def _blaming(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(path, error.strerror or str(error)) from None
