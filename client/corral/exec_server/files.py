"""The fs/* methods. Each sees only what a command in the same sandbox would."""

import errno
import os
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Any

from msgspec import Meta

from .. import aio
from ..errors import CorralError, FileDenied
from ..results import FileInfo
from .narrowing import within
from .protocol import (
    FAILED,
    INVALID_REQUEST,
    NOT_FOUND,
    Json,
    Method,
    Params,
    RpcError,
    Sandbox,
    path_of,
    url_of,
)
from .sessions import Sessions, Target

_MAX_READ = 512 << 20
_MAX_HANDLES = 128
_MAX_LINKS = 40
Count = Annotated[int, Meta(ge=0)]


class AtPath(Params, kw_only=True):
    path: str
    sandbox: Sandbox | None = None
    follow_symlinks: bool | None = None


class WriteFile(AtPath, kw_only=True):
    data_base64: bytes


class OfTree(AtPath, kw_only=True):
    recursive: bool | None = None
    force: bool | None = None


class Open(AtPath, kw_only=True):
    handle_id: str


class Close(Params):
    handle_id: str


class ReadBlock(Close):
    offset: Count
    len: Annotated[int, Meta(ge=1, le=1 << 20)]


class WalkOptions(Params):
    max_depth: Count
    max_directories: Count
    max_entries: Count
    follow_directory_symlinks: bool
    prune_hidden_directories: bool = False


class Walk(AtPath, kw_only=True):
    options: WalkOptions


class Copy(Params):
    source_path: str
    destination_path: str
    recursive: bool
    sandbox: Sandbox | None = None


class Files:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._handles: dict[str, Open] = {}

    def methods(self) -> dict[str, Method]:
        return {
            "fs/getMetadata": (AtPath, self._look_up),
            "fs/readFile": (AtPath, self._at(_read)),
            "fs/writeFile": (WriteFile, self._at(_write)),
            "fs/createDirectory": (OfTree, self._at(_make_folder)),
            "fs/canonicalize": (AtPath, self._at(_canonicalize)),
            "fs/readDirectory": (AtPath, self._at(_list)),
            "fs/walk": (Walk, self._at(_walk)),
            "fs/remove": (OfTree, self._at(_remove)),
            "fs/copy": (Copy, self._copy),
            "fs/open": (Open, self._at(self._open)),
            "fs/readBlock": (ReadBlock, self._read_block),
            "fs/close": (Close, self._close),
        }

    def _at(
        self, action: Callable[[aio.Files, str, Any], Awaitable[Json]]
    ) -> Callable[[AtPath], Awaitable[Json]]:
        async def run(params: AtPath) -> Json:
            path = path_of(params.path)
            target = await self._sessions.target(params.sandbox, path)
            try:
                if params.follow_symlinks is False:
                    await _refuse_links(target.files, path)
                return await action(target.files, path, params)
            except OSError as error:
                raise _failure(error, target) from error

        return run

    async def _look_up(self, params: AtPath) -> Json:
        """Codex looks for .git and AGENTS.md in every folder above, and most are closed."""
        try:
            return await self._at(_metadata)(params)
        except (RpcError, CorralError) as error:
            name = os.path.basename(path_of(params.path))
            is_closed = isinstance(error.__cause__ or error, FileDenied | CorralError)
            if is_closed and not params.sandbox and name.startswith((".git", ".agents", "AGENTS.")):
                raise RpcError(NOT_FOUND, str(error)) from None
            raise

    async def _open(self, files: aio.Files, path: str, params: Open) -> Json:
        await _require_file(files, path)
        await files.read(path, max_bytes=1)
        if params.handle_id in self._handles or len(self._handles) >= _MAX_HANDLES:
            raise RpcError(INVALID_REQUEST, f"that handle is in use, or {_MAX_HANDLES} are open")
        self._handles[params.handle_id] = params
        return {"handleId": params.handle_id}

    async def _read_block(self, params: ReadBlock) -> Json:
        if params.handle_id not in self._handles:
            raise RpcError(NOT_FOUND, f"no file is open as {params.handle_id}")

        async def read(files: aio.Files, path: str, _: Open) -> Json:
            data = await files.read(path, offset=params.offset, max_bytes=params.len)
            return {"chunk": data, "eof": len(data) < params.len}

        return await self._at(read)(self._handles[params.handle_id])

    async def _close(self, params: Close) -> Json:
        self._handles.pop(params.handle_id, None)
        return {}

    async def _copy(self, params: Copy) -> Json:
        """By `cp`, as the daemon's file methods make no links."""
        source, to = path_of(params.source_path), path_of(params.destination_path)
        target = await self._sessions.target(params.sandbox, to)
        try:
            is_folder = (await target.files.stat(source, follow=False)).kind == "directory"
        except OSError as error:
            raise _failure(error, target) from error
        if is_folder and (not params.recursive or within(to, [source])):
            raise RpcError(
                INVALID_REQUEST, "a folder needs `recursive`, and a place outside itself"
            )
        argv = ["cp", "-RPT", "--", source, to]
        ran = await target.session.run(argv, environment_id=target.environment)
        if ran.exit_code:
            lines = [ran.stderr.decode(errors="replace").strip(), *map(target.explain, ran.denials)]
            raise RpcError(FAILED, "\n".join(lines))
        return {}


def _failure(error: OSError, target: Target) -> RpcError:
    if isinstance(error, FileDenied):
        reasons = " ".join(map(target.explain, error.denials)) or error.strerror
        return RpcError(FAILED, f"Permission denied. {reasons}")
    code = NOT_FOUND if error.errno == errno.ENOENT else FAILED
    return RpcError(code, f"{error.strerror} (os error {error.errno})")


async def _refuse_links(files: aio.Files, path: str) -> None:
    with suppress(FileNotFoundError):
        if await _real_path(files, path, links=0) != path:
            raise RpcError(INVALID_REQUEST, f"{path} goes through a symbolic link")


async def _real_path(files: aio.Files, path: str, links: int = _MAX_LINKS) -> str:
    """With no `links` to spare, it stops at the first and returns nothing."""
    at, todo = "/", path.split("/")[::-1]
    while todo:
        folder, at = at, os.path.normpath(os.path.join(at, todo.pop()))
        link = None
        with suppress(FileDenied):  # A closed folder can lie on the way to an open one.
            link = (await files.stat(at, follow=False)).link
        if link:
            if not links:
                return ""
            links -= 1
            todo += link.split("/")[::-1]
            at = "/" if link.startswith("/") else folder
    return at


async def _require_file(files: aio.Files, path: str) -> FileInfo:
    info = await files.stat(path)
    if info.kind != "file":
        raise RpcError(INVALID_REQUEST, f"{path} is not a regular file")
    return info


async def _metadata(files: aio.Files, path: str, params: AtPath) -> Json:
    own = await files.stat(path, follow=False)
    info = await files.stat(path) if own.link else own
    return {
        **_kinds(info),
        "isSymlink": own.kind == "symlink",
        "size": info.size,
        "createdAtMs": 0,
        "modifiedAtMs": int(info.modified * 1000),
    }


def _kinds(info: FileInfo) -> Json:
    return {"isDirectory": info.kind == "directory", "isFile": info.kind == "file"}


async def _read(files: aio.Files, path: str, params: AtPath) -> Json:
    if (await _require_file(files, path)).size > _MAX_READ:
        raise RpcError(INVALID_REQUEST, f"{path} is larger than {_MAX_READ >> 20} MiB")
    return {"dataBase64": await files.read(path)}


async def _require_parent(files: aio.Files, path: str) -> None:
    """The daemon would make it, where Codex expects an error."""
    with suppress(FileDenied):  # The change itself then names the right grant.
        await files.stat(os.path.dirname(path))


async def _write(files: aio.Files, path: str, params: WriteFile) -> Json:
    await _require_parent(files, path)
    await files.write(path, params.data_base64)
    return {}


async def _make_folder(files: aio.Files, path: str, params: OfTree) -> Json:
    if params.recursive is False:
        await _require_parent(files, path)
    await files.mkdir(path, exist_ok=params.recursive is not False)
    return {}


async def _remove(files: aio.Files, path: str, params: OfTree) -> Json:
    try:
        await files.remove(path, recursive=params.recursive is not False)
    except FileNotFoundError:
        if params.force is False:
            raise
    return {}


async def _canonicalize(files: aio.Files, path: str, params: AtPath) -> Json:
    await files.stat(path)
    return {"path": url_of(await _real_path(files, path))}


async def _followed(files: aio.Files, folder: str, entry: FileInfo) -> FileInfo | None:
    with suppress(OSError):
        return await files.stat(os.path.join(folder, entry.name)) if entry.link else entry
    return None


async def _list(files: aio.Files, path: str, params: AtPath) -> Json:
    entries = []
    for entry in await files.list(path):
        if info := await _followed(files, path, entry):
            name = os.fsencode(entry.name).decode(errors="replace")
            entries.append({"fileName": name, **_kinds(info)})
    return {"entries": entries}


async def _walk(files: aio.Files, path: str, params: Walk) -> Json:
    """Breadth first. A folder that links lead to twice is entered once."""
    options = params.options
    found: Json = {"entries": [], "errors": [], "truncated": False}
    root = await files.stat(path, follow=options.follow_directory_symlinks)
    if root.kind != "directory":
        return found
    real = await _real_path(files, path)
    todo, entered, seen = deque([(path, real, 0)]), {real}, 0
    while todo:
        folder, real_folder, depth = todo.popleft()
        try:
            entries = await files.list(folder)
        except OSError as error:
            found["errors"].append({"path": url_of(folder), "message": error.strerror})
            continue
        for entry in entries:
            seen += 1
            if seen > options.max_entries:
                return found | {"truncated": True}
            info = await _followed(files, folder, entry)
            kind = info.kind if info else "other"
            is_followed = kind == "directory" and options.follow_directory_symlinks
            if kind == "other" or (entry.link and not is_followed):
                continue
            child = os.path.join(folder, entry.name)
            found["entries"].append({"path": url_of(child), "kind": kind})
            is_pruned = options.prune_hidden_directories and entry.name.startswith(".")
            if kind == "file" or depth >= options.max_depth or is_pruned:
                continue
            real = os.path.join(real_folder, entry.name)
            real = await _real_path(files, real) if entry.link else real
            if real in entered:
                continue
            if len(entered) >= options.max_directories:
                found["truncated"] = True
            else:
                entered.add(real)
                todo.append((child, real, depth + 1))
    return found
