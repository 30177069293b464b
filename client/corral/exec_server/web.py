"""The method http/request, by which Codex reaches an HTTP MCP server from its environment.

This process is outside the sandbox, so a request of its own would pass the profile by. Each one is
made by a command instead, which reaches only the session's loopback and the allowed hosts.
"""

import asyncio
import os
import sys
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

import msgspec

from ..errors import CorralError
from .protocol import FAILED, Json, Method, Notify, Params, RpcError
from .sessions import Sessions

_MAX_BODY = 64 << 20
Token = Annotated[str, msgspec.Meta(pattern=r"^[\w!#$%&'*+.^`|~-]+\Z")]


class Header(Params):
    name: Token
    value: str = ""
    value_env_var: str | None = None


class Request(Params):
    method: Token
    url: Annotated[str, msgspec.Meta(pattern="(?i)^https?://")]
    request_id: str
    headers: list[Header] = []
    body_base64: bytes | None = None
    timeout_ms: int | None = None
    redirect_policy: Literal["follow", "stop"] = "follow"
    stream_response: bool = False


class Web:
    def __init__(self, sessions: Sessions, notify: Notify) -> None:
        self._sessions = sessions
        self._notify = notify
        self._streams: set[asyncio.Task[None]] = set()

    def methods(self) -> dict[str, Method]:
        return {"http/request": (Request, self._request)}

    async def _request(self, params: Request) -> Json:
        output, received = self._fetch(params), bytearray()
        async for chunk in output:
            received += chunk
            if params.stream_response and b"\n" in chunk:
                break
            if len(received) > _MAX_BODY:
                await output.aclose()
                raise RpcError(FAILED, f"the response is larger than {_MAX_BODY >> 20} MiB")
        head, _, body = bytes(received).partition(b"\n")
        answer: Json = msgspec.json.decode(head)
        if not params.stream_response:
            return answer | {"bodyBase64": body}
        stream = asyncio.create_task(self._stream(params.request_id, body, output))
        self._streams.add(stream)
        stream.add_done_callback(self._streams.discard)
        return answer | {"bodyBase64": b""}

    async def _stream(self, id: str, first: bytes, output: AsyncGenerator[bytes, None]) -> None:
        seq, error = 0, None

        def tell(data: bytes, done: bool = False) -> None:
            nonlocal seq
            seq += 1
            delta = {"seq": seq, "deltaBase64": data, "done": done, "error": error}
            self._notify("http/request/bodyDelta", {"requestId": id, **delta})

        if first:
            tell(first)
        try:
            async with aclosing(output):
                async for chunk in output:
                    tell(chunk)
        except (RpcError, CorralError) as failure:
            error = str(failure)
        tell(b"", done=True)

    async def _fetch(self, params: Request) -> AsyncGenerator[bytes, None]:
        """What fetch.py prints."""
        target = await self._sessions.target(None, self._sessions.folder)
        script = Path(__file__).with_name("fetch.py").read_text("utf-8")
        host = urlsplit(params.url).netloc.rpartition("@")[2]  # For the audit log and denials.
        argv = [os.path.realpath(sys.executable), "-IS", "-c", script, host]
        seconds = params.timeout_ms / 1000 if params.timeout_ms else None
        async with await target.session.start(argv, timeout=seconds) as process:
            with suppress(CorralError):  # It has ended already, and its end says why.
                await process.write(msgspec.json.encode(params))
            await process.close_stdin()
            offset, is_over = 0, False
            while not is_over:
                chunk = await process.read()
                if chunk.offset != offset:
                    raise RpcError(FAILED, "http/request failed: a part of the response was lost")
                offset, is_over = chunk.next_offset, chunk.eof
                if chunk.data:
                    yield chunk.data
            end = await process.wait()
            if end.exit_code:
                said = (await process.read("stderr")).data.decode(errors="replace").splitlines()
                why = ["it timed out"] if end.timed_out else said[-1:]
                why += map(target.explain, end.denials)
                raise RpcError(FAILED, f"http/request failed: {'. '.join(why)}")
