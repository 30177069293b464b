"""Calls back when a descriptor is ready.

Trio's way is a task for each descriptor, but a command has several and may last a millisecond.
Starting, waking and cancelling their tasks would be much of its cost. So they go into one epoll
set, and a single trio task waits for that. A callback does bounded work, and never blocks.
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
        self._other_work = select.epoll()  # Ready whenever the daemon has something to do.
        self.interrupt_waits_for(self._epoll.fileno())
        # How many tasks wait in trio for a quick command. They cannot interrupt `wait_in_place`.
        self.brief_waits = 0

    def interrupt_waits_for(self, fd: int) -> None:
        """From now until it is closed, `fd` ends any `wait_in_place` by being readable."""
        self._other_work.register(fd, select.EPOLLIN)

    def wait_in_place(self, fd: int) -> bool:
        """Blocks the whole daemon until `fd` is readable, and then returns True.

        That spares a quick command a turn of trio's loop. It gives up as soon as a client or a
        watched descriptor needs the daemon, and after 5 ms, which is how late a timer can be.
        """
        if self.brief_waits:
            return False
        both = select.poll()
        both.register(fd, select.POLLIN)
        both.register(self._other_work, select.POLLIN)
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
