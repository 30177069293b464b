"""Finds the git folders that a `.git` entry points to."""

import errno
import os
import stat


def read_pointer(path: str, prefix: str = "") -> str | None:
    """The path in one of git's one-line files. A command may have put anything there."""
    try:
        fd = os.open(path, os.O_PATH)  # Merely opening a device or a FIFO acts on it.
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise
        return None
    try:
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            return None
        with open(f"/proc/self/fd/{fd}", "rb") as file:
            text = os.fsdecode(file.read(4096)).rstrip("\r\n")
    except PermissionError:
        return None
    finally:
        os.close(fd)
    if not text.startswith(prefix) or text == prefix or "\0" in text:
        return None
    return os.path.join(os.path.dirname(path), text.removeprefix(prefix))


def pointed_to(dot_git: str) -> list[str]:
    """The folder that a `.git` file names, and the common folder of a linked worktree."""
    own = read_pointer(dot_git, "gitdir: ")
    common = read_pointer(os.path.join(own or dot_git, "commondir"))
    return [folder for folder in (own, common) if folder]


def may_commit(git_folder: str, path: str) -> bool:
    """Whether the commit grant lets a change to `path` reach the host."""
    name = path[len(git_folder) + 1 :].partition("/")[0].removesuffix(".lock")
    return name in ("objects", "refs", "logs", "index", "HEAD", "COMMIT_EDITMSG")
