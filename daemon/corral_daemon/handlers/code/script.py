"""One script, from its start until the model has read its end. The model knows it as a "cell".

A script runs in a host process that is not trusted, and can outlive the `exec` call that began it.
So it has a task of its own, which serves the host's messages. The tool calls that it makes go the
way of any other call, and are cancelled one by one at its end, so that each tears its work down.
"""

import itertools
import logging
import re
from enum import StrEnum

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal, shortage
from corral_daemon.base.peer import Peer
from corral_daemon.base.settings import ScriptLimits
from corral_daemon.handlers.code import protocol
from corral_daemon.handlers.code.catalog import Catalog, payload_of, reply_of
from corral_daemon.handlers.code.hosts import ScriptHost, ScriptHosts
from corral_daemon.handlers.code.transcript import Transcript
from corral_daemon.tools.dispatch import Dispatcher
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.spec import Call, Json, Source, Status, Tool

log = logging.getLogger(__name__)

_ERROR_LENGTH = 4000
_TOOL_CALL = re.compile(r"\btools\.(\w{1,300})\(")


class Store:
    """What a session's scripts keep for each other. Being in the daemon, it outlives hosts."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}  # JSON, which only a host ever parses.
        self._size = 0

    def get(self, key: str) -> str | None:
        return self._values[key].decode() if key in self._values else None

    def put(self, key: str, json: str | None) -> None:
        """None removes the key. If this fails, nothing has changed."""
        old, new = self._values.get(key), None if json is None else json.encode()
        size = self._size + _cost(key, new) - _cost(key, old)
        keys = len(self._values) + (new is not None) - (old is not None)
        if size > limits.SCRIPT_STORE_BYTES or keys > limits.SCRIPT_STORE_KEYS:
            room = f"{limits.SCRIPT_STORE_BYTES >> 20} MiB in {limits.SCRIPT_STORE_KEYS} keys"
            raise Refusal("limit", f"the store holds {room}; store(key, undefined) frees one")
        self._size = size
        if new is None:
            self._values.pop(key, None)
        else:
            self._values[key] = new


def _cost(key: str, value: bytes | None) -> int:
    return 0 if value is None else len(key.encode()) + len(value)


class NestedCalls:
    """The tool calls of one script."""

    def __init__(
        self,
        parent: Invocation,
        script_id: str,
        catalog: Catalog,
        dispatcher: Dispatcher,
        peer: Peer,
    ) -> None:
        self.catalog = catalog
        self.aborted = False  # Whether the user has answered a call's request with `abort`.
        self.scope = trio.CancelScope()  # Around the script, which that ends.
        self.notices: list[str] = []  # The model must read these, whatever the script shows it.
        self._parent = parent
        self._ids = (f"{parent.call_id}/{script_id}.{number}" for number in itertools.count(1))
        self._dispatcher = dispatcher
        self._peer = peer
        self._running: set[Invocation] = set()
        # Counted until the result is in the pipe, so a host that does not read gains nothing.
        self._unanswered = self._input_size = 0
        self._cancelled = False
        self._notes: dict[str, None] = {}
        self._notes_dropped = 0

    async def start(self, request: protocol.Call, host: ScriptHost, nursery: trio.Nursery) -> None:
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
            invocation.cancel()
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
        parent, payload = self._parent, payload_of(tool, json)
        call = Call(next(self._ids), tool.key, tool.kind, payload)
        invocation = Invocation(
            call, parent.step, Source.SCRIPT, turn=parent.turn, stream=parent.stream
        )
        self._dispatcher.admit(invocation)
        return invocation

    async def _run(
        self, invocation: Invocation, tool: Tool, request: protocol.Call, host: ScriptHost
    ) -> None:
        outcome = await self._dispatcher.outcome(invocation)
        self._running.remove(invocation)
        details = outcome.details.get("exec") or outcome.details.get("patch") or {}
        self.notices += details.get("notices", ())
        for note in invocation.notes:
            if note in self._notes or len(self._notes) < limits.SCRIPT_NOTES:
                self._notes[note] = None
            else:
                self._notes_dropped += 1
        if outcome.status is Status.ABORTED and not invocation.is_cancelled:
            self.aborted = True
            self.cancel()
            self.scope.cancel()
        if not self._cancelled:
            await _answer(host, request, reply_of(tool, outcome))
        self._unanswered -= 1
        self._input_size -= len(request.input)


async def _answer(host: ScriptHost, request: protocol.Call, reply: Json) -> None:
    await host.send(protocol.encode("result", {"id": request.id, **reply}))


class ScriptState(StrEnum):
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    TERMINATED = "terminated"


class Script:
    def __init__(self, id: str, calls: NestedCalls, transcript: Transcript, store: Store) -> None:
        self.id = id
        self.calls = calls
        self.transcript = transcript
        self.state = ScriptState.RUNNING  # Until its host and its calls are done with.
        self.error: str | None = None
        self.refusal: Refusal | None = None  # Why it never began.
        self.abandoned = 0  # Calls that were still running when it ended.
        self._store = store
        self._ending = ScriptState.TERMINATED
        self._yielded = False
        self._changed = trio.lowlevel.ParkingLot()

    async def wait(self, seconds: float) -> None:
        """For the end, or for the script to yield."""
        with trio.move_on_after(seconds):
            while self.state is ScriptState.RUNNING and not self._yielded:
                await self._changed.park()
        self._yielded = False

    def stop(self) -> None:
        self.calls.scope.cancel()

    async def terminate(self) -> None:
        """Returns once the script and all its calls have gone."""
        self.stop()
        while self.state is ScriptState.RUNNING:
            await self._changed.park()

    async def run(self, hosts: ScriptHosts, source: str, allowed: ScriptLimits) -> None:
        try:
            async with trio.open_nursery() as nursery:
                await self._run(hosts, source, allowed, nursery)
        except Exception as error:
            self.refusal = shortage(error)
            if not self.refusal:
                log.exception("a script failed")
            self._end("the script failed inside Corral; see the daemon's log")
        finally:
            self.state = self._ending
            self._changed.unpark_all()

    async def _run(
        self, hosts: ScriptHosts, source: str, allowed: ScriptLimits, nursery: trio.Nursery
    ) -> None:
        host, reusable = None, False
        try:
            with self.calls.scope:
                host = await hosts.start(source, self.calls.catalog, allowed)
                end = await self._serve(host, nursery)
                reusable = not end.last
                error = end.error
                if error:
                    error = _explained(error[:_ERROR_LENGTH], allowed)
                    error += _missing_tool(error, source, self.calls.catalog)
                self._end(error)
        except protocol.HostError as problem:
            self._end(str(problem))
        except Refusal as refusal:
            self.refusal = refusal
            self._end(refusal.message)
        finally:
            self.abandoned = self.calls.cancel()
            if host:
                await hosts.release(host, reusable=reusable)

    def _end(self, error: str | None) -> None:
        self.error = error
        self._ending = ScriptState.COMPLETED if error is None else ScriptState.FAILED

    async def _serve(self, host: ScriptHost, nursery: trio.Nursery) -> protocol.End:
        while True:
            message = await host.receive()
            match message:
                case protocol.End():
                    return message
                case protocol.Text():
                    self.transcript.add_text(message.text)
                case protocol.Call():
                    await self.calls.start(message, host, nursery)
                case protocol.Yield():
                    self._yielded = True
                    self._changed.unpark_all()
                case _:
                    await host.send(protocol.encode("answer", self._answer(message)))
                    await trio.lowlevel.checkpoint()  # A short question can have a long answer.

    def _answer(self, question: protocol.Message) -> Json:
        try:
            match question:
                case protocol.Load():
                    return {"value": self._store.get(question.key)}
                case protocol.Store():
                    self._store.put(question.key, question.json)
                case protocol.Image():
                    self.transcript.add_image(question.url, question.detail)
                case _:
                    raise protocol.HostError("the script's process sent a message out of turn")
        except Refusal as refusal:
            return {"error": refusal.message}
        return {}


def _explained(error: str, allowed: ScriptLimits) -> str:
    limit = f"A script may use {allowed.memory_mib} MiB."
    if error == "null":
        return f"null, which the engine throws when it has no memory left for an error.\n{limit}"
    return f"{error}\n{limit}" if error.startswith("InternalError: out of memory") else error


def _missing_tool(error: str, source: str, catalog: Catalog) -> str:
    """The engine does not say what it could not call."""
    if error.startswith("TypeError: not a function"):
        for call in _TOOL_CALL.finditer(source):
            if call[1] not in catalog.tools:
                return f"\nThere is no tools.{call[1]}. ALL_TOOLS lists what a script can call."
    return ""
