"""Long work in a thread that neither starves the daemon's loop nor outlives a cancel.

A busy thread keeps the interpreter for 5 ms each time the loop makes a system call, and one call
into C keeps it to the end. So the work goes in small pieces, and pauses between them.
"""

import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol, TypeVar

import trio

T = TypeVar("T")
Pause = Callable[[], None]

_TURN_SECONDS = 0.0005


def no_pause() -> None:
    pass


async def paced(work: Callable[[Pause], T]) -> T:
    due = time.monotonic() + _TURN_SECONDS

    def pause() -> None:
        nonlocal due
        if time.monotonic() > due:
            trio.from_thread.check_cancelled()
            time.sleep(0)
            due = time.monotonic() + _TURN_SECONDS

    return await trio.to_thread.run_sync(work, pause)


async def _checkpoint() -> None:
    await trio.lowlevel.checkpoint_if_cancelled()


class _Runner(Protocol):
    def __call__(self, work: Callable[[Pause], T]) -> Awaitable[T]: ...


class Pacing(NamedTuple):
    """How long work is run, and where it may be cancelled. The defaults are the daemon's."""

    run: _Runner = paced
    checkpoint: Callable[[], Awaitable[None]] = _checkpoint
