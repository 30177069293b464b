"""The daemon's session behind the server. If the daemon is lost, the next request opens another."""

import json
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Any

import trio

from .. import aio
from ..errors import CorralError
from ..results import CallResult
from .folder import LastFolder

_FIXED = {
    # The client has its own search and plan, and its model would see neither of Corral's.
    "provider": {"tool_search": False, "freeform": False},
    "features": {"update_plan": False},
}
_LOST = ("disconnected", "stopping")


@dataclass
class _Opened:
    client: aio.Client
    session: aio.Session
    step: aio.Step | None = None


class Backend:
    def __init__(
        self,
        settings: dict[str, Any],
        grant: dict[str, Any],
        keep_cwd: bool,
        **handlers: Callable[..., Any],
    ) -> None:
        self._settings: dict[str, Any] = settings | _FIXED | handlers
        self.folder = LastFolder(settings["env"]) if keep_cwd else None
        if self.folder:
            self._settings["env"] = self.folder.variables
        self._grant = grant
        self._open: _Opened | None = None
        self._lock = trio.Lock()

    async def open(self) -> _Opened:
        async with self._lock:
            if self._open and not await _answers(self._open.client):
                await self.close()
            if self._open is None:
                async with AsyncExitStack() as unless_opened:
                    client = await unless_opened.enter_async_context(await aio.connect())
                    session = await client.session(**self._settings)
                    if self._grant:
                        await session.grant(self._grant)
                    self._open = _Opened(client, session)
                    unless_opened.pop_all()
            return self._open

    async def close(self) -> None:
        """Returns once every process is gone."""
        if opened := self._open:
            self._open = None
            async with opened.client:
                await opened.session.close()

    async def tools(self) -> list[Any]:
        """Calls go to these from now on."""
        return (await _new_step(await self.open())).tools

    def lacks(self, name: str) -> bool:
        step = self._open.step if self._open else None
        return step is not None and all(tool["name"] != name for tool in step.tools)

    async def starting(self) -> set[str | None]:
        """The daemon's own MCP servers that have yet to list their tools."""
        servers = await (await self.open()).session.explain("*")
        return {server.namespace for server in servers if server.state == "starting"}

    async def call(self, name: str, arguments: dict[str, Any], call_id: str) -> CallResult:
        opened = await self.open()
        step = opened.step or await _new_step(opened)
        session = opened.session
        folder = self.folder if name in ("exec_command", "write_stdin") else None
        if folder and name == "exec_command":
            arguments = await folder.prepare(session.files, arguments)
        # As text, since JSON can hold what MessagePack cannot.
        result = await session.call(name, json.dumps(arguments), call_id=call_id, step=step.id)
        if folder and (news := await folder.news(session.files)):
            result.item["content"].append({"type": "text", "text": news})
        return result

    async def read(self, process_id: int, offset: int) -> tuple[bytes, int]:
        """Output, and the offset after it. It takes nothing from what the model will read."""
        if self._open is None:
            return b"", offset
        try:
            chunk = await self._open.session.process(process_id).read(offset=offset, timeout=0)
        except CorralError:  # It has just ended, or never was.
            return b"", offset
        return chunk.data, chunk.next_offset

    async def kill(self, process_id: int) -> None:
        if self._open:
            with suppress(CorralError):
                await self._open.session.process(process_id).kill()


async def _new_step(opened: _Opened) -> aio.Step:
    opened.step = await opened.session.step(format="mcp")
    return opened.step


async def _answers(client: aio.Client) -> bool:
    """Asked first, since a call that fails on the way may have run, and cannot be sent again."""
    try:
        await client.request("hello")
    except CorralError as error:
        if error.code not in _LOST:
            raise
        return False
    return True
