"""Asks a repository which files it tracks, and which of them the user committed.

A switch to a branch that tracks `.vscode` must bring that folder. But a command can commit what it
likes and then switch to it. So each object that a command adds is noted in the git folder, and a
file is the user's if the last commit that changed it is not noted there. A mark on the object
itself would not outlast `git gc`. The broker notes loose objects, and the daemon those of a pack.
"""

import hashlib
import os
import re
import stat
import subprocess
from collections.abc import Iterable, Iterator

from corral_daemon.base.text import within
from corral_daemon.local.workspace.git import folders
from corral_daemon.local.workspace.git.config import Refused
from corral_native import git_index

_SECONDS = 10
_STAT_BYTES = 40  # Of an entry of the index, before its object's id.
_PACK_INDEX_HEADER = b"\xfftOc\0\0\0\2"
_FANOUT_END = len(_PACK_INDEX_HEADER) + 256 * 4
# The record has a line for each object, with so many digits of its id, as in broker/git/calls.c.
_NOTED_DIGITS = 16


def git_folder_of(tree: str) -> str:
    dot_git = f"{tree}/.git"
    return os.path.realpath(folders.read_pointer(dot_git, "gitdir: ") or dot_git)


def object_id(data: bytes, size: int, kind: str = "blob") -> bytes:
    algorithm = hashlib.sha1 if size == 20 else hashlib.sha256
    return algorithm(b"%s %d\0%s" % (kind.encode(), len(data), data)).digest()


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
    if not commit or _was_added(common, commit):
        return {}
    root = _read_object(git, "commit", commit).partition(b"\n")[0].removeprefix(b"tree ").decode()
    return dict(_files_in(git, root, tree, part)) if root else {}


def note_pack(common: str, index: bytes, hash_size: int) -> None:
    """Before a command's pack comes into use. What the repository has already stays the user's."""
    count = int.from_bytes(index[_FANOUT_END - 4 : _FANOUT_END])
    table = index[_FANOUT_END : _FANOUT_END + count * hash_size]
    if not index.startswith(_PACK_INDEX_HEADER) or len(table) < count * hash_size:
        raise Refused("it is not a whole pack index of version 2")
    ids = table.hex("\n", hash_size).encode()
    answers = _git(common, "cat-file", "--batch-check=%(objectname)", input=ids)
    new = set(ids.split()).difference(answers.split(b"\n"))
    with open(_record(common), "ab") as record:
        record.write(b"".join(id[:_NOTED_DIGITS] + b"\n" for id in new))


def _record(common: str) -> str:
    """Each user of a shared repository has their own."""
    return f"{common}/corral-objects-{os.geteuid()}"


def _was_added(common: str, id: str) -> bool:
    wanted = f"{id[:_NOTED_DIGITS]}\n".encode()
    try:
        with open(_record(common), "rb") as record:
            # A full disk may have cut the line before it short.
            return any(line.endswith(wanted) for line in record)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)


def _files_in(git: str, id: str, folder: str, part: str) -> Iterator[tuple[str, tuple[int, bytes]]]:
    entry = re.compile(rb"(?s)(\d+) ([^\0]+)\0(.{%d})" % (len(id) // 2))
    for digits, name, child in entry.findall(_read_object(git, "tree", id)):
        path, mode = f"{folder}/{os.fsdecode(name)}", int(digits, 8)
        if stat.S_ISDIR(mode) and (within(part, path) or within(path, part)):
            yield from _files_in(git, child.hex(), path, part)
        elif within(path, part):
            yield path, (mode, child)


def _read_object(git: str, kind: str, id: str) -> bytes:
    """Empty if it does not match its id. A command's pack can claim the id of the user's object."""
    data = _git(git, "cat-file", kind, id)
    return data if object_id(data, len(id) // 2, kind).hex() == id else b""


def _git(git: str, *arguments: str, input: bytes = b"") -> bytes:
    # Not the client's PATH, which may lead into the workspace. No missing object is fetched.
    variables = {"PATH": "/usr/bin:/bin:/usr/local/bin", "GIT_ALLOW_PROTOCOL": "", "GIT_DIR": git}
    variables["GIT_NO_LAZY_FETCH"] = "1"  # Nor does a partial clone start a fetch for each.
    argv = ["git", "--no-replace-objects", "--literal-pathspecs", *arguments]
    try:
        return subprocess.run(
            argv, env=variables, cwd="/", input=input, capture_output=True, timeout=_SECONDS
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return b""
