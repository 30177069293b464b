"""The executor's files on this host: a file server in the sandbox, and what its view allows."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any

import trio

from corral_daemon.base.text import within
from corral_daemon.executor.files import (
    Applied,
    Change,
    Entry,
    FileStatus,
    Piece,
    Write,
    WriteCheck,
    WriteError,
)
from corral_daemon.local.denials.inferred import user_could
from corral_daemon.local.sandbox import file_operations
from corral_daemon.local.sandbox.file_server import FileServer, open_file_server
from corral_daemon.local.sandbox.paths import ResolvedPaths, private_folder
from corral_daemon.local.sandbox.sandbox import Sandbox
from corral_daemon.local.sandbox.verdict import judge, smallest_grant
from corral_daemon.local.workspace.journal.transaction import Transaction
from corral_daemon.policy import defaults
from corral_daemon.policy.denial import Denial
from corral_daemon.policy.profile import Profile
from corral_daemon.policy.protected import RUN_OUTSIDE

_JUDGED_IN_ONE_TURN = 50  # Of the daemon's loop. A patch may have thousands of files.


class LocalFiles:
    """Implements `executor.files.Files`."""

    def __init__(
        self,
        sandbox: Sandbox,
        profile: Profile,
        server: FileServer,
        reopen: Callable[[], AbstractAsyncContextManager[FileServer]],
    ) -> None:
        self._sandbox = sandbox
        self._workspace = profile.workspace
        self._server = server
        self._reopen = reopen
        self._paths = server.view.paths if profile.confined else None
        self._denials: dict[Write, Denial | None] = {}
        self.profile = profile
        self.confined = profile.confined
        self.enforced: dict[str, Any] = server.view.enforced

    async def status(self, path: str, *, follow: bool = False) -> FileStatus:
        return await self._server.status(path, follow=follow)

    async def locate(self, path: str, *, follow: bool) -> str:
        return await file_operations.locate(self._server, path, follow=follow)

    async def entries(self, path: str) -> list[Entry]:
        return await file_operations.entries(self._server, path)

    async def read(self, path: str, limit: int, *, follow: bool = True) -> bytes:
        with await self._server.open(path, os.O_RDONLY | (0 if follow else os.O_NOFOLLOW)) as file:
            return await trio.to_thread.run_sync(file.read, limit)

    async def read_at(self, path: str, offset: int, limit: int) -> Piece:
        return await file_operations.read_at(self._server, path, offset, limit)

    async def check_read(self, path: str) -> Denial | None:
        if self._paths is None:
            return None
        # Most often the file is just missing, and the host can say so at less cost.
        is_own = self._is_private(path)
        target = await self.locate(path, follow=True) if is_own else os.path.realpath(path)
        verdict = judge(self._paths, "read", target)
        if verdict.allowed:
            return None
        helps = user_could("read", target, replacing=False)
        grant = smallest_grant(self._paths, "read", target) if helps else None
        return Denial("read", target, verdict.rule, grant)

    async def check_writes(self, writes: list[Write]) -> WriteCheck:
        paths = self._paths
        if paths is None:
            return WriteCheck([], readable=True)
        writes = [*writes, *(inner for write in writes for inner in _guarded_beneath(paths, write))]
        for count, write in enumerate(writes, 1):
            if write not in self._denials:
                self._denials[write] = _denial_of(paths, self.profile, write)
                if count % _JUDGED_IN_ONE_TURN == 0:
                    await trio.lowlevel.cancel_shielded_checkpoint()
        denials = list(filter(None, map(self._denials.get, writes)))
        return WriteCheck(denials, all(judge(paths, "read", d.target).allowed for d in denials))

    async def apply(self, changes: list[Change]) -> Applied:
        # The kernel would refuse most of these too. But recovery acts on the journal with no
        # sandbox, so a path that is not allowed must never get into one.
        check = await self.check_writes([write for change in changes for write in change.writes()])
        if check.denials:
            denial = check.denials[0]
            raise WriteError(denial.target, f"the sandbox denies it ({denial.evidence})")
        transaction = Transaction(self._server, self._reopen, self._is_private)
        await transaction.run(self._workspace, changes)
        targets = [change.target for change in changes if change.target]
        absent = self._paths.absent if self._paths else []
        protected = [name for name in absent if any(within(path, name) for path in targets)]
        return Applied(transaction.modes, protected, transaction.left)

    async def write(self, path: str, data: bytes, *, append: bool, mode: int | None) -> None:
        await file_operations.write(self._server, path, data, append=append, mode=mode)

    async def make_folder(self, path: str) -> None:
        await file_operations.make_folder(self._server, path)

    async def remove(self, path: str, *, recursive: bool) -> None:
        await file_operations.remove(self._server, path, recursive=recursive)

    async def move(self, source: str, target: str, *, overwrite: bool) -> None:
        await self._server.move(source, target, overwrite=overwrite)

    def take_notices(self) -> list[str]:
        return self._sandbox.take_notices()

    def _is_private(self, path: str) -> bool:
        if self._paths is None:
            return False
        return defaults.is_replaced(path) or private_folder(self._paths, path) is not None


@asynccontextmanager
async def open_files(sandbox: Sandbox, profile: Profile, umask: int) -> AsyncIterator[LocalFiles]:
    open_server = partial(open_file_server, sandbox, profile, umask)
    async with open_server() as server:
        yield LocalFiles(sandbox, profile, server, open_server)


def _guarded_beneath(paths: ResolvedPaths, write: Write) -> list[Write]:
    """The kernel would stop at these too, but only when half of the tree has gone."""
    if not write.whole_tree:
        return []
    guarded = {*paths.read_only, *paths.masks, *paths.guarded} - {write.path}
    return [Write(path) for path in sorted(guarded) if within(path, write.path)]


def _denial_of(paths: ResolvedPaths, profile: Profile, write: Write) -> Denial | None:
    verdict, replacing = judge(paths, "write", write.path), False
    if verdict.path in paths.guarded:
        return Denial("write", write.path, "only git may change a git folder, and no patch", None)
    if write.removes:
        for_folder = judge(paths, "write", os.path.dirname(write.path))
        if not for_folder.allowed:
            verdict, replacing = for_folder, True
    if verdict.allowed:
        part = paths.found.ungranted_part(write.path, [rule.path for rule in profile.write])
        grant: dict[str, Any] | None = {"files": {"write": [part]}}
        return Denial("write", write.path, RUN_OUTSIDE, grant) if part else None
    grant = smallest_grant(paths, "write", write.path, replacing=replacing)
    if grant and "git" in grant:
        grant = None
    return Denial("write", write.path, verdict.rule, grant)
