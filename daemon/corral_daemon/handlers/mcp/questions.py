"""A server's questions to the user, which go through the session's client.

A person may take minutes, and that is not the server's fault. So its timeouts stand still while a
question is open.
"""

import contextlib
import logging
import math
from collections.abc import Iterator
from typing import Any

import trio

from corral_daemon.base.errors import Refusal
from corral_daemon.base.peer import Peer
from corral_daemon.tools.arguments import SchemaParser
from corral_daemon.tools.spec import Json

log = logging.getLogger(__name__)

_OPEN_QUESTIONS = 16


class Questions:
    def __init__(self, server: str, peer: Peer | None) -> None:
        """With no `peer`, nobody can be asked."""
        self.server = server
        self.login_declined = False  # Then a retry in the background must not ask again.
        self._peer = peer
        self._timeouts: dict[trio.CancelScope, str] = {}  # Each with its call's id, if it has one.
        self._paused: dict[trio.CancelScope, float] = {}  # The seconds that each has left.
        self._open: dict[trio.CancelScope, str] = {}

    @property
    def can_ask(self) -> bool:
        return self._peer is not None

    @contextlib.contextmanager
    def timing(self, timeout: trio.CancelScope, call_id: str = "") -> Iterator[None]:
        """While the server works on something. Its questions end with the last call in flight."""
        self._timeouts[timeout] = call_id
        self._set_clocks()
        try:
            yield
        finally:
            self.stop_timing(timeout)

    def stop_timing(self, timeout: trio.CancelScope) -> None:
        self._timeouts.pop(timeout, None)
        self._paused.pop(timeout, None)
        for question, call_id in self._open.items():
            if call_id and not any(self._timeouts.values()):
                question.cancel()

    async def fill_in(self, message: str, schema: Json) -> Json:
        """An MCP `ElicitResult`, with the form's defaults for what the user left out."""
        answer = await self._ask({"mode": "form", "message": message, "schema": schema})
        if answer["action"] != "accept":
            return {"action": answer["action"]}
        try:
            parse = SchemaParser(schema)
            given = answer.get("content") or {}
            if not isinstance(given, dict):
                raise ValueError("its content is not a map")
            content = {
                name: field["default"]
                for name, field in schema.get("properties", {}).items()
                if isinstance(field, dict) and "default" in field
            } | given
            content = {name: value for name, value in content.items() if value is not None}
            return {"action": "accept", "content": parse(content)}
        except ValueError as error:
            # The error would quote what the user typed.
            raise Refusal("invalid_params", "the user's answer does not fit the form") from error

    async def visit(self, message: str, url: str) -> Json:
        if not url.lower().startswith(("https://", "http://")) or not url.isprintable():
            raise Refusal("invalid_params", "the URL to visit must be an http or https URL")
        answer = await self._ask({"mode": "url", "message": message, "url": url})
        return {"action": answer["action"]}

    async def _ask(self, fields: Json) -> Json:
        if self._peer is None or len(self._open) >= _OPEN_QUESTIONS:
            return {"action": "decline"}
        # Older versions of the protocol do not say which call a question belongs to.
        call_id = next(filter(None, reversed(self._timeouts.values())), "")
        answer: Any = None
        with trio.CancelScope() as question:
            self._open[question] = call_id
            self._set_clocks()
            try:
                fields = {"server": self.server, **fields}
                answer = await self._peer.request(call_id, "elicitation.request", fields)
            except Refusal as refusal:
                log.warning("MCP server %r got no answer: %s", self.server, refusal.message)
            finally:
                del self._open[question]
                self._set_clocks()
        is_valid = isinstance(answer, dict) and answer.get("action") in ("accept", "decline")
        return answer if is_valid else {"action": "cancel"}

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """For a wait on the user that outlasts its question."""
        mark = trio.CancelScope()
        self._open[mark] = ""
        self._set_clocks()
        try:
            yield
        finally:
            del self._open[mark]
            self._set_clocks()

    def _set_clocks(self) -> None:
        now = trio.current_time()
        for timeout in self._timeouts:
            if self._open and timeout not in self._paused:
                self._paused[timeout], timeout.deadline = timeout.deadline - now, math.inf
            elif not self._open and timeout in self._paused:
                timeout.deadline = now + self._paused.pop(timeout)
