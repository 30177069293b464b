"""Takes each call through the router, the gate, the hooks and its handler, to one outcome.

A provider rejects a history in which a call has no result, so every call that was admitted gets
exactly one, whether it fails, is cancelled or hits a fault in Corral. A cancelled call is answered
only after its teardown, so that nothing of it still runs when the model reads `aborted`.
"""

import logging
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal, shortage
from corral_daemon.orchestrator.approvals import Aborted
from corral_daemon.tools import arguments
from corral_daemon.tools.hooks.runner import Hooks, withheld
from corral_daemon.tools.invocation import Gate, Invocation
from corral_daemon.tools.lifecycle import Lifecycle
from corral_daemon.tools.results import result_of, size_of, unsupported
from corral_daemon.tools.spec import Call, Json, Kind, Outcome, Source, Status, Tool

log = logging.getLogger(__name__)

T = TypeVar("T")

_STATUS_OF_REFUSAL = {"rejected": Status.REJECTED, "aborted": Status.ABORTED}
_ALWAYS_KEPT = 64 * limits.KIB  # More than any command's result.
_LEFT_OUT = (
    "The call ran, but its output is left out: those of one response may have "
    f"{limits.HELD_OUTPUT_BYTES >> 20} MiB together."
)


class Dispatcher:
    def __init__(
        self,
        lifecycle: Lifecycle,
        hooks: Hooks,
        replan: Callable[[Invocation], Awaitable[None]],
        fit_images: Callable[[Invocation, Outcome], Awaitable[Outcome]],
    ) -> None:
        """`replan` gets a call that names no step and no known tool: its server may be starting."""
        self._lifecycle = lifecycle
        self._hooks = hooks
        self._replan = replan
        self._fit_images = fit_images
        self._gate = Gate()
        self.running: dict[str, Invocation] = {}
        self.refusal: tuple[str, str] | None = None  # A code and a message, for every new call.
        # So that a cancel which loses the race with its call is no error.
        self._finished: OrderedDict[str, None] = OrderedDict()

    def admit(self, *invocations: Invocation) -> None:
        """All or none. Each can be cancelled from here on, and must be passed to `run`."""
        if self.refusal:
            raise Refusal(*self.refusal)
        if len(self.running) + len(invocations) > limits.CALLS_IN_FLIGHT:
            raise Refusal("limit", f"a session may have {limits.CALLS_IN_FLIGHT} calls in flight")
        admitted: dict[str, Invocation] = {}
        for invocation in invocations:
            call_id = invocation.call_id
            if call_id in self.running or call_id in admitted:
                raise Refusal("duplicate_call", f"call {call_id!r} is already running")
            admitted[call_id] = invocation
        self.running.update(admitted)

    async def run(self, invocation: Invocation) -> Json:
        """The call's result. One that is fatal also has `error`."""
        return _result(invocation, await self.outcome(invocation))

    async def outcome(self, invocation: Invocation, order: Gate | None = None) -> Outcome:
        self._lifecycle.started(invocation)
        outcome = None
        try:
            with invocation.cancellable:
                outcome = await self._attempt(invocation, order)
            outcome = outcome or await self._abort(invocation)
            if type(outcome.output) is list and invocation.source is Source.MODEL:
                with trio.CancelScope(shield=True):  # The call's own scope may last until here.
                    outcome = await self._fit_images(invocation, outcome)
        except Exception as error:
            outcome = _fault(invocation.call, error)
        finally:
            invocation.leave_gate()
            self._finish(invocation, outcome or Outcome("aborted", Status.ABORTED))
        return outcome

    async def run_for_program(self, invocation: Invocation, work: Callable[[], Awaitable[T]]) -> T:
        """Like `run`, but a program gets a value or an error, and not text for a model."""
        self._lifecycle.started(invocation)
        status = Status.ABORTED
        try:
            with invocation.cancellable:
                value = await work()
                status = Status.COMPLETED
                return value
            raise Aborted
        except Exception as error:
            status = _status_of(error)
            raise
        finally:
            self._finish(invocation, Outcome("", status))

    async def run_all(
        self, invocations: list[Invocation], finished: Callable[[Json], None] = lambda _: None
    ) -> list[Json]:
        results: dict[Invocation, Json] = {}
        order, room = Gate(), limits.HELD_OUTPUT_BYTES

        async def run_one(invocation: Invocation) -> None:
            nonlocal room
            outcome = await self.outcome(invocation, order)
            size = size_of(outcome.output)
            if size > max(room, _ALWAYS_KEPT):
                outcome, size = Outcome(_LEFT_OUT, outcome.status), 0
            room -= size
            results[invocation] = _result(invocation, outcome)
            finished(results[invocation])
            # Not cancelled, yet aborted: the user answered a request with `abort`.
            if results[invocation]["status"] is Status.ABORTED and not invocation.is_cancelled:
                for other in invocations:
                    other.cancel()

        async with trio.open_nursery() as nursery:
            for invocation in invocations:
                nursery.start_soon(run_one, invocation)
                # trio starts a batch of tasks in any order, and calls must queue in theirs.
                await trio.lowlevel.cancel_shielded_checkpoint()
        return [results[invocation] for invocation in invocations]

    async def cancel(self, call_id: str) -> None:
        invocation = self.running.get(call_id)
        if invocation:
            invocation.cancel()
            await invocation.wait_until_done()
        elif call_id not in self._finished:
            raise Refusal("unknown_call", f"this session has made no call {call_id!r}")

    async def cancel_all(self) -> None:
        running = list(self.running.values())
        for invocation in running:
            invocation.cancel()
        for invocation in running:
            await invocation.wait_until_done()

    async def _attempt(self, invocation: Invocation, order: Gate | None) -> Outcome:
        call = invocation.call
        try:
            tool = invocation.step.route(call, invocation.source)
            if tool is None and not invocation.turn:
                await self._replan(invocation)
                tool = invocation.step.route(call, invocation.source)
            if tool is None:
                return Outcome(unsupported(call), Status.FAILED)
            invocation.tool = tool
            return _read_input(invocation, tool) or await self._run_tool(invocation, tool, order)
        except Refusal as refusal:
            return Outcome(f"{call.key.name} failed: {refusal.message}", _status_of(refusal))

    async def _run_tool(self, invocation: Invocation, tool: Tool, order: Gate | None) -> Outcome:
        exclusive = not tool.parallel or bool(tool.alone and tool.alone(invocation))
        # Its place in its own response comes first, or later calls would overtake it as it waits.
        if order:
            await invocation.enter_gate(order, exclusive=exclusive)
        if tool.ready:
            await tool.ready()
        if tool.gated:
            await invocation.enter_gate(self._gate, exclusive=exclusive)
        if invocation.unparsed:  # Only now, so that it has not lost its place meanwhile.
            try:
                invocation.arguments = await trio.to_thread.run_sync(tool.parse, invocation.input)
            except ValueError as error:
                return _unparsable(error)
        if not invocation.step.context.hooks:
            return await tool.run(invocation)
        invocation.hooks = self._hooks
        return await self._hooks.around(invocation, tool)

    async def _abort(self, invocation: Invocation) -> Outcome:
        if invocation.unchecked:  # It is too late to abort, and there is nothing to tear down.
            return withheld(invocation.unchecked, "its PostToolUse hooks were cancelled")
        tool = invocation.tool
        if tool and tool.teardown:
            with trio.CancelScope(shield=True):
                outcome = await tool.teardown(invocation)
            if outcome:
                return self._hooks.aborted(invocation, tool, outcome)
        seconds = time.monotonic() - invocation.began
        return Outcome(f"aborted by user after {seconds:.1f}s", Status.ABORTED)

    def _finish(self, invocation: Invocation, outcome: Outcome) -> None:
        call_id = invocation.call_id
        del self.running[call_id]
        self._finished[call_id] = None
        if len(self._finished) > limits.REMEMBERED_CALL_IDS:
            self._finished.popitem(last=False)
        self._lifecycle.finished(invocation, outcome)
        invocation.mark_done()


def _status_of(error: Exception) -> Status:
    if not isinstance(error, Refusal):
        return Status.FAILED
    return _STATUS_OF_REFUSAL.get(error.code, Status.FAILED)


def _result(invocation: Invocation, outcome: Outcome) -> Json:
    provider = invocation.step.context.settings.provider
    return result_of(invocation.call, outcome, invocation.notes, provider)


def _read_input(invocation: Invocation, tool: Tool) -> Outcome | None:
    """An outcome means that the call cannot go on."""
    call: Call = invocation.call
    if call.problem:
        return _unparsable(call.problem)
    if call.kind is not tool.kind or (call.kind is Kind.FREEFORM and type(call.payload) is not str):
        return _fatal("fatal", f"{call.key} is a {tool.kind} tool, and got a {call.kind} payload")
    try:
        freeform = call.kind is Kind.FREEFORM
        invocation.input = call.payload if freeform else arguments.decode(call.payload)
        invocation.arguments = (tool.parse_briefly or tool.parse)(invocation.input)
    except TimeoutError:
        invocation.unparsed = True
    except ValueError as error:
        return _unparsable(error)
    return None


def _unparsable(problem: object) -> Outcome:
    return Outcome(f"failed to parse function arguments: {problem}", Status.FAILED)


def _fault(call: Call, error: Exception) -> Outcome:
    refusal = shortage(error)
    if refusal:
        return Outcome(f"{call.key.name} failed: {refusal.message}", Status.FAILED)
    log.error("the tool %s failed", call.key, exc_info=error)
    return _fatal("internal", f"{call.key} failed inside Corral; see the daemon's log")


def _fatal(code: str, message: str) -> Outcome:
    return Outcome("aborted", Status.FAILED, {"error": {"code": code, "message": message}})
