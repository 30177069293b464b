"""Shares the daemon's one thread, where a command decides what a step of work costs."""

import trio

SLICE_SECONDS = 0.0003


def is_dear(spent: float) -> bool:
    return spent > 0.002


async def give_way(spent: float) -> None:
    """After a step of `spent` processor seconds. Dear steps get a tenth of the daemon's time."""
    await trio.sleep(spent * 9 if is_dear(spent) else 0)
