"""Matches answers to requests, and routes the daemon's events and requests.

A caller that is cancelled or interrupted cannot simply stop waiting: the daemon would go on with
its command, or would open a session that nobody knows of. So each call says how to stop its work
and how to undo its result, and the interruption is held back until both are done.
"""

import itertools
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from .. import _wire
from ..errors import CorralError
from ..results import Event

if TYPE_CHECKING:
    import logging

Params = dict[str, Any]
Message = tuple[str, Params]
Listener = Callable[[Event], object]
Handler = Callable[[Params], Awaitable[object]]


def given(**params: object) -> Params:
    return {name: value for name, value in params.items() if value is not None}


def new_call_id() -> str:
    # Random, since a resumed session may have calls of an earlier client.
    return f"call_{os.urandom(8).hex()}"


def cancel_request(session: str, call_id: str) -> Message:
    return "tool.cancel", {"session": session, "call_id": call_id}


def kill_request(session: str, process_id: int) -> Message:
    return "process.kill", {"session": session, "process_id": process_id}


class Delegate(Protocol):
    """Serves one session, ahead of its handlers. It is called by the reader, and must not wait."""

    def handler(
        self, method: str, request: Params, cancelled: threading.Event
    ) -> Handler | None: ...

    def take_agent_event(self, event: Params) -> None:
        """Gets the events about agents."""


class IncomingRequest:
    """A request of the daemon's that is not answered yet."""

    def __init__(self) -> None:
        self.cancelled = threading.Event()
        self.stop: Callable[[], object] | None = None

    def withdraw(self) -> None:
        self.cancelled.set()
        stop = self.stop  # Another thread may change it.
        if stop:
            stop()


class Request:
    def __init__(self) -> None:
        self.sent = False
        self.done = False
        self.result: Any = None
        self.error: CorralError | None = None
        self.wake: Callable[[], object] | None = None

    def finish(self, result: object, error: CorralError | None) -> None:
        if not self.done:
            self.result, self.error, self.done = result, error, True
        if self.wake:
            self.wake()

    def outcome(self) -> Any:
        if self.error:
            raise CorralError(self.error.code, self.error.message, self.error.details)
        return self.result


class Connection(ABC):
    """Subclasses supply the I/O, and pass each message that arrives to `_route`."""

    is_async: ClassVar[bool]

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._pending: dict[int, Request] = {}
        # The session None stands for all of them.
        self._listeners: dict[str | None, Listener] = {}
        self._handlers: dict[str | None, dict[str, Handler]] = {}
        self._delegates: dict[str, Delegate] = {}
        self._parents: dict[str, str] = {}
        self._incoming: dict[int, IncomingRequest] = {}
        self._failure: CorralError | None = None

    @abstractmethod
    def _transmit(self, frame: bytes) -> None:
        """Sends the whole frame, in order, even if the caller is interrupted."""

    @abstractmethod
    async def _wait(self, request: Request) -> None: ...

    @abstractmethod
    async def _checkpoint(self) -> None:
        """Raises if the caller is already cancelled."""

    @abstractmethod
    def _shield(self) -> AbstractContextManager[object]:
        """Lets a cancelled caller wait for its cleanup."""

    @abstractmethod
    def spawn(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None: ...

    @abstractmethod
    def cancellable(self) -> AbstractContextManager[Callable[[], object]]:
        """Gives a function that ends the block early, where tasks can be cancelled at all."""

    @abstractmethod
    async def run(self, function: Callable[[], Any]) -> Any:
        """Runs a function of the user's, from a spawned task, without holding up the others."""

    @abstractmethod
    def _keep_reading(self) -> None:
        """From now on, messages must be routed even while no call is waiting."""

    @abstractmethod
    async def close(self) -> None: ...

    async def call(
        self,
        method: str,
        params: Params,
        *,
        stop: Sequence[Message] = (),
        undo: Callable[[Any], Sequence[Message]] | None = None,
        instead: Params | None = None,
    ) -> Any:
        """Makes a request.

        If the caller is interrupted, `stop` is sent to end the work early, and then what `undo`
        makes of the result, which nobody will now receive. The interruption goes on after both.
        A caller that is cancelled from the start sends nothing, or the params `instead`.
        """
        request = Request()
        try:
            await self._checkpoint()
            self._submit(request, method, params)
            await self._wait(request)
        except (CorralError, GeneratorExit):
            raise
        except BaseException:
            if stop or undo:
                with self._shield(), suppress(CorralError):
                    if instead and not request.sent:
                        self._submit(request, method, instead)
                    await self._settle(stop)
                    if undo and request.sent:
                        await self._wait(request)
                        await self._settle(undo(request.outcome()))
            raise
        return request.outcome()

    async def clean_up(self, method: str, params: Params, *, unless: str) -> None:
        """Releases something, even when cancelled. It may be gone, with the error `unless`."""
        try:
            with self._shield():
                await self.call(method, params)
        except CorralError as error:
            if error.code not in (unless, "unknown_session", "disconnected", "stopping"):
                raise

    async def run_shielded(self, function: Callable[[], object]) -> None:
        """Like `run`, for cleaning up."""
        with self._shield():
            await self.run(function)

    def listen(self, session: str | None, listener: Listener | None) -> Listener | None:
        """Sets or removes a session's listener, and returns the one that it had."""
        replaced = self._listeners.pop(session, None)
        if listener:
            self._listeners[session] = listener
            self._keep_reading()
        return replaced

    def handle(self, session: str | None, method: str, handler: Handler) -> None:
        self._handlers.setdefault(session, {})[method] = handler
        self._keep_reading()

    def delegate(self, session: str, delegate: Delegate | None) -> Delegate | None:
        """Sets or removes a session's delegate, and returns the one that it had."""
        replaced = self._delegates.get(session)
        if delegate:
            self._delegates[session] = delegate
            self._keep_reading()
        else:
            self._delegates.pop(session, None)
        return replaced

    def adopt(self, child: str, parent: str) -> None:
        """The parent's listener and handlers then serve the child too."""
        self._parents[child] = parent

    def forget(self, session: str) -> None:
        self._delegates.pop(session, None)
        self._parents.pop(session, None)
        self._listeners.pop(session, None)
        self._handlers.pop(session, None)

    def _submit(self, request: Request, method: str, params: Params) -> None:
        number = next(self._numbers)
        frame = _wire.request(number, method, params)
        # Enter it before looking for a failure, so that one in another thread cannot miss it.
        self._pending[number] = request
        if self._failure:
            self._fail(self._failure)
        else:
            request.sent = True
            self._transmit(frame)

    async def _settle(self, messages: Sequence[Message]) -> None:
        """Sends them all at once, and waits until each is answered, whatever the answer."""
        requests = [Request() for _ in messages]
        for request, (method, params) in zip(requests, messages, strict=True):
            self._submit(request, method, params)
        for request in requests:
            await self._wait(request)

    def _fail(self, error: CorralError) -> None:
        self._failure = self._failure or error
        for number, request in self._pending.copy().items():
            request.finish(None, self._failure)
            self._pending.pop(number, None)
        for incoming in self._incoming.copy().values():
            incoming.withdraw()

    def _route(self, message: list[Any]) -> None:
        match message:
            case [_wire.RESPONSE, None, error, _]:
                self._fail(_wire.error_from(error))
            case [_wire.RESPONSE, number, error, result]:
                if request := self._pending.get(number):
                    request.finish(result, _wire.error_from(error) if error else None)
                    self._pending.pop(number, None)
            case [_wire.NOTIFICATION, "event", [fields]]:
                self._take_event(fields)
            case [_wire.REQUEST, number, method, [params]]:
                incoming = IncomingRequest()
                if handler := self._handler(method, params, incoming):
                    self._incoming[number] = incoming
                    self.spawn(partial(self._answer, number, incoming, handler, params))
                else:
                    self._transmit(_wire.unhandled(number, method))

    def _lineage(self, session: str | None) -> Iterator[str | None]:
        while session is not None:
            yield session
            session = self._parents.get(session)
        yield None

    def _handler(self, method: str, params: Params, incoming: IncomingRequest) -> Handler | None:
        delegate = self._delegates.get(params.get("session", ""))
        handler = delegate.handler(method, params, incoming.cancelled) if delegate else None
        if handler:
            return handler
        for session in self._lineage(params.get("session")):
            if handler := self._handlers.get(session, {}).get(method):
                return handler
        return None

    def _take_event(self, fields: Params) -> None:
        if fields["type"] == "request.cancel":
            if incoming := self._incoming.get(fields["request"]):
                incoming.withdraw()
        elif "agent" in fields:
            delegate = self._delegates.get(fields["session"])
            if delegate:
                delegate.take_agent_event(fields)
        if self._listeners:
            self._announce(Event.from_wire(fields))

    def _announce(self, event: Event) -> None:
        for session in self._lineage(event.session):
            if listener := self._listeners.get(session):
                try:
                    listener(event)
                except Exception:
                    # Raising would fail whichever call happens to be reading.
                    log().exception("on_event failed")

    async def _answer(
        self, number: int, incoming: IncomingRequest, handler: Handler, params: Params
    ) -> None:
        try:
            with self.cancellable() as incoming.stop:
                if not incoming.cancelled.is_set():
                    frame = await self._response(number, handler, params)
                    # What a thread returns on being told to stop is not the call's result.
                    if not incoming.cancelled.is_set():
                        self._transmit(frame)
        finally:
            self._incoming.pop(number, None)

    async def _response(self, number: int, handler: Handler, params: Params) -> bytes:
        try:
            return _wire.response(number, await handler(params))
        except CorralError as error:
            return _wire.refusal(number, error)
        except Exception as error:
            log().exception("a request handler failed")
            return _wire.refusal(number, CorralError("handler_failed", repr(error)))


def log_warnings(answer: dict[str, Any]) -> None:
    for warning in answer.get("warnings", ()):
        log().warning("corral: %s", warning)


def log() -> "logging.Logger":
    import logging  # It is slow to import, and most programs never get here.

    return logging.getLogger("corral")
