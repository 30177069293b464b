"""The folders that undo does not record, as what they hold can be made again."""

import contextlib
import os
from codecs import BOM_UTF8
from collections.abc import Mapping

from corral_daemon.local.workspace.checkpoints.history import parents, split
from corral_daemon.local.workspace.checkpoints.opening import opened
from corral_daemon.local.workspace.checkpoints.repositories import holds_tracked_files
from corral_native.folder import read_files

# Tools add to these and delete from them as they run, which is no news to anybody.
TOOLS_OWN = frozenset(
    b".git __pycache__ .mypy_cache .pytest_cache .ruff_cache .tox .nox .gradle .next "
    b".nuxt .svelte-kit .turbo .parcel-cache".split()
)
# Some projects keep sources under these names. So they count only where a .gitignore has them.
_BUILD_OUTPUT = frozenset(b"build _build dist out target obj".split())
_REBUILT_MARKERS = (b"CACHEDIR.TAG", b"pyvenv.cfg", b"conda-meta", b"CMakeCache.txt")
# `cmake .` and `python -m venv .` leave their markers among the sources.
_PROJECT_FILES = b".git CMakeLists.txt pyproject.toml setup.py requirements.txt".split()
_LONGEST_PATH = 4096
_IGNORE_FILE_BYTES = 1 << 20


def is_left_out(workspace: bytes, root: int, parent: int, path: bytes) -> bool:
    """`root` has the workspace open, and `parent` the folder that holds `path`."""
    name = split(path)[1]
    if name == b"node_modules" or name in TOOLS_OWN or len(path) > _LONGEST_PATH:
        return True
    is_output = name in _BUILD_OUTPUT and _is_ignored(root, path)
    if is_output and not holds_tracked_files(os.fsdecode(workspace + b"/" + path)):
        return True

    def holds(inner: bytes) -> bool:
        return os.access(name + b"/" + inner, os.F_OK, dir_fd=parent)

    return any(map(holds, _REBUILT_MARKERS)) and not any(map(holds, _PROJECT_FILES))


def only_removed(turnover: Mapping[bytes, int]) -> list[bytes]:
    """What went from left-out folders that gained nothing. A build replaces what it removes."""
    refilled = {split(path)[0] for path, count in turnover.items() if count > 0}
    return [path for path in turnover if split(path)[0] not in refilled]


def not_rebuilt(workspace: bytes, removed: list[bytes], began: float) -> list[bytes]:
    """For the builds that no event showed, as in a folder that they made anew."""

    def is_rebuilt(folder: bytes) -> bool:
        with contextlib.suppress(OSError), opened(workspace + b"/" + folder) as fd:
            names = os.listdir(f"/proc/self/fd/{fd}")
            return any(os.lstat(name, dir_fd=fd).st_ctime > began for name in names)
        return False

    rebuilt = set(filter(is_rebuilt, {split(path)[0] for path in removed}))
    return [path for path in removed if split(path)[0] not in rebuilt]


def _is_ignored(root: int, path: bytes) -> bool:
    """Only by a line that spells the folder out. If in doubt, it is recorded."""
    name = split(path)[1]
    for folder in (*parents(path), b""):
        with contextlib.suppress(OSError), opened(folder, root) as fd:
            [(_, text)] = read_files(fd, [b".gitignore"], _IGNORE_FILE_BYTES, _IGNORE_FILE_BYTES)
            text = (text or b"").removeprefix(BOM_UTF8)
            lines = {line.strip().rstrip(b"/") for line in text.splitlines()}
            inner = path[len(folder) :].lstrip(b"/")
            if any(line.startswith(b"!") and name in line for line in lines):
                return False
            if lines & {name, b"**/" + name, inner, b"/" + inner}:
                return True
    return False
