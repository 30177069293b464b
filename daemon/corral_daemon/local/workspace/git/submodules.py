"""Where a repository's submodules may be checked out.

The index knows, but grows with the tree and changes all the time. So this reads what git keeps
about each submodule. A command can edit `.gitmodules`, so it only adds to the rest.
"""

import os
from collections.abc import Iterator

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal, shortage
from corral_daemon.base.ostext import within
from corral_daemon.local.workspace.git import folders

# A command can make up submodules, and must not stall the daemon with them. Real ones take less.
_CHARACTERS_EACH = 4096
_ENTRY_CHARACTERS = 256  # What looking at one entry of a folder counts as.


def too_many(top: str) -> Refusal:
    most = f"at most {limits.GIT_SUBMODULES:,} submodules can be protected"
    return Refusal("limit", f"{top}/.gitmodules and its git folder list too much: {most}")


class Finder:
    """For one survey."""

    def __init__(self) -> None:
        self._left = limits.GIT_SUBMODULES * _CHARACTERS_EACH
        self._top = ""

    def working_trees(self, top: str, own: str, settings: str) -> list[str]:
        """Beneath `top`, whose git folder is `own`, with its config in the file `settings`."""
        self._top = top
        named = [
            # A submodule's name is its path unless it was moved, or the user chose another.
            *folders.submodule_names(self._read(settings)),
            *folders.values(self._read(f"{top}/.gitmodules"), "path"),
            *self._linked_back(own),
        ]
        paths = {os.path.normpath(os.path.join(top, path)) for path in named}
        return sorted(path for path in paths if path != top and within(path, top))

    def _linked_back(self, own: str) -> Iterator[str]:
        todo = [f"{own}/modules"]
        for parent in todo:
            for folder in self._folders_in(parent):
                if not os.path.isfile(f"{folder}/HEAD"):
                    todo.append(folder)  # A submodule's name may hold slashes.
                    continue
                for path in folders.values(self._read(f"{folder}/config"), "worktree"):
                    yield os.path.join(folder, path)

    def _folders_in(self, parent: str) -> Iterator[str]:
        try:
            with os.scandir(parent) as entries:
                for entry in entries:
                    self._spend(_ENTRY_CHARACTERS)
                    if entry.is_dir(follow_symlinks=False):
                        yield entry.path
        except OSError as error:  # What the user cannot reach, the user's git cannot use.
            if shortage(error):
                raise

    def _read(self, path: str) -> str:
        text = folders.read_text(path)
        self._spend(len(text))
        return text

    def _spend(self, characters: int) -> None:
        self._left -= characters
        if self._left < 0:
            raise too_many(self._top)
