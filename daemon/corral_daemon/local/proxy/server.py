"""Serves one client of the proxy, in HTTP or in SOCKS5."""

import contextlib
import socket
from collections.abc import Mapping

import h11
import trio

from corral_daemon.base import limits
from corral_daemon.local.proxy import http1, socks
from corral_daemon.local.proxy.errors import Rejection, unidentified
from corral_daemon.local.proxy.exchange import exchange, finish, next_request
from corral_daemon.local.proxy.http1 import Http
from corral_daemon.local.proxy.relay import BROKEN, abort
from corral_daemon.local.proxy.route import Router
from corral_daemon.local.proxy.ticket import Ticket
from corral_daemon.local.proxy.tunnel import carry

Tickets = Mapping[bytes, Ticket]

_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"


async def serve(stream: trio.SocketStream, tickets: Tickets, router: Router) -> None:
    deadline = trio.current_time() + limits.PROXY_HANDSHAKE_SECONDS
    with contextlib.suppress(trio.TooSlowError, *BROKEN):
        with trio.fail_at(deadline):
            first = await stream.socket.recv(1, socket.MSG_PEEK)
        speak = _serve_socks if first == socks.VERSION else _serve_http
        await speak(stream, tickets, router, deadline)


async def _serve_socks(
    stream: trio.SocketStream, tickets: Tickets, router: Router, deadline: float
) -> None:
    try:
        with trio.fail_at(deadline):
            if socks.PASSWORD not in await socks.read(stream, socks.parse_greeting()):
                return await finish(stream, socks.VERSION + socks.NO_METHOD)
            await stream.send_all(socks.VERSION + socks.PASSWORD)
            ticket = tickets.get(await socks.read(stream, socks.parse_password()))
            if ticket is None:
                return await finish(stream, socks.REJECTED)
            await stream.send_all(socks.ACCEPTED)
            host, port = await socks.read(stream, socks.parse_request())
        if ticket.token not in tickets:  # Its command has ended meanwhile.
            raise unidentified()
        with ticket.connections.serving():
            async with router.open(ticket, host, port, tunnel=True) as route:
                await stream.send_all(socks.message(socks.SUCCEEDED))
                await carry(stream, route, ticket)
    except Rejection as rejection:
        await finish(stream, socks.refusal(rejection))


async def _serve_http(
    stream: trio.SocketStream, tickets: Tickets, router: Router, deadline: float
) -> None:
    client, request = Http(stream, h11.SERVER), None
    try:
        # Each request is judged by itself: the next may name another host.
        while request := await next_request(client, deadline):
            ticket = tickets.get(http1.token_of(request))
            if ticket is None:
                raise unidentified()
            host, port, path = target = http1.target_of(request)
            with ticket.connections.serving():
                async with router.open(ticket, host, port, tunnel=path is None) as route:
                    if path is None:
                        await stream.send_all(_ESTABLISHED)
                        return await carry(stream, route, ticket, client.state.trailing_data[0])
                    onward = http1.onward_request(request, target, route.upstream)
                    server = Http(route.stream, h11.CLIENT, route.received)
                    await exchange(client, server, onward, route, ticket)
            if client.state.our_state is h11.SWITCHED_PROTOCOL:
                return None
            if client.state.our_state is h11.SEND_BODY:
                return abort(stream.socket)
            if set(client.state.states.values()) != {h11.DONE}:
                return await finish(stream, b"")
            client.state.start_next_cycle()
            with trio.fail_after(limits.PROXY_KEEP_ALIVE_SECONDS):
                await client.has_more()
            request, deadline = None, trio.current_time() + limits.PROXY_HANDSHAKE_SECONDS
    except Rejection as rejection:
        if client.state.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            return abort(stream.socket)
        body = not (request and request.method == b"HEAD")
        await finish(stream, http1.refusal(rejection, body=body))
