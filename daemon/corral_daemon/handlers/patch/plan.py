"""Works out all that a patch would do, before anything is written."""

import errno
import os
import stat
from dataclasses import dataclass, field
from typing import NamedTuple

import trio

from corral_daemon.base import limits
from corral_daemon.base.visible import visible
from corral_daemon.handlers.patch.edit import edit, encoded
from corral_daemon.handlers.patch.language import Operation, PatchError
from corral_daemon.handlers.patch.pacing import paced
from corral_daemon.handlers.patch.paths import Entry, Paths
from corral_daemon.local.sandbox.files import Files
from corral_daemon.orchestrator.file_changes import Write


@dataclass(slots=True)
class Change:
    """With no source, a file is added. With no target, it is deleted."""

    source: Entry | None
    target: str | None
    old: bytes | None = None  # None also for a deleted file that is too large to keep.
    new: bytes = b""
    folders: list[str] = field(default_factory=list)  # To make, outermost first.
    mode: int | None = None  # Of the file that an added one replaces.


class _Located(NamedTuple):
    operation: Operation
    source: Entry | None
    target: Entry | None


class Planner:
    """First `locate`, which reads no file, and then `plan`."""

    def __init__(self, files: Files, cwd: str) -> None:
        self._files = files
        self._cwd = cwd
        self._paths = Paths(files)
        self._located: list[_Located] = []
        self._claimed: set[str | tuple[int, int]] = set()
        self._vacated: dict[str, Change] = {}
        self._made: set[str] = set()
        self._budget = limits.PATCH_FILE_BYTES

    async def locate(self, operations: list[Operation]) -> list[Write]:
        if not (folder := await self._paths.resolve(self._cwd, follow=True)).is_folder:
            why = os.strerror(errno.ENOTDIR if folder.status else folder.error)
            raise PatchError(f"Failed to enter {visible(self._cwd)}: {why}")
        writes = []
        for operation in operations:
            source = target = None
            if operation.kind == "add":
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
            if source:
                writes.append(Write(source.path, removes=source != target))
            if target and target != source:
                writes.append(Write(target.path))
        return writes

    async def plan(self) -> list[Change]:
        changes = []
        for operation, source, target in self._located:
            change = Change(source, target.path if target else None)
            if source:
                self._claim(source.path)
                if target:
                    await self._update(change, source, operation)
                else:
                    change.old = await self._deleted(source)
                if source != target:
                    self._vacated[source.path] = change
            else:
                change.new = encoded(operation.content)
            if target and target != source:
                await self._make_room(change, target)
            changes.append(change)
        return changes

    async def _resolve(self, written: str, *, follow: bool = False) -> Entry:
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

    async def _update(self, change: Change, source: Entry, operation: Operation) -> None:
        name = visible(source.path)
        if source.link is not None:
            raise PatchError(f"Failed to move {name}: it is a symbolic link. Use a command")
        try:
            status = _status(source)
            self._claim(source.path, (status.st_dev, status.st_ino))  # Hard links are one file.
            old = await self._read(source, self._budget)
        except OSError as error:
            raise PatchError(f"Failed to read file to update {name}: {_why(error)}") from None
        if old is None:
            raise PatchError(
                f"Failed to read file to update {name}: the files that one patch reads may "
                f"hold {limits.PATCH_FILE_BYTES >> 20} MiB"
            )
        change.old = old
        change.new = await paced(lambda pause: edit(old, operation.chunks, name, pause))

    async def _deleted(self, source: Entry) -> bytes | None:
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

    async def _read(self, source: Entry, most: int) -> bytes | None:
        """None if it is larger than `most`."""
        status = _status(source)
        if stat.S_ISDIR(status.st_mode):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if not stat.S_ISREG(status.st_mode):  # Merely opening a device or a FIFO acts on it.
            raise OSError(errno.EINVAL, "Not a regular file")
        if status.st_size > most:
            return None
        with await self._files.open(source.path, os.O_RDONLY | os.O_NOFOLLOW) as file:
            data = await trio.to_thread.run_sync(file.read, status.st_size + 1)
        self._budget -= len(data)
        return data

    async def _make_room(self, change: Change, target: Entry) -> None:
        name = visible(target.path)
        if before := self._vacated.pop(target.path, None):
            # Deleting and adding is the way to rewrite a file, and a script must stay executable.
            assert before.source
            if before.target is None and before.source.link is None:
                change.mode = _status(before.source).st_mode & 0o777
        else:
            self._claim(target.path)
        folder = os.path.dirname(target.path)
        while folder not in self._made and not (entry := await self._paths.look(folder)).is_folder:
            if self._vacated.pop(folder, None) is None:
                self._claim(folder)
                if entry.status:
                    raise PatchError(f"Failed to create {name}: {visible(folder)} is not a folder")
            change.folders.insert(0, folder)
            folder = os.path.dirname(folder)
        self._made.update(change.folders)
        if target.status and not before:
            remedy = "" if target.is_folder else ". Update it, or delete it earlier in the patch"
            raise PatchError(f"Failed to create {name}: it already exists{remedy}")
        if not target.status and target.error not in (errno.ENOENT, errno.ENOTDIR):
            raise PatchError(f"Failed to create {name}: {os.strerror(target.error)}")


def _status(entry: Entry) -> os.stat_result:
    if entry.status is None:
        raise OSError(entry.error, os.strerror(entry.error))
    return entry.status


def _why(error: OSError) -> str:
    return f"{error.strerror} (os error {error.errno})"
