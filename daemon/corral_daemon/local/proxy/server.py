"""Serves one client of the proxy, in HTTP or in SOCKS5."""

import contextlib
import socket
from collections.abc import Mapping
from http import HTTPStatus
from typing import cast

import h11
import trio

from corral_daemon.base import limits
from corral_daemon.local.proxy import http1, socks, upstream
from corral_daemon.local.proxy.errors import Rejection, malformed, unidentified, unreachable
from corral_daemon.local.proxy.http1 import Http
from corral_daemon.local.proxy.relay import BROKEN, CHUNK_BYTES, abort, copy_exactly, relay
from corral_daemon.local.proxy.route import Route, Router
from corral_daemon.local.proxy.ticket import Ticket

Tickets = Mapping[bytes, Ticket]

_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
_DRAIN_SECONDS = 2.0


async def serve(stream: trio.SocketStream, tickets: Tickets, router: Router) -> None:
    deadline = trio.current_time() + limits.PROXY_HANDSHAKE_SECONDS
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
            if socks.PASSWORD not in await socks.read(stream, socks.parse_greeting()):
                return await _finish(stream, socks.VERSION + socks.NO_METHOD)
            await stream.send_all(socks.VERSION + socks.PASSWORD)
            ticket = tickets.get(await socks.read(stream, socks.parse_password()))
            if ticket is None:
                return await _finish(stream, socks.REJECTED)
            await stream.send_all(socks.ACCEPTED)
            host, port = await socks.read(stream, socks.parse_request())
        if ticket.token not in tickets:  # Its command has ended meanwhile.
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
    message = f"the request took more than {limits.PROXY_HANDSHAKE_SECONDS:g} s to arrive"
    raise Rejection(HTTPStatus.REQUEST_TIMEOUT, message)


async def _serve_http(
    stream: trio.SocketStream, tickets: Tickets, router: Router, deadline: float
) -> None:
    client, request = Http(stream, h11.SERVER), None
    try:
        # Each request is judged by itself: the next may name another host.
        while request := await _next_request(client, deadline):
            ticket = tickets.get(http1.token_of(request))
            if ticket is None:
                raise unidentified()
            host, port, path = target = http1.target_of(request)
            with ticket.connections.serving():
                route = await router.open(ticket, host, port, tunnel=path is None)
                if path is None:
                    return await _tunnel(stream, route, _ESTABLISHED, client.state.trailing_data[0])
                try:
                    onward = http1.onward_request(request, target, route.upstream)
                    await _exchange(client, onward, route)
                finally:
                    await trio.aclose_forcefully(route.stream)
            if client.state.our_state is h11.SEND_BODY:
                return abort(stream.socket)
            if set(client.state.states.values()) != {h11.DONE}:
                return await _finish(stream, b"")
            client.state.start_next_cycle()
            with trio.fail_after(limits.PROXY_KEEP_ALIVE_SECONDS):
                await client.has_more()
            request, deadline = None, trio.current_time() + limits.PROXY_HANDSHAKE_SECONDS
    except Rejection as rejection:
        if client.state.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            return abort(stream.socket)
        body = not (request and request.method == b"HEAD")
        await _finish(stream, http1.refusal(rejection, body=body))


async def _exchange(client: Http, request: h11.Request, route: Route) -> None:
    """Carries a plain HTTP request to its server, and the response back.

    Both ways run at once, as a server may answer before it has the whole body.
    """
    server = Http(route.stream, h11.CLIENT)
    head = server.state.send(request)
    failures: list[Rejection] = []

    async def upload() -> None:
        try:
            await _upload(client, server, head)
        except h11.RemoteProtocolError:
            failures.append(malformed("the request's body is cut short, or badly framed"))
        except BROKEN:
            failures.append(malformed("the client has gone"))
        else:
            return
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(upload)
        try:
            await _download(client, server, via_proxy=route.upstream)
        except Rejection as rejection:
            failures.append(rejection)
        except (h11.ProtocolError, *BROKEN):
            failures.append(unreachable("the server's answer is cut short, or is not HTTP"))
        nursery.cancel_scope.cancel()
    if failures:
        raise failures[0]


async def _upload(client: Http, server: Http, data: bytes) -> None:
    while True:
        try:
            await server.stream.send_all(data)
        except BROKEN:
            return  # Its answer says why.
        if client.state.their_state is not h11.SEND_BODY:
            break
        event = await client.receive()
        # Trailers are dropped, as a careless server would take them for headers.
        data = server.state.send(event if isinstance(event, h11.Data) else h11.EndOfMessage())
    # A client that gives up must not leave its connection waiting on a silent server.
    if not await client.has_more():
        # It may only have closed its sending half, and still be reading.
        await trio.sleep(limits.PROXY_KEEP_ALIVE_SECONDS)
        if client.state.our_state is h11.SEND_RESPONSE:
            raise trio.BrokenResourceError


async def _download(client: Http, server: Http, via_proxy: http1.Headers | None) -> None:
    while isinstance(response := await server.receive(), h11.InformationalResponse):
        if client.state.their_http_version == b"1.1":
            await client.send(http1.onward_response(response))
    assert isinstance(response, h11.Response)
    # Squid's error pages can quote the request, with the credentials in it.
    quotes = bool(via_proxy) and b"x-squid-error" in dict(response.headers)
    if quotes or (via_proxy is not None and response.status_code == 407):
        raise upstream.refused(f"status {response.status_code}")
    onward = http1.onward_response(response)
    await client.send(onward)
    headers = dict(onward.headers)
    left = 0 if b"transfer-encoding" in headers else int(headers.get(b"content-length", 0))
    while isinstance(event := await server.receive(), h11.Data):
        await client.send(event)
        left -= len(event.data)
        # h11 has handed over all that it holds, and has nothing more to parse in such a body.
        if left > CHUNK_BYTES:
            await copy_exactly(server.stream, client.stream, left)
            sent = cast(bytes, range(left))  # h11 asks only for its length.
            client.state.send_with_data_passthrough(h11.Data(sent))
            break
    await client.send(h11.EndOfMessage())
