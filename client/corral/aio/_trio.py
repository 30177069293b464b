"""The connection under trio."""

import contextvars
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import trio

from .._wire import SimpleConnection
from ._connection import AsyncConnection, Flag, T, Work

# A daemon that hangs must not make a task uncancellable.
CLEANUP_SECONDS = 30


class TrioConnection(AsyncConnection):
    def __init__(self, daemon: SimpleConnection) -> None:
        self._context = contextvars.copy_context()
        self._tasks: dict[trio.lowlevel.Task, tuple[trio.CancelScope, trio.Event]] = {}
        super().__init__(daemon)

    def _new_flag(self) -> Flag:
        return trio.Event()

    async def _checkpoint(self) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()

    async def _readable(self) -> None:
        await trio.lowlevel.wait_readable(self._socket.fileno())

    async def _writable(self) -> None:
        await trio.lowlevel.wait_writable(self._socket.fileno())

    @staticmethod
    async def in_thread(function: Callable[[], T]) -> T:
        return await trio.to_thread.run_sync(function, abandon_on_cancel=True)

    def _shield(self) -> AbstractContextManager[object]:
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

    async def _stop_tasks(self) -> None:
        tasks = self._tasks.copy()
        tasks.pop(trio.lowlevel.current_task(), None)
        for scope, _ in tasks.values():
            scope.cancel()
        for _, ended in tasks.values():
            await ended.wait()
