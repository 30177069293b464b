"""From a host's name to a connection: the list, the question, the lookup and the dial.

Checking the name alone is not enough, as an allowed name can resolve to the user's own network, and
can resolve differently the second time. So the addresses are checked too, and exactly those that
passed are dialled. Only an upstream proxy is given the name, and only if no address failed.
"""

import contextlib
import math
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from functools import partial
from http import HTTPStatus
from typing import NamedTuple

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.executor.process import Connection, Observer
from corral_daemon.local.proxy import loopback, upstream
from corral_daemon.local.proxy.dial import MakeSocket, Resolver, dial
from corral_daemon.local.proxy.errors import Rejection, unreachable
from corral_daemon.local.proxy.http1 import Headers
from corral_daemon.local.proxy.relay import BROKEN, Meter
from corral_daemon.local.proxy.ticket import Ticket
from corral_daemon.policy import network as policy
from corral_daemon.policy.denial import Denial
from corral_daemon.policy.hosts import HostRule, address_text
from corral_daemon.policy.network import is_loopback
from corral_daemon.policy.profile import Profile

# Behind an upstream proxy there may be no name server that answers.
_UPSTREAM_LOOKUP_SECONDS = 2.0


_IN_THE_CLEAR = "is not sent over plain HTTP, except to loopback"
_TO_A_COMMAND = "is not sent to a server that a sandboxed command runs"


class _Link(NamedTuple):
    stream: trio.abc.Stream
    upstream: Headers | None = None
    exposure: str | None = _IN_THE_CLEAR


@dataclass
class Route:
    """An open connection, and what has gone over it."""

    host: str
    port: int
    stream: trio.abc.Stream
    upstream: Headers | None  # Set if the stream ends at a proxy, which needs these.
    exposure: str | None  # Why no credential may go over it without TLS.
    sent: Meter = field(default_factory=Meter)
    received: Meter = field(default_factory=Meter)
    credentials: set[str] = field(default_factory=set)


def _refuse(ticket: Ticket, denial: Denial) -> Rejection:
    ticket.report(denial)
    return Rejection(HTTPStatus.FORBIDDEN, denial.evidence)


def _cause(error: BaseException) -> str:
    error = error.__cause__ or error
    if isinstance(error, ConnectionError) and error.errno:
        return os.strerror(error.errno)
    return getattr(error, "strerror", None) or str(error)


def _set_needed(ticket: Ticket, pids: list[int], host: str, port: int | None) -> str | None:
    from corral_daemon.local.proxy import sets

    words: list[str] = []
    for pid in pids:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
            first, *rest = os.fsdecode(file.read(1 << 16)).split("\0")
            words += [*first.split(), *rest]  # npm makes its whole command line one word.
    writable = [rule.path for rule in ticket.profile.write]
    for name in sets.used_by(words):
        if sets.has_registry_at(name, host, port, ticket.where, writable):
            return name
    return None


def _with_set(ticket: Ticket, name: str) -> Profile:
    from corral_daemon.local.proxy import sets

    profile = ticket.profile
    with contextlib.suppress(ValueError, Refusal):  # Its settings have just been broken.
        added = sets.expand(name, ticket.where, [rule.path for rule in profile.write])
        profile = replace(profile, hosts=tuple(dict.fromkeys(profile.hosts + added.hosts)))
    return profile


class Router:
    def __init__(
        self, resolver: Resolver, session_socket: MakeSocket | None, nursery: trio.Nursery
    ) -> None:
        """`session_socket` makes sockets of the session's loopback, if it has its own."""
        self._resolver = resolver
        self._session_socket = session_socket
        self._nursery = nursery
        # npm opens many connections at once, and only the first need ask it for its settings.
        self._asking_tools = trio.CapacityLimiter(1)

    async def set_needed(self, ticket: Ticket, host: str, port: int | None) -> str | None:
        """The set to propose, if a package manager of the command's is asking for its registry.

        With only that host allowed, it would fail again at the one that has the files.
        """
        if ticket.profile.has_ceiling:
            return None
        find = partial(_set_needed, ticket, await ticket.processes(), host, port)
        return await trio.to_thread.run_sync(
            find, abandon_on_cancel=True, limiter=self._asking_tools
        )

    def open(
        self, ticket: Ticket, host: str, port: int, *, tunnel: bool
    ) -> contextlib.AbstractAsyncContextManager[Route]:
        """Call it while the command runs. Entering raises a Rejection, and may be done later."""
        return self._recorded(ticket, host, port, tunnel, ticket.observer)

    @contextlib.asynccontextmanager
    async def _recorded(
        self,
        ticket: Ticket,
        host: str,
        port: int,
        tunnel: bool,
        observer: Observer,
    ) -> AsyncIterator[Route]:
        route = Route(host, port, *await self._link(ticket, host, port, tunnel))
        try:
            observer.connecting(host, port)
            guarded = ticket.vault and ticket.vault.guards(host, port) and not route.exposure
            if guarded and not await trio.to_thread.run_sync(loopback.is_the_users, port):
                route.exposure = _TO_A_COMMAND
            yield route
        finally:
            used = sorted(route.credentials)
            observer.connected(Connection(host, port, route.sent.bytes, route.received.bytes, used))
            await trio.aclose_forcefully(route.stream)

    async def _link(self, ticket: Ticket, host: str, port: int, tunnel: bool) -> _Link:
        target = address_text(host, port)
        try:
            own = await self._authorize(ticket, host, port)
            with trio.move_on_after(limits.PROXY_DIAL_SECONDS) as scope:
                return await self._connect(ticket, host, port, own, tunnel, scope)
        except BROKEN as error:
            number = getattr(error, "errno", None)
            raise unreachable(f"cannot reach {target}: {_cause(error)}", number) from None
        message = f"{target} did not answer in {limits.PROXY_DIAL_SECONDS:g} s"
        raise Rejection(HTTPStatus.GATEWAY_TIMEOUT, message)

    async def _authorize(self, ticket: Ticket, host: str, port: int) -> frozenset[str]:
        """No lookup comes before this: a name alone can carry data out. Returns own addresses."""
        denial = policy.forbidden(ticket.profile, host, port)
        if denial:
            raise _refuse(ticket, denial)
        own = await self._resolver.own_addresses()
        if policy.allowing_rule(ticket.profile, host, port, own):
            return own
        in_set = await self.set_needed(ticket, host, port)
        if not await ticket.ask(host, port, self._nursery, in_set):
            raise _refuse(ticket, policy.unlisted(host, port, in_set))
        if in_set:
            ticket.profile = await trio.to_thread.run_sync(_with_set, ticket, in_set)
        return await self._resolver.own_addresses()

    async def _usable(
        self, ticket: Ticket, host: str, port: int, addresses: list[str], own: frozenset[str]
    ) -> list[str]:
        pinned = host in self._resolver.pins
        usable = policy.usable_addresses(ticket.profile, host, port, addresses, own, pinned=pinned)
        if not isinstance(usable, Denial):
            return usable
        if usable.grant:  # Its last entry is an address that needs one of its own.
            address = HostRule.parse(usable.grant["network"]["allow"][-1], "").host
            may_ask = policy.special_kind(address) not in policy.METADATA
            if may_ask and await ticket.ask(address, port, self._nursery):
                return [address]
        raise _refuse(ticket, usable)

    async def _connect(
        self,
        ticket: Ticket,
        host: str,
        port: int,
        own: frozenset[str],
        tunnel: bool,
        scope: trio.CancelScope,
    ) -> _Link:
        literal = policy.literal_addresses(host)
        local = bool(literal) and is_loopback(literal[0])
        via = None if local else upstream.choose(os.environ, host, port, tunnel=tunnel)
        addresses: list[str] = []
        if via:
            with contextlib.suppress(OSError), trio.move_on_after(_UPSTREAM_LOOKUP_SECONDS):
                addresses = await self._resolver.resolve(host)
            if not addresses:
                return await self._through(via, host, port, tunnel)
        else:
            addresses = await self._resolver.resolve(host)
        left = scope.deadline - trio.current_time()
        scope.deadline = math.inf  # A person may take long to answer.
        usable = await self._usable(ticket, host, port, addresses, own)
        scope.deadline = trio.current_time() + left

        if via and not all(map(is_loopback, usable)):
            # Proxies filter by name. But given the name, it could pick an address that failed.
            if usable != addresses:
                return await self._through(via, usable[0], port, True)
            return await self._through(via, host, port, tunnel)
        forwarded = any(p.number == port and not p.published for p in ticket.ports)
        if local and self._session_socket and not forwarded:
            with contextlib.suppress(OSError):  # The session's own server comes first.
                return _Link(await dial(usable, port, self._session_socket), None, _TO_A_COMMAND)
            if ticket.read_refusals:  # That attempt was not the command's.
                ticket.read_refusals()
                ticket.refused_ports.pop(port, None)
        exposure = None if all(map(is_loopback, usable)) else _IN_THE_CLEAR
        return _Link(await dial(usable, port), None, exposure)

    async def _through(self, via: upstream.Upstream, host: str, port: int, tunnel: bool) -> _Link:
        try:
            raw = await dial(await self._resolver.resolve(via.host), via.port)
            try:
                stream = await upstream.secure(via, raw)
                if via.speaks_http and not tunnel:
                    return _Link(stream, via.headers)
                await upstream.open_tunnel(via, stream, host, port)
                return _Link(stream)
            except BaseException:
                raw.socket.close()
                raise
        except BROKEN as error:
            raise unreachable(f"cannot use the host's upstream proxy: {_cause(error)}") from None
