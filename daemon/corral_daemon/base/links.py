"""Resolves a path link by link, for callers that must judge each step, as `realpath` cannot."""

import os
import stat
from collections.abc import Callable
from typing import NamedTuple

_MAX_LINKS = 40


class Entry(NamedTuple):
    path: str  # With no link in it.
    status: os.stat_result
    links: list[str]  # On the way to it.

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.status.st_mode)

    @property
    def is_program(self) -> bool:
        return self.is_file and bool(self.status.st_mode & stat.S_IXUSR)


def follow(
    path: str,
    look: Callable[[str], os.stat_result | None],
    is_suspect: Callable[[str, os.stat_result], bool],
) -> Entry | None:
    """None if `look`, which stands for `lstat`, finds no step, or a link on the way is suspect."""
    at, todo = "", path.split("/")[::-1]
    links: list[str] = []
    while todo:
        name = todo.pop()
        if name in ("", ".", ".."):
            at = at.rpartition("/")[0] if name == ".." else at
            continue
        folder, at = at, f"{at}/{name}"
        status = look(at)
        if not status:
            return None
        if stat.S_ISLNK(status.st_mode):
            if len(links) == _MAX_LINKS or is_suspect(at, status):
                return None
            try:
                target = os.readlink(at)
            except OSError:
                return None
            links.append(at)
            todo += target.split("/")[::-1]
            at = "" if target.startswith("/") else folder
    status = look(at or "/")
    return Entry(at or "/", status, links) if status else None
