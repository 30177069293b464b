"""Calls back when a descriptor is ready.

A trio task for each pipe and socket of a command would cost more than the whole sandbox does.
One task serves them all instead, and a callback does a bounded amount of work and never blocks.
"""

import logging
import select
from collections.abc import Callable

import trio

log = logging.getLogger(__name__)

_IN_PLACE_MS = 5


class Poller:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._callbacks: dict[int, Callable[[], None]] = {}
        self._bell = select.epoll()  # Ready whenever the daemon has something to do.
        self.ring_for(self._epoll.fileno())
        self.brief_waits = 0  # Tasks that wait in trio for something that rings no bell.

    def ring_for(self, fd: int) -> None:
        """`fd` ends any `wait_in_place` while it is readable, until it is closed."""
        self._bell.register(fd, select.EPOLLIN)

    def wait_in_place(self, fd: int) -> bool:
        """Whether `fd` became readable within a few milliseconds, with nothing else to do.

        Going to sleep in trio and waking again costs a tenth of a command. An idle daemon can
        skip that, at the price of its timers being that much late.
        """
        if self.brief_waits:
            return False
        both = select.poll()
        both.register(fd, select.POLLIN)
        both.register(self._bell, select.POLLIN)
        ready = both.poll(_IN_PLACE_MS)
        return bool(ready) and ready[0][0] == fd

    def watch(self, fd: int, callback: Callable[[], None], *, write: bool = False) -> None:
        """A callback may find that there is nothing to do, and must allow for it."""
        if fd not in self._callbacks:
            self._epoll.register(fd, select.EPOLLOUT if write else select.EPOLLIN)
        self._callbacks[fd] = callback

    def forget(self, fd: int) -> None:
        """Call this before closing `fd`."""
        if self._callbacks.pop(fd, None):
            self._epoll.unregister(fd)

    async def run(self) -> None:
        fd = self._epoll.fileno()
        while True:
            await trio.lowlevel.wait_readable(fd)
            for ready, _ in self._epoll.poll(0, 64):
                if callback := self._callbacks.get(ready):
                    try:
                        callback()
                    except Exception:
                        log.exception("a descriptor's callback failed")
                        self.forget(ready)
            callback = None  # It could keep a finished command's files open until the next one.
