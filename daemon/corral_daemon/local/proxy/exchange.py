"""Carries one HTTP request to its server, and the response back."""

import contextlib
from http import HTTPStatus
from typing import cast

import h11
import trio

from corral_daemon.base import limits
from corral_daemon.local.proxy import http1, upstream
from corral_daemon.local.proxy.echoes import Echoes, Scrubber, body_filter
from corral_daemon.local.proxy.errors import Rejection, Withheld, malformed, unreachable
from corral_daemon.local.proxy.http1 import Http
from corral_daemon.local.proxy.relay import BROKEN, CHUNK_BYTES, Meter, copy_exactly, relay
from corral_daemon.local.proxy.route import Route
from corral_daemon.local.proxy.ticket import Ticket
from corral_daemon.policy.denial import Denial
from corral_daemon.policy.hosts import address_text

_DRAIN_SECONDS = 2.0
# In a WebSocket frame's first byte (RFC 6455).
_FINAL, _RESERVED, _CONTROL = 0x80, 0x70, 0x08
_LENGTH_BYTES = {126: 2, 127: 8}  # By the value of its second.
_FRAME_BYTES = 16 << 20


async def finish(stream: trio.abc.Stream, last: bytes) -> None:
    """Closing with bytes unread would reset the connection, and lose what was sent last."""
    with trio.move_on_after(_DRAIN_SECONDS):
        await stream.send_all(last)
        if isinstance(stream, trio.SocketStream):
            await stream.send_eof()
        while await stream.receive_some():
            continue


async def next_request(client: Http, deadline: float) -> h11.Request | None:
    with trio.move_on_at(deadline):
        try:
            return await client.receive_request()
        except h11.RemoteProtocolError as error:
            message = f"that is not HTTP/1 or SOCKS5: {error!s:.200}"
            raise Rejection(HTTPStatus(error.error_status_hint), message) from None
    message = f"the request took more than {limits.PROXY_HANDSHAKE_SECONDS:g} s to arrive"
    raise Rejection(HTTPStatus.REQUEST_TIMEOUT, message)


async def exchange(
    client: Http, server: Http, request: h11.Request, route: Route, ticket: Ticket
) -> None:
    """Raises a Rejection. After an upgrade, it returns once the connection has ended."""
    echoes = None
    if ticket.vault and ticket.vault.guards(route.host, route.port):
        echoes = ticket.vault.echoes
        exposure = None if isinstance(server, http1.Https) else route.exposure
        try:
            request, used = ticket.vault.sign(request, route.host, route.port, exposure)
        except Withheld as withheld:
            target = address_text(route.host, route.port)
            ticket.report(Denial("connect", target, withheld.message, None))
            raise
        route.credentials.update(used)
    await _both_ways(client, server, request, route, echoes)
    if client.state.our_state is h11.SWITCHED_PROTOCOL:
        await _carry_websocket(client, server, route, echoes)


async def _both_ways(
    client: Http, server: Http, request: h11.Request, route: Route, echoes: Echoes | None
) -> None:
    """Both run at once, as a server may answer before it has the whole body."""
    head = server.state.send(request)
    failures: list[Rejection] = []

    async def upload() -> None:
        try:
            await _upload(client, server, head, route.sent)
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
            await _download(client, server, route, echoes)
        except Rejection as rejection:
            failures.append(rejection)
        except (h11.ProtocolError, *BROKEN):  # Its text may quote the answer, and so a secret.
            failures.append(unreachable("the server's answer is cut short, or is not HTTP"))
        nursery.cancel_scope.cancel()
    if failures:
        raise failures[0]


async def _upload(client: Http, server: Http, data: bytes, sent: Meter) -> None:
    while True:
        try:
            if data:
                sent.bytes += len(data)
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


async def _download(client: Http, server: Http, route: Route, echoes: Echoes | None) -> None:
    hide = echoes.hide if echoes else bytes
    while isinstance(response := await server.receive(), h11.InformationalResponse):
        if client.state.their_http_version == b"1.1":
            await client.send(http1.onward_response(response, hide))
        if response.status_code == HTTPStatus.SWITCHING_PROTOCOLS:
            return
    assert isinstance(response, h11.Response)
    # Squid's error pages can quote the request, with the credentials in it.
    quotes = bool(route.upstream) and b"x-squid-error" in dict(response.headers)
    if quotes or (route.upstream is not None and response.status_code == 407):
        raise upstream.refused(f"status {response.status_code}")
    if echoes:
        await _download_scrubbed(client, server, response, echoes)
        return
    onward = http1.onward_response(response, hide)
    await client.send(onward)
    headers = dict(onward.headers)
    left = 0 if b"transfer-encoding" in headers else int(headers.get(b"content-length", 0))
    while isinstance(event := await server.receive(), h11.Data):
        await client.send(event)
        left -= len(event.data)
        # h11 has handed over all that it holds, and has nothing more to parse in such a body.
        if left > CHUNK_BYTES:
            await copy_exactly(server.stream, client.stream, left, route.received)
            sent = cast(bytes, range(left))  # h11 asks only for its length.
            client.state.send_with_data_passthrough(h11.Data(sent))
            break
    await client.send(h11.EndOfMessage())


async def _download_scrubbed(
    client: Http, server: Http, response: h11.Response, echoes: Echoes
) -> None:
    scrub, same_length = body_filter(echoes, list(response.headers))
    last = server.state.our_state is h11.MUST_CLOSE  # The client is told, so as not to reuse it.
    head = http1.onward_response(response, echoes.hide, same_length=same_length, last=last)
    await client.send(head)
    data = b"..."
    while data:
        event = await server.receive()
        data = bytes(event.data) if isinstance(event, h11.Data) else b""
        for piece in scrub(data):
            if piece:
                await client.send(h11.Data(piece))
            else:
                await trio.lowlevel.checkpoint()
    await client.send(h11.EndOfMessage())


async def _carry_websocket(client: Http, server: Http, route: Route, echoes: Echoes | None) -> None:
    from_client, from_server = client.state.trailing_data[0], server.state.trailing_data[0]
    if not echoes:
        await client.stream.send_all(from_server)
        await relay(client.stream, server.stream, from_client, route.sent, route.received)
        return

    async def upload(data: bytes) -> None:
        with contextlib.suppress(*BROKEN):
            while data := data or bytes(await client.stream.receive_some()):
                route.sent.bytes += len(data)
                await server.stream.send_all(data)
                data = b""
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(upload, from_client)
        with contextlib.suppress(*BROKEN):
            await _scrub_frames(client, server, bytearray(from_server), route.received, echoes)
        nursery.cancel_scope.cancel()


async def _scrub_frames(
    client: Http, server: Http, buffer: bytearray, received: Meter, echoes: Echoes
) -> None:
    """A message may be split into frames, and nothing of it may be held back once it is whole."""

    async def take(count: int) -> bytes:
        while len(buffer) < count:
            data = await server.stream.receive_some(CHUNK_BYTES)
            if not data:
                raise trio.BrokenResourceError
            received.bytes += len(data)
            buffer.extend(data)
        taken = bytes(buffer[:count])
        del buffer[:count]
        return taken

    scrubber = Scrubber(echoes)
    while True:
        kind, length = await take(2)
        if kind & _RESERVED or length > 127:  # It is compressed or masked, which nobody asked for.
            return
        if length in _LENGTH_BYTES:
            length = int.from_bytes(await take(_LENGTH_BYTES[length]))
        if length > _FRAME_BYTES:
            return
        data = await take(length)
        if kind & _CONTROL:
            data = echoes.hide(data)
        else:
            data = scrubber.feed(data, last=bool(kind & _FINAL))
        code = len(data) if len(data) < 126 else 126 + (len(data) > 0xFFFF)
        longer = len(data).to_bytes(_LENGTH_BYTES[code]) if code in _LENGTH_BYTES else b""
        await client.stream.send_all(bytes([kind, code]) + longer + data)
