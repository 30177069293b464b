"""A call on its way: with its step, its source, its cancel scope and its place at the gate."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Protocol

import trio

from corral_daemon.orchestrator.approvals import HookDecision
from corral_daemon.orchestrator.jobs import Job
from corral_daemon.policy.session import SessionPolicy
from corral_daemon.tools.gate import Gate
from corral_daemon.tools.plan import Step
from corral_daemon.tools.spec import Call, Outcome, Source, Tool


class HookRunner(Protocol):
    async def around(self, invocation: "Invocation", tool: Tool) -> Outcome: ...

    async def permission(
        self, invocation: "Invocation", question: dict[str, Any]
    ) -> HookDecision | None: ...


class Invocation:
    def __init__(
        self,
        call: Call,
        step: Step,
        source: Source,
        *,
        turn: int = 0,
        stream: bool = False,
    ) -> None:
        self.call = call
        self.call_id = call.call_id
        self.step = step
        self.source = source
        self.stream = stream
        self.turn = turn  # The id of its step, or 0 for the session's current settings.
        self.tool: Tool | None = None
        self.hooks: HookRunner | None = None  # Set if the step has any.
        self.input: Any = None  # The decoded payload, after any rewrite.
        self.arguments: Any = None  # The same, as the tool parsed it.
        self.job: Job | None = None  # What a teardown must end.
        self.unchecked: Outcome | None = None  # What it did, while PostToolUse hooks look at that.
        self.notes: list[str] = []  # Context that hooks add for the model.
        self.began = time.monotonic()
        self.scope = trio.CancelScope()
        self.done = trio.Event()
        self._held: list[Gate] = []
        self._exclusive = False

    @property
    def policy(self) -> SessionPolicy:
        return self.step.context.policy

    @property
    def terms(self) -> SessionPolicy:
        return self.policy

    async def consult_hooks(self, question: dict[str, Any]) -> HookDecision | None:
        return await self.hooks.permission(self, question) if self.hooks else None

    async def enter_gate(self, gate: Gate, *, exclusive: bool) -> None:
        await gate.enter(exclusive)
        self._held.append(gate)
        self._exclusive = exclusive
        if self.scope.cancel_called:  # As it was let in, or before it ever had to wait.
            await trio.lowlevel.checkpoint_if_cancelled()

    async def run_alone(self) -> None:
        """For a call that a hook has rewritten into one that cannot share the session's gate."""
        if self._held and not self._exclusive:
            gate = self._held.pop()
            gate.leave()  # Two that each kept their share would wait for one another.
            await self.enter_gate(gate, exclusive=True)

    async def run_as(self, tool: Tool, input: Any, arguments: Any) -> Outcome:
        """For a call that turns out to be one to `tool`, whose hooks must see it too."""
        own = self.tool, self.input, self.arguments
        self.tool, self.input, self.arguments = tool, input, arguments
        try:
            return await (self.hooks.around(self, tool) if self.hooks else tool.run(self))
        finally:
            self.tool, self.input, self.arguments = own

    def leave_gate(self) -> None:
        """A tool calls this early when all that it has left to do is wait."""
        while self._held:
            self._held.pop().leave()

    @asynccontextmanager
    async def standing_aside(self) -> AsyncIterator[None]:
        """Let the session's other calls by, while this one waits for a person.

        The later calls of its own response keep their place behind it.
        """
        if not self._held:
            yield
            return
        gate = self._held.pop()
        gate.leave()
        yield
        await self.enter_gate(gate, exclusive=self._exclusive)
