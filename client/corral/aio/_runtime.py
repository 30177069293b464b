"""The little that the SDK needs from an event loop. Only the one in use is imported."""

import sys
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
Work = Callable[[], Coroutine[Any, Any, None]]


class Flag(Protocol):
    def set(self) -> None: ...
    async def wait(self) -> object: ...


class Runtime(Protocol):
    def flag(self) -> Flag: ...
    async def checkpoint(self) -> None: ...
    async def readable(self, descriptor: int) -> None: ...
    async def writable(self, descriptor: int) -> None: ...
    async def in_thread(self, function: Callable[[], T]) -> T: ...

    def shield(self) -> AbstractContextManager[object]:
        """Lets a cancelled task await again."""

    def cancellable(self) -> AbstractContextManager[Callable[[], object]]:
        """Gives a function that cancels the block, and only that."""

    def spawn(self, work: Work) -> None:
        """Starts a task that belongs to the connection, whichever task opened it."""

    async def stop(self) -> None:
        """Cancels those tasks, and waits for all but the current one."""


def current_runtime() -> Runtime:
    if "trio" in sys.modules and sys.modules["trio"].lowlevel.in_trio_task():
        from ._trio import TrioRuntime

        return TrioRuntime()
    from ._asyncio import AsyncioRuntime

    return AsyncioRuntime()
