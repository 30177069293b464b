"""Asks a repository which files it tracks, and which of them the user committed.

A switch to a branch that tracks `.vscode` must bring that folder. But a command can commit what it
likes and then switch to it. So the broker gives each object that a command adds the sticky bit, and
a file is the user's if the last commit that changed it lacks that bit.
"""

import contextlib
import glob
import hashlib
import mmap
import os
import stat
import subprocess
from bisect import bisect_left
from collections.abc import Iterable

from corral_daemon.local.workspace.git import folders
from corral_native import git_index

_SECONDS = 10
_STAT_BYTES = 40  # Of an entry of the index, before its object's id.
_FANOUT_END = 8 + 256 * 4  # In the index of a pack.


def git_folder_of(tree: str) -> str:
    dot_git = f"{tree}/.git"
    return os.path.realpath(folders.read_pointer(dot_git, "gitdir: ") or dot_git)


def blob_id(data: bytes, size: int) -> bytes:
    algorithm = hashlib.sha1 if size == 20 else hashlib.sha256
    return algorithm(b"blob %d\0%s" % (len(data), data)).digest()


def tracked(tree: str, paths: Iterable[str]) -> dict[str, bytes]:
    """The id of each file in the index that is among `paths`, or beneath one."""
    git = git_folder_of(tree)
    data, size = folders.read_bytes(f"{git}/index"), folders.hash_size(git)
    names = [os.fsencode(os.path.relpath(path, tree)) for path in paths]
    return {
        f"{tree}/{os.fsdecode(entry.name)}": data[entry.start : entry.end][_STAT_BYTES:][:size]
        for entry in git_index.entries_within(data, size, names).entries
    }


def users_files(tree: str, common: str, part: str) -> dict[str, tuple[int, bytes]]:
    """The mode and id of each file in `part` at HEAD, unless a command committed that.

    `common` is a git folder that commands cannot write, so git may be run under its config.
    """
    git = git_folder_of(tree)
    if git != common and os.path.dirname(git) != f"{common}/worktrees":
        return {}
    name = os.path.relpath(part, tree)
    commit = _git(git, "rev-list", "-1", "HEAD", "--", name).decode().strip()
    if not commit or not _is_users(common, commit):
        return {}
    files = {}
    for row in _git(git, "ls-tree", "-rz", commit, "--", name).split(b"\0")[:-1]:
        details, _, path = row.partition(b"\t")
        mode, _, blob = details.decode().split()
        files[f"{tree}/{os.fsdecode(path)}"] = int(mode, 8), bytes.fromhex(blob)
    return files


def _git(git: str, *arguments: str) -> bytes:
    # Not the client's PATH, which may lead into the workspace. No missing object is fetched.
    variables = {"PATH": "/usr/bin:/bin:/usr/local/bin", "GIT_ALLOW_PROTOCOL": "", "GIT_DIR": git}
    argv = ["git", "--no-replace-objects", "--literal-pathspecs", *arguments]
    try:
        return subprocess.run(
            argv, env=variables, cwd="/", input=b"", capture_output=True, timeout=_SECONDS
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return b""


def _is_users(common: str, commit: str) -> bool:
    def is_unmarked(path: str) -> bool:
        return os.path.exists(path) and not os.stat(path).st_mode & stat.S_ISVTX

    with contextlib.suppress(OSError, ValueError):
        if is_unmarked(f"{common}/objects/{commit[:2]}/{commit[2:]}"):
            return True
        for path in glob.glob(f"{glob.escape(common)}/objects/pack/pack-*.idx"):
            if is_unmarked(path) and _pack_has(path, bytes.fromhex(commit)):
                return True
    return False


def _pack_has(path: str, wanted: bytes) -> bool:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:

        def name(number: int) -> bytes:
            start = _FANOUT_END + number * len(wanted)
            return data[start : start + len(wanted)]

        count = int.from_bytes(data[_FANOUT_END - 4 : _FANOUT_END])
        return name(bisect_left(range(count), wanted, key=name)) == wanted
