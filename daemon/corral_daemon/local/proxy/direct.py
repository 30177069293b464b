"""Serves programs that know no proxy, such as ssh and the JVM.

Such a program looks a name up, and connects to the address that it gets. The lookup is answered by
names.py. The broker holds the `connect` and hands it over (native/src/cell/broker/handover.c), and
from there it is judged and carried like a tunnel of the proxy. No token says whose it is, so the
command is known by its keeper.
"""

import contextlib
import errno
import os
import socket
from collections.abc import Mapping
from http import HTTPStatus
from ipaddress import IPv4Address

import trio

from corral_daemon.base import limits
from corral_daemon.local.proxy import loopback, names
from corral_daemon.local.proxy.errors import Rejection
from corral_daemon.local.proxy.relay import BROKEN
from corral_daemon.local.proxy.route import Router
from corral_daemon.local.proxy.ticket import Ticket
from corral_daemon.local.proxy.tunnel import carry
from corral_daemon.policy import network as policy
from corral_daemon.policy.denial import Denial
from corral_daemon.policy.hosts import HostRule, is_literal
from corral_native import cell
from corral_native.cell import Type

_QUERY_BYTES = 4096
_LAUNCH_POLL_SECONDS = 0.005
_UNSPECIFIED = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # As the kernel takes them.
_NO_BROKER = (
    "is allowed, but this program does not use HTTPS_PROXY. Corral cannot step in here, as seccomp "
    "notification is taken (WSL2, or another sandbox)"
)


class Direct:
    def __init__(self, tickets: Mapping[bytes, Ticket], router: Router) -> None:
        self._tickets = tickets
        self._router = router
        self._addresses = names.Addresses()

    async def _launched(self) -> list[Ticket]:
        """The newest first. A command can be quicker than the news that it has started."""
        tickets = list(self._tickets.values())
        with trio.move_on_after(limits.SETUP_SECONDS):
            while any(not t.keeper and t.token in self._tickets for t in tickets):
                await trio.sleep(_LAUNCH_POLL_SECONDS)
        return [t for t in reversed(tickets) if t.keeper and t.token in self._tickets]

    async def serve(self, broker: trio.socket.SocketType, keeper_pid: int, target: str) -> None:
        """With no `target`, the socket brings lookups."""
        tickets = await self._launched()
        ticket = next((t for t in tickets if t.keeper and t.keeper.pid == keeper_pid), None)
        if ticket:
            with ticket.connections.serving(), contextlib.suppress(trio.TooSlowError, *BROKEN):
                if target:
                    await self._connect(broker, ticket, HostRule.parse(target, ""))
                while not target and (packet := await broker.recv(_QUERY_BYTES)):
                    await broker.send(await self._answer(packet, ticket))

    async def answer_waiting(self, server: socket.socket) -> None:
        """The lookups that have reached the name server in the session's own network."""
        with contextlib.suppress(OSError):  # It ends when none is left.
            while True:
                packet, client = server.recvfrom(_QUERY_BYTES)
                ticket = await self._sender(client[1])
                server.sendto(await self._answer(packet, ticket), client)

    async def _sender(self, port: int) -> Ticket | None:
        tickets = await self._launched()
        for ticket in tickets:
            pids = await ticket.processes()
            if await trio.to_thread.run_sync(loopback.holds_udp_port, pids, port):
                return ticket
        # A process that is not dumpable hides its descriptors.
        return tickets[0] if len(tickets) == 1 else None

    async def _answer(self, packet: bytes, ticket: Ticket | None) -> bytes:
        query = names.parse(packet)
        if not query:
            return packet[:2]  # No resolver takes it for an answer.
        name = query.name
        if name and f".{name}".endswith(".localhost"):  # RFC 6761
            return names.reply(query, IPv4Address(policy.LOCALHOST[0]))
        if not (name and ticket and ticket.keeper) or names.is_incidental(name, ticket.profile):
            return names.reply(query, None)
        if not names.may_reach(name, ticket.profile):
            if query.wants_address:
                in_set = await self._router.set_needed(ticket, name, None)
                denial = policy.forbidden(ticket.profile, name, None)
                ticket.report(denial or policy.unlisted(name, None, in_set))
            return names.reply(query, None)
        if not ticket.keeper.view.reports:
            ticket.report(Denial("connect", name, f"{name} {_NO_BROKER}", None))
            return names.reply(query, None)
        return names.reply(query, self._addresses.address_for(name))

    async def _connect(self, broker: trio.socket.SocketType, ticket: Ticket, to: HostRule) -> None:
        assert to.port
        address = _UNSPECIFIED.get(to.host, to.host)
        host = self._addresses.host_at(address, to.port, ticket.profile)
        # The cell's messages are read and written on a plain socket.
        with socket.socket(fileno=os.dup(broker.fileno())) as channel:
            try:
                async with self._router.open(ticket, host, to.port, tunnel=True) as route:
                    cell.send(channel, Type.DONE)
                    await trio.lowlevel.wait_readable(broker)
                    accepted = cell.receive(channel, Type.DONE)
                    if not accepted or accepted.fd is None:
                        return
                    channel.close()
                    broker.close()
                    with trio.socket.from_stdlib_socket(socket.socket(fileno=accepted.fd)) as near:
                        await carry(trio.SocketStream(near), route, ticket)
            except Rejection as rejection:
                cell.send(channel, Type.DONE, (_error_for(rejection, host),))


def _error_for(rejection: Rejection, host: str) -> int:
    if rejection.status == HTTPStatus.FORBIDDEN:
        return errno.ENETUNREACH if is_literal(host) else errno.EACCES
    if rejection.status == HTTPStatus.GATEWAY_TIMEOUT:
        return errno.ETIMEDOUT
    return errno.ECONNREFUSED if rejection.error == errno.ECONNREFUSED else errno.EHOSTUNREACH
