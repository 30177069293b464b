"""Looks at running commands, and stops those that pass a limit.

Looking at each on a fixed tick would be too slow for a runaway, or too costly with a thousand
sleepers. So each command has its own next look: soon if it could soon reach a limit, and ever later
while it uses no CPU. The looks are made in a thread, which rests between batches.
"""

import contextlib
import heapq
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import psutil
import trio

from corral_daemon.local.process.meter import Gauge, Meter, Reading
from corral_daemon.local.resources import machine

log = logging.getLogger(__name__)

_SOONEST = 0.01
_WHILE_BUSY = 0.25
_WHILE_QUIET = 1.0
_REST = 9  # Seconds, for each second of work.
_BATCH = 8
# Past this many commands, the quiet ones take turns.
_CROWD = 32
_TURN = 0.02
_HURRIED_TURN = 0.002


@dataclass(order=True, slots=True)
class _Entry:
    due: float
    meter: Meter = field(compare=False)
    busy_at: float = field(compare=False)
    cpu_time: float = field(compare=False, default=0.0)  # As of `busy_at`.


class Watchdog:
    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._stops: dict[Meter, Callable[[], None]] = {}
        # Two heaps, so that no busy command waits behind the quiet ones.
        self._busy: list[_Entry] = []
        self._quiet: list[_Entry] = []
        self._sleep: trio.CancelScope | None = None  # None while no task runs.
        self._thread = trio.CapacityLimiter(1)
        self._machine_checked_at = 0.0
        self._most_free, self._fewest_tasks = 0, math.inf

    def watch(self, meter: Meter, stop: Callable[[], None]) -> None:
        meter.watched = True
        self._stops[meter] = stop
        now = trio.current_time()
        due = now + _busy_pause(meter.safe_at_first())
        heapq.heappush(self._busy, _Entry(due, meter, now))
        if not self._sleep:
            self._sleep = trio.CancelScope()
            self._nursery.start_soon(self._run)
        elif due < self._sleep.deadline:
            self._sleep.deadline = due

    def forget(self, meter: Meter) -> None:
        self._stops.pop(meter, None)

    async def _run(self) -> None:
        while self._stops:
            # Never for long: the task must notice that the last command has gone.
            due = [heap[0].due for heap in (self._busy, self._quiet) if heap]
            with trio.move_on_at(min([trio.current_time() + _WHILE_BUSY, *due])) as self._sleep:
                await trio.sleep_forever()
            try:
                self._hurry_if_busy()
                await self._look(self._take_due(self._busy) + self._take_due(self._quiet))
            except Exception:
                log.exception("the watchdog failed")
        self._busy.clear()
        self._quiet.clear()
        self._sleep = None

    def _take_due(self, heap: list[_Entry]) -> list[_Entry]:
        now = trio.current_time()
        due: list[_Entry] = []
        while heap and heap[0].due <= now and len(due) < _BATCH:
            entry = heapq.heappop(heap)
            if entry.meter in self._stops:
                due.append(entry)
        return due

    async def _look(self, entries: list[_Entry]) -> None:
        if not entries:
            return
        gauges = [_gauge(entry.meter) for entry in entries]
        try:
            looks = await trio.to_thread.run_sync(_read_all, gauges, limiter=self._thread)
        except RuntimeError:  # A fork bomb has left no room for a thread.
            looks = _read_all(gauges)
        for entry, (reading, cost) in zip(entries, looks, strict=True):
            if entry.meter not in self._stops:
                continue  # Its keeper may have had another command by then.
            if reading:
                entry.meter.add(reading)
            if reading and reading.over:
                self._stops.pop(entry.meter)()
            else:
                self._schedule(entry, reading.safe_seconds if reading else math.inf, cost)
        await trio.sleep(min(_REST * sum(cost for _, cost in looks), _WHILE_BUSY))

    def _schedule(self, entry: _Entry, safe_seconds: float, cost: float) -> None:
        now = trio.current_time()
        pause = max(_busy_pause(safe_seconds), _REST * cost)
        if entry.meter.cpu_time >= entry.cpu_time + _SOONEST:
            entry.busy_at, entry.cpu_time = now, entry.meter.cpu_time
        quiet_for, turns = now - entry.busy_at, (len(self._stops) - _CROWD) * _TURN
        entry.due = now + max(pause, min(quiet_for / 8, _WHILE_QUIET), min(quiet_for, turns))
        if quiet_for < _WHILE_QUIET:
            heapq.heappush(self._busy, entry)
        else:
            if turns > 0:  # On the same beat, many share one trip to the thread.
                entry.due += -entry.due % _WHILE_BUSY
            heapq.heappush(self._quiet, entry)

    def _hurry_if_busy(self) -> None:
        """In a crowd, a quiet command's turn may be far off. The machine shows when one wakes."""
        now = trio.current_time()
        if len(self._stops) <= _CROWD or now < self._machine_checked_at + _WHILE_BUSY:
            return
        self._machine_checked_at = now
        with contextlib.suppress(OSError):
            free, tasks = psutil.virtual_memory().available, machine.tasks_now()
            self._most_free = max(self._most_free, free)
            self._fewest_tasks = min(self._fewest_tasks, tasks)
            if (
                self._most_free - free > machine.memory() // 16
                or tasks - self._fewest_tasks > machine.usual_tasks()
            ):
                self._most_free, self._fewest_tasks = free, tasks
                self._quiet.sort()
                for turn, entry in enumerate(self._quiet):
                    entry.due = min(entry.due, now + turn * _HURRIED_TURN)


def _busy_pause(safe_seconds: float) -> float:
    return min(max(safe_seconds, _SOONEST), _WHILE_BUSY)


def _gauge(meter: Meter) -> Gauge | None:
    try:
        return meter.gauge()
    except OSError:  # No descriptor to spare. The next look tries again.
        return None


def _read_all(gauges: list[Gauge | None]) -> list[tuple[Reading | None, float]]:
    """Each reading, and the CPU time that it took."""
    looks = []
    for gauge in gauges:
        began, reading = time.thread_time(), None
        with contextlib.suppress(OSError, psutil.Error):
            reading = gauge.read() if gauge else None
        looks.append((reading, time.thread_time() - began))
    return looks
