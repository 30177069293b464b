"""Who may have made a change. Inotify does not say, so every command that has run is taken to."""

import contextlib
import os
import time
from collections.abc import Callable, Container
from typing import NamedTuple

from corral_daemon.base.text import within_any
from corral_daemon.local.sandbox.paths import deepest
from corral_daemon.local.workspace.checkpoints.activity import Activity, sample
from corral_daemon.policy import protected
from corral_daemon.policy.defaults import PROTECTED_NAMES
from corral_daemon.policy.denial import Denial


class Rights(NamedTuple):
    """A command's, in a form that outlasts the daemon."""

    workspace: str
    write: tuple[str, ...]
    read_only: tuple[str, ...]  # Those that are known before its view is.
    roots: tuple[str, ...]  # The writable folders that are watched.
    repository: str  # The git folder whose history is the user's, or "".


class Writer:
    """A command or a patch, from just before it starts until its last process has gone."""

    # Defaults, which few commands change.
    find_keeper: Callable[[], int | None] | None = None  # Once it is followed.
    read_only: Container[str] = ()  # In its view.
    has_exited = False  # What is left of it runs in the background.
    has_reported = False  # A result has been given, so the user may be at work beside it.
    seen: Activity | None = None
    sample_at = 0.0  # The older it is, the more rarely it is sampled while nothing changes.
    _keeper: int | None = None

    def __init__(self, rights: Rights) -> None:
        self.rights = rights
        self.began = time.time()

    def can_write(self, path: str) -> bool:
        rights = self.rights
        fixed = deepest(path, self.read_only) or deepest(path, rights.read_only) or ""
        return within_any(path, rights.write) and len(deepest(path, rights.write) or "") > len(
            fixed
        )

    def is_granted(self, path: str, part: str, root: str) -> bool:
        # A workspace that is laid out as a git folder was not named as one.
        if part == self.rights.workspace and os.path.basename(part) not in PROTECTED_NAMES:
            root = part
        return protected.is_granted(path, part, root, self.rights.write)

    def activity(self) -> Activity | None:
        """For a thread. With None, it counts as busy."""
        with contextlib.suppress(OSError, ValueError, IndexError):  # It has just gone.
            self._keeper = self._keeper or (self.find_keeper() if self.find_keeper else None)
            return sample(self._keeper) if self._keeper else None
        return None

    def tell(self, denials: list[Denial], notice: str) -> None:
        """What was taken back of its work. Nobody is left to hear of a dead daemon's commands."""
