"""Connects to one of several addresses, with no lookup."""

import socket
from collections.abc import Awaitable, Callable, Sequence
from itertools import zip_longest

import trio

from corral_daemon.base.errors import Refusal

MakeSocket = Callable[[int], Awaitable[socket.socket]]

# An address that does not answer holds up the next for this long (RFC 8305).
_HEAD_START_SECONDS = 0.25


def family_of(address: str) -> int:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


async def host_socket(family: int) -> socket.socket:
    return socket.socket(family)


def _alternating(addresses: Sequence[str]) -> list[str]:
    first = [a for a in addresses if family_of(a) == family_of(addresses[0])]
    other = [a for a in addresses if family_of(a) != family_of(addresses[0])]
    return [address for pair in zip_longest(first, other) for address in pair if address]


async def dial(
    addresses: Sequence[str], port: int, make: MakeSocket = host_socket
) -> trio.SocketStream:
    """Raises the OSError of the first attempt that failed, if they all do."""
    opened: list[trio.socket.SocketType] = []
    connected: list[trio.socket.SocketType] = []
    errors: list[OSError] = []

    async def attempt(address: str, failed: trio.Event) -> None:
        try:
            opened.append(sock := trio.socket.from_stdlib_socket(await make(family_of(address))))
            await sock.connect((address, port))
        except (OSError, Refusal) as error:
            errors.append(error if isinstance(error, OSError) else OSError(0, error.message))
            failed.set()
        else:
            connected.append(sock)
            nursery.cancel_scope.cancel()

    try:
        async with trio.open_nursery() as nursery:
            for address in _alternating(addresses):
                nursery.start_soon(attempt, address, failed := trio.Event())
                with trio.move_on_after(_HEAD_START_SECONDS):
                    await failed.wait()
        if not connected:
            raise errors[0]
        opened.remove(connected[0])
        return trio.SocketStream(connected[0])
    finally:
        for sock in opened:
            sock.close()
