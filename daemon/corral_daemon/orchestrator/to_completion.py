"""Runs a program's command to its end, and gathers all of its output or says that it could not.

A command's buffers keep its latest output in memory and the rest in a file, which a full disk or
other commands' output can take away. So the output is gathered as it comes, and a gap is an error.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.executor.process import STREAMS, Buffer, Finished, Input, Running
from corral_daemon.orchestrator.approvals import Aborted, Caller
from corral_daemon.orchestrator.jobs import Job
from corral_daemon.orchestrator.orchestrator import Orchestrator, Request

# After the exit, for descendants that still pass its output on, as in `make > >(tee log)`.
_DRAIN_SECONDS = 0.25
# On a slow link to another host, a cancel queues behind one write.
_WRITE_BYTES = limits.MIB


class Completed(NamedTuple):
    job: Job
    stdout: bytes
    stderr: bytes


class _Gathered:
    def __init__(self) -> None:
        self.parts: tuple[list[bytes], list[bytes]] = ([], [])
        self._sizes = [0, 0]

    def take(self, outputs: Sequence[Buffer]) -> None:
        for index, output in enumerate(outputs):
            if output.size > limits.RUN_OUTPUT_BYTES:
                raise Refusal(
                    "limit",
                    f"the command wrote more than {limits.RUN_OUTPUT_BYTES >> 20} MiB to "
                    f"{STREAMS[index]}, and was ended. Send its output to a file, or stream it",
                    {"stream": STREAMS[index]},
                )
            while self._sizes[index] < output.size:
                offset, data = output.read(self._sizes[index], output.size - self._sizes[index])
                if offset != self._sizes[index] or not data:
                    message = f"part of the command's {STREAMS[index]} was lost for lack of room"
                    raise Refusal("exhausted", message)
                self.parts[index].append(data)
                self._sizes[index] += len(data)


async def run_to_completion(
    orchestrator: Orchestrator, caller: Caller, request: Request, input: Sequence[bytes]
) -> Completed:
    """If this raises, nothing of the command is left."""
    job = await orchestrator.start(caller, request)
    process, gathered = job.process, _Gathered()
    try:
        if not isinstance(process, Finished):
            await _follow(process, gathered, input)
        gathered.take(process.outputs)
        if job.aborted:
            raise Aborted()
        if process.status.cut_off:
            raise Refusal("remote_failed", job.notices[-1])
    except BaseException:
        await orchestrator.jobs.remove(job)
        raise
    return Completed(job, *map(b"".join, gathered.parts))


async def _follow(process: Running, gathered: _Gathered, input: Sequence[bytes]) -> None:
    refusal = None
    async with trio.open_nursery() as nursery:
        if input and process.stdin:
            nursery.start_soon(_feed, process.stdin, input)
        try:
            while not process.gone.is_set():
                gathered.take(process.outputs)
                if process.exited.is_set() and nursery.cancel_scope.deadline == math.inf:
                    nursery.cancel_scope.relative_deadline = _DRAIN_SECONDS
                await process.changed()
        except Refusal as raised:
            refusal = raised  # The nursery would wrap it in a group.
        nursery.cancel_scope.cancel()
    if refusal:
        raise refusal


async def _feed(stdin: Input, parts: Sequence[bytes]) -> None:
    left = sum(map(len, parts))
    with suppress(Refusal):  # A command need not read its input.
        for part in parts:
            for start in range(0, max(len(part), 1), _WRITE_BYTES):
                data = part[start : start + _WRITE_BYTES]
                left -= len(data)
                await stdin.write(data, close=not left)
