"""A cgroup for each keeper, where the daemon has been given a subtree of its own.

the delegated cgroup
├─ daemon        with the cells, and the keepers that have run only brief commands
└─ keeper-N      a keeper and its tree
"""

import contextlib
import itertools
import logging
import os
from pathlib import Path

from corral_daemon.base.errors import Refusal
from corral_daemon.base.poller import Poller
from corral_daemon.local.resources import machine, tree
from corral_daemon.policy.limits import MOST_TASKS, Limits

log = logging.getLogger(__name__)

_CONTROLLERS = ("memory", "pids")
_PASSES = 4


def _is_delegated(folder: Path) -> bool:
    """Being writable proves nothing: root can write anywhere, and a user in all their services.

    systemd marks what it delegates, but a user's own systemd does not, so a unit has to say it.
    """
    said = os.environ.get("CORRAL_CGROUP", "")
    if said not in ("", "delegated", "off"):
        raise Refusal("invalid_params", f"CORRAL_CGROUP must be delegated or off, not {said!r}")
    if said:
        return said == "delegated"
    for mark in ("user.delegate", "trusted.delegate"):
        with contextlib.suppress(OSError):
            if os.getxattr(folder, mark) == b"1":
                return True
    return False


def take_delegated(poller: Poller) -> "Cgroups | None":
    """Call this before the daemon has children."""
    folder = machine.own_cgroup()
    if not (folder and _is_delegated(folder)):
        return None
    try:
        # With another process in it, or beneath it, it was delegated to someone else.
        members = [pid for file in folder.rglob("cgroup.procs") for pid in file.read_text().split()]
        if members != [str(os.getpid())]:
            log.info("the cgroup %s is not the daemon's alone, and is left as it is", folder)
            return None
        return Cgroups(folder, poller)
    except OSError as error:
        log.warning("cannot use the cgroup %s: %s", folder, error)
        return None


class Cgroups:
    def __init__(self, folder: Path, poller: Poller) -> None:
        self.folder = folder
        self._poller = poller
        self._numbers = itertools.count(1)
        self._abandoned: set[Path] = set()
        offered = (folder / "cgroup.controllers").read_text().split()
        self.controllers = [name for name in _CONTROLLERS if name in offered]
        # A cgroup that passes controllers on can hold no process itself.
        (folder / "daemon").mkdir(exist_ok=True)
        (folder / "daemon/cgroup.procs").write_text("0")
        for name in self.controllers:
            (folder / "cgroup.subtree_control").write_text(f"+{name}")

    def describe(self) -> dict[str, object]:
        return {"path": str(self.folder), "controllers": self.controllers}

    def new(self, limits: Limits, *, may_swap: bool) -> "Cgroup | None":
        """None if the kernel refuses. The watchdog then holds the limits alone."""
        folder = self.folder / f"keeper-{next(self._numbers)}"
        settings = {
            "memory.max": limits.memory,
            "memory.oom.group": 1,
            "memory.swap.max": "max" if may_swap else 0,
            "pids.max": limits.processes + 1,  # The keeper is one.
        }
        try:
            folder.mkdir(exist_ok=True)
            for name, value in settings.items():
                if (folder / name).exists():
                    (folder / name).write_text(str(value))
        except OSError as error:
            log.warning("cannot make the cgroup %s: %s", folder, error)
            self._abandoned.add(folder)
            return None
        return Cgroup(folder, self)

    def remove(self, folder: Path, pidfd: int) -> None:
        """Once its keeper has exited. Takes over `pidfd`."""

        def exited() -> None:
            self._poller.forget(pidfd)
            os.close(pidfd)
            self._abandoned.add(folder)
            self._abandoned = {each for each in self._abandoned if not _removed(each)}

        self._poller.watch(pidfd, exited)

    def close(self) -> None:
        for folder in self.folder.glob("keeper-*"):
            _removed(folder)


def _removed(folder: Path) -> bool:
    try:
        folder.rmdir()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


class Cgroup:
    """Its counts of events start at nothing: a keeper that meets a limit is not used again."""

    def __init__(self, folder: Path, owner: Cgroups) -> None:
        self._folder = folder
        self._owner = owner
        self._met: str | None = None
        self.joined = False

    def take_in(self, keeper: int) -> None:
        """Move a keeper here, with its tree. The kernel makes this wait for some milliseconds."""
        self.joined = True
        procs = self._folder / "cgroup.procs"
        try:
            procs.write_text(str(keeper))
            for _ in range(_PASSES):  # One that is yet to be moved may fork.
                inside = set(map(int, procs.read_text().split()))
                outside = [pid for pid in tree.beneath(keeper, MOST_TASKS)[0] if pid not in inside]
                if not outside:
                    break
                for pid in outside:
                    with contextlib.suppress(ProcessLookupError):
                        procs.write_text(str(pid))
        except (ProcessLookupError, FileNotFoundError):
            pass  # The keeper has ended.
        except OSError as error:
            log.warning("cannot move a command to the cgroup %s: %s", self._folder, error)

    def _count(self, file: str, key: str) -> int:
        try:
            words = (self._folder / file).read_bytes().decode().split()
        except OSError:  # It has no such controller, or has been removed.
            return 0
        return int(words[words.index(key) + 1])

    def cpu_seconds(self) -> float:
        return self._count("cpu.stat", "usage_usec") / 1e6

    def limit_met(self) -> str | None:
        # `oom_kill` alone would also count a kill for the whole machine's sake.
        if self._count("memory.events", "oom") and self._count("memory.events", "oom_kill"):
            self._met = "memory"
        elif self._count("pids.events", "max"):
            self._met = "processes"
        return self._met

    def close(self, pidfd: int) -> None:
        """Takes over the keeper's `pidfd`. `limit_met` keeps its answer."""
        self.limit_met()
        self._owner.remove(self._folder, pidfd)
