"""Reads Codex's requests, and answers each from a task of its own."""

import asyncio
import os
import shutil
import sys
import threading
import uuid
from contextlib import suppress

import msgspec

from ..cli._relay import write_all
from ..errors import CorralError
from .files import Files
from .processes import Processes
from .protocol import (
    FAILED,
    INVALID_PARAMS,
    INVALID_REQUEST,
    UNKNOWN_METHOD,
    Json,
    Method,
    Params,
    RpcError,
    url_of,
)
from .sessions import Sessions
from .web import Web


class _Message(msgspec.Struct):
    method: str
    id: int | str | None = None
    params: Json | None = None


class _Initialize(Params):
    resume_session_id: str | None = None


async def serve(settings: Json, grant: Json, is_shared: bool) -> None:
    """Until the end of input. With `is_shared`, one Codex serves several projects.

    The session opens on first use. Codex then does not time out on a cold daemon, and whatever
    keeps the session from opening reaches the model as the error of its call.
    """
    server = _Server(settings, grant, is_shared)
    lines: asyncio.Queue[bytes] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def read() -> None:
        with suppress(OSError), open(0, "rb", closefd=False) as source:
            for line in source:
                loop.call_soon_threadsafe(lines.put_nowait, line)
        loop.call_soon_threadsafe(lines.put_nowait, b"")

    threading.Thread(target=read, daemon=True).start()
    answering: set[asyncio.Task[None]] = set()
    try:
        while line := await lines.get():
            if line.strip():
                task = asyncio.create_task(server.answer(line))
                answering.add(task)
                task.add_done_callback(answering.discard)
        if answering:  # A script may send its requests and close at once.
            await asyncio.wait(answering, timeout=2)
    finally:
        for task in answering:
            task.cancel()
        await asyncio.gather(*answering, return_exceptions=True)
        await server.sessions.close()


def _send(message: Json) -> None:
    """It blocks, so that a reader that is slow slows the commands down."""
    with suppress(BrokenPipeError):  # The input ends next.
        write_all(sys.stdout.fileno(), msgspec.json.encode(message) + b"\n")


class _Server:
    def __init__(self, settings: Json, grant: Json, is_shared: bool) -> None:
        def notify(method: str, params: Json) -> None:
            _send({"method": method, "params": params})

        self.sessions = Sessions(settings, grant, is_shared)
        self._initialized = False
        self._methods: dict[str, Method] = {
            "initialize": (_Initialize, self._initialize),
            "environment/info": (Params, self._info),
            "environment/status": (Params, self._status),
            **Processes(self.sessions, notify).methods(),
            **Files(self.sessions).methods(),
            **Web(self.sessions, notify).methods(),
        }

    async def answer(self, line: bytes) -> None:
        try:
            message = msgspec.json.decode(line, type=_Message)
        except (ValueError, RecursionError) as error:
            _send({"id": -1, "error": RpcError(INVALID_REQUEST, f"bad message: {error}").fields})
            return
        if message.id is None:
            return
        try:
            _send({"id": message.id, "result": await self._call(message)})
        except RpcError as error:
            _send({"id": message.id, "error": error.fields})
        except Exception as error:  # With no answer, Codex would wait for ever.
            text = str(error) if isinstance(error, CorralError) else repr(error)
            _send({"id": message.id, "error": RpcError(FAILED, f"corral: {text}").fields})

    async def _call(self, message: _Message) -> Json:
        if message.method not in self._methods:
            raise RpcError(UNKNOWN_METHOD, f"corral exec-server has no {message.method!r:.100}")
        if self._initialized == (message.method == "initialize"):
            raise RpcError(INVALID_REQUEST, "initialize must come first, and only once")
        kind, method = self._methods[message.method]
        try:
            params = msgspec.convert(message.params or {}, kind)
        except msgspec.ValidationError as error:
            raise RpcError(INVALID_PARAMS, str(error)) from None
        return await method(params)

    async def _initialize(self, params: _Initialize) -> Json:
        if params.resume_session_id:
            raise RpcError(INVALID_REQUEST, f"unknown session id {params.resume_session_id}")
        self._initialized = True
        return {"sessionId": str(uuid.uuid4()), "environmentInfo": await self._info(params)}

    async def _info(self, params: Params) -> Json:
        shell = os.environ.get("SHELL", "")
        if os.path.basename(shell) not in ("bash", "zsh") or not os.path.isabs(shell):
            shell = shutil.which("bash", path="/bin:/usr/bin:/usr/local/bin") or "/bin/sh"
        return {
            "shell": {"name": os.path.basename(shell), "path": shell},
            "cwd": url_of(self.sessions.folder),
            "userHomeDir": url_of(os.path.expanduser("~")),
            "platformOs": "linux",
            "tempDir": "file:///tmp",
            "capabilities": {"sandboxedFileStreaming": True},
        }

    async def _status(self, params: Params) -> Json:
        return {"status": "ready"}
