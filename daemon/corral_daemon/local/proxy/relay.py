"""Copies bytes both ways between two connections.

A quiet connection costs only a waiting task. While one carries a flood, a thread splices it in
the kernel, so that the daemon's loop never sees those bytes. The pipe for that is closed when the
flood ends, because Linux gives a user who holds many large pipes only tiny new ones, and commands'
output goes through pipes too.
"""

import contextlib
import fcntl
import os
import select
import socket
import struct
import sys

import trio

BROKEN = (OSError, trio.BrokenResourceError, trio.ClosedResourceError)
CHUNK_BYTES = 64 << 10
_SPLICE_THREADS = 8
_PIPE_BYTES = 1 << 20
_QUIET_MILLISECONDS = 20

_threads = trio.CapacityLimiter(_SPLICE_THREADS)


def abort(sock: socket.socket | trio.socket.SocketType) -> None:
    """Close with a reset, so that the peer does not take what it has for the whole."""
    with sock, contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


class Meter:
    """Counts what goes one way."""

    bytes = 0


async def relay(
    near: trio.abc.Stream, far: trio.abc.Stream, early: bytes, sent: Meter, received: Meter
) -> None:
    """Closes both. `early` has been read from `near` already."""
    ended: list[trio.abc.Stream] = []

    async def one_way(
        source: trio.abc.Stream, sink: trio.abc.Stream, first: bytes, meter: Meter
    ) -> None:
        try:
            await _copy(source, sink, first, meter)
            ended.append(sink)
        except _SinkClosed:
            pass  # What it sent before it closed is still to be delivered.
        except BROKEN:
            nursery.cancel_scope.cancel()

    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(one_way, near, far, early, sent)
            nursery.start_soon(one_way, far, near, b"", received)
    finally:
        for stream in (near, far):
            if stream not in ended and isinstance(stream, trio.SocketStream):
                abort(stream.socket)
        with trio.CancelScope(shield=True):
            await trio.aclose_forcefully(near)
            await trio.aclose_forcefully(far)


class _SinkClosed(Exception):
    pass


async def _send(sink: trio.abc.Stream, data: bytes) -> None:
    try:
        if data:
            await sink.send_all(data)
    except BROKEN:
        raise _SinkClosed from None


async def _copy(source: trio.abc.Stream, sink: trio.abc.Stream, first: bytes, meter: Meter) -> None:
    meter.bytes += len(first)
    await _send(sink, first)
    await _move(source, sink, sys.maxsize, meter)
    if isinstance(sink, trio.SocketStream):
        with contextlib.suppress(*BROKEN):
            await sink.send_eof()


async def copy_exactly(
    source: trio.abc.Stream, sink: trio.abc.Stream, count: int, meter: Meter
) -> None:
    with contextlib.suppress(_SinkClosed):
        if not await _move(source, sink, count, meter):
            return
    raise trio.BrokenResourceError


async def _move(source: trio.abc.Stream, sink: trio.abc.Stream, left: int, meter: Meter) -> int:
    """Returns how many bytes were still to come when the source ended."""
    while left:
        data = bytes(await source.receive_some(min(left, CHUNK_BYTES)))
        if not data:
            break
        meter.bytes += len(data)
        await _send(sink, data)
        left -= len(data)
        if (
            len(data) == CHUNK_BYTES
            and _threads.available_tokens
            and isinstance(source, trio.SocketStream)
            and isinstance(sink, trio.SocketStream)
        ):
            fds = source.socket.fileno(), sink.socket.fileno()
            left, unsent = await _splice_in_thread(*fds, left, meter)
            await _send(sink, unsent)
    return left


async def _splice_in_thread(source: int, sink: int, left: int, meter: Meter) -> tuple[int, bytes]:
    # Taken with no wait: a connection that finds no thread free goes on without one.
    _threads.acquire_nowait()
    try:
        own = trio.CapacityLimiter(1)
        return await trio.to_thread.run_sync(_splice, source, sink, left, meter, limiter=own)
    finally:
        _threads.release()


def _splice(source: int, sink: int, left: int, meter: Meter) -> tuple[int, bytes]:
    """Until `left` bytes are read, the source ends or either side goes quiet.

    Returns what is then left, and what it read but did not send.
    """
    readable, writable = select.poll(), select.poll()
    readable.register(source, select.POLLIN)
    writable.register(sink, select.POLLOUT)
    out, into = os.pipe()
    try:
        with contextlib.suppress(OSError):  # A small pipe is only slower.
            fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        while left and readable.poll(_QUIET_MILLISECONDS):
            trio.from_thread.check_cancelled()
            try:
                held = os.splice(source, into, min(left, _PIPE_BYTES))
            except BlockingIOError:
                break
            if not held:
                break
            left -= held
            meter.bytes += held
            while held:
                try:
                    held -= os.splice(out, sink, held)
                except BlockingIOError:
                    if not writable.poll(_QUIET_MILLISECONDS):
                        return left, os.read(out, held)
                except OSError:
                    raise _SinkClosed from None
        return left, b""
    finally:
        os.close(out)
        os.close(into)
