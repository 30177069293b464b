"""Resolves paths as the cell sees them: its /tmp is not the host's."""

import errno
import os
import stat
from typing import NamedTuple

import trio

from corral_daemon.local.sandbox.files import Files

_MAX_LINKS = 40


class Entry(NamedTuple):
    path: str  # With no link or `..` in it, but for its last part.
    status: os.stat_result | None = None
    link: str | None = None
    error: int = errno.ENOENT  # Why there is no status.

    @property
    def is_folder(self) -> bool:
        return self.status is not None and stat.S_ISDIR(self.status.st_mode)


class Paths:
    """Asks about each path once. It is for one look at a patch's files."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._seen: dict[str, Entry] = {}
        self.dead_links: set[str] = set()  # Deleted by the patch, so nothing lies beyond them.

    async def resolve(self, path: str, *, follow: bool) -> Entry:
        """`follow`: a link in the last part too. Missing names are taken as written."""
        at, links = "/", 0
        todo = path.split("/")[::-1]
        while todo:
            if (name := todo.pop()) in ("", ".", ".."):
                at = os.path.dirname(at) if name == ".." else at
                continue
            entry = await self.look(os.path.join(at, name))
            if entry.link is None or entry.path in self.dead_links or not (todo or follow):
                at = entry.path
            elif (links := links + 1) > _MAX_LINKS:
                return Entry(entry.path, error=errno.ELOOP)
            else:
                todo += entry.link.split("/")[::-1]
                at = "/" if entry.link.startswith("/") else at
        return await self.look(at)

    async def look(self, path: str) -> Entry:
        above = path
        while self.dead_links and (above := above.rpartition("/")[0]):
            if above in self.dead_links:
                return Entry(path)
        if path not in self._seen:
            await trio.lowlevel.checkpoint_if_cancelled()
            try:
                self._seen[path] = Entry(path, *await self._files.look(path))
            except OSError as error:
                self._seen[path] = Entry(path, error=error.errno or errno.EIO)
        return self._seen[path]
