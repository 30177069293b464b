"""Runs hooks' commands. They have no events, and clients cannot list them."""

import contextlib
from typing import NamedTuple

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.executor.interface import Environment
from corral_daemon.executor.process import Buffer, ExecPlan, Running


class HookExit(NamedTuple):
    exit_code: int | None
    timed_out: bool
    stdout: bytes
    stderr: bytes


class HookProcesses:
    def __init__(self) -> None:
        self._room = trio.CapacityLimiter(limits.RUNNING_HOOKS)
        # Those that have exited and left something running, oldest first, each with its call's id.
        self._background: dict[Running, str] = {}

    async def run(
        self, environment: Environment, script: str, stdin: bytes, timeout: float, call_id: str
    ) -> HookExit:
        """If this is cancelled, it first ends the command's whole tree.

        What the command leaves in the background lives on, until its room is needed.
        """
        executor = environment.executor
        argv = [executor.shell(), "-c", script]
        plan = ExecPlan(call_id, argv, environment.cwd, stdin=True, timeout=timeout)
        async with self._room:
            await self._make_room()
            process = await executor.spawn(plan, environment.profile)
            try:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(_feed, process, stdin)
                    await process.exited.wait()
                    nursery.cancel_scope.cancel()
            finally:
                if process.exit_code is None:
                    await process.kill()
                if not process.gone.is_set():
                    self._background[process] = call_id
        return HookExit(process.exit_code, process.status.timed_out, *map(_whole, process.outputs))

    async def end(self, call_id: str) -> None:
        """End all that the hooks of this call have left behind."""
        await self._kill([process for process, id in self._background.items() if id == call_id])

    async def aclose(self) -> None:
        async with trio.open_nursery() as nursery:
            for process in self._background:
                nursery.start_soon(process.kill)
        self._background.clear()

    async def _make_room(self) -> None:
        self._background = {p: id for p, id in self._background.items() if not p.gone.is_set()}
        await self._kill(list(self._background)[: 1 - limits.RUNNING_HOOKS])

    async def _kill(self, processes: list[Running]) -> None:
        for process in processes:
            await process.kill()
            self._background.pop(process, None)


async def _feed(process: Running, data: bytes) -> None:
    assert process.stdin
    with contextlib.suppress(Refusal):  # It need not read its input.
        await process.stdin.write(data, close=True)


def _whole(output: Buffer) -> bytes:
    offset, data = output.read(0, limits.FRAME_BYTES)
    if offset or len(data) < output.size:
        raise Refusal("limit", "it wrote more than can be kept")
    return data
