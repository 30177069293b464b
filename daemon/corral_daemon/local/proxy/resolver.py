"""Turns names into addresses: by the pins in config.toml, else as the host does."""

import socket
from ipaddress import ip_address

import trio

from corral_daemon.base import config
from corral_daemon.base.userfiles import invalid
from corral_daemon.local.proxy import limits
from corral_daemon.local.proxy.policy import literal_addresses
from corral_daemon.policy.hosts import is_literal, normal_host

Pins = dict[str, list[str]]


def load_pins() -> Pins:
    pins: Pins = {}
    for name, given in config.load().network.hosts.items():
        try:
            if is_literal(host := normal_host(name)):
                raise ValueError("only a name other than localhost can be pinned")
            addresses = [given] if isinstance(given, str) else given
            pins[host] = [normal_host(str(ip_address(address))) for address in addresses]
        except ValueError as error:
            raise invalid(config.path(), f"network.hosts: {name!r}: {error}") from None
    return pins


def _bare(address: str) -> str:
    return normal_host(address.partition("%")[0])


def _look_up(name: str) -> list[str]:
    found = socket.getaddrinfo(name.encode(), None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(_bare(str(entry[4][0])) for entry in found))


def _own_addresses() -> frozenset[str]:
    import psutil

    return frozenset(
        _bare(entry.address)
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    )


class Resolver:
    def __init__(self) -> None:
        self.pins: Pins = {}
        # Its own, so that a dead name server cannot take all of the daemon's threads.
        self._threads = trio.CapacityLimiter(limits.LOOKUPS)

    async def resolve(self, host: str) -> list[str]:
        """At least one address, in its normal spelling. Raises OSError."""
        if host in self.pins and not self.pins[host]:
            raise OSError(0, "it is pinned to no address")
        if known := literal_addresses(host) or self.pins.get(host):
            return list(known)
        return await trio.to_thread.run_sync(
            _look_up, host, abandon_on_cancel=True, limiter=self._threads
        )

    async def own_addresses(self) -> frozenset[str]:
        """As they are now: a laptop's change. Raises OSError."""
        return await trio.to_thread.run_sync(_own_addresses)
