"""The little that undo asks of git. It reads git's files, as running git would run its config."""

import contextlib
import functools
import os
import stat

from corral_native import git_index
from corral_native.folder import read_files

_INDEX_BYTES = 256 << 20
_PLACEHOLDERS = (b"/.gitkeep", b"/.keep", b"/.gitignore")


def top_of(folder: str) -> str:
    """Of the repository that holds `folder`, or else `/`."""
    while not os.path.lexists(f"{folder}/.git") and folder != "/":
        folder = os.path.dirname(folder)
    return folder


def _git_folder(top: str) -> str:
    folder = f"{top}/.git"
    if not stat.S_ISREG(os.lstat(folder).st_mode):
        return folder
    # A linked worktree, or a submodule.
    with open(os.open(folder, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        named = file.read(4096).removeprefix(b"gitdir:").strip()
    return os.path.join(top, os.fsdecode(named))


def has_committed(top: str, since: float) -> bool:
    """By the time of HEAD's log or, where git keeps none, of the last commit's message."""
    with contextlib.suppress(OSError, ValueError):
        folder = _git_folder(top)
        name = "logs/HEAD" if os.path.exists(f"{folder}/logs/HEAD") else "COMMIT_EDITMSG"
        return os.stat(f"{folder}/{name}").st_mtime > since
    return False


def holds_tracked_files(folder: str) -> bool:
    """Other than those that only make git keep the folder."""
    top = top_of(os.path.dirname(folder))
    with contextlib.suppress(OSError, ValueError):
        git = _git_folder(top)
        index = os.lstat(f"{git}/index")
        inner = os.fsencode(os.path.relpath(folder, top))
        return _tracks(git, inner, (index.st_ino, index.st_ctime_ns))
    return False


@functools.lru_cache(maxsize=1024)
def _tracks(git: str, folder: bytes, version: tuple[int, int]) -> bool:
    """`version` tells one state of the index from the next, for the cache."""
    fd = os.open(git, os.O_PATH | os.O_DIRECTORY)
    try:
        [(_, data)] = read_files(fd, [b"index"], _INDEX_BYTES, _INDEX_BYTES)
    finally:
        os.close(fd)
    data = data or b""
    is_named = folder + b"/" in data
    if not is_named and int.from_bytes(data[4:8]) != 4:  # That format abbreviates names.
        return False
    for hash_size in (20, 32):
        if git_index.check(data, hash_size) is git_index.Verdict.SOUND:
            entries = git_index.entries_within(data, hash_size, [folder]).entries
            return not all(entry.name.endswith(_PLACEHOLDERS) for entry in entries)
    return is_named
