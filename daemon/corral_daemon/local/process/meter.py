"""What a command has used, and the limit that it met.

No one source has it all. The keeper knows what it has reaped, but only at an exit. A cgroup knows
more, where there is one. Otherwise a `Gauge` must walk the live tree in /proc, for the watchdog.
"""

import re
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from corral_daemon.local.resources import machine, shared_tmp, tree
from corral_daemon.local.resources.cgroups import Cgroup
from corral_daemon.local.resources.shared_tmp import SharedTmp
from corral_daemon.local.sandbox.view import Keeper
from corral_daemon.policy.limits import Limits, spelled
from corral_native.output import Output

_MESSAGES = {
    "memory": "the command was stopped for using more than {} of memory",
    "processes": "the command needed more than {} processes and threads at once",
    "cpu_seconds": "the command was stopped after {} s of CPU time",
    "tmp": "the session's temporary files may take up only {}",
}
_TAIL_BYTES = 4096
_NO_SPACE = re.compile(rb"(?i)no space left on device")
_IN_TMP = re.compile(rb"(?<![\w./-])/(tmp|dev/shm)/")
_FEW_TASKS = 512  # A brief command could start this many.

# How fast a runaway can be.
_BYTES_A_SECOND = 4 << 30
_TASKS_A_SECOND = 20_000
_ALLOCATION_SECONDS = 1.0  # From the broker's note of a `fallocate` until the space is taken.


class Reading(NamedTuple):
    cpu_seconds: float
    memory: int
    over: str | None  # The limit that it has passed.
    safe_seconds: float  # It cannot pass one sooner.


def _safe_seconds(limits: Limits, memory: int = 0, tasks: int = 0, cpu: float = 0) -> float:
    return min(
        (limits.memory - memory) / _BYTES_A_SECOND,
        (limits.processes - tasks) / _TASKS_A_SECOND,
        (limits.cpu_seconds - cpu) / machine.cores(),
    )


def _seconds_to_write(size: int) -> float:
    return size / _BYTES_A_SECOND


class Gauge:
    """Reads what one tree is using now. It may block, so it runs in the watchdog's thread."""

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
        safe = _safe_seconds(limits, memory or used.resident, tasks, cpu)
        over = cgroup.limit_met() if cgroup else None
        if len(pids) == 1 and used.resident <= limits.memory:
            memory = used.resident
        if memory > limits.memory:
            over = "memory"
        elif cpu > limits.cpu_seconds:
            over = "cpu_seconds"
        elif self._tmp:
            over = "tmp" if self._overfills(self._tmp, pids) else over
            safe = min(safe, _seconds_to_write(limits.tmp - self._tmp_size))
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


class Meter:
    __slots__ = (
        "_began",
        "_gauge",
        "_keeper",
        "_tmp_full",
        "cpu_time",
        "met",
        "peak_memory",
        "watched",
    )

    def __init__(self, keeper: Keeper, began: float) -> None:
        self._began = began
        self._keeper = keeper
        self._gauge: Gauge | None = None
        self._tmp_full = False
        self.cpu_time = 0.0
        self.peak_memory = 0
        self.met: str | None = None
        self.watched = False

    def usage(self) -> dict[str, Any]:
        """As results, events and the audit log give them."""
        limit = None
        name = self.met
        if name:
            view = self._keeper.view
            value = view.cell.tmp_bytes if name == "tmp" else getattr(view.limits, name)
            message = f"{_MESSAGES[name].format(spelled(name, value))} (limits.{name})"
            limit = {"name": name, "value": value, "message": message}
        return {"cpu_time": self.cpu_time, "peak_memory": self.peak_memory, "limit": limit}

    def safe_at_first(self) -> float:
        """For how many seconds a new command cannot reach any limit."""
        view = self._keeper.view
        seconds = _safe_seconds(view.limits)
        if view.cell.private:
            return min(seconds, _seconds_to_write(view.cell.tmp_bytes))
        return seconds

    def gauge(self) -> Gauge | None:
        """None if the keeper has died."""
        keeper, cell = self._keeper, self._keeper.view.cell
        if self._gauge or keeper.channel.closed:
            return self._gauge
        pid = tree.pid_of(keeper.pidfd)
        if pid:
            limits = keeper.view.limits._replace(tmp=cell.tmp_bytes)
            tmp = cell.private.kept if cell.private else None
            self._gauge = Gauge(pid, limits, keeper.own_cgroup(), tmp, self._began)
        return self._gauge

    def add(self, reading: Reading) -> None:
        self.cpu_time = max(self.cpu_time, round(reading.cpu_seconds, 3))
        self.peak_memory = max(self.peak_memory, reading.memory)
        self.met = self.met or reading.over

    def hear(self, values: Sequence[int]) -> None:
        """The keeper's figures, for all that it has reaped."""
        self.cpu_time = max(self.cpu_time, values[2] / 1000)
        self.peak_memory = max(self.peak_memory, values[3] << 10)
        self._tmp_full = bool(values[4])

    def settle(self, code: int, outputs: Sequence[Output]) -> None:
        """At an exit, find out whether it was the kernel that held the command to a limit."""
        view, cgroup = self._keeper.view, self._keeper.cgroup
        if cgroup and not self.met and (code or self.watched or view.limits.processes < _FEW_TASKS):
            self.met = cgroup.limit_met()
            if self.met == "memory":
                self.peak_memory = max(self.peak_memory, view.limits.memory)
        if not code or self.met:
            return
        # Only a mounted /tmp can be full.
        if view.has_mounts and (self._tmp_full or any(map(_blames_tmp, outputs))):
            self.met = "tmp"


def _blames_tmp(output: Output) -> bool:
    """A program that removes what it could not finish leaves only its complaint."""
    tail = output.read(max(output.size - _TAIL_BYTES, 0), _TAIL_BYTES)[1]
    return bool(_NO_SPACE.search(tail)) and any(
        _NO_SPACE.search(line) and _IN_TMP.search(line) for line in tail.splitlines()
    )
