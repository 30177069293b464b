"""A program's pipes, as the SDK's streams: one JSON message a line."""

import contextlib
import json
from collections.abc import AsyncIterator

import anyio
import trio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.handlers.mcp.program import Launcher, Running
from corral_daemon.handlers.mcp.sdk.errors import MESSAGE_BYTES, too_large
from corral_daemon.local.process.process import Process

Streams = tuple[
    MemoryObjectReceiveStream[SessionMessage | Exception], MemoryObjectSendStream[SessionMessage]
]


@contextlib.asynccontextmanager
async def open_streams(launcher: Launcher) -> AsyncIterator[Streams]:
    """Raises a Refusal when the program ends."""
    heard, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    # With room for a cancel of each call, so that none waits for a server that does not read.
    outgoing, to_say = anyio.create_memory_object_stream[SessionMessage](2 * limits.CALLS_IN_FLIGHT)
    with heard, incoming, outgoing, to_say:
        async with launcher.run() as running, trio.open_nursery() as nursery:
            nursery.start_soon(_read, running, heard)
            nursery.start_soon(_write, running.process, to_say)
            nursery.start_soon(_end_with_leader, running.process)
            yield incoming, outgoing
            nursery.cancel_scope.cancel()


async def _end_with_leader(process: Process) -> None:
    """A child left behind would hold stdout open."""
    await process.exited.wait()
    await process.kill()


async def _read(
    running: Running, heard: MemoryObjectSendStream[SessionMessage | Exception]
) -> None:
    line = bytearray()
    while data := await running.stdout.receive_some():
        for index, piece in enumerate(data.split(b"\n")):
            if index:
                if message := _parse(line):
                    with contextlib.suppress(anyio.BrokenResourceError):  # The session is closing.
                        await heard.send(message)
                line.clear()
            line += piece
            if len(line) > MESSAGE_BYTES:
                raise too_large()
    await running.process.exited.wait()
    raise Refusal("mcp_failed", f"it exited with code {running.process.exit_code}")


def _parse(line: bytearray) -> SessionMessage | None:
    """Many servers print a banner or a log among their messages."""
    try:
        value = json.loads(line.decode("utf-8-sig", errors="replace"))
        return SessionMessage(jsonrpc_message_adapter.validate_python(value, by_name=False))
    except (ValueError, RecursionError):
        return None


async def _write(process: Process, to_say: MemoryObjectReceiveStream[SessionMessage]) -> None:
    assert process.stdin
    async for message in to_say:
        value = message.message.model_dump(by_alias=True, exclude_unset=True)
        with contextlib.suppress(Refusal):  # It has gone, and the reader says how.
            await process.stdin.write(f"{json.dumps(value)}\n".encode(), close=False)
