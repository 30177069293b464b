"""The connection under asyncio."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from .._wire import SimpleConnection
from ._connection import AsyncConnection, Flag, T, Work


class AsyncioConnection(AsyncConnection):
    def __init__(self, daemon: SimpleConnection) -> None:
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        super().__init__(daemon)

    def _new_flag(self) -> Flag:
        return asyncio.Event()

    async def _checkpoint(self) -> None:
        pass  # A running task has already been given any cancellation.

    async def _readable(self) -> None:
        await _ready(self._socket.fileno(), self._loop.add_reader, self._loop.remove_reader)

    async def _writable(self) -> None:
        await _ready(self._socket.fileno(), self._loop.add_writer, self._loop.remove_writer)

    @staticmethod
    async def in_thread(function: Callable[[], T]) -> T:
        return await asyncio.to_thread(function)

    def _shield(self) -> AbstractContextManager[object]:
        return nullcontext()  # A cancellation strikes once, and a second gives up on the cleanup.

    @contextmanager
    def cancellable(self) -> Iterator[Callable[[], object]]:
        task = asyncio.current_task()
        assert task
        cancelled = False

        def cancel() -> None:
            nonlocal cancelled
            if not cancelled:
                cancelled = task.cancel()

        try:
            yield cancel
        except asyncio.CancelledError:
            if not cancelled or task.uncancel():  # Someone else has cancelled the whole task.
                raise

    def spawn(self, work: Work) -> None:
        task = self._loop.create_task(work())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _stop_tasks(self) -> None:
        tasks = self._tasks - {asyncio.current_task()}
        if tasks:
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
