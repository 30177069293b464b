"""Feeds the parsers from a stream."""

from http import HTTPStatus
from typing import TypeVar

import h11
import trio

from corral_daemon.local.proxy import limits
from corral_daemon.local.proxy.errors import Rejection
from corral_daemon.local.proxy.relay import CHUNK_BYTES
from corral_daemon.local.proxy.socks import Parser

T = TypeVar("T")


async def read_exactly(stream: trio.abc.Stream, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := await stream.receive_some(count - len(data))):
            raise trio.BrokenResourceError("it closed the connection")
        data += more
    return data


async def read(stream: trio.abc.Stream, parser: Parser[T]) -> T:
    try:
        count = next(parser)
        while True:
            count = parser.send(await read_exactly(stream, count))
    except StopIteration as done:
        result: T = done.value
        return result


class Http:
    """One end of an HTTP/1 connection."""

    def __init__(self, stream: trio.abc.Stream, role: type[h11.CLIENT | h11.SERVER]) -> None:
        self.stream = stream
        self.state = h11.Connection(role, max_incomplete_event_size=limits.HEAD_BYTES)

    async def _fill(self, most: int) -> int:
        self.state.receive_data(data := bytes(await self.stream.receive_some(most)))
        return len(data)

    async def receive(self, most: int = CHUNK_BYTES) -> object:
        """`most` bytes are read at a time."""
        await trio.lowlevel.checkpoint()  # One read can hold thousands of tiny chunks.
        while (event := self.state.next_event()) is h11.NEED_DATA:
            await self._fill(most)
        return event

    async def receive_request(self) -> h11.Request | None:
        """None if the client has no more."""
        room = limits.HEAD_BYTES - len(self.state.trailing_data[0])
        while (event := self.state.next_event()) is h11.NEED_DATA:
            if room <= 0:
                message = f"the headers exceed {limits.HEAD_BYTES >> 10} KiB"
                raise Rejection(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, message)
            room -= await self._fill(room)
        return event if isinstance(event, h11.Request) else None

    async def has_more(self) -> bool:
        """Waits until the peer sends something more, or closes."""
        if not any(self.state.trailing_data):
            await self._fill(1)
        return bool(self.state.trailing_data[0])

    async def send(self, event: h11.Event) -> None:
        if data := self.state.send(event):
            await self.stream.send_all(data)
