"""Carries a connection whose destination is settled.

Most are relayed unread. To put a credential into a request the proxy must read it, so for a
credential's hosts it ends the client's TLS and opens its own. Such a host may also speak something
else, as a git server speaks ssh. The first bytes tell which, and the rest is relayed as it is: it
can hold only stand-ins.
"""

import contextlib
import re
import ssl

import h11
import trio

from corral_daemon.base import limits
from corral_daemon.local.proxy import http1
from corral_daemon.local.proxy.errors import Rejection, unreachable
from corral_daemon.local.proxy.exchange import exchange, finish, next_request
from corral_daemon.local.proxy.http1 import Http, Https
from corral_daemon.local.proxy.relay import BROKEN, CHUNK_BYTES, abort, relay
from corral_daemon.local.proxy.route import Route
from corral_daemon.local.proxy.ticket import Ticket
from corral_daemon.policy.denial import Denial
from corral_daemon.policy.hosts import address_text, aliases

_TLS_HANDSHAKE = b"\x16"
_REQUEST_LINE = re.compile(rb"[A-Z]+ [/*]")


class _Rewound(trio.abc.Stream):
    """A stream from which `read` has been taken already."""

    def __init__(self, stream: trio.abc.Stream, read: bytes) -> None:
        self._stream = stream
        self._read = read

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        if not self._read:
            return await self._stream.receive_some(max_bytes)
        data = self._read[:max_bytes]
        self._read = self._read[len(data) :]
        return data

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await self._stream.send_all(data)

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def aclose(self) -> None:
        await self._stream.aclose()


async def carry(near: trio.SocketStream, route: Route, ticket: Ticket, early: bytes = b"") -> None:
    """`early` has been read from `near` already."""
    if ticket.vault and ticket.vault.guards(route.host, route.port):
        greeting = b""
        if not early:
            early, greeting = await _first_words(near, route.stream)
        if not greeting and (early[:1] == _TLS_HANDSHAKE or _REQUEST_LINE.match(early)):
            await _intercept(near, early, route, ticket)
            return
        route.received.bytes += len(greeting)
        await near.send_all(greeting)
    await relay(near, route.stream, early, route.sent, route.received)


async def _first_words(*streams: trio.abc.Stream) -> list[bytes]:
    """What each has sent, once either has sent something or closed."""
    heard = [b""] * len(streams)

    async def listen(index: int) -> None:
        with contextlib.suppress(*BROKEN):
            heard[index] = bytes(await streams[index].receive_some(CHUNK_BYTES))
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for index in range(len(streams)):
            nursery.start_soon(listen, index)
    return heard


async def _intercept(near: trio.SocketStream, early: bytes, route: Route, ticket: Ticket) -> None:
    stream: trio.abc.Stream = _Rewound(near, early)
    secure = early[:1] == _TLS_HANDSHAKE
    if secure:
        stream = await _accept_tls(stream, route, ticket)
    client = Http(stream, h11.SERVER)
    try:
        await _serve_requests(client, route, ticket, secure=secure)
    except Rejection as rejection:
        if client.state.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            abort(near.socket)
            return
        await finish(stream, http1.refusal(rejection))
    else:
        if client.state.their_state is h11.SEND_BODY:
            await finish(stream, b"")
    await stream.aclose()


async def _accept_tls(stream: trio.abc.Stream, route: Route, ticket: Ticket) -> trio.abc.Stream:
    assert ticket.vault
    tls = trio.SSLStream(stream, ticket.vault.context_for(aliases(route.host)), server_side=True)
    try:
        with trio.fail_after(limits.PROXY_HANDSHAKE_SECONDS):
            await tls.do_handshake()
    except trio.BrokenResourceError as error:
        if isinstance(error.__cause__, ssl.SSLError):
            target = address_text(route.host, route.port)
            evidence = (
                f"Corral ends TLS to {target} to add a credential, and the handshake failed. The "
                f"program must ask for {route.host}, and trust the file in $SSL_CERT_FILE"
            )
            ticket.report(Denial("connect", target, evidence, None))
        raise
    return tls


async def _connect_tls(route: Route, name: str, ticket: Ticket) -> Https:
    vault = ticket.vault
    assert vault
    context = await trio.to_thread.run_sync(lambda: vault.verifying_context)
    tls = trio.SSLStream(route.stream, context, server_hostname=name, https_compatible=True)
    try:
        with trio.fail_after(limits.PROXY_DIAL_SECONDS):
            await tls.do_handshake()
    except (trio.TooSlowError, *BROKEN) as error:
        target, cause = address_text(route.host, route.port), error.__cause__
        if not isinstance(cause, ssl.SSLCertVerificationError):
            raise unreachable(f"the TLS handshake with {target} failed") from None
        evidence = (
            f"the certificate of {target} is not trusted: {cause.verify_message}. A private "
            "authority goes in the client's SSL_CERT_FILE, outside the workspace"
        )
        ticket.report(Denial("connect", target, evidence, None))
        raise unreachable(evidence) from None
    return Https(tls, h11.CLIENT, route.received)


async def _serve_requests(client: Http, route: Route, ticket: Ticket, *, secure: bool) -> None:
    """The client's connection lasts as long as the server's, and no longer."""
    server: Http | None = None
    while request := await next_request(client, trio.current_time() + limits.PROXY_DIAL_SECONDS):
        name = http1.host_in_tunnel(request, route.host, route.port)
        if server is None and secure:
            server = await _connect_tls(route, name, ticket)
        server = server or Http(route.stream, h11.CLIENT, route.received)
        await exchange(client, server, http1.tunnelled_request(request), route, ticket)
        if {*client.state.states.values(), *server.state.states.values()} != {h11.DONE}:
            return
        client.state.start_next_cycle()
        server.state.start_next_cycle()
        if not client.state.trailing_data[0]:
            more, unasked = await _first_words(client.stream, server.stream)
            if unasked or not more:
                return
            client.state.receive_data(more)
