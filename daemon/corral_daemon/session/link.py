"""A session's tie to its client, which outlasts any one connection.

A connection can close at any moment, even with a result half written to its socket. The call has
run by then and must not run again, so every result is either sent whole, or sent as an event on the
session's next connection, or kept for `session.resume`. Open requests are asked again there.
"""

import reprlib
from collections import deque
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.portable import is_large, portable
from corral_daemon.tools.results import size_of


class Client(Protocol):
    """A connection, as a session sees it."""

    open: bool

    @property
    def backlog(self) -> int:
        """How many bytes it has yet to send."""

    def check_open(self) -> bool:
        """Asks the kernel, as the client may have gone with frames still to be read."""

    def notify(self, event: dict[str, Any]) -> None: ...

    def output_prefix(self, event: dict[str, Any]) -> bytes:
        """The start of that event's frame, up to its offset and data."""

    def stream(self, frame: bytes | memoryview, resume: Callable[[], None]) -> bool:
        """Sends a finished frame. False asks for a pause, until `resume` is called."""

    async def caught_up(self) -> None:
        """Waits while the client is far behind."""

    def unless_sent(self, callback: Callable[[], None]) -> None:
        """`callback` is called if the connection closes before the next frame has gone whole."""

    def awaits_one_answer(self) -> bool:
        """Whether it has one request in flight, and no client has a frame coming."""

    def ask(self, method: str, params: object, on_answer: Callable[[Any, Any], None]) -> int:
        """Sends a request, and returns its id. `on_answer` gets its error and its result."""

    def withdraw(self, id: int) -> None:
        """Drops the answer to that request, should one come."""


class Link:
    def __init__(self, session_id: str, connection: Client) -> None:
        self._session_id = session_id
        self.connection: Client | None = connection
        self._output_prefix = connection.output_prefix  # Needed with no connection too.
        self.missed: deque[dict[str, Any]] = deque(maxlen=limits.MISSED_RESULTS)
        # For each dispatch in flight: the results that wait for the rest.
        self._held: dict[object, list[dict[str, Any]]] = {}
        self.quiet = False
        # A named session has guests in place of a connection, each with the ids of its calls.
        self.name: str | None = None
        self.guests: dict[Client, set[str]] = {}
        self._guest_streams: dict[bytes, Client] = {}  # By the start of their frames.
        self.calls: Sized = ()  # Those that are running.
        self._changed = trio.lowlevel.ParkingLot()

    def attach(self, connection: Client) -> None:
        for results in self._held.values():
            while results:
                self._miss(results.pop(0))
        self.connection = connection
        self._changed.unpark_all()

    def dismiss(self, guest: Client) -> set[str]:
        """Returns the ids of its calls."""
        streams = self._guest_streams.items()
        self._guest_streams = {prefix: each for prefix, each in streams if each is not guest}
        self._changed.unpark_all()
        return self.guests.pop(guest)

    def _client_of(self, call_id: str) -> Client | None:
        for guest, calls in self.guests.items():
            if call_id in calls:
                return guest
        return self.connection

    async def request(self, call_id: str, method: str, params: dict[str, Any]) -> Any:
        try:
            params = {"session": self._session_id, "call_id": call_id, **params}
            copy = partial(portable, params, binary=True)
            params = await trio.to_thread.run_sync(copy) if is_large(params) else copy()
        except ValueError as problem:
            raise Refusal("invalid_params", f"cannot send {method}: {problem}") from None
        answers: list[tuple[Any, Any]] = []
        asked: tuple[Client, int] | None = None

        def on_answer(error: Any, result: Any) -> None:
            answers.append((error, result))
            self._changed.unpark_all()

        try:
            while not answers:
                client = self._client_of(call_id)
                if client is None and self.name:
                    raise Refusal("client_error", "the client that made the call has gone")
                if client and not (asked and asked[0] is client):
                    asked = client, client.ask(method, params, on_answer)
                await self._changed.park()
        finally:
            # An id means something only on the connection that it was sent on.
            if asked and not answers and asked[0] is self._client_of(call_id):
                asked[0].withdraw(asked[1])
                self.emit(call_id, "request.cancel", {"request": asked[1]})
        error, result = answers[0]
        if error is not None:
            reason = error.get("message") if isinstance(error, dict) else error
            reason = reason if isinstance(reason, str) else reprlib.repr(error)
            raise Refusal("client_error", f"the client answered {method} with an error: {reason}")
        return result

    def emit(self, call_id: str, type: str, fields: dict[str, Any]) -> None:
        client = self._client_of(call_id)
        if client:
            client.notify({"session": self._session_id, "call_id": call_id, "type": type, **fields})

    def is_only_call(self) -> bool:
        if self.connection is None or len(self.calls) != 1:
            return False
        return self.connection.awaits_one_answer()

    async def caught_up(self) -> None:
        if self.connection:
            await self.connection.caught_up()

    def output_prefix(self, call_id: str, process_id: int, stream: str) -> bytes:
        prefix = self._output_prefix(
            {
                "session": self._session_id,
                "call_id": call_id,
                "type": "exec.output",
                "process_id": process_id,
                "stream": stream,
            }
        )
        guest = self.name and self._client_of(call_id)
        if guest:
            self._guest_streams[prefix] = guest
        return prefix

    def stream(self, frame: bytes | memoryview, resume: Callable[[], None]) -> bool:
        for prefix, guest in self._guest_streams.items():
            if frame[: len(prefix)] == prefix:
                return guest.stream(frame, resume)
        return self.connection is None or self.connection.stream(frame, resume)

    @contextmanager
    def gathering(self, connection: Client) -> Iterator[Callable[[dict[str, Any]], None]]:
        """Takes a dispatch's results one by one, so that none is lost if `connection` closes."""
        results: list[dict[str, Any]] = []

        def take(result: dict[str, Any]) -> None:
            results.append(result)
            while results and not connection.open:
                self.redirect(results.pop(0))

        self._held[take] = results
        try:
            yield take
        finally:
            del self._held[take]
            for result in results:
                self.ensure(connection, result)

    def ensure(self, connection: Client, result: dict[str, Any]) -> None:
        """The next frame to `connection` has `result`. If that is never sent, it is not lost."""
        if connection.open:
            connection.unless_sent(partial(self.redirect, result))
        else:
            self.redirect(result)

    def redirect(self, result: dict[str, Any]) -> None:
        """For a result whose own connection has closed."""
        if self.connection and self.connection.open:
            self.ensure(self.connection, result)
            self.emit(result["call_id"], "call.result", {"result": result})
        else:
            self._miss(result)

    def _miss(self, result: dict[str, Any]) -> None:
        self.missed.append(result)
        size = sum(size_of(each["output"]) for each in self.missed)
        while size > limits.HELD_OUTPUT_BYTES:
            size -= size_of(self.missed.popleft()["output"])
