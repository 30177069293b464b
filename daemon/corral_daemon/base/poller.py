"""Calls back when a descriptor is ready.

A trio task for each pipe and socket of a command would cost more than the whole sandbox does.
One task serves them all instead, and a callback does a bounded amount of work and never blocks.
"""

import logging
import select
from collections.abc import Callable

import trio

log = logging.getLogger(__name__)


class Poller:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._callbacks: dict[int, Callable[[], None]] = {}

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
