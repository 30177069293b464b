"""One client: reads its frames, and runs its requests side by side."""

import logging
import select
import socket
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec
import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal, shortage
from corral_daemon.base.ostext import convert
from corral_daemon.base.poller import Poller
from corral_daemon.rpc import wire
from corral_daemon.rpc.outbox import Outbox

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


_Request = tuple[object, Method, Any, int]  # Its id, method, params and size.


class Connection:
    def __init__(
        self,
        client: socket.socket,
        outbox: Outbox,
        methods: dict[str, Method],
        lasting: trio.Nursery,
        poller: Poller,
    ) -> None:
        self.outbox = outbox
        self.open = True
        self._socket = client
        self._methods = methods
        self._lasting = lasting
        self._poller = poller
        self._decoder = wire.Decoder()
        self._readers = 0  # How many there have been. Only the latest reads.
        self._serving = trio.CancelScope()
        self.in_flight = self._bytes_in_flight = 0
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
            with self._serving:
                async with trio.open_nursery() as self._requests:
                    self._poller.ring_for(self._socket.fileno())
                    self._start_reader()
                    await trio.sleep_forever()
        finally:
            self.open = False
            self.outbox.close()

    def check_open(self) -> bool:
        """Asks the kernel, as the client may have gone with frames still to be read."""
        if self.open:
            poll = select.poll()
            poll.register(self._socket, select.POLLRDHUP)
            self.open = not poll.poll(0)
        if not self.open:
            self.outbox.close()  # So that its sessions learn now what it never sent.
        return self.open

    def _start_reader(self) -> None:
        self._poller.forget(self._socket.fileno())
        self._readers += 1
        self._lasting.start_soon(self._read, self._readers, name="reader")

    async def _read(self, number: int) -> None:
        try:
            while self._readers == number:
                await trio.lowlevel.wait_readable(self._socket)
                try:
                    data = self._socket.recv(_RECEIVE_BYTES)
                except BlockingIOError:
                    continue
                if not data:
                    break
                if request := await self._take_all(data):
                    await self._run_in_place(request, number)
        except Refusal as refusal:
            self.outbox.put(wire.error(None, refusal))
        except OSError:
            pass  # The client has gone.
        except Exception:
            log.exception("a connection failed")
        if self._readers == number:
            self.open = False  # Cancelling takes time, and results must not go to nobody.
            self.outbox.close()  # Nor may those that are kept for a resume also go here.
            self._serving.cancel()

    async def _run_in_place(self, request: _Request, reader: int) -> None:
        """Starting a task costs a tenth of a command. So the reader runs the request, and another
        takes over the reading only if the client says more meanwhile."""
        flusher = self.outbox.flusher
        flusher.before_sleep.add(self._await_relief)
        await self._run(*request)
        if not self._poller.brief_waits:  # A busy daemon does better to write all at once.
            flusher.flush()
        if self._readers == reader:
            flusher.before_sleep.discard(self._await_relief)
            self._poller.forget(self._socket.fileno())

    def _await_relief(self) -> None:
        self._poller.watch(self._socket.fileno(), self._start_reader)

    async def _take_all(self, data: bytes) -> _Request | None:
        """Starts the requests in `data`. If the last outlives the connection, it is returned."""
        request = None
        try:
            for index, message in enumerate(self._decoder.feed(data)):
                if request:
                    self._lasting.start_soon(self._run, *request, name="request")
                    request = None
                if index:
                    # The request before this one gets to start first: a cancel finds its call.
                    await trio.lowlevel.checkpoint()
                if self.outbox.backlog > limits.REPLY_BACKLOG:
                    await self.outbox.wait_for_room(limits.REPLY_BACKLOG)
                request = self._take(message)
        except Refusal:
            if request:
                self._lasting.start_soon(self._run, *request, name="request")
            raise
        if request and index:
            await trio.lowlevel.checkpoint()
        return request

    def _take(self, message: list[Any]) -> _Request | None:
        if message[0] == wire.RESPONSE:
            if type(message[1]) is int and (on_answer := self._asked.pop(message[1], None)):
                on_answer(*message[2:])
            return None
        id = message[1] if message[0] == wire.REQUEST else _NO_ANSWER
        try:
            method, params = self._parse(message[-2], message[-1])
        except Refusal as refusal:
            self._answer(id, refusal)
            return None
        self.in_flight += 1
        self._bytes_in_flight += (size := self._decoder.size)
        if method.outlives:
            return id, method, params, size
        self._requests.start_soon(self._run, id, method, params, size, name="request")
        return None

    def _parse(self, name: object, params: object) -> tuple[Method, Any]:
        method = self._methods.get(name) if isinstance(name, str) else None
        if method is None:
            raise Refusal("unknown_method", f"there is no method {name!r:.100}")
        allowance = 2 if method.urgent else 1
        if self._bytes_in_flight + self._decoder.size > limits.REQUEST_BYTES * allowance:
            most = f"{limits.REQUEST_BYTES >> 20} MiB"
            raise Refusal("limit", f"a connection may have {most} of requests in flight")
        if self.in_flight >= limits.REQUESTS_IN_FLIGHT * allowance:
            message = f"a connection may have {limits.REQUESTS_IN_FLIGHT} requests in flight"
            raise Refusal("limit", message)
        if type(params) is not list or len(params) > 1:
            raise Refusal("invalid_params", f"{name}: params must be an array holding one map")
        try:
            return method, convert(params[0] if params else {}, method.params)
        except msgspec.ValidationError as error:
            raise Refusal("invalid_params", f"{name}: {error}") from None

    async def _run(self, id: object, method: Method, params: Any, size: int) -> None:
        try:
            self._answer(id, await method.run(self, params))
        except Refusal as refusal:
            self._answer(id, refusal)
        except Exception as error:
            self._answer(id, shortage(error) or _fault(error))
        finally:
            self.in_flight -= 1
            self._bytes_in_flight -= size

    def _answer(self, id: object, result: object) -> None:
        if id is not _NO_ANSWER:
            self.outbox.put(
                wire.error(id, result) if isinstance(result, Refusal) else wire.response(id, result)
            )


def _fault(error: Exception) -> Refusal:
    log.error("a request failed", exc_info=error)
    cause = error.strerror if isinstance(error, OSError) else "a fault in Corral"
    return Refusal("internal", f"{cause}; the daemon's log has the details")
