"""Removes the locks of commands whose broker was killed, and never one of the user's own git.

A broker notes each lock in a journal before it creates it with the sticky bit, and holds a flock on
that journal for as long as it lives (native/src/cell/broker/git/drafts.c).
"""

import contextlib
import fcntl
import glob
import logging
import os
import stat

from corral_daemon.local.workspace.git.folders import read_bytes

log = logging.getLogger(__name__)


def remove_abandoned(folder: str) -> list[str]:
    """The locks that were removed from the git folder."""
    journals = glob.glob(f"{glob.escape(folder)}/corral-*.locks")
    removed = []
    for journal in journals:
        # It fails if the broker lives, or if another daemon is doing this.
        with contextlib.suppress(OSError), open(journal, "rb", opener=_open_at_once) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            removed += _remove_listed(folder, journal)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(journal.removesuffix("locks") + "new")  # A copy that it was checking.
            os.unlink(journal)
    for path in removed:
        log.warning("removed %r, which a killed command had left", path)
    return removed


def _open_at_once(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)


def _listed(journal: str) -> set[str]:
    return set(os.fsdecode(read_bytes(journal)).split("\0"))


def _remove_listed(folder: str, journal: str) -> list[str]:
    marked = [name for name in _listed(journal) if _is_marked(f"{folder}/{name}")]
    # Only now: a live broker notes a lock before it takes it.
    for other in glob.glob(f"{glob.escape(folder)}/corral-*.locks"):
        if other != journal:
            theirs = _listed(other)
            marked = [name for name in marked if name not in theirs]
    for name in marked:
        os.unlink(f"{folder}/{name}")
    return sorted(f"{folder}/{name}" for name in marked)


def _is_marked(path: str) -> bool:
    """A command wrote the journal if it made the repository, so the path may lead anywhere."""
    if not path.endswith(".lock") or os.path.realpath(path) != path or not os.path.isfile(path):
        return False
    return bool(os.lstat(path).st_mode & stat.S_ISVTX)
