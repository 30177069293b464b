"""Finds the git folders that a `.git` entry points to, and those that are really a workspace's."""

import errno
import os
import stat
import tempfile
from collections.abc import Iterable, Iterator

from corral_daemon.base import limits
from corral_daemon.base.text import within
from corral_daemon.local.workspace.git import config
from corral_daemon.policy.profile import Repository

_MAX_BYTES = 1 << 20
_POINTER_BYTES = 4096
_MAX_LINKS = 40


def read_text(path: str, most: int = _MAX_BYTES) -> str:
    return os.fsdecode(read_bytes(path, most))


def configs_in(git: str) -> Iterator[str]:
    """Its own, and those of its worktrees and submodules. Some may be absent."""
    yield from (f"{git}/config", f"{git}/config.worktree")
    for name in ("worktrees", "modules"):
        for folder, inner, files in os.walk(f"{git}/{name}"):
            if "HEAD" in files:
                inner.clear()
                yield from configs_in(folder)


def read_bytes(path: str, most: int = limits.GIT_FILE_BYTES) -> bytes:
    """Empty unless it is a plain file. A command may have put anything there."""
    try:
        fd = os.open(path, os.O_PATH)  # Merely opening a device or a FIFO acts on it.
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise
        return b""
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            return b""
        with open(f"/proc/self/fd/{fd}", "rb") as file:
            return file.read(min(status.st_size, most))
    except PermissionError:
        return b""
    finally:
        os.close(fd)


def replace(path: str, data: bytes) -> None:
    """The new file appears whole, or not at all."""
    # Git passes over a name like this.
    fd, draft = tempfile.mkstemp(".lock", ".corral-", os.path.dirname(path))
    try:
        with open(fd, "wb") as file:
            file.write(data)
            os.fchmod(fd, 0o644)
        os.rename(draft, path)
    except OSError:
        os.unlink(draft)
        raise


def changeable_steps(path: str) -> Iterator[str]:
    """The real folder of each entry on the way to `path` that is a link, or is left by `..`."""
    at, todo, links = "/", path.split("/")[::-1], 0
    while todo and links <= _MAX_LINKS:
        name = todo.pop()
        if name in ("", "."):
            continue
        folder, at = at, os.path.normpath(os.path.join(at, name))
        if name == "..":
            yield at
        elif os.path.islink(at):
            yield folder
            target, links = os.readlink(at), links + 1
            todo += target.split("/")[::-1]
            at = "/" if target.startswith("/") else folder


def hash_size(folder: str) -> int:
    common = read_pointer(f"{folder}/commondir") or folder
    formats = config.values(read_settings(f"{common}/config"), "extensions.objectformat")
    return 32 if formats[-1:] == ["sha256"] else 20


def read_pointer(path: str, prefix: str = "") -> str | None:
    """The path in one of git's one-line files."""
    text = read_text(path, _POINTER_BYTES).rstrip("\r\n")
    if not text.startswith(prefix) or text == prefix or "\0" in text:
        return None
    return os.path.join(os.path.dirname(path), text.removeprefix(prefix))


def read_settings(path: str) -> list[config.Setting]:
    return config.read(read_text(path))


def pointed_to(dot_git: str) -> list[str]:
    """The folder that a `.git` file names, and the common folder of a linked worktree."""
    own = read_pointer(dot_git, "gitdir: ")
    common = read_pointer(os.path.join(own or dot_git, "commondir"))
    return [folder for folder in (own, common) if folder]


def find_repository(workspace: str, homes: Iterable[str]) -> Repository | None:
    """The one that git would use, unless a command could have chosen it."""
    top = workspace
    while not os.path.lexists(os.path.join(top, ".git")):
        if top == "/":
            return None
        top = os.path.dirname(top)
    # A checkout there would write to the user's start-up files.
    if top != workspace and any(within(os.path.realpath(home), top) for home in homes):
        return None
    folder = _folder_of(top)
    return Repository(top, folder) if folder and is_git_folder(folder) else None


def _folder_of(top: str) -> str | None:
    """Anyone can point at a repository, so one that lies elsewhere must point back."""
    dot_git = os.path.join(top, ".git")
    own = os.path.realpath(read_pointer(dot_git, "gitdir: ") or dot_git)
    if own == dot_git:
        return own
    common = read_pointer(f"{own}/commondir")
    if common:
        common, back = os.path.realpath(common), read_pointer(f"{own}/gitdir")
        listed = os.path.dirname(own) == f"{common}/worktrees"
        return common if listed and back and _is(os.path.dirname(back), top) else None
    if within(own, top) and own != top and ".git" not in own[len(top) :].split("/"):
        return own
    # A submodule's link back is core.worktree.
    named = config.values(read_settings(f"{own}/config"), "core.worktree")
    return own if named and _is(os.path.join(own, named[-1]), top) else None


def _is(path: str, folder: str) -> bool:
    return os.path.realpath(path) == folder


def is_git_folder(folder: str) -> bool:
    """Whether it is the user's own, and holds its objects and refs itself."""
    try:
        found = [os.lstat(path) for path in (folder, f"{folder}/objects", f"{folder}/refs")]
    except OSError:
        return False
    return (
        all(stat.S_ISDIR(status.st_mode) for status in found)
        and found[0].st_uid == os.geteuid()
        and _is(folder, folder)
        and not os.path.lexists(f"{folder}/commondir")
    )
