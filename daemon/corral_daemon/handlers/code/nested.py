"""The tool calls of one script, which go the way of any other call."""

import itertools

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.peer import Peer
from corral_daemon.handlers.code import protocol, values
from corral_daemon.handlers.code.catalog import Catalog
from corral_daemon.handlers.code.hosts import Host
from corral_daemon.tools.dispatch import Dispatcher
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.spec import Call, Json, Source, Status, Tool


class NestedCalls:
    def __init__(
        self, parent: Invocation, cell_id: str, catalog: Catalog, dispatcher: Dispatcher, peer: Peer
    ) -> None:
        self.catalog = catalog
        self.aborted = False  # Whether the user has answered a call's request with `abort`.
        self.scope = trio.CancelScope()  # Around the script, which that ends.
        self._parent = parent
        self._ids = (f"{parent.call_id}/{cell_id}.{number}" for number in itertools.count(1))
        self._dispatcher = dispatcher
        self._peer = peer
        self._running: set[Invocation] = set()
        # Counted until the result is in the pipe, so a host that does not read gains nothing.
        self._unanswered = self._input_size = 0
        self._cancelled = False
        self._notes: dict[str, None] = {}
        self._notes_dropped = 0

    async def start(self, request: protocol.Call, host: Host, nursery: trio.Nursery) -> None:
        """The nursery must not be cancelled: only `cancel` lets a tool tear its work down."""
        await self._peer.caught_up()
        tool = self.catalog.tools.get(request.name)
        if tool is None or self._unanswered >= limits.SCRIPT_CALLS:
            raise protocol.HostError("the script's process made a call that it may not make")
        try:
            invocation = self._admit(tool, request.input)
        except Refusal as refusal:
            error = f"{request.name} failed: {refusal.message}"
            await _answer(host, request, {"error": error})
            return
        self._running.add(invocation)
        self._unanswered += 1
        self._input_size += len(request.input)
        nursery.start_soon(self._run, invocation, tool, request, host)
        # trio starts a batch of tasks in any order, and calls must reach the gate in theirs.
        await trio.lowlevel.checkpoint()

    def cancel(self) -> int:
        """How many were running. None is answered from now on."""
        self._cancelled = True
        for invocation in self._running:
            invocation.scope.cancel()
        return len(self._running)

    def take_notes(self) -> list[str]:
        """What hooks have added for the model. One that repeats is given once."""
        notes, dropped = list(self._notes), self._notes_dropped
        self._notes, self._notes_dropped = {}, 0
        return [*notes, f"({dropped} more notes from hooks were left out.)"] if dropped else notes

    def _admit(self, tool: Tool, json: str) -> Invocation:
        if self._input_size + len(json) > limits.SCRIPT_FRAME_BYTES:
            most = f"{limits.SCRIPT_FRAME_BYTES >> 20} MiB"
            raise Refusal("limit", f"the calls in flight may have {most} of arguments together")
        parent, payload = self._parent, values.payload_of(tool, json)
        call = Call(next(self._ids), tool.key, tool.kind, payload)
        invocation = Invocation(
            call, parent.step, Source.SCRIPT, turn=parent.turn, stream=parent.stream
        )
        self._dispatcher.admit(invocation)
        return invocation

    async def _run(
        self, invocation: Invocation, tool: Tool, request: protocol.Call, host: Host
    ) -> None:
        outcome = await self._dispatcher.outcome(invocation)
        self._running.remove(invocation)
        for note in invocation.notes:
            if note in self._notes or len(self._notes) < limits.SCRIPT_NOTES:
                self._notes[note] = None
            else:
                self._notes_dropped += 1
        if outcome.status is Status.ABORTED and not invocation.scope.cancel_called:
            self.aborted = True
            self.cancel()
            self.scope.cancel()
        if not self._cancelled:
            await _answer(host, request, values.reply_of(tool, outcome))
        self._unanswered -= 1
        self._input_size -= len(request.input)


async def _answer(host: Host, request: protocol.Call, reply: Json) -> None:
    await host.send(protocol.encode("result", {"id": request.id, **reply}))
