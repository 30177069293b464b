"""The runtime under trio."""

import contextvars
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import trio

from ._runtime import Flag, T, Work

# A daemon that hangs must not make a task uncancellable.
CLEANUP_SECONDS = 30


class TrioRuntime:
    def __init__(self) -> None:
        self._context = contextvars.copy_context()
        self._tasks: dict[trio.lowlevel.Task, tuple[trio.CancelScope, trio.Event]] = {}

    def flag(self) -> Flag:
        return trio.Event()

    async def checkpoint(self) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()

    async def readable(self, descriptor: int) -> None:
        await trio.lowlevel.wait_readable(descriptor)

    async def writable(self, descriptor: int) -> None:
        await trio.lowlevel.wait_writable(descriptor)

    async def in_thread(self, function: Callable[[], T]) -> T:
        return await trio.to_thread.run_sync(function, abandon_on_cancel=True)

    def shield(self) -> AbstractContextManager[object]:
        return trio.move_on_after(CLEANUP_SECONDS, shield=True)

    @contextmanager
    def cancellable(self) -> Iterator[Callable[[], object]]:
        with trio.CancelScope() as scope:
            yield scope.cancel

    def spawn(self, work: Work) -> None:
        # A nursery would wrap the user's own exceptions in groups, and rule out `await connect()`.
        scope, ended = trio.CancelScope(), trio.Event()

        async def run() -> None:
            try:
                with scope:
                    await work()
            finally:
                del self._tasks[task]
                ended.set()

        task = trio.lowlevel.spawn_system_task(run, name=work, context=self._context.copy())
        self._tasks[task] = scope, ended

    async def stop(self) -> None:
        tasks = self._tasks.copy()
        tasks.pop(trio.lowlevel.current_task(), None)
        for scope, _ in tasks.values():
            scope.cancel()
        for _, ended in tasks.values():
            await ended.wait()
