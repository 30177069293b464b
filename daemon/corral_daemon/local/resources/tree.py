"""The processes beneath a keeper, as the host numbers them, and what they use.

Any of them may end at any point of a walk, and then counts for nothing.
"""

import contextlib
import os
from collections.abc import Iterable
from typing import NamedTuple

import psutil

_PAGE = os.sysconf("SC_PAGE_SIZE")
_GONE = (FileNotFoundError, ProcessLookupError, psutil.NoSuchProcess)

Sizes = dict[tuple[int, int], int]  # By device and inode.


class Use(NamedTuple):
    cpu_seconds: float
    resident: int  # Quick to learn and too high: it has mapped files, and shared pages many times.


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()


def pid_of(pidfd: int) -> int | None:
    """None once the process has been reaped."""
    pid = int(_read(f"/proc/self/fdinfo/{pidfd}").partition(b"\nPid:")[2].split()[0])
    return pid if pid > 0 else None


def beneath(keeper: int, most: int) -> tuple[list[int], int]:
    """The pids, parents first, and how many tasks they have. It gives up past `most` tasks.

    psutil finds children by reading every process on the machine.
    """
    pids, seen, threads = [keeper], {keeper}, 0
    for pid in pids:
        with contextlib.suppress(*_GONE):
            tasks = os.listdir(f"/proc/{pid}/task")
            threads += max(len(tasks) - 1, 0)
            for task in tasks:
                with contextlib.suppress(*_GONE):
                    children = set(map(int, _read(f"/proc/{pid}/task/{task}/children").split()))
                    pids += children - seen  # An orphan can show up twice.
                    seen |= children
        if len(pids) - 1 + threads > most:
            break
    return pids[1:], len(pids) - 1 + threads


def reaped_seconds(keeper: int) -> float:
    """The CPU time of all that the keeper has ever reaped."""
    times = psutil.Process(keeper).cpu_times()
    return times.children_user + times.children_system


def use(pids: Iterable[int]) -> Use:
    """With parents first, a child that is reaped meanwhile is never counted twice."""
    seconds, resident = 0.0, 0
    for pid in pids:
        with contextlib.suppress(*_GONE, psutil.AccessDenied):
            process = psutil.Process(pid)
            seconds += sum(process.cpu_times()[:4])
            resident += process.memory_info().rss
    return Use(seconds, resident)


def held(pid: int) -> int:
    """Its share of the memory that the kernel cannot take back. Slow for a large process."""
    with contextlib.suppress(*_GONE):
        try:
            lines = _read(f"/proc/{pid}/smaps_rollup").splitlines()
        except PermissionError:  # It is not dumpable.
            resident, shared = map(int, _read(f"/proc/{pid}/statm").split()[1:3])
            return (resident - shared) * _PAGE
        wanted = (b"Pss_Anon:", b"Pss_Shmem:", b"SwapPss:")
        return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(wanted))
    return 0


def written(pids: Iterable[int]) -> int:
    """The most that their writes, to anywhere, can have taken up: each may have begun a block."""
    total = 0
    for pid in pids:
        with contextlib.suppress(*_GONE, psutil.AccessDenied):
            counters = psutil.Process(pid).io_counters()
            total += counters.write_chars + counters.write_count * _PAGE
    return total


def nameless(pids: Iterable[int], folders: tuple[str, ...]) -> Sizes:
    """The sizes of the files in `folders` that they hold open, and that have no name any more."""
    sizes = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            for fd in os.scandir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    path = os.readlink(fd)
                    if path.startswith(folders) and path.endswith(" (deleted)"):
                        status = fd.stat()
                        sizes[status.st_dev, status.st_ino] = status.st_blocks * 512
    return sizes


def mapped_to_write(pids: Iterable[int]) -> set[int]:
    """The inodes that they can change through memory. Some file systems misname the device here."""
    inodes: set[int] = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            for line in _read(f"/proc/{pid}/maps").splitlines():
                _, rights, _, _, inode, *_ = line.split(maxsplit=5)
                if b"w" in rights and b"s" in rights:
                    inodes.add(int(inode))
    return inodes
