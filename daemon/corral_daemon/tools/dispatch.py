"""Takes each call through the router, the gate and its handler, to exactly one outcome."""

import logging
import time
from collections import OrderedDict

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.peer import Peer
from corral_daemon.tools import arguments, router
from corral_daemon.tools.gate import Gate
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.plan import Step
from corral_daemon.tools.spec import Call, Json, Kind, Outcome, Status, Tool
from corral_daemon.tools.stats import Stats

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, peer: Peer, stats: Stats) -> None:
        self._peer = peer
        self._stats = stats
        self._gate = Gate()
        self.running: dict[str, Invocation] = {}
        # So that a cancel which loses the race with its call is no error.
        self._finished: OrderedDict[str, None] = OrderedDict()

    def admit(self, calls: list[Call], step: Step, *, stream: bool) -> list[Invocation]:
        """All or none. Each can be cancelled from here on, and must be passed to `run`."""
        if len(self.running) + len(calls) > limits.CALLS_IN_FLIGHT:
            raise Refusal("limit", f"a session may have {limits.CALLS_IN_FLIGHT} calls in flight")
        admitted: dict[str, Invocation] = {}
        for call in calls:
            if call.call_id in self.running or call.call_id in admitted:
                raise Refusal("duplicate_call", f"call {call.call_id!r} is already running")
            admitted[call.call_id] = Invocation(call, step, stream=stream)
        self.running.update(admitted)
        return list(admitted.values())

    async def run(self, invocation: Invocation) -> Json:
        """The call's result. One that is fatal also has `error`."""
        call = invocation.call
        name = {"name": call.key.name, "namespace": call.key.namespace}
        self._peer.emit(call.call_id, "call.start", name)
        tool = invocation.step.registry.get(call.key)
        outcome = None
        try:
            if tool is None:
                outcome = Outcome(router.unsupported(call), Status.FAILED)
            else:
                outcome = await self._attempt(invocation, tool)
        except Exception:
            log.exception("the tool %s failed", call.key)
            outcome = _fatal("internal", f"{call.key} failed inside Corral; see the daemon's log")
        finally:
            invocation.leave_gate()
            status = outcome.status if outcome else Status.ABORTED
            self._finish(invocation, tool, status)
        return router.result_of(call, outcome)

    async def run_all(self, invocations: list[Invocation]) -> list[Json]:
        results: dict[Invocation, Json] = {}

        async def run_one(invocation: Invocation) -> None:
            results[invocation] = await self.run(invocation)

        async with trio.open_nursery() as nursery:
            for invocation in invocations:
                nursery.start_soon(run_one, invocation)
                # trio starts a batch of tasks in any order, and calls must queue in theirs.
                await trio.lowlevel.cancel_shielded_checkpoint()
        return [results[invocation] for invocation in invocations]

    async def cancel(self, call_id: str) -> None:
        if invocation := self.running.get(call_id):
            invocation.scope.cancel()
            await invocation.done.wait()
        elif call_id not in self._finished:
            raise Refusal("unknown_call", f"this session has made no call {call_id!r}")

    async def cancel_all(self) -> None:
        running = list(self.running.values())
        for invocation in running:
            invocation.scope.cancel()
        for invocation in running:
            await invocation.done.wait()

    async def _attempt(self, invocation: Invocation, tool: Tool) -> Outcome:
        call = invocation.call
        if call.kind is not tool.kind:
            return _fatal("fatal", f"{call.key} is a {tool.kind} tool, called as a {call.kind} one")
        try:
            payload = arguments.decode(call.payload) if call.kind is Kind.FUNCTION else call.payload
            invocation.arguments = tool.parse(payload)
        except ValueError as error:
            return Outcome(f"failed to parse function arguments: {error}", Status.FAILED)

        with invocation.scope:
            await invocation.enter_gate(self._gate, exclusive=not tool.parallel)
            if not invocation.scope.cancel_called:
                try:
                    return await tool.run(invocation)
                except Refusal as refusal:
                    status = Status.REJECTED if refusal.code == "rejected" else Status.FAILED
                    return Outcome(f"{call.key.name} failed: {refusal.message}", status)

        if tool.teardown:
            with trio.CancelScope(shield=True):
                if outcome := await tool.teardown(invocation):
                    return outcome
        seconds = time.monotonic() - invocation.began
        return Outcome(f"aborted by user after {seconds:.1f}s", Status.ABORTED)

    def _finish(self, invocation: Invocation, tool: Tool | None, status: Status) -> None:
        call_id = invocation.call.call_id
        del self.running[call_id]
        self._finished[call_id] = None
        if len(self._finished) > limits.REMEMBERED_CALL_IDS:
            self._finished.popitem(last=False)
        self._stats.record(tool.key if tool else None, status, time.monotonic() - invocation.began)
        self._peer.emit(call_id, "call.finish", {"status": status})
        invocation.done.set()


def _fatal(code: str, message: str) -> Outcome:
    return Outcome("aborted", Status.FAILED, {"error": {"code": code, "message": message}})
