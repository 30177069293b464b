"""A fair read/write lock: parallel-safe tools share it, and the others run alone."""

from collections import OrderedDict

import trio


class Gate:
    """First come, first served, so a waiting exclusive call holds back later shared ones.

    trio runs tasks that wake together in any order, which would swap two writes to one stdin.
    So one call is woken at a time, and it wakes the next.
    """

    def __init__(self) -> None:
        self._holders = 0
        self._exclusive = False
        self._waking = False
        self._queue: OrderedDict[trio.lowlevel.Task, bool] = OrderedDict()

    def try_enter(self, exclusive: bool) -> bool:
        return not self._queue and not self._waking and self._admit(exclusive)

    async def enter(self, exclusive: bool) -> None:
        """If this is cancelled, the gate is not held."""
        if self.try_enter(exclusive):
            return
        task = trio.lowlevel.current_task()
        self._queue[task] = exclusive

        def abort(_: object) -> trio.lowlevel.Abort:
            del self._queue[task]
            self._wake()
            return trio.lowlevel.Abort.SUCCEEDED

        await trio.lowlevel.wait_task_rescheduled(abort)
        self._waking = False
        self._wake()

    def leave(self) -> None:
        self._holders -= 1
        self._wake()

    def _admit(self, exclusive: bool) -> bool:
        if self._holders and (exclusive or self._exclusive):
            return False
        self._holders += 1
        self._exclusive = exclusive
        return True

    def _wake(self) -> None:
        if self._queue and not self._waking and self._admit(next(iter(self._queue.values()))):
            self._waking = True
            trio.lowlevel.reschedule(self._queue.popitem(last=False)[0])
