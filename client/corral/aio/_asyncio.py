"""The runtime under asyncio."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from ._runtime import Flag, T, Work


class AsyncioRuntime:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()

    def flag(self) -> Flag:
        return asyncio.Event()

    async def checkpoint(self) -> None:
        pass  # A running task has already been given any cancellation.

    async def readable(self, descriptor: int) -> None:
        await _ready(descriptor, self._loop.add_reader, self._loop.remove_reader)

    async def writable(self, descriptor: int) -> None:
        await _ready(descriptor, self._loop.add_writer, self._loop.remove_writer)

    async def in_thread(self, function: Callable[[], T]) -> T:
        return await asyncio.to_thread(function)

    def shield(self) -> AbstractContextManager[object]:
        return nullcontext()  # A cancellation strikes once, and a second gives up on the cleanup.

    @contextmanager
    def cancellable(self) -> Iterator[Callable[[], object]]:
        task = asyncio.current_task()
        assert task
        cancelled = False

        def cancel() -> None:
            nonlocal cancelled
            cancelled = cancelled or task.cancel()

        try:
            yield cancel
        except asyncio.CancelledError:
            if not cancelled or task.uncancel():  # Someone else has cancelled the whole task.
                raise

    def spawn(self, work: Work) -> None:
        task = self._loop.create_task(work())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def stop(self) -> None:
        if tasks := {task for task in self._tasks if task is not asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)


async def _ready(
    descriptor: int,
    watch: Callable[[int, Callable[[], None]], None],
    unwatch: Callable[[int], object],
) -> None:
    ready = asyncio.Event()
    watch(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        unwatch(descriptor)
