"""A call on its way: its step, its cancel scope, and its place at the gate."""

import time
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager
from typing import Any, Protocol

import trio

from corral_daemon.orchestrator.approvals import HookDecision
from corral_daemon.orchestrator.jobs import Job
from corral_daemon.policy.approval import SessionPolicy
from corral_daemon.tools.plan import Step
from corral_daemon.tools.spec import Call, Outcome, Source, Tool


class Gate:
    """A fair read/write lock: tools that are safe in parallel share it, and the others run alone.

    It is first come, first served, so a waiting exclusive call holds back later shared ones.

    trio runs tasks that wake together in any order, which would swap two writes to one stdin.
    So one call is woken at a time, and it wakes the next.
    """

    def __init__(self) -> None:
        self._holders = 0
        self._exclusive = False
        self._waking = False
        self._queue: OrderedDict[trio.lowlevel.Task, bool] = OrderedDict()

    def try_enter(self, exclusive: bool) -> bool:
        return not self._queue and not self._waking and self._admit(exclusive)

    async def wait(self, exclusive: bool) -> None:
        """For when `try_enter` has failed. If this is cancelled, the gate is not held."""
        task = trio.lowlevel.current_task()
        self._queue[task] = exclusive

        def abort(_: object) -> trio.lowlevel.Abort:
            del self._queue[task]
            self._wake()
            return trio.lowlevel.Abort.SUCCEEDED

        await trio.lowlevel.wait_task_rescheduled(abort)
        self._waking = False
        self._wake()

    def leave(self) -> None:
        self._holders -= 1
        if self._queue:
            self._wake()

    def _admit(self, exclusive: bool) -> bool:
        if self._holders and (exclusive or self._exclusive):
            return False
        self._holders += 1
        self._exclusive = exclusive
        return True

    def _wake(self) -> None:
        if self._queue and not self._waking and self._admit(next(iter(self._queue.values()))):
            self._waking = True
            trio.lowlevel.reschedule(self._queue.popitem(last=False)[0])


class HookRunner(Protocol):
    async def around(self, invocation: "Invocation", tool: Tool) -> Outcome: ...

    async def permission(
        self, invocation: "Invocation", question: dict[str, Any]
    ) -> HookDecision | None: ...


class _Borrowed:
    """Ends a cancellation at the end of a block, as its scope would if that ended there too."""

    def __init__(self, scope: trio.CancelScope) -> None:
        self._scope = scope

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if error is None or not self._scope.cancel_called:
            return False
        if not isinstance(error, BaseExceptionGroup):
            return isinstance(error, trio.Cancelled)
        _, others = error.split(trio.Cancelled)
        if others:
            raise others
        return True


class Invocation:
    def __init__(
        self,
        call: Call,
        step: Step,
        source: Source,
        *,
        turn: int = 0,
        stream: bool = False,
        entered: trio.CancelScope | None = None,
    ) -> None:
        """`entered` is a scope that the task is in already, and leaves before it next waits."""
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
        self.unparsed = False  # They are slow to parse, so that is left to a thread.
        self.job: Job | None = None  # What a teardown must end.
        self.unchecked: Outcome | None = None  # What it did, while PostToolUse hooks look at that.
        self.notes: list[str] = []  # Context that hooks add for the model.
        self.began = time.monotonic()
        self._scope = entered or trio.CancelScope()
        # A block that `cancel` ends, with no exception.
        self.cancellable: AbstractContextManager[object] = (
            _Borrowed(entered) if entered else self._scope
        )
        self.is_cancelled = False
        self._is_done = False
        self._done: trio.Event | None = None  # Made for the first that waits.
        self._held: list[Gate] = []
        self._exclusive = False

    def cancel(self) -> None:
        self.is_cancelled = True
        if not self._is_done:
            self._scope.cancel()

    def mark_done(self) -> None:
        self._is_done = True
        if self._done is not None:
            self._done.set()

    async def wait_until_done(self) -> None:
        if self._is_done:
            return
        if self._done is None:
            self._done = trio.Event()
        await self._done.wait()

    @property
    def policy(self) -> SessionPolicy:
        return self.step.context.policy

    async def consult_hooks(self, question: dict[str, Any]) -> HookDecision | None:
        return await self.hooks.permission(self, question) if self.hooks else None

    async def enter_gate(self, gate: Gate, *, exclusive: bool) -> None:
        if not gate.try_enter(exclusive):
            await gate.wait(exclusive)
        self._held.append(gate)
        self._exclusive = exclusive
        if self.is_cancelled:  # As it was let in, or before it ever had to wait.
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
