"""Reads what one command's tree is using. It may block, so it runs in the watchdog's thread."""

import time
from typing import NamedTuple

from corral_daemon.local.resources import machine, shared_tmp, tree
from corral_daemon.local.resources.cgroups import Cgroup
from corral_daemon.local.resources.shared_tmp import SharedTmp
from corral_daemon.policy.resource_limits import Limits

# How fast a runaway can be.
_BYTES_A_SECOND = 4 << 30
_TASKS_A_SECOND = 20_000
_ALLOCATION_SECONDS = 1.0  # From the broker's note of a `fallocate` until the space is taken.


class Reading(NamedTuple):
    cpu_seconds: float
    memory: int
    over: str | None  # The limit that it has passed.
    safe_seconds: float  # It cannot pass one sooner.


def safe_seconds(limits: Limits, memory: int = 0, tasks: int = 0, cpu: float = 0) -> float:
    return min(
        (limits.memory - memory) / _BYTES_A_SECOND,
        (limits.processes - tasks) / _TASKS_A_SECOND,
        (limits.cpu_seconds - cpu) / machine.cores(),
    )


def seconds_to_write(size: int) -> float:
    return size / _BYTES_A_SECOND


class Gauge:
    def __init__(
        self,
        keeper: int,
        limits: Limits,
        cgroup: Cgroup | None,
        tmp: SharedTmp | None,
        began: float,
    ) -> None:
        self._keeper = keeper
        self._limits = limits
        self._cgroup = cgroup
        self._tmp = tmp
        # The keeper and its cgroup have served other commands, whose time is taken off.
        self._reaped_before: float | None = None
        self._cgroup_before: float | None = None
        self._resident_at_peak = 0
        self._nameless = self._written = 0
        self._tmp_size = tmp.counted if tmp else 0
        self._sizes = tmp.sizes if tmp else {}
        self._began = self._looked = began

    def read(self) -> Reading:
        limits, cgroup = self._limits, self._cgroup
        if cgroup and not cgroup.joined:
            cgroup.take_in(self._keeper)
        reaped = tree.reaped_seconds(self._keeper)
        pids, tasks = tree.beneath(self._keeper, limits.processes)
        if tasks > limits.processes:
            return Reading(0, 0, "processes", 0)
        used = tree.use(pids)
        cpu = self._cpu_seconds(reaped, used.cpu_seconds)
        memory = self._memory(pids, used.resident)
        safe = safe_seconds(limits, memory or used.resident, tasks, cpu)
        over = cgroup.limit_met() if cgroup else None
        if len(pids) == 1 and used.resident <= limits.memory:
            memory = used.resident
        if memory > limits.memory:
            over = "memory"
        elif cpu > limits.cpu_seconds:
            over = "cpu_seconds"
        elif self._tmp:
            over = "tmp" if self._overfills(self._tmp, pids) else over
            safe = min(safe, seconds_to_write(limits.tmp - self._tmp_size))
        return Reading(cpu, memory, over, safe)

    def _cpu_seconds(self, reaped: float, live: float) -> float:
        if self._reaped_before is None:
            self._reaped_before = reaped
        seconds = reaped - self._reaped_before + live
        if not self._cgroup:
            return seconds
        counted = self._cgroup.cpu_seconds()  # It also has the children that nobody waited for.
        if self._cgroup_before is None:
            self._cgroup_before = counted - seconds
        return max(seconds, counted - self._cgroup_before)

    def _memory(self, pids: list[int], resident: int) -> int:
        """The true figure is slow, so this is 0 unless it may be over the limit, or a new peak."""
        new_peak = len(pids) > 1 and resident > self._resident_at_peak * 5 // 4
        if not new_peak and resident <= self._limits.memory:
            return 0
        self._resident_at_peak = max(self._resident_at_peak, resident)
        held = list(map(tree.held, pids))
        if len(pids) > 1 and sum(held) > self._limits.memory:
            # Between vfork and exec, a child shows all of its parent's memory as its own.
            held = list(map(min, held, map(tree.held, pids)))
        return sum(held)

    def _overfills(self, tmp: SharedTmp, pids: list[int]) -> bool:
        """The session's commands share the space. One that only runs beside the writer lives on."""
        since = max(self._began, self._looked - _ALLOCATION_SECONDS)
        self._looked = time.monotonic()
        allocated = tmp.has_allocated(self._keeper, since)
        if not allocated and tmp.at_most() + self._nameless <= self._limits.tmp:
            self._tmp_size, self._sizes = tmp.counted + self._nameless, tmp.sizes
            return False
        mapped = tree.mapped_to_write(pids)
        nameless = tree.nameless(pids, shared_tmp.FOLDERS)
        self._nameless = sum(nameless.values())
        size, written = tmp.count() + self._nameless, tree.written(pids)
        sizes = tmp.sizes | nameless
        excess = size - max(self._tmp_size, self._limits.tmp)
        added = written - self._written
        added += sum(max(sizes[f] - self._sizes.get(f, 0), 0) for f in sizes if f[1] in mapped)
        self._tmp_size, self._written, self._sizes = size, written, sizes
        return 0 < excess <= 4 * added or (allocated and size > self._limits.tmp)
