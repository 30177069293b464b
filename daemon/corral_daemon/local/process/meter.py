"""What a command has used, and the limit that it met."""

import re
from collections.abc import Sequence
from typing import Any

from corral_daemon.local.process import gauge
from corral_daemon.local.process.gauge import Gauge, Reading
from corral_daemon.local.resources import tree
from corral_daemon.local.sandbox.view import Keeper
from corral_daemon.policy.resource_limits import spelled
from corral_native.output import Output

UNUSED: dict[str, Any] = {"cpu_time": 0.0, "peak_memory": 0, "limit": None}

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

    def fields(self) -> dict[str, Any]:
        """As results, events and the audit log give them."""
        limit = None
        if name := self.met:
            view = self._keeper.view
            value = view.cell.tmp_bytes if name == "tmp" else getattr(view.limits, name)
            message = f"{_MESSAGES[name].format(spelled(name, value))} (limits.{name})"
            limit = {"name": name, "value": value, "message": message}
        return {"cpu_time": self.cpu_time, "peak_memory": self.peak_memory, "limit": limit}

    def safe_at_first(self) -> float:
        view = self._keeper.view
        seconds = gauge.safe_seconds(view.limits)
        if view.cell.private:
            return min(seconds, gauge.seconds_to_write(view.cell.tmp_bytes))
        return seconds

    def gauge(self) -> Gauge | None:
        """None if the keeper has died."""
        keeper, cell = self._keeper, self._keeper.view.cell
        if not self._gauge and not keeper.channel.closed and (pid := tree.pid_of(keeper.pidfd)):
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

    def settle(self, code: int, outputs: list[Output]) -> None:
        """At an exit, find out whether it was the kernel that held the command to a limit."""
        view, cgroup = self._keeper.view, self._keeper.cgroup
        if cgroup and not self.met and (code or self.watched or view.limits.processes < _FEW_TASKS):
            self.met = cgroup.limit_met()
            if self.met == "memory":
                self.peak_memory = max(self.peak_memory, view.limits.memory)
        has_own_tmp = code and not self.met and view.enforced["tier"] == "namespaces"
        if has_own_tmp and (self._tmp_full or any(map(_blames_tmp, outputs))):
            self.met = "tmp"


def _blames_tmp(output: Output) -> bool:
    """A program that removes what it could not finish leaves only its complaint."""
    tail = output.read(max(output.size - _TAIL_BYTES, 0), _TAIL_BYTES)[1]
    return bool(_NO_SPACE.search(tail)) and any(
        _NO_SPACE.search(line) and _IN_TMP.search(line) for line in tail.splitlines()
    )
