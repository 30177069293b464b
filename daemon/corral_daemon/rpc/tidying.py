"""Gives memory back when the last session has gone.

A closed session is a cycle of objects, and an idle daemon allocates nothing that would set off a
collection. Nor does malloc return pages from the middle of its heap.
"""

import gc
from collections.abc import Sized

import trio

from corral_native import heap

_IDLE_SECONDS = 1


class Tidying:
    def __init__(self) -> None:
        self._pause = trio.CancelScope()

    def put_off(self) -> None:
        """A session has closed."""
        self._pause.deadline = trio.current_time() + _IDLE_SECONDS

    async def run(self, sessions: Sized) -> None:
        while True:
            with self._pause:
                await trio.sleep_forever()
            self._pause = trio.CancelScope()
            if not len(sessions):
                gc.collect()
                gc.collect()  # What had a finalizer goes only in the second.
                heap.trim()
