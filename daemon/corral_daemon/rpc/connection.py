"""One client: reads its frames, and runs its requests side by side.

The obvious way is one task that reads, and a new task for each request. But most clients send one
call and wait for its answer, and starting a task for it delays every command. So the reader runs a
tool call itself. If the client says more meanwhile, a cancel for example, the poller starts a new
reader, and the old one ends with its call. Entering a cancel scope is a tenth of the daemon's work
for a command, so the reader does that before it waits, and lends the scope to the call.
"""

import logging
import select
import socket
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec
import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal, shortage
from corral_daemon.base.poller import Poller
from corral_daemon.base.text import convert
from corral_daemon.rpc import wire
from corral_daemon.rpc.writer import Outbox, Writer

log = logging.getLogger(__name__)

_RECEIVE_BYTES = 64 * limits.KIB
_START_EVENTS = ("call.start", "exec.begin")
_END_EVENTS = ("exec.end", "call.finish")


class Method(NamedTuple):
    params: type
    run: "Callable[[Connection, Any], Awaitable[object]]"
    # Whether it goes on after its connection has closed, as work for a lingering session must.
    outlives: bool = False
    # Whether it ends work, and so is taken even from a client that is at its limit.
    urgent: bool = False


_Request = tuple[object, Method, Any, int]  # Its id, method, params and size in bytes.


class Connection:
    def __init__(
        self,
        client: socket.socket,
        methods: dict[str, Method],
        nursery: trio.Nursery,
        poller: Poller,
        writer: Writer,
    ) -> None:
        """`nursery` is the daemon's, for the work that outlives the connection."""
        self.open = True
        self._outbox = Outbox(client, poller, writer)
        self._socket = client
        self._methods = methods
        self._daemon_nursery = nursery
        self._poller = poller
        self._writer = writer
        self._decoder = wire.Decoder()
        self._current_reader = 0  # Readers are numbered, and only the latest reads.
        self._reader_is_in_call = False
        self._spare_scope: tuple[trio.lowlevel.Task, trio.CancelScope] | None = None
        self._serving = trio.CancelScope()
        self._in_flight = 0
        self._bytes_in_flight = 0
        self._last_id = 0
        self._asked: dict[int, Callable[[object, object], None]] = {}

    # What a session uses. `link.Client` describes these.

    @property
    def backlog(self) -> int:
        return self._outbox.backlog

    def notify(self, event: dict[str, Any]) -> None:
        self._outbox.put(wire.event(event))
        kind = event["type"]
        if kind in _START_EVENTS or (kind in _END_EVENTS and self._reader_is_in_call):
            self._writer.flush_later()
        else:
            self._writer.flush_soon()

    @staticmethod
    def output_prefix(event: dict[str, Any]) -> bytes:
        return wire.output_prefix(event)

    def stream(self, frame: bytes | memoryview, resume: Callable[[], None]) -> bool:
        self._send(frame)
        return self._outbox.has_room(limits.STREAM_BACKLOG, resume)

    async def caught_up(self) -> None:
        await self._outbox.wait_for_room(limits.REPLY_BACKLOG)

    def unless_sent(self, callback: Callable[[], None]) -> None:
        self._outbox.unless_sent(callback)

    def awaits_one_answer(self) -> bool:
        return self._in_flight == 1 and not self._writer.is_due

    def ask(self, method: str, params: object, on_answer: Callable[[Any, Any], None]) -> int:
        frame = wire.pack((wire.REQUEST, self._last_id + 1, method, (params,)))
        self._last_id += 1
        self._asked[self._last_id] = on_answer
        self._send(frame)
        return self._last_id

    def withdraw(self, id: int) -> None:
        self._asked.pop(id, None)

    def check_open(self) -> bool:
        if self.open:
            poll = select.poll()
            poll.register(self._socket, select.POLLRDHUP)
            if poll.poll(0):
                self.close()  # So that its sessions learn now what it never sent.
        return self.open

    # What a method uses.

    def borrow_scope(self) -> trio.CancelScope | None:
        """One that is entered already, and ends with this request. Only the reader has one."""
        spare = self._spare_scope
        return spare[1] if spare and spare[0] is trio.lowlevel.current_task() else None

    # What the daemon uses.

    async def serve(self) -> None:
        """Returns when the client has gone, or has broken the framing."""
        with self._serving:
            async with trio.open_nursery() as self._requests:
                self._poller.interrupt_waits_for(self._socket.fileno())
                self._start_reader()
                await trio.sleep_forever()

    def close(self, reason: Refusal | None = None) -> None:
        """From here on nothing is sent, and results are kept for a resume."""
        if reason:
            self._outbox.put(wire.error(None, reason))
        self.open = False
        self._outbox.close()

    def _send(self, frame: bytes | memoryview) -> None:
        self._outbox.put(frame)
        self._writer.flush_soon()

    def _start_reader(self) -> None:
        self._poller.forget(self._socket.fileno())
        self._current_reader += 1
        self._reader_is_in_call = False
        self._daemon_nursery.start_soon(self._read, self._current_reader, name="reader")

    async def _read(self, reader: int) -> None:
        bad_frame = None
        try:
            task = trio.lowlevel.current_task()
            while self._current_reader == reader:
                with trio.CancelScope() as scope:
                    self._spare_scope = task, scope
                    await trio.lowlevel.wait_readable(self._socket)
                    try:
                        data = self._socket.recv(_RECEIVE_BYTES)
                    except BlockingIOError:
                        continue
                    if not data:
                        break
                    request = await self._take_all(data)
                    if request:
                        await self._run_in_reader(request, reader)
        except Refusal as refusal:
            bad_frame = refusal
        except OSError:
            pass  # The client has gone.
        except Exception:
            log.exception("a connection failed")
        if self._current_reader == reader:
            self.close(bad_frame)  # At once: cancelling takes time, and results may come meanwhile.
            self._serving.cancel()

    async def _run_in_reader(self, request: _Request, reader: int) -> None:
        fd = self._socket.fileno()
        self._poller.watch(fd, self._start_reader)
        self._reader_is_in_call = True
        await self._run(*request)
        if self._current_reader == reader:
            self._reader_is_in_call = False
            self._poller.forget(fd)

    def _run_in_task(self, request: _Request) -> None:
        nursery = self._daemon_nursery if request[1].outlives else self._requests
        nursery.start_soon(self._run, *request, name="request")

    async def _take_all(self, data: bytes) -> _Request | None:
        """Starts the requests in `data`. If the last outlives the connection, it is returned."""
        request = None
        try:
            for index, message in enumerate(self._decoder.feed(data)):
                if request:
                    self._run_in_task(request)
                    request = None
                if index:
                    # The request before this one gets to start first: a cancel finds its call.
                    await trio.lowlevel.checkpoint()
                if self._outbox.backlog > limits.REPLY_BACKLOG:
                    await self.caught_up()
                request = self._take(message)
        except Refusal:
            if request:
                self._run_in_task(request)
            raise
        if request and not request[1].outlives:
            self._run_in_task(request)
            return None
        if request and index:
            await trio.lowlevel.checkpoint()
        return request

    def _take(self, message: list[Any]) -> _Request | None:
        """Returns the request to run, unless the message is an answer or is refused."""
        if message[0] == wire.RESPONSE:
            _, id, error, result = message
            if type(id) is int and id in self._asked:
                self._asked.pop(id)(error, result)
            return None
        id = message[1] if message[0] == wire.REQUEST else None  # A notification gets no answer.
        try:
            method, params = self._parse(message[-2], message[-1])
        except Refusal as refusal:
            if id is not None:
                self._send(wire.error(id, refusal))
            return None
        self._in_flight += 1
        self._bytes_in_flight += self._decoder.size
        return id, method, params, self._decoder.size

    def _parse(self, name: object, params: object) -> tuple[Method, Any]:
        method = self._methods.get(name) if isinstance(name, str) else None
        if method is None:
            raise Refusal("unknown_method", f"there is no method {name!r:.100}")
        allowance = 2 if method.urgent else 1
        if self._bytes_in_flight + self._decoder.size > limits.REQUEST_BYTES * allowance:
            most = f"{limits.REQUEST_BYTES >> 20} MiB"
            raise Refusal("limit", f"a connection may have {most} of requests in flight")
        if self._in_flight >= limits.REQUESTS_IN_FLIGHT * allowance:
            message = f"a connection may have {limits.REQUESTS_IN_FLIGHT} requests in flight"
            raise Refusal("limit", message)
        if type(params) is not list or len(params) > 1:
            raise Refusal("invalid_params", f"{name}: params must be an array holding one map")
        fields = params[0] if params else {}
        # Nil means absent. A method that takes a plain map sees to that itself.
        if type(fields) is dict and None in fields.values() and method.params != dict[str, Any]:
            fields = {name: value for name, value in fields.items() if value is not None}
        try:
            return method, convert(fields, method.params)
        except msgspec.ValidationError as error:
            raise Refusal("invalid_params", f"{name}: {error}") from None

    async def _run(self, id: object, method: Method, params: Any, size: int) -> None:
        try:
            answer = wire.response(id, await method.run(self, params))
        except Refusal as refusal:
            answer = wire.error(id, refusal)
        except Exception as error:
            answer = wire.error(id, shortage(error) or _fault(error))
        finally:
            self._in_flight -= 1
            self._bytes_in_flight -= size
        if id is not None:
            self._outbox.put(answer)
        if not self._poller.brief_waits:
            self._writer.flush()
        else:  # More answers are about to come, and do better to go together.
            self._writer.flush_soon()


def _fault(error: Exception) -> Refusal:
    log.error("a request failed", exc_info=error)
    cause = error.strerror if isinstance(error, OSError) else "a fault in Corral"
    return Refusal("internal", f"{cause}; the daemon's log has the details")
