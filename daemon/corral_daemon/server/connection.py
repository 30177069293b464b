"""One client: reads its frames, and runs each request as a task of its own."""

import logging
import select
import socket
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec
import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.ostext import convert
from corral_daemon.server import wire
from corral_daemon.server.outbox import Outbox

log = logging.getLogger(__name__)

_RECEIVE_BYTES = 64 * limits.KIB
_NO_ANSWER = object()  # The id of a notification.


class Method(NamedTuple):
    params: type
    run: "Callable[[Connection, Any], Awaitable[object]]"
    # Whether it goes on after its connection has closed, as work for a lingering session must.
    outlives: bool = False
    # Whether it ends work, and so is taken even from a client that is at its limit.
    urgent: bool = False


class Connection:
    def __init__(
        self,
        client: socket.socket,
        outbox: Outbox,
        methods: dict[str, Method],
        lasting: trio.Nursery,
    ) -> None:
        self.outbox = outbox
        self.open = True
        self._socket = client
        self._methods = methods
        self._lasting = lasting
        self._in_flight = 0
        self._last_id = 0
        self._asked: dict[int, Callable[[object, object], None]] = {}

    def ask(self, method: str, params: object, on_answer: Callable[[Any, Any], None]) -> int:
        """Send the client a request. `on_answer` gets its error and its result."""
        frame = wire.pack((wire.REQUEST, self._last_id + 1, method, (params,)))
        self._last_id += 1
        self._asked[self._last_id] = on_answer
        self.outbox.put(frame)
        return self._last_id

    def withdraw(self, id: int) -> None:
        self._asked.pop(id, None)

    async def serve(self) -> None:
        """Returns when the client has gone, or has broken the framing."""
        try:
            async with trio.open_nursery() as nursery:
                try:
                    await self._read(nursery)
                except Refusal as refusal:
                    self.outbox.put(wire.error(None, refusal))
                self.open = False  # Cancelling takes time, and results must not go to nobody.
                nursery.cancel_scope.cancel()
        finally:
            self.open = False
            self.outbox.close()

    def check_open(self) -> bool:
        """Asks the kernel, as the client may have gone with frames still to be read."""
        if self.open:
            poll = select.poll()
            poll.register(self._socket, select.POLLRDHUP)
            self.open = not poll.poll(0)
        return self.open

    async def _read(self, nursery: trio.Nursery) -> None:
        decoder = wire.Decoder()
        while data := await self._receive():
            for index, message in enumerate(decoder.feed(data)):
                if index:
                    # The request before this one gets to start first: a cancel finds its call.
                    await trio.lowlevel.checkpoint()
                if self.outbox.backlog > limits.REPLY_BACKLOG:
                    await self.outbox.wait_for_room(limits.REPLY_BACKLOG)
                self._take(message, nursery)

    async def _receive(self) -> bytes:
        while True:
            await trio.lowlevel.wait_readable(self._socket)
            try:
                return self._socket.recv(_RECEIVE_BYTES)
            except BlockingIOError:
                continue
            except OSError:
                return b""

    def _take(self, message: list[Any], nursery: trio.Nursery) -> None:
        if message[0] == wire.RESPONSE:
            if type(message[1]) is int and (on_answer := self._asked.pop(message[1], None)):
                on_answer(*message[2:])
            return
        id = message[1] if message[0] == wire.REQUEST else _NO_ANSWER
        try:
            method, params = self._parse(*message[-2:])
        except Refusal as refusal:
            self._answer(id, refusal)
            return
        self._in_flight += 1
        owner = self._lasting if method.outlives else nursery
        owner.start_soon(self._run, id, method, params, name="request")

    def _parse(self, name: object, params: object) -> tuple[Method, Any]:
        method = self._methods.get(name) if isinstance(name, str) else None
        if method is None:
            raise Refusal("unknown_method", f"there is no method {name!r:.100}")
        if self._in_flight >= limits.REQUESTS_IN_FLIGHT * (2 if method.urgent else 1):
            message = f"a connection may have {limits.REQUESTS_IN_FLIGHT} requests in flight"
            raise Refusal("limit", message)
        if type(params) is not list or len(params) > 1:
            raise Refusal("invalid_params", f"{name}: params must be an array holding one map")
        try:
            return method, convert(params[0] if params else {}, method.params)
        except msgspec.ValidationError as error:
            raise Refusal("invalid_params", f"{name}: {error}") from None

    async def _run(self, id: object, method: Method, params: Any) -> None:
        try:
            self._answer(id, await method.run(self, params))
        except Refusal as refusal:
            self._answer(id, refusal)
        except Exception as error:
            log.exception("a request failed")
            cause = error.strerror if isinstance(error, OSError) else "a fault in Corral"
            self._answer(id, Refusal("internal", f"{cause}; the daemon's log has the details"))
        finally:
            self._in_flight -= 1

    def _answer(self, id: object, result: object) -> None:
        if id is not _NO_ANSWER:
            self.outbox.put(
                wire.error(id, result) if isinstance(result, Refusal) else wire.response(id, result)
            )
