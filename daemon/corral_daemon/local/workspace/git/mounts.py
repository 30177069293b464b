"""The steps that put each private copy in place of its git folder."""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping

from corral_daemon.base.ostext import within, within_any
from corral_daemon.local.workspace.git.folders import POINTER_BYTES, read_text
from corral_native.cell import Do, Mount, Step

# In the copy: the host's folder, read-only.
HOST_MOUNT = "corral-host"


def mount_copies(copies: Mapping[str, str], writable: Iterable[str]) -> Iterator[Step]:
    for folder, copy in copies.items():
        yield Step(Do.BIND, 0, folder, copy)
        yield Step(Do.BIND, Mount.READ_ONLY, f"{folder}/{HOST_MOUNT}", folder)
        for path in sorted(path for path in writable if within(path, folder)):
            yield Step(Do.BIND, 0, f"{folder}/{HOST_MOUNT}{path[len(folder) :]}", path)


def copy_pointers(
    copies: Mapping[str, str], submodules: Iterable[str], writable: Iterable[str]
) -> Iterator[Step]:
    """Git rewrites a submodule's `.git` file at each checkout there, so it gets a copy of that too.

    These are written here, beside the copies of the folders, and go when those do.
    """
    if not copies:
        return
    holder = os.path.dirname(next(iter(copies.values())))
    for path in (f"{tree}/.git" for tree in submodules if within_any(tree, writable)):
        if not os.path.islink(path) and (text := os.fsencode(read_text(path, POINTER_BYTES))):
            copy = f"{holder}/{hashlib.sha256(os.fsencode(path) + text).hexdigest()}"
            # An earlier view of the session may be using it.
            with contextlib.suppress(FileExistsError), open(copy, "xb") as file:
                file.write(text)
            yield Step(Do.BIND, 0, path, copy)
