"""Tells a live command's changes from the user's.

Inotify does not say who wrote. But a dev server can idle for hours while the user edits, and those
edits must never be undone with it. So the kernel's counters decide: a tree that has not run has
changed nothing, and one that has only woken for a timer has put data in no file.
"""

import contextlib
import os
from typing import NamedTuple

from corral_daemon.local.resources import tree

_MOST_TASKS = 1024
_ATTEMPTS = 4
_IDLE_CPU_NS = 20_000_000


class Activity(NamedTuple):
    """Counters, of which only the differences mean anything."""

    running: list[bytes] | None  # None while a task is on a CPU, as its counters then lag.
    writing: tuple[int, list[int]]
    cpu_ns: int

    def ran_since(self, earlier: "Activity") -> bool:
        return self.running is None or self.running != earlier.running

    def wrote_since(self, earlier: "Activity") -> bool:
        # A linker writes through a mapping, which is not counted. But it is far from idle.
        return self.writing != earlier.writing or self.cpu_ns - earlier.cpu_ns > _IDLE_CPU_NS


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()


def sample(keeper: int) -> Activity | None:
    """Of the tree beneath the keeper. None if it cannot be known."""
    for _ in range(_ATTEMPTS):
        pids, tasks = tree.beneath(keeper, _MOST_TASKS)
        if not pids or tasks > _MOST_TASKS:
            return None
        # A process that starts or ends just now cannot be read.
        with contextlib.suppress(OSError, ValueError, IndexError):
            return _measure(keeper, pids)
    return None


def _measure(keeper: int, pids: list[int]) -> Activity:
    schedules, written, tops, is_running = [], 0, set(), False
    for pid in pids:
        for task in os.listdir(f"/proc/{pid}/task"):
            state, parent = _read(f"/proc/{pid}/task/{task}/stat").rpartition(b")")[2].split()[:2]
            is_running |= state in (b"R", b"D")
            schedules.append(_read(f"/proc/{pid}/task/{task}/schedstat"))
            # A parent takes over the counts of a child that it reaps. The keeper's are closed.
            if int(parent) == keeper:
                tops.add(pid)
        try:
            written += int(_read(f"/proc/{pid}/io").partition(b"wchar:")[2].split()[0])
        except PermissionError:
            # A dying process's are closed too, until its parent takes them over.
            if not _is_dying(pid):
                raise
    cpu_ns = sum(int(schedule.split()[0]) for schedule in schedules)
    return Activity(None if is_running else schedules, (written, sorted(tops)), cpu_ns)


def _is_dying(pid: int) -> bool:
    return _read(f"/proc/{pid}/statm").startswith(b"0 ")  # It has given up its memory.
