"""Finds the git folders that a `.git` entry points to."""

import os
import stat


def read_pointer(path: str, prefix: str = "") -> str | None:
    """The path in one of git's one-line files. A command may have put anything there."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError:
        return None
    try:
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            return None
        text = os.fsdecode(os.read(fd, 4096)).rstrip("\r\n")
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
