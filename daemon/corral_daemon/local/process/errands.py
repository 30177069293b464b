"""Commands that Corral runs for itself, such as hooks. They have no events and are not listed."""

import contextlib
from typing import NamedTuple

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.local.process.command import Command
from corral_daemon.local.process.environment import Environment
from corral_daemon.local.process.process import Process
from corral_daemon.local.process.table import ProcessTable
from corral_native.output import Output

_AT_ONCE = limits.PROCESSES // 2


class Finished(NamedTuple):
    exit_code: int | None
    timed_out: bool
    stdout: bytes
    stderr: bytes


class Errands:
    def __init__(self, processes: ProcessTable) -> None:
        self._processes = processes
        self._room = trio.CapacityLimiter(_AT_ONCE)

    async def run(
        self,
        environment: Environment,
        argv: list[str],
        stdin: bytes,
        timeout: float,
        call_id: str = "",
    ) -> Finished:
        """If this is cancelled, it first ends the command's whole tree.

        What the command leaves in the background lives on, until its room is needed.
        """
        profile = environment.profile
        variables = environment.packed(profile, plain=False)
        command = Command(call_id, argv, environment.cwd, profile, variables, environment.umask)
        command.stdin, command.timeout, command.silent = True, timeout, True
        async with self._room:
            left = [process for process in self._processes if process.state == "background"]
            await self._kill(left[: 1 - _AT_ONCE])
            process = await self._processes.start(command)
            try:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(_feed, process, stdin)
                    await process.exited.wait()
                    nursery.cancel_scope.cancel()
            finally:
                if process.exit_code is None or process.timed_out:
                    await process.kill()
                if process.gone.is_set():
                    self._processes.forget(process)
        return Finished(process.exit_code, process.timed_out, *map(_whole, process.outputs))

    async def end(self, call_id: str) -> None:
        """End all that the errands of this call have left behind."""
        await self._kill([p for p in self._processes if p.command.call_id == call_id])

    async def _kill(self, processes: list[Process]) -> None:
        for process in processes:
            await process.kill()
            self._processes.forget(process)

    async def aclose(self) -> None:
        await self._processes.aclose()


async def _feed(process: Process, data: bytes) -> None:
    assert process.stdin
    with contextlib.suppress(Refusal):  # It need not read its input.
        await process.stdin.write(data, close=True)


def _whole(output: Output) -> bytes:
    offset, data = output.read(0, limits.FRAME_BYTES)
    if offset or len(data) < output.size:
        raise Refusal("limit", "it wrote more than can be kept")
    return data
