"""The file.* methods: an environment's files for programs, with no command started."""

import errno
import os
import secrets
import stat
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, TypeVar

from msgspec import Meta

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.text import OsText, on_wire
from corral_daemon.executor.files import Files, FileStatus, Write
from corral_daemon.orchestrator.file_calls import Denied, FileChange, move
from corral_daemon.policy.approval import Situation
from corral_daemon.rpc.connection import Connection, Method
from corral_daemon.rpc.params import InEnvironment, as_bytes
from corral_daemon.session.session import Session
from corral_daemon.session.sessions import Sessions
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.results import check_call_id
from corral_daemon.tools.spec import Call, Json, Key, Kind, Source

T = TypeVar("T")

_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}


class OnPath(InEnvironment, kw_only=True):
    path: OsText
    call_id: str | None = None


class ReadFile(OnPath):
    offset: Annotated[int, Meta(ge=0, lt=1 << 62)] = 0
    max_bytes: Annotated[int, Meta(ge=0)] = limits.FILE_READ_BYTES


class StatFile(OnPath):
    follow: bool = True


class WriteFile(OnPath):
    data: Any
    append: bool = False
    mode: Annotated[int, Meta(ge=0, le=0o777)] | None = None

    def __post_init__(self) -> None:
        self.data = as_bytes(self.data, "data")


class MakeFolder(OnPath):
    exist_ok: bool = True


class Remove(OnPath):
    recursive: bool = False


class Move(OnPath):
    to: OsText
    overwrite: bool = True


class FileMethods:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions

    def table(self) -> dict[str, Method]:
        return {
            "file.read": Method(ReadFile, self._read, outlives=True),
            "file.stat": Method(StatFile, self._stat, outlives=True),
            "file.list": Method(OnPath, self._list, outlives=True),
            "file.write": Method(WriteFile, self._write, outlives=True),
            "file.mkdir": Method(MakeFolder, self._mkdir, outlives=True),
            "file.remove": Method(Remove, self._remove, outlives=True),
            "file.move": Method(Move, self._move, outlives=True),
        }

    async def _read(self, connection: Connection, params: ReadFile) -> Json:
        limit = min(params.max_bytes, limits.FILE_READ_BYTES)
        piece = await self._look(
            connection, params, "read", lambda files, at: files.read_at(at, params.offset, limit)
        )
        return {"data": piece.data, "eof": piece.eof, "inode": piece.inode}

    async def _stat(self, connection: Connection, params: StatFile) -> Json:
        status = await self._look(
            connection, params, "stat", lambda files, at: files.status(at, follow=params.follow)
        )
        return _described(os.path.basename(params.path.rstrip("/")), status)

    async def _list(self, connection: Connection, params: OnPath) -> Json:
        entries = await self._look(connection, params, "list", lambda files, at: files.entries(at))
        return {"entries": [_described(*entry) for entry in entries]}

    async def _write(self, connection: Connection, params: WriteFile) -> Json:
        async def write(files: Files, path: str) -> None:
            await files.write(path, params.data, append=params.append, mode=params.mode)

        if params.path and os.path.basename(params.path) in ("", ".", ".."):
            raise _refusal(OSError(errno.EISDIR, os.strerror(errno.EISDIR), params.path))
        change = FileChange("write", [Write(params.path)], write, follow=True)
        return await self._change(connection, params, change)

    async def _mkdir(self, connection: Connection, params: MakeFolder) -> Json:
        async def make(files: Files, path: str) -> None:
            try:
                await files.make_folder(path)
            except FileExistsError:
                if not (params.exist_ok and (await files.status(path)).is_folder):
                    raise

        async def is_there(files: Files, path: str) -> bool:
            with suppress(OSError):
                return (await files.status(path, follow=True)).is_folder
            return False

        # One that exists needs no right to write, and nobody is asked about it.
        if params.exist_ok and await self._look(connection, params, "stat", is_there):
            return {}
        change = FileChange("mkdir", [Write(params.path)], make)
        return await self._change(connection, params, change)

    async def _remove(self, connection: Connection, params: Remove) -> Json:
        async def remove(files: Files, path: str) -> None:
            await files.remove(path, recursive=params.recursive)

        writes = [Write(params.path, removes=True, whole_tree=params.recursive)]
        return await self._change(connection, params, FileChange("remove", writes, remove))

    async def _move(self, connection: Connection, params: Move) -> Json:
        writes = [Write(params.path, removes=True, whole_tree=True), Write(params.to, removes=True)]
        session = self._sessions.held_by(connection, params.session)
        executor = session.steps.context.environment(params.environment_id).executor
        change = FileChange("move", writes, partial(move, executor, overwrite=params.overwrite))
        return await self._change(connection, params, change)

    async def _look(
        self,
        connection: Connection,
        params: OnPath,
        operation: str,
        look: Callable[[Files, str], Awaitable[T]],
    ) -> T:
        """It becomes a call, which can be cancelled, only if it has to wait for a person."""
        session = self._sessions.held_by(connection, params.session)
        if session.dispatcher.refusal:
            raise Refusal(*session.dispatcher.refusal)
        context = session.steps.context
        environment, policy = context.environment(params.environment_id), context.policy
        path = _absolute(environment.cwd, params.path)
        read = partial(
            session.files.read, policy, environment, operation, path, lambda at: look(at, path)
        )
        try:
            try:
                return await read()
            except Denied as denied:
                if not (denied.denials[0].grant and policy.asks_about(Situation.RETRY)):
                    raise
                ask = partial(session.files.approve_read, environment=environment, denied=denied)
                return await read(await _as_call(session, params, operation, ask))
        except (OSError, Denied) as error:
            raise _refusal(error) from None

    async def _change(self, connection: Connection, params: OnPath, change: FileChange) -> Json:
        session = self._sessions.held_by(connection, params.session)
        environment = session.steps.context.environment(params.environment_id)
        writes = [w._replace(path=_absolute(environment.cwd, w.path)) for w in change.writes]
        for write in writes:
            # As for the kernel and `rm`. Resolved, `build/..` would be all that is around it.
            if write.removes and os.path.basename(write.path.rstrip("/")) in (".", ".."):
                why = "A path that ends in '.' or '..' cannot be removed or moved"
                raise _refusal(OSError(errno.EINVAL, why, write.path))
        work = partial(
            session.files.change, environment=environment, change=change._replace(writes=writes)
        )
        try:
            notices = await _as_call(session, params, change.operation, work)
        except (OSError, Denied) as error:
            raise _refusal(error) from None
        return {"notices": notices} if notices else {}


async def _as_call(
    session: Session, params: OnPath, operation: str, work: Callable[[Invocation], Awaitable[T]]
) -> T:
    call_id = params.call_id or f"file-{secrets.token_hex(6)}"
    check_call_id(call_id)
    call = Call(call_id, Key(None, f"file.{operation}"), Kind.FUNCTION, None)
    invocation = Invocation(call, session.steps.current, Source.PROGRAM)
    session.dispatcher.admit(invocation)
    return await session.dispatcher.run_for_program(invocation, partial(work, invocation))


def _absolute(workspace: str, path: str) -> str:
    if not path:  # Joined, it would mean the whole workspace.
        raise _refusal(OSError(errno.ENOENT, os.strerror(errno.ENOENT), path))
    return str(path) if path[0] == "/" else f"{workspace}/{path}"


def _refusal(error: OSError | Denied) -> Refusal:
    if isinstance(error, Denied):
        denials = [denial._asdict() for denial in error.denials]
        details = {"errno": errno.EACCES, "path": on_wire(error.path), "denials": denials}
        return Refusal(error.code, error.message, details)
    code = "not_found" if error.errno == errno.ENOENT else "file_error"
    details = {"errno": error.errno or errno.EIO, "path": on_wire(error.filename or "")}
    return Refusal(code, error.strerror or str(error), details)


def _described(name: str, status: FileStatus) -> Json:
    return {
        "name": on_wire(name),
        "kind": _KINDS.get(stat.S_IFMT(status.mode), "other"),
        "size": status.size,
        "mode": stat.S_IMODE(status.mode),
        "modified": status.modified_ns / 1e9,
        "link": status.link and on_wire(status.link),
    }
