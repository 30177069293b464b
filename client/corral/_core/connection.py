"""Matches answers to requests, and routes the daemon's events and requests."""

import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, ClassVar, Protocol

from .. import _wire
from ..errors import CorralError
from ..results import Event

Params = dict[str, Any]
Message = tuple[str, Params]
Listener = Callable[[Event], object]
Handler = Callable[[Params], Awaitable[object]]


class Delegate(Protocol):
    """Serves one session, ahead of its handlers. It is called by the reader, and must not wait."""

    def handler(
        self, method: str, request: Params, cancelled: threading.Event
    ) -> Handler | None: ...

    def notice(self, event: Params) -> None:
        """Gets the events about agents."""


class Asked:
    """A request of the daemon's that is not answered yet."""

    def __init__(self) -> None:
        self.cancelled = threading.Event()
        self.stop: Callable[[], object] | None = None

    def withdraw(self) -> None:
        self.cancelled.set()
        if stop := self.stop:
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
            raise CorralError(self.error.code, self.error.message)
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
        self._asked: dict[int, Asked] = {}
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
    def _stay_attentive(self) -> None:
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
    ) -> Any:
        """Makes a request.

        If the caller is interrupted, `stop` is sent to end the work early, and then what `undo`
        makes of the result, which nobody will now receive. The interruption goes on after both.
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

    def listen(self, session: str | None, listener: Listener | None) -> Listener | None:
        """Sets or removes a session's listener, and returns the one that it had."""
        replaced = self._listeners.pop(session, None)
        if listener:
            self._listeners[session] = listener
            self._stay_attentive()
        return replaced

    def handle(self, session: str | None, method: str, handler: Handler) -> None:
        self._handlers.setdefault(session, {})[method] = handler
        self._stay_attentive()

    def delegate(self, session: str, delegate: Delegate | None) -> Delegate | None:
        """Sets or removes a session's delegate, and returns the one that it had."""
        replaced = self._delegates.get(session)
        if delegate:
            self._delegates[session] = delegate
            self._stay_attentive()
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
        for asked in self._asked.copy().values():
            asked.withdraw()

    def _route(self, message: list[Any]) -> None:
        match message:
            case [_wire.RESPONSE, None, error, _]:
                self._fail(_wire.error_from(error))
            case [_wire.RESPONSE, number, error, result]:
                if request := self._pending.get(number):
                    request.finish(result, error and _wire.error_from(error))
                    self._pending.pop(number, None)
            case [_wire.NOTIFICATION, "event", [fields]]:
                self._take_event(fields)
            case [_wire.REQUEST, number, method, [params]]:
                asked = Asked()
                if handler := self._handler(method, params, asked):
                    self._asked[number] = asked
                    self.spawn(partial(self._answer, number, asked, handler, params))
                else:
                    self._transmit(_wire.unhandled(number, method))

    def _lineage(self, session: str | None) -> Iterator[str | None]:
        while session is not None:
            yield session
            session = self._parents.get(session)
        yield None

    def _handler(self, method: str, params: Params, asked: Asked) -> Handler | None:
        delegate = self._delegates.get(params.get("session", ""))
        if delegate and (handler := delegate.handler(method, params, asked.cancelled)):
            return handler
        for session in self._lineage(params.get("session")):
            if handler := self._handlers.get(session, {}).get(method):
                return handler
        return None

    def _take_event(self, fields: Params) -> None:
        if fields["type"] == "request.cancel" and (asked := self._asked.get(fields["request"])):
            asked.withdraw()
        elif "agent" in fields and (delegate := self._delegates.get(fields["session"])):
            delegate.notice(fields)
        if self._listeners:
            self._announce(Event.from_wire(fields))

    def _announce(self, event: Event) -> None:
        for session in self._lineage(event.session):
            if listener := self._listeners.get(session):
                try:
                    listener(event)
                except Exception:
                    # Raising would fail whichever call happens to be reading.
                    _log_exception("on_event failed")

    async def _answer(self, number: int, asked: Asked, handler: Handler, params: Params) -> None:
        try:
            with self.cancellable() as asked.stop:
                if not asked.cancelled.is_set():
                    frame = await self._response(number, handler, params)
                    # What a thread returns on being told to stop is not the call's result.
                    if not asked.cancelled.is_set():
                        self._transmit(frame)
        finally:
            self._asked.pop(number, None)

    async def _response(self, number: int, handler: Handler, params: Params) -> bytes:
        try:
            return _wire.response(number, await handler(params))
        except CorralError as error:
            return _wire.refusal(number, error)
        except Exception as error:
            _log_exception("a request handler failed")
            return _wire.refusal(number, CorralError("handler_failed", repr(error)))


def _log_exception(message: str) -> None:
    import logging

    logging.getLogger("corral").exception(message)
