"""Looks a name up, and connects to the first of several addresses that answers."""

import socket
from collections.abc import Awaitable, Callable, Sequence
from ipaddress import ip_address
from itertools import zip_longest

import trio

from corral_daemon.base import config
from corral_daemon.base.config import invalid
from corral_daemon.base.errors import Refusal
from corral_daemon.policy.hosts import is_literal, normal_host
from corral_daemon.policy.network import literal_addresses

Pins = dict[str, list[str]]

_LOOKUPS = 16  # At once, in one session.

MakeSocket = Callable[[int], Awaitable[socket.socket]]

# An address that does not answer holds up the next for this long (RFC 8305).
_HEAD_START_SECONDS = 0.25


def load_pins() -> Pins:
    pins: Pins = {}
    for name, given in config.load().network.hosts.items():
        try:
            host = normal_host(name)
            if is_literal(host):
                raise ValueError("only a name other than localhost can be pinned")
            addresses = [given] if isinstance(given, str) else given
            pins[host] = [normal_host(str(ip_address(address))) for address in addresses]
        except ValueError as error:
            raise invalid(config.path(), f"network.hosts: {name!r}: {error}") from None
    return pins


def _bare(address: str) -> str:
    return normal_host(address.partition("%")[0])


def look_up(name: str) -> list[str]:
    found = socket.getaddrinfo(name.encode(), None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(_bare(str(entry[4][0])) for entry in found))


def own_addresses() -> frozenset[str]:
    import psutil

    return frozenset(
        _bare(entry.address)
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    )


class Resolver:
    """Turns names into addresses: by the pins in config.toml, else as the host does."""

    def __init__(self) -> None:
        self.pins: Pins = {}
        # Its own, so that a dead name server cannot take all of the daemon's threads.
        self._threads = trio.CapacityLimiter(_LOOKUPS)

    async def resolve(self, host: str) -> list[str]:
        """At least one address, in its normal spelling. Raises OSError."""
        if host in self.pins and not self.pins[host]:
            raise OSError(0, "it is pinned to no address")
        known = literal_addresses(host) or self.pins.get(host)
        if known:
            return list(known)
        return await trio.to_thread.run_sync(
            look_up, host, abandon_on_cancel=True, limiter=self._threads
        )

    async def own_addresses(self) -> frozenset[str]:
        """Read afresh, as a laptop's addresses change. Raises OSError."""
        return await trio.to_thread.run_sync(own_addresses)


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
            sock = trio.socket.from_stdlib_socket(await make(family_of(address)))
            opened.append(sock)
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
                failed = trio.Event()
                nursery.start_soon(attempt, address, failed)
                with trio.move_on_after(_HEAD_START_SECONDS):
                    await failed.wait()
        if not connected:
            raise errors[0]
        opened.remove(connected[0])
        return trio.SocketStream(connected[0])
    finally:
        for sock in opened:
            sock.close()
