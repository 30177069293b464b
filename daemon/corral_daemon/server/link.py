"""A session's tie to its client, which outlasts any one connection."""

from collections import deque
from collections.abc import Callable
from typing import Any

from corral_daemon.base import limits
from corral_daemon.server import wire
from corral_daemon.server.connection import Connection


class Link:
    def __init__(self, session_id: str, connection: Connection) -> None:
        self._session_id = session_id
        self.connection: Connection | None = connection
        self.missed: deque[dict[str, Any]] = deque(maxlen=limits.MISSED_RESULTS)

    def emit(self, call_id: str, type: str, fields: dict[str, Any]) -> None:
        if self.connection:
            event = {"session": self._session_id, "call_id": call_id, "type": type, **fields}
            self.connection.outbox.put(wire.event(event))

    def output_prefix(self, call_id: str, process_id: int, stream: str) -> bytes:
        return wire.output_prefix(
            {
                "session": self._session_id,
                "call_id": call_id,
                "type": "exec.output",
                "process_id": process_id,
                "stream": stream,
            }
        )

    def stream(self, frame: bytes | memoryview, resume: Callable[[], None]) -> bool:
        if self.connection is None:
            return True
        self.connection.outbox.put(frame)
        return self.connection.outbox.has_room(limits.STREAM_BACKLOG, resume)

    def redirect(self, result: dict[str, Any]) -> None:
        """For a result whose own connection has closed."""
        if self.connection and self.connection.open:
            self.emit(result["call_id"], "call.result", {"result": result})
        else:
            self.missed.append(result)
