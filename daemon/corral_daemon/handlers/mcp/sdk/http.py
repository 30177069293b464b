"""A server's URL, as the SDK's streams."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import httpx2
import trio
from mcp.client.streamable_http import streamable_http_client

from corral_daemon.base.errors import Refusal
from corral_daemon.handlers.mcp.endpoint import Remote
from corral_daemon.handlers.mcp.sdk.errors import MESSAGE_BYTES, too_large


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, body: httpx2.AsyncByteStream) -> None:
        self._body = body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._body:
            if (size := size + len(chunk)) > MESSAGE_BYTES:
                raise too_large()
            yield chunk

    async def aclose(self) -> None:
        await self._body.aclose()


async def _inspect(response: httpx2.Response) -> None:
    """The SDK does not tell why a request was refused, and bounds only event streams."""
    if response.status_code == httpx2.codes.UNAUTHORIZED and response.request.method == "POST":
        problem = "it answered 401 Unauthorized; check bearer_token_env_var and the headers"
        raise Refusal("mcp_failed", problem)
    if not response.headers.get("content-type", "").lower().startswith("text/event-stream"):
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.stream = _Bounded(response.stream)


@contextlib.asynccontextmanager
async def open_streams(remote: Remote) -> AsyncIterator[tuple[Any, Any]]:
    def make_client() -> httpx2.AsyncClient:
        # Each request has its own deadline. A compressed body would get round the bound.
        headers = {"accept-encoding": "identity", **remote.headers}
        return httpx2.AsyncClient(
            headers=headers, timeout=None, event_hooks={"response": [_inspect]}
        )

    async with (
        await trio.to_thread.run_sync(make_client) as http,  # Loading certificates is slow.
        streamable_http_client(
            remote.url, http_client=http, max_sse_event_size=MESSAGE_BYTES
        ) as streams,
    ):
        yield streams
