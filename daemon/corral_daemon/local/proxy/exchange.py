"""Carries one plain HTTP request to its server, and the response back."""

from typing import cast

import h11
import trio

from corral_daemon.local.proxy import limits, messages, upstream
from corral_daemon.local.proxy.errors import Rejection, malformed, unreachable
from corral_daemon.local.proxy.relay import BROKEN, CHUNK_BYTES, copy_exactly
from corral_daemon.local.proxy.route import Route
from corral_daemon.local.proxy.wire import Http


async def exchange(client: Http, request: h11.Request, route: Route) -> None:
    """`request` is the onward one. Both ways run at once: a server may answer before the body."""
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
        await trio.sleep(limits.KEEP_ALIVE_SECONDS)
        if client.state.our_state is h11.SEND_RESPONSE:
            raise trio.BrokenResourceError


async def _download(client: Http, server: Http, via_proxy: messages.Headers | None) -> None:
    while isinstance(response := await server.receive(), h11.InformationalResponse):
        if client.state.their_http_version == b"1.1":
            await client.send(messages.onward_response(response))
    assert isinstance(response, h11.Response)
    # Squid's error pages can quote the request, with the credentials in it.
    quotes = via_proxy and b"x-squid-error" in dict(response.headers)
    if quotes or (via_proxy is not None and response.status_code == 407):
        raise upstream.refused(f"status {response.status_code}")
    await client.send(onward := messages.onward_response(response))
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
