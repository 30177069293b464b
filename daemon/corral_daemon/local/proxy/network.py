"""A session's listeners, and the tickets of its commands.

A cell's network namespace has no way out. So the daemon asks the cell for a socket, which belongs
to that namespace, and listens on it itself. That gives these listeners:

- the proxy and a name server, inside the session;
- a forwarded port, inside the session, which leads to the same port of the host's loopback;
- a published port, on the host, which leads into the session.

Those inside die with the cell, and are opened again in the next. A session that shares the host's
loopback needs only the proxy.
"""

import contextlib
import errno
import logging
import socket
from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.poller import Poller
from corral_daemon.executor.process import Observer
from corral_daemon.local.proxy import names
from corral_daemon.local.proxy.dial import Resolver, dial, family_of, load_pins
from corral_daemon.local.proxy.errors import Rejection
from corral_daemon.local.proxy.listener import Listener
from corral_daemon.local.proxy.refused import RefusedPorts
from corral_daemon.local.proxy.relay import BROKEN, Meter, abort, relay
from corral_daemon.local.proxy.ticket import (
    PLACEHOLDER,
    Connections,
    Plan,
    Port,
    Ticket,
    make_plan,
)
from corral_daemon.local.sandbox.sandbox import Sandbox
from corral_daemon.policy.denial import Denial
from corral_daemon.policy.network import LOCALHOST
from corral_daemon.policy.paths import PathContext
from corral_daemon.policy.profile import Profile
from corral_native.cell import Message

# Most sessions never connect, and do not pay for loading these and their libraries.
if TYPE_CHECKING:
    from corral_daemon.local.proxy.direct import Direct
    from corral_daemon.local.proxy.route import Router
    from corral_daemon.local.proxy.vault import Vault

log = logging.getLogger(__name__)

_PROXY_ADDRESS = "127.0.0.1"
_BUSY = (
    b"HTTP/1.1 503 Corral: this session has %d connections open\r\n"
    b"Content-Length: 0\r\nConnection: close\r\n\r\n" % limits.PROXY_CONNECTIONS
)

Serve = Callable[[trio.socket.SocketType], Awaitable[None]]


def _closed() -> Refusal:
    return Refusal("unknown_session", "the session has closed")


def _open_vault(profile: Profile, where: PathContext, folder: str | None) -> "Vault":
    from corral_daemon.local.proxy.vault import Vault

    return Vault(profile, where, folder)


class Network:
    def __init__(
        self, sandbox: Sandbox, poller: Poller, nursery: trio.Nursery, folder: str | None
    ) -> None:
        """`folder` is the session's own, which its commands can only read."""
        self._sandbox = sandbox
        self._folder = folder
        self._poller = poller
        self._nursery = nursery
        self._resolver = Resolver()
        self._plans: dict[Profile, Plan] = {}
        self._told: set[str] = set()
        self._vaults: dict[tuple[object, ...], Vault] = {}
        self._tickets: dict[bytes, Ticket] = {}
        self._proxy: Listener | None = None
        self._proxy_port = 0
        self._name_server: socket.socket | None = None
        self._refused: RefusedPorts | None = None
        sandbox.on_handover = self._accept_handover
        self._standing: set[Port] = set()  # Those of the session's settings, not of one command.
        self._listeners: dict[Port, Listener | None] = {}  # None: this host cannot have it.
        self._opening = trio.Lock()
        self._connections = 0
        self._closed = False

    async def prepare(self, *profiles: Profile) -> None:
        """Listen as a session with these profiles needs to, and on nothing that it has dropped.

        If this raises a Refusal, the ports stay as they were.
        """
        confined = [profile for profile in profiles if profile.confined]
        if confined:
            self._resolver.pins = load_pins()
        before = self._standing
        wanted = {port for profile in confined for port in self._plan(profile).ports}
        self._standing = before | wanted
        try:
            if confined:
                await self._listen(wanted)
        except BaseException:
            self._standing = before
            self._close_unwanted()
            raise
        self._standing = wanted
        dropped = {port for port in before - wanted if port.published}
        if dropped:
            for ticket in self._tickets.values():
                ticket.ports = {p: to for p, to in ticket.ports.items() if p not in dropped}
        self._close_unwanted()

    async def vault(self, profile: Profile, where: PathContext) -> "Vault":
        """For a profile that has credentials."""
        key = (profile.proxy_credentials, profile.set_variables, *where.variables.items())
        if key not in self._vaults:
            try:
                vault = await trio.to_thread.run_sync(_open_vault, profile, where, self._folder)
            except OSError as error:
                message = f"cannot save the proxy's certificate: {error.strerror}"
                raise Refusal("launch_failed", message) from None
            if len(self._vaults) >= limits.VIEWS:
                self._vaults.clear()
            if self._vaults.setdefault(key, vault) is vault:
                self._sandbox.notices.extend(vault.notices)
        return self._vaults[key]

    async def admit(
        self,
        profile: Profile,
        where: PathContext,
        vault: "Vault | None",
        observer: Observer,
        denied: Callable[[Denial], None],
    ) -> Ticket:
        """`observer` is asked about an unlisted host while the connection waits."""
        ports, variables = self._plan(profile)
        ticket = Ticket(profile, where, ports, vault, observer, denied, self._release)
        self._tickets[ticket.token] = ticket
        if not (self._proxy and ports.keys() <= self._listeners.keys()):
            try:
                await self._listen(set(ports))
            except BaseException:
                ticket.close()
                raise
        proxy = b"%b@%b:%d" % (ticket.token, _PROXY_ADDRESS.encode(), self._proxy_port)
        ticket.variables = variables.replace(PLACEHOLDER, proxy)
        if self._refused:
            ticket.read_refusals = self._refused.read
        return ticket

    async def aclose(self) -> None:
        self._closed = True
        for ticket in list(self._tickets.values()):
            ticket.close()
        self._standing = set()
        self._close_unwanted()
        self._cell_ended()

    def _plan(self, profile: Profile) -> Plan:
        plan = self._plans.get(profile)
        if plan is None:
            if len(self._plans) >= limits.VIEWS:
                self._plans.clear()
            plan = make_plan(profile)
            # On the host's loopback there is no edge to cross, and the broker admits listed ports.
            if not self._sandbox.has_own_loopback:
                plan.ports.clear()
            self._plans[profile] = plan
            self._sandbox.notices.extend(set(profile.set_problems) - self._told)
            self._told.update(profile.set_problems)
        return plan

    def _release(self, ticket: Ticket) -> None:
        for port in ticket.ports:  # It may have connected, sent and exited, all unseen.
            listener = self._listeners.get(port)
            if listener and not port.published:
                listener.accept()
        del self._tickets[ticket.token]
        if not ticket.ports.keys() <= self._standing:
            self._close_unwanted()

    def _wanted(self) -> set[Port]:
        return self._standing.union(*(ticket.ports for ticket in self._tickets.values()))

    def _close_unwanted(self) -> None:
        for port in self._listeners.keys() - self._wanted():
            self._close(port)

    def _close(self, port: Port) -> None:
        if listener := self._listeners.pop(port):
            listener.close()

    async def _session_socket(
        self, family: int, type: int = socket.SOCK_STREAM, name_server: bytes = b""
    ) -> socket.socket:
        sock = await self._sandbox.borrow_socket(family, type, self._cell_ended, name_server)
        if self._closed:
            sock.close()
            raise _closed()
        return sock

    def _cell_ended(self) -> None:
        if self._proxy:
            self._proxy.close()
            self._proxy = None
        if self._name_server:
            self._poller.forget(self._name_server.fileno())
            self._name_server.close()
            self._name_server = None
        if self._refused:
            self._refused.close()
            self._refused = None
        for port in [port for port in self._listeners if not port.published]:
            self._close(port)
        if self._tickets:
            self._nursery.start_soon(self._restore)

    async def _restore(self) -> None:
        """A command that was admitted just before the cell died will start in the next one."""
        with contextlib.suppress(Refusal):
            if self._tickets:
                await self._listen({port for port in self._wanted() if not port.published})

    async def _listen(self, ports: set[Port]) -> None:
        async with self._opening:
            if self._closed:
                raise _closed()
            try:
                for port in sorted(ports - self._listeners.keys()):
                    if port.published:
                        self._publish(port)
                    else:
                        await self._forward(port)
                if not self._proxy:
                    await self._open_name_server()
                    await self._watch_refusals()
                    await self._open_proxy()
            except OSError as error:
                message = f"the network proxy cannot listen: {error.strerror}"
                raise Refusal("launch_failed", message) from None
            finally:
                if ports:  # Whoever wanted one may have gone meanwhile.
                    self._close_unwanted()

    def _listener(
        self,
        sock: socket.socket,
        address: tuple[str, int],
        accepted: Callable[[socket.socket, Connections], None],
    ) -> Listener:
        return Listener(sock, address, self._poller, self._nursery, accepted)

    async def _open_proxy(self) -> None:
        # In a rebuilt cell, the port that tickets already name.
        for port in (self._proxy_port, 0):
            try:
                sock = await self._session_socket(socket.AF_INET)
                self._proxy = self._listener(sock, (_PROXY_ADDRESS, port), self._accept_client)
            except OSError:
                if not port:
                    raise
            else:
                self._proxy_port = self._proxy.port
                return

    async def _open_name_server(self) -> None:
        """Where the session has no network of its own, the broker hands lookups over."""
        address = names.server_address() if self._sandbox.has_own_loopback else None
        if not address or self._name_server:
            return
        with contextlib.suppress(Refusal):  # Programs that use the proxy need none.
            self._name_server = await self._session_socket(
                socket.AF_INET, socket.SOCK_DGRAM, address.packed
            )
            self._name_server.setblocking(False)
            self._poller.watch(self._name_server.fileno(), self._hear_lookup)

    async def _watch_refusals(self) -> None:
        """Where the session has no network of its own, the broker reports them."""
        if self._sandbox.has_own_loopback and not self._refused:
            with contextlib.suppress(Refusal):  # Error messages still tell of most.
                sock = await self._session_socket(socket.AF_INET, socket.SOCK_RAW)
                self._refused = RefusedPorts(sock, self._poller, self._tickets)

    def _hear_lookup(self) -> None:
        async def answer(server: socket.socket) -> None:
            try:
                await self._direct.answer_waiting(server)
            except Exception:
                log.exception("a lookup failed")
            if server is self._name_server:
                self._poller.watch(server.fileno(), self._hear_lookup)

        if self._name_server:
            self._poller.forget(self._name_server.fileno())
            self._nursery.start_soon(answer, self._name_server)

    def _accept_handover(self, message: Message) -> None:
        if message.fd is None:
            return
        sock = socket.socket(fileno=message.fd)
        if self._connections >= limits.PROXY_CONNECTIONS:
            sock.close()
            return
        keeper_pid, target = message.values[0], message.text.decode()
        self._start(sock, lambda broker: self._direct.serve(broker, keeper_pid, target))

    @cached_property
    def _direct(self) -> "Direct":
        from corral_daemon.local.proxy.direct import Direct

        return Direct(self._tickets, self._router)

    def _publish(self, port: Port) -> None:
        try:
            accepted = partial(self._accept_published, port)
            self._listeners[port] = self._listener(socket.socket(), port[:2], accepted)
        except OSError as error:
            where = f"port {port.number} on the host's {port.address}"
            message = f"network.publish: cannot listen on {where}: {error.strerror}"
            raise Refusal("port_unavailable", message) from None
        # The same port in both directions would be a loop.
        for other in [p for p in self._listeners if p.number == port.number and p != port]:
            self._close(other)

    async def _forward(self, port: Port) -> None:
        if any(other.published and other.number == port.number for other in self._wanted()):
            return
        try:
            sock = await self._session_socket(family_of(port.address))
            accepted = partial(self._accept_forwarded, port)
            self._listeners[port] = self._listener(sock, port[:2], accepted)
        except (OSError, Refusal) as error:
            number = getattr(error, "errno", None)
            if number in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):  # There is no IPv6.
                self._listeners[port] = None
            elif number != errno.EADDRINUSE:  # A server of the session's own keeps its port.
                raise

    def _accept_client(self, sock: socket.socket, _: Connections) -> None:
        if self._connections >= limits.PROXY_CONNECTIONS:
            with sock, contextlib.suppress(OSError):
                sock.send(_BUSY, socket.MSG_DONTWAIT)
                sock.recv(
                    limits.PROXY_HEADER_BYTES, socket.MSG_DONTWAIT
                )  # Or closing would reset it.
            return
        from corral_daemon.local.proxy.server import serve

        self._start(sock, lambda near: serve(trio.SocketStream(near), self._tickets, self._router))

    @cached_property
    def _router(self) -> "Router":
        from corral_daemon.local.proxy.route import Router

        session_socket = self._session_socket if self._sandbox.has_own_loopback else None
        return Router(self._resolver, session_socket, self._nursery)

    def _accept_forwarded(self, port: Port, sock: socket.socket, connections: Connections) -> None:
        from corral_daemon.local.proxy.tunnel import carry

        # A port has no token to ask for. It answers while a command that may use it is running.
        ticket = next((t for t in self._tickets.values() if port in t.ports), None)
        if not ticket or self._connections >= limits.PROXY_CONNECTIONS:
            abort(sock)
            return
        opening = self._router.open(ticket, ticket.ports[port], port.number, tunnel=True)

        async def forward(near: trio.socket.SocketType) -> None:
            try:
                with connections.serving():
                    async with opening as route:
                        await carry(trio.SocketStream(near), route, ticket)
            except (Rejection, trio.TooSlowError, *BROKEN):
                abort(near)

        self._start(sock, forward)

    def _accept_published(self, port: Port, sock: socket.socket, connections: Connections) -> None:
        if self._connections >= limits.PROXY_CONNECTIONS:
            abort(sock)
            return

        async def cross(near: trio.socket.SocketType) -> None:
            with connections.serving():
                try:
                    with trio.fail_after(limits.PROXY_DIAL_SECONDS):
                        far = await dial(LOCALHOST, port.number, self._session_socket)
                except (OSError, Refusal, trio.TooSlowError):
                    abort(near)
                    return
                await relay(trio.SocketStream(near), far, b"", Meter(), Meter())

        self._start(sock, cross)

    def _start(self, sock: socket.socket, serve: Serve) -> None:
        self._connections += 1
        self._nursery.start_soon(self._serve, sock, serve)

    async def _serve(self, sock: socket.socket, serve: Serve) -> None:
        try:
            with trio.socket.from_stdlib_socket(sock) as wrapped:
                await serve(wrapped)
        except Exception:
            log.exception("a connection of the proxy failed")
        finally:
            self._connections -= 1
