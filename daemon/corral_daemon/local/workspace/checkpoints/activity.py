"""Tells a live command's changes from the user's.

Inotify does not say who wrote. But a dev server can idle for hours while the user edits, and those
edits must never be undone with it. So the kernel's counters decide: a tree that has not run has
changed nothing, and one that has only woken for a timer, or only printed, has put data in no file.
"""

import contextlib
import os
from collections.abc import Callable
from typing import NamedTuple

from corral_daemon.local.resources import tree

# Between two looks at live commands: at first, and while nothing happens.
FIRST_PAUSE, IDLE_PAUSE = 0.02, 2.0
_MOST_TASKS = 1024
_ATTEMPTS = 4
_IDLE_CPU_NS = 20_000_000


class Activity(NamedTuple):
    """Counters, of which only the differences mean anything."""

    running: list[bytes] | None  # None while a task is on a CPU, as its counters then lag.
    writing: tuple[int, list[int]]
    cpu_ns: int
    printed: int = 0  # Bytes of its output that the daemon had read just before.

    def ran_since(self, earlier: "Activity") -> bool:
        return self.running is None or self.running != earlier.running

    def computed_since(self, earlier: "Activity") -> bool:
        """A linker writes through a mapping, which is not counted. But it is far from idle."""
        return self.cpu_ns - earlier.cpu_ns > _IDLE_CPU_NS

    @property
    def unprinted(self) -> tuple[int, list[int]] | None:
        """`writing`, less the output. It is too high while some of that is still in the pipe."""
        written, tops = self.writing
        return None if self.running is None else (written - self.printed, tops)


class Sampled:
    """A call's processes, as they were last seen. A missing sample counts as work."""

    # Defaults, which few calls change.
    find_keeper: Callable[[], int | None] | None = None  # Once it is followed.
    printed: Callable[[], int] | None = None  # Gives the bytes of its output so far.
    sample_at = 0.0  # While nothing changes, it is sampled ever more rarely.
    sample_pause = FIRST_PAUSE
    has_run = True  # Since the workspace was last recorded.
    _keeper: int | None = None
    _seen: Activity | None = None
    _unprinted: tuple[int, list[int]] | None = None  # As two samples in a row have had it.

    def activity(self) -> Activity | None:
        """For a thread."""
        if self.find_keeper and not self._keeper:
            with contextlib.suppress(OSError, ValueError, IndexError):  # It has just gone.
                self._keeper = self.find_keeper()
        printed = self.printed() if self.printed else 0
        with contextlib.suppress(OSError):
            now = sample(self._keeper) if self._keeper else None
            return now._replace(printed=printed) if now else None
        return None

    def ran_until(self, now: Activity | None) -> bool:
        return not (now and self._seen) or now.ran_since(self._seen)

    def wrote_until(self, now: Activity | None) -> bool:
        """Whether it may have put data in a file."""
        if not (now and self._seen) or now.computed_since(self._seen):
            return True
        has_only_printed = now.unprinted is not None and now.unprinted == self._unprinted
        return now.writing != self._seen.writing and not has_only_printed

    def note_sample(self, taken: Activity | None, at: float, *, has_run: bool) -> None:
        """Later samples are compared with `taken`, so every event before it must be drained."""
        if taken and self._seen and taken.unprinted and taken.unprinted == self._seen.unprinted:
            self._unprinted = taken.unprinted
        self._seen = taken or self._seen
        self.has_run |= has_run
        self.sample_pause = FIRST_PAUSE if has_run else min(2 * self.sample_pause, IDLE_PAUSE)
        self.sample_at = at + self.sample_pause / 2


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
