"""A server's URL, or its program's pipes, as the SDK's streams; and why one failed, in plain words.

The SDK has a transport for programs, but it would start them itself, outside any sandbox. And it
puts no bound on most messages, so one server could fill the memory of every session's daemon.
"""

import contextlib
import json
import re
from collections.abc import AsyncIterator
from typing import Any

import anyio
import httpx2
import pydantic
import trio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp.client.oauth import OAuthError
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPError
from mcp.shared.message import SessionMessage
from mcp.types import INTERNAL_ERROR, INVALID_PARAMS, METHOD_NOT_FOUND, jsonrpc_message_adapter

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.executor.process import Running, Service
from corral_daemon.handlers.mcp.config import Remote
from corral_daemon.handlers.mcp.program import Launcher
from corral_daemon.handlers.mcp.questions import Questions
from corral_daemon.handlers.mcp.sdk import oauth
from corral_daemon.handlers.mcp.sdk.routing import Router

_MESSAGE_BYTES = limits.FRAME_BYTES
_DETAIL_LENGTH = 2000
_ABOUT_THE_CALL = (METHOD_NOT_FOUND, INVALID_PARAMS, INTERNAL_ERROR)
_NO_SESSION = re.compile(rb"session|not initialized", re.IGNORECASE)


def _too_large() -> Refusal:
    return Refusal("mcp_failed", f"it sent a message larger than {_MESSAGE_BYTES >> 20} MiB")


def _leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in _leaves(inner)]
    return [error]


def describe(error: BaseException) -> str:
    # The transport knows the cause. A request only sees the connection close.
    match min(_leaves(error), key=lambda leaf: isinstance(leaf, MCPError)):
        case Refusal() as refusal:
            return refusal.message
        case OAuthError() as refused:
            text = oauth.describe(refused)
        case MCPError() as answer:
            text = f"{answer.message} (error {answer.code})"
        case pydantic.ValidationError() as invalid:
            first = invalid.errors()[0]
            where = ".".join(map(str, first["loc"]))
            text = f"its reply is not valid MCP: {first['msg']} at `{where}`"
        case httpx2.RequestError() as lost:
            text = f"it cannot be reached: {str(lost) or type(lost).__name__}"
        case other:
            text = f"{type(other).__name__}: {other}"
    return text[:_DETAIL_LENGTH]


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, body: httpx2.AsyncByteStream) -> None:
        self._body = body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._body:
            size += len(chunk)
            if size > _MESSAGE_BYTES:
                raise _too_large()
            yield chunk

    async def aclose(self) -> None:
        await self._body.aclose()


async def _bound(response: httpx2.Response) -> None:
    """The SDK bounds only event streams."""
    if not response.headers.get("content-type", "").lower().startswith("text/event-stream"):
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.stream = _Bounded(response.stream)


async def _explain_refusal(response: httpx2.Response) -> None:
    if response.status_code == httpx2.codes.UNAUTHORIZED and response.request.method == "POST":
        problem = "it answered 401 Unauthorized; check bearer_token_env_var and the headers"
        raise Refusal("mcp_failed", problem)


async def _notice_restart(response: httpx2.Response) -> None:
    """The protocol has 404 for an unknown session, but many servers answer 400."""
    request = response.request
    if (
        response.status_code != 400
        or request.method != "POST"
        or "mcp-session-id" not in request.headers
    ):
        return
    body = await response.aread()
    answer = _parse(body)
    # Servers word this as they like, so it is the other reasons that can be told.
    error = getattr(answer.message, "error", None) if answer else None
    if not (error and error.code in _ABOUT_THE_CALL) or _NO_SESSION.search(body):
        response.status_code = httpx2.codes.NOT_FOUND


@contextlib.asynccontextmanager
async def open_http(remote: Remote, questions: Questions) -> AsyncIterator[tuple[Any, Any]]:
    login = remote.login
    async with (
        httpx2.AsyncClient(
            transport=Router(),
            auth=oauth.Authorization(remote, login, questions).auth if login else None,
            # A compressed body would get round the bound.
            headers={"accept-encoding": "identity", **remote.headers},
            timeout=None,  # Each request has its own deadline.
            event_hooks={
                "response": [_bound, _notice_restart, *([] if login else [_explain_refusal])]
            },
        ) as http,
        streamable_http_client(
            remote.url, http_client=http, max_sse_event_size=_MESSAGE_BYTES
        ) as streams,
    ):
        yield streams


Streams = tuple[
    MemoryObjectReceiveStream[SessionMessage | Exception], MemoryObjectSendStream[SessionMessage]
]


@contextlib.asynccontextmanager
async def open_stdio(launcher: Launcher) -> AsyncIterator[Streams]:
    """Raises a Refusal when the program ends."""
    heard, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    # With room for a cancel of each call, so that none waits for a server that does not read.
    outgoing, to_say = anyio.create_memory_object_stream[SessionMessage](2 * limits.CALLS_IN_FLIGHT)
    with heard, incoming, outgoing, to_say:
        async with launcher.run() as service, trio.open_nursery() as nursery:
            nursery.start_soon(_read, service, heard)
            nursery.start_soon(_write, service.process, to_say)
            nursery.start_soon(_end_with_leader, service.process)
            yield incoming, outgoing
            nursery.cancel_scope.cancel()


async def _end_with_leader(process: Running) -> None:
    """A child left behind would hold stdout open."""
    await process.exited.wait()
    await process.kill()


async def _read(
    service: Service, heard: MemoryObjectSendStream[SessionMessage | Exception]
) -> None:
    line = bytearray()
    while data := await service.stdout.receive_some():
        for index, piece in enumerate(bytes(data).split(b"\n")):
            if index:
                message = _parse(line)
                if message:
                    with contextlib.suppress(anyio.BrokenResourceError):  # The session is closing.
                        await heard.send(message)
                line.clear()
            line += piece
            if len(line) > _MESSAGE_BYTES:
                raise _too_large()
    await service.process.exited.wait()
    raise Refusal("mcp_failed", f"it exited with code {service.process.exit_code}")


def _parse(line: bytes | bytearray) -> SessionMessage | None:
    """Many servers print a banner or a log among their messages."""
    try:
        value = json.loads(line.decode("utf-8-sig", errors="replace"))
        return SessionMessage(jsonrpc_message_adapter.validate_python(value, by_name=False))
    except (ValueError, RecursionError):
        return None


async def _write(process: Running, to_say: MemoryObjectReceiveStream[SessionMessage]) -> None:
    assert process.stdin
    async for message in to_say:
        value = message.message.model_dump(by_alias=True, exclude_unset=True)
        with contextlib.suppress(Refusal):  # It has gone, and the reader says how.
            await process.stdin.write(f"{json.dumps(value)}\n".encode(), close=False)
