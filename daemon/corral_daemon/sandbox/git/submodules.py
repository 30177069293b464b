"""Where a repository's submodules may be checked out.

The index knows, but grows with the tree and changes all the time. So this reads what git keeps
about each submodule. A command can edit `.gitmodules`, so it only adds to the rest.
"""

import contextlib
import os
from collections.abc import Iterator

from corral_daemon.base.ostext import within
from corral_daemon.sandbox.git import folders
from corral_daemon.sandbox.git.tree import Tree, nested, open_root


def working_trees(top: str, own: str, settings: str) -> list[str]:
    """Beneath `top`, whose git folder is `own`, with its config in the file `settings`."""
    # A submodule's name is its path unless it was moved, or the user chose another.
    named = [*folders.submodule_names(settings), *folders.values(f"{top}/.gitmodules", "path")]
    paths = {os.path.normpath(os.path.join(top, path)) for path in (*named, *_linked_back(own))}
    return sorted(path for path in paths if path != top and within(path, top))


def _linked_back(own: str) -> Iterator[str]:
    # What the user cannot reach, the user's git cannot use.
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        root = open_root(own)
        try:
            found = [f"{own}/{name}" for name in nested(Tree(root), "modules")]
        finally:
            os.close(root)
        for folder in found:
            for path in folders.values(f"{folder}/config", "worktree"):
                yield os.path.join(folder, path)
