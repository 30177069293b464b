"""The folders that undo does not record, as what they hold can be made again."""

import contextlib
import os

from corral_daemon.local.workspace.checkpoints.history import parents, split
from corral_daemon.local.workspace.checkpoints.opening import opened
from corral_native.folder import read_files

_REBUILT = frozenset(
    b"node_modules __pycache__ .mypy_cache .pytest_cache .ruff_cache .tox .nox .gradle .next "
    b".nuxt .svelte-kit .turbo .parcel-cache".split()
)
# Some projects keep sources under these names. So they count only where a .gitignore has them.
_BUILD_OUTPUT = frozenset(b"build _build dist out target obj".split())
_REBUILT_MARKERS = (b"CACHEDIR.TAG", b"pyvenv.cfg", b"conda-meta", b"CMakeCache.txt")
_LONGEST_PATH = 4096
_IGNORE_FILE_BYTES = 1 << 20


def is_left_out(root: int, parent: int, path: bytes) -> bool:
    """`root` has the workspace open, and `parent` the folder that holds `path`."""
    name = split(path)[1]
    if name == b".git" or name in _REBUILT or len(path) > _LONGEST_PATH:
        return True
    if name in _BUILD_OUTPUT and _is_ignored(root, path):
        return True
    return any(os.access(name + b"/" + each, os.F_OK, dir_fd=parent) for each in _REBUILT_MARKERS)


def _is_ignored(root: int, path: bytes) -> bool:
    """Only by a line that spells the folder out. If in doubt, it is recorded."""
    name = split(path)[1]
    for folder in (*parents(path), b""):
        with contextlib.suppress(OSError), opened(folder, root) as fd:
            [(_, text)] = read_files(fd, [b".gitignore"], _IGNORE_FILE_BYTES, _IGNORE_FILE_BYTES)
            lines = {line.strip().rstrip(b"/") for line in (text or b"").splitlines()}
            inner = path[len(folder) :].lstrip(b"/")
            if any(line.startswith(b"!") and name in line for line in lines):
                return False
            if lines & {name, b"**/" + name, inner, b"/" + inner}:
                return True
    return False
