"""Works out all that a patch would do, before anything is written.

Paths are resolved here, a name at a time, and not with `realpath`. They must be seen as commands
see them, whose /tmp is not the host's, and as they will be once the patch has deleted its links.
"""

import errno
import os
import stat
from functools import partial
from typing import NamedTuple, Protocol

from corral_daemon.base import limits
from corral_daemon.base.text import visible
from corral_daemon.executor.files import Change, FileStatus, Write
from corral_daemon.handlers.patch.edit import edit, encoded
from corral_daemon.handlers.patch.language import Operation, PatchError
from corral_daemon.handlers.patch.pacing import Pacing

_MAX_LINKS = 40


class Files(Protocol):
    """The part of `executor.files.Files` that only looks."""

    async def status(self, path: str) -> FileStatus: ...

    async def read(self, path: str, limit: int, *, follow: bool = True) -> bytes: ...


class _Resolved(NamedTuple):
    path: str  # With no link or `..` in it, but for its last part.
    status: FileStatus | None = None
    error: int = errno.ENOENT  # Why there is no status.

    @property
    def link(self) -> str | None:
        return self.status.link if self.status else None

    @property
    def is_folder(self) -> bool:
        return self.status is not None and self.status.is_folder


class _Resolver:
    """Asks about each path once. It is for one look at a patch's files."""

    def __init__(self, files: Files, pacing: Pacing) -> None:
        self._pacing = pacing
        self._files = files
        self._seen: dict[str, _Resolved] = {}
        self.dead_links: set[str] = set()  # Deleted by the patch, so nothing lies beyond them.

    async def resolve(self, path: str, *, follow: bool) -> _Resolved:
        """`follow`: a link in the last part too. Missing names are taken as written."""
        at, links = "/", 0
        todo = path.split("/")[::-1]
        while todo:
            name = todo.pop()
            if name in ("", ".", ".."):
                at = os.path.dirname(at) if name == ".." else at
                continue
            entry = await self.look(os.path.join(at, name))
            if entry.link is None or entry.path in self.dead_links or not (todo or follow):
                at = entry.path
                continue
            links += 1
            if links > _MAX_LINKS:
                return _Resolved(entry.path, error=errno.ELOOP)
            todo += entry.link.split("/")[::-1]
            at = "/" if entry.link.startswith("/") else at
        return await self.look(at)

    async def look(self, path: str) -> _Resolved:
        above = path
        while self.dead_links and above:
            above = above.rpartition("/")[0]
            if above in self.dead_links:
                return _Resolved(path)
        if path not in self._seen:
            await self._pacing.checkpoint()
            try:
                self._seen[path] = _Resolved(path, await self._files.status(path))
            except OSError as error:
                self._seen[path] = _Resolved(path, error=error.errno or errno.EIO)
        return self._seen[path]


class _Located(NamedTuple):
    operation: Operation
    source: _Resolved | None
    target: _Resolved | None


class Planner:
    """First `locate`, which reads no file, and then `plan`."""

    def __init__(self, files: Files, cwd: str, pacing: Pacing) -> None:
        self._pacing = pacing
        self._files = files
        self._cwd = cwd
        self._paths = _Resolver(files, pacing)
        self._located: list[_Located] = []
        self._claimed: set[str | tuple[int, int]] = set()
        self._vacated: dict[str, Change] = {}
        self._made: set[str] = set()
        self._budget = limits.PATCH_FILE_BYTES

    async def locate(self, operations: list[Operation]) -> list[Write]:
        folder = await self._paths.resolve(self._cwd, follow=True)
        if not folder.is_folder:
            why = os.strerror(errno.ENOTDIR if folder.status else folder.error)
            raise PatchError(f"Failed to enter {visible(self._cwd)}: {why}")
        writes = []
        for operation in operations:
            source = target = None
            if operation.rewrite and not operation.chunks:
                target = await self._resolve(operation.path, follow=True)
                source = target if target.status else None
                operation.kind = "update" if source else "add"
            elif operation.kind == "add":
                target = await self._resolve(operation.path)
            elif operation.kind == "delete":
                source = await self._resolve(operation.path)
                if source.link is not None:
                    self._paths.dead_links.add(source.path)
            elif operation.move_to:
                source = await self._resolve(operation.path)
                target = await self._resolve(operation.move_to)
            if source == target:  # An update, or a move to where it is.
                source = target = await self._resolve(operation.path, follow=True)
            self._located.append(_Located(operation, source, target))
            writes += _change_of(source, target).writes()
        return writes

    async def plan(self) -> list[Change]:
        changes = []
        for operation, source, target in self._located:
            change = _change_of(source, target)
            if source:
                self._claim(source.path)
                if target:
                    old, new = await self._updated(source, operation)
                    change = change._replace(old=old, new=new)
                else:
                    change = change._replace(old=await self._deleted(source))
                if source != target:
                    self._vacated[source.path] = change
            else:
                change = change._replace(new=encoded(operation.content))
            if target and target != source:
                change = await self._make_room(change, target)
            changes.append(change)
        return changes

    async def _resolve(self, written: str, *, follow: bool = False) -> _Resolved:
        if written.startswith("~/"):  # It would make a folder that is dangerous to remove.
            raise PatchError(f"invalid patch: the ~ of {visible(written)} is not expanded")
        path = os.path.join(self._cwd, written)
        if os.path.basename(path) in ("", ".", ".."):
            raise PatchError(f"invalid patch: {visible(path)} names a folder, not a file")
        return await self._paths.resolve(path, follow=follow)

    def _claim(self, path: str, key: tuple[int, int] | None = None) -> None:
        if (key or path) in self._claimed:
            raise PatchError(f"invalid patch: multiple operations target {visible(path)}")
        self._claimed.add(key or path)

    async def _updated(self, source: _Resolved, operation: Operation) -> tuple[bytes, bytes]:
        """What it holds, and what it is to hold."""
        name = visible(source.path)
        if source.link is not None:
            raise PatchError(f"Failed to move {name}: it is a symbolic link. Use a command")
        try:
            status = _status(source)
            self._claim(source.path, (status.device, status.inode))  # Hard links are one file.
            old = await self._read(source, self._budget)
        except OSError as error:
            raise PatchError(f"Failed to read file to update {name}: {_why(error)}") from None
        if old is None:
            raise PatchError(
                f"Failed to read file to update {name}: the files that one patch reads may "
                f"hold {limits.PATCH_FILE_BYTES >> 20} MiB"
            )
        if operation.rewrite:
            return old, await self._pacing.run(partial(operation.rewrite, old, name))
        return old, await self._pacing.run(partial(edit, old, operation.chunks, name))

    async def _deleted(self, source: _Resolved) -> bytes | None:
        """What it holds, for the diff."""
        if source.link is not None:
            return os.fsencode(source.link)
        try:
            # Most of the budget is left for updates, which cannot do without.
            spare = self._budget - limits.PATCH_FILE_BYTES * 3 // 4
            return await self._read(source, min(spare, limits.TRACKED_FILE_BYTES))
        except OSError as error:
            if source.status and isinstance(error, PermissionError):
                return None
            raise PatchError(f"Failed to read {visible(source.path)}: {_why(error)}") from None

    async def _read(self, source: _Resolved, most: int) -> bytes | None:
        """None if it is larger than `most`."""
        status = _status(source)
        if stat.S_ISDIR(status.mode):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if not stat.S_ISREG(status.mode):  # Merely opening a device or a FIFO acts on it.
            raise OSError(errno.EINVAL, "Not a regular file")
        if status.size > most:
            return None
        data = await self._files.read(source.path, status.size + 1, follow=False)
        self._budget -= len(data)
        return data

    async def _make_room(self, change: Change, target: _Resolved) -> Change:
        """The change, with the folders that its target lacks."""
        name = visible(target.path)
        before = self._vacated.pop(target.path, None)
        if before is None:
            self._claim(target.path)
        elif before.target is None and before.status and before.status.link is None:
            # Deleting and adding is the way to rewrite a file, and a script must stay executable.
            change = change._replace(mode=before.status.mode & 0o777)
        folders: list[str] = []
        folder = os.path.dirname(target.path)
        while folder not in self._made:
            entry = await self._paths.look(folder)
            if entry.is_folder:
                break
            if self._vacated.pop(folder, None) is None:
                self._claim(folder)
                if entry.status:
                    raise PatchError(f"Failed to create {name}: {visible(folder)} is not a folder")
            folders.insert(0, folder)
            folder = os.path.dirname(folder)
        self._made.update(folders)
        if target.status and not before:
            remedy = "" if target.is_folder else ". Update it, or delete it earlier in the patch"
            raise PatchError(f"Failed to create {name}: it already exists{remedy}")
        if not target.status and target.error not in (errno.ENOENT, errno.ENOTDIR):
            raise PatchError(f"Failed to create {name}: {os.strerror(target.error)}")
        return change._replace(folders=tuple(folders))


def _change_of(source: _Resolved | None, target: _Resolved | None) -> Change:
    target_path = target.path if target else None
    return Change(source.path, target_path, source.status) if source else Change(None, target_path)


def _status(entry: _Resolved) -> FileStatus:
    if entry.status is None:
        raise OSError(entry.error, os.strerror(entry.error))
    return entry.status


def _why(error: OSError) -> str:
    return f"{error.strerror} (os error {error.errno})"
