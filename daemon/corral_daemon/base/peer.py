"""The client of a session, as the layers below `session/` see it."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, Protocol

import trio

from corral_daemon.base import limits


class Peer(Protocol):
    quiet: bool  # It wants no events for the start and end of calls and commands.

    def emit(self, call_id: str, type: str, fields: dict[str, Any]) -> None:
        """Send an event, if a client is there."""

    def is_only_call(self) -> bool:
        """Whether the caller is all that this client, or any other, is waiting for."""

    async def caught_up(self) -> None:
        """Wait while the client is far behind: for work that sends events and needs no request."""

    def output_prefix(self, call_id: str, process_id: int, stream: str) -> bytes:
        """The start of an `exec.output` frame, up to its offset and data."""

    def stream(self, frame: bytes | memoryview, resume: Callable[[], None]) -> bool:
        """Send a finished frame. False asks for a pause, until `resume` is called."""

    async def request(self, call_id: str, method: str, params: dict[str, Any]) -> Any:
        """Ask the client, and ask again if it resumes the session on another connection.

        Its error becomes a Refusal. If this is cancelled, a late answer is dropped.
        """


class LargeResults:
    """A short call can have a long result, so many at once must not all be in memory."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._limiter = trio.CapacityLimiter(limits.IMAGE_READS)

    @asynccontextmanager
    async def room(self) -> AsyncIterator[None]:
        async with self._limiter:
            await self._peer.caught_up()
            yield
