"""How much this machine has. The defaults follow from it, so it is read once."""

import contextlib
import functools
import os
import resource
import shutil
from pathlib import Path

import psutil

_USUAL_TASKS = 4096
_TASKS_A_CORE = 128


@functools.cache
def own_cgroup() -> Path | None:
    """The daemon's place in the v2 hierarchy, as it was at the start."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            for top in ("/sys/fs/cgroup", "/sys/fs/cgroup/unified"):
                # With `..` in it, it lies outside the cgroup namespace.
                if line.startswith("0::/") and "/../" not in f"{line}/":
                    folder = Path(top, line.removeprefix("0::/"))
                    if (folder / "cgroup.controllers").exists():
                        return folder
    return None


def _allowed(setting: str) -> list[int]:
    """What the daemon's cgroup and those above it allow, as in a container."""
    own = own_cgroup()
    if own is None:
        return []
    found = []
    for folder in (own, *own.parents):
        with contextlib.suppress(OSError, ValueError):  # Absent, or `max`.
            found.append(int((folder / setting).read_text()))
    return found


@functools.cache
def memory() -> int:
    return min([psutil.virtual_memory().total, *_allowed("memory.max")])


@functools.cache
def cores() -> int:
    return len(os.sched_getaffinity(0))


@functools.cache
def tmp_space() -> int:
    return shutil.disk_usage("/tmp").free


@functools.cache
def usual_tasks() -> int:
    """Enough for a wide build, and at most half of what can exist."""
    bounds = [resource.getrlimit(resource.RLIMIT_NPROC)[0] % 2**63, *_allowed("pids.max")]
    for name in ("pid_max", "threads-max"):
        with contextlib.suppress(OSError):
            bounds.append(int(Path("/proc/sys/kernel", name).read_text()))
    return min(max(_USUAL_TASKS, _TASKS_A_CORE * cores()), min(bounds) // 2)


def tasks_now() -> int:
    """Everyone's processes and threads."""
    with open("/proc/loadavg", "rb", buffering=0) as file:
        return int(file.read().split()[3].partition(b"/")[2])


def task_backstop(processes: int, last: int) -> int:
    """An RLIMIT_NPROC, for a fork bomb that outruns the watchdog.

    The kernel may count all of the user's tasks against it, so it must lie well above the limit.
    It stays at `last` until the machine has far more tasks, so that commands see one value.
    """
    wanted = tasks_now() + 2 * max(processes, usual_tasks())
    return wanted if wanted > last + usual_tasks() // 2 else last
