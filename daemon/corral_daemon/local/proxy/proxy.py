"""Serves one client of the proxy, in HTTP or in SOCKS5."""

import contextlib
import socket
from collections.abc import Mapping
from http import HTTPStatus

import h11
import trio

from corral_daemon.local.proxy import limits, messages, socks
from corral_daemon.local.proxy.errors import Rejection, unidentified
from corral_daemon.local.proxy.exchange import exchange
from corral_daemon.local.proxy.relay import BROKEN, abort, relay
from corral_daemon.local.proxy.route import Route, Router
from corral_daemon.local.proxy.ticket import Ticket
from corral_daemon.local.proxy.wire import Http, read

Tickets = Mapping[bytes, Ticket]

_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
_DRAIN_SECONDS = 2.0


async def serve(stream: trio.SocketStream, tickets: Tickets, router: Router) -> None:
    deadline = trio.current_time() + limits.HANDSHAKE_SECONDS
    with contextlib.suppress(trio.TooSlowError, *BROKEN):
        with trio.fail_at(deadline):
            first = await stream.socket.recv(1, socket.MSG_PEEK)
        speak = _serve_socks if first == socks.VERSION else _serve_http
        await speak(stream, tickets, router, deadline)


async def _finish(stream: trio.SocketStream, last: bytes) -> None:
    """Closing with bytes unread would reset the connection, and lose what was sent last."""
    with trio.move_on_after(_DRAIN_SECONDS):
        await stream.send_all(last)
        await stream.send_eof()
        while await stream.receive_some():
            continue


async def _tunnel(stream: trio.SocketStream, route: Route, reply: bytes, early: bytes) -> None:
    async with route.stream:
        await stream.send_all(reply)
        await relay(stream, route.stream, early)


async def _serve_socks(
    stream: trio.SocketStream, tickets: Tickets, router: Router, deadline: float
) -> None:
    try:
        with trio.fail_at(deadline):
            if socks.PASSWORD not in await read(stream, socks.parse_greeting()):
                return await _finish(stream, socks.VERSION + socks.NO_METHOD)
            await stream.send_all(socks.VERSION + socks.PASSWORD)
            if not (ticket := tickets.get(await read(stream, socks.parse_password()))):
                return await _finish(stream, socks.REJECTED)
            await stream.send_all(socks.ACCEPTED)
            host, port = await read(stream, socks.parse_request())
        if ticket.token not in tickets:
            raise unidentified()
        with ticket.connections.serving():
            route = await router.open(ticket, host, port, tunnel=True)
            await _tunnel(stream, route, socks.message(socks.SUCCEEDED), b"")
    except Rejection as rejection:
        await _finish(stream, socks.refusal(rejection))


async def _next_request(client: Http, deadline: float) -> h11.Request | None:
    with trio.move_on_at(deadline):
        try:
            return await client.receive_request()
        except h11.RemoteProtocolError as error:
            message = f"that is not HTTP/1 or SOCKS5: {error!s:.200}"
            raise Rejection(HTTPStatus(error.error_status_hint), message) from None
    message = f"the request took more than {limits.HANDSHAKE_SECONDS:g} s to arrive"
    raise Rejection(HTTPStatus.REQUEST_TIMEOUT, message)


async def _serve_http(
    stream: trio.SocketStream, tickets: Tickets, router: Router, deadline: float
) -> None:
    client, request = Http(stream, h11.SERVER), None
    try:
        # Each request is judged by itself: the next may name another host.
        while request := await _next_request(client, deadline):
            if not (ticket := tickets.get(messages.token_of(request))):
                raise unidentified()
            host, port, path = target = messages.target_of(request)
            with ticket.connections.serving():
                route = await router.open(ticket, host, port, tunnel=path is None)
                if path is None:
                    return await _tunnel(stream, route, _ESTABLISHED, client.state.trailing_data[0])
                try:
                    onward = messages.onward_request(request, target, route.upstream)
                    await exchange(client, onward, route)
                finally:
                    await trio.aclose_forcefully(route.stream)
            if client.state.our_state is h11.SEND_BODY:
                return abort(stream.socket)
            if set(client.state.states.values()) != {h11.DONE}:
                return await _finish(stream, b"")
            client.state.start_next_cycle()
            with trio.fail_after(limits.KEEP_ALIVE_SECONDS):
                await client.has_more()
            request, deadline = None, trio.current_time() + limits.HANDSHAKE_SECONDS
    except Rejection as rejection:
        if client.state.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            return abort(stream.socket)
        body = not (request and request.method == b"HEAD")
        await _finish(stream, messages.refusal(rejection, body=body))
