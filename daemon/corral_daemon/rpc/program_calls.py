"""Calls to process.start that have not launched yet, and may be waiting for an approval."""

import time
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import trio

from corral_daemon.audit.log import Audit
from corral_daemon.base.errors import Refusal
from corral_daemon.policy.terms import Terms


@dataclass
class ProgramCall:
    """It is not a tool call, so it has no place at the gate, and no hooks."""

    call_id: str
    terms: Terms
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    done: trio.Event = field(default_factory=trio.Event)

    def standing_aside(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def consult_hooks(self, question: dict[str, Any]) -> None:
        return None


class ProgramCalls:
    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self._calls: dict[str, ProgramCall] = {}

    def __len__(self) -> int:
        return len(self._calls)

    @contextmanager
    def track(self, call_id: str, terms: Terms) -> Iterator[ProgramCall]:
        with self._recorded(call_id):
            if call_id in self._calls:
                raise Refusal("duplicate_call", f"call {call_id!r} is already running")
            self._calls[call_id] = call = ProgramCall(call_id, terms)
            try:
                with call.scope:
                    yield call
            finally:
                del self._calls[call_id]
                call.done.set()
            if call.scope.cancelled_caught:
                raise Refusal("aborted", "aborted by user")

    @contextmanager
    def _recorded(self, call_id: str) -> Iterator[None]:
        """The call is complete once its process has started. The exit has a record of its own."""
        began, status = time.monotonic(), "aborted"
        try:
            yield
            status = "completed"
        except Exception as error:
            code = error.code if isinstance(error, Refusal) else ""
            status = code if code in ("rejected", "aborted") else "failed"
            raise
        finally:
            fields = {"status": status, "seconds": round(time.monotonic() - began, 6)}
            self._audit.add("outcome", call_id, fields)

    async def cancel(self, call_id: str) -> bool:
        """False if there is no such call."""
        if call := self._calls.get(call_id):
            call.scope.cancel()
            await call.done.wait()
        return call is not None

    async def cancel_all(self) -> None:
        for call_id in list(self._calls):
            await self.cancel(call_id)
