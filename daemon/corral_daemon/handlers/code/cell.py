"""One script, from its start until the model has read its end."""

import logging
import re
from enum import StrEnum

import trio

from corral_daemon.base.errors import Refusal, shortage
from corral_daemon.base.settings import ScriptLimits
from corral_daemon.handlers.code import protocol
from corral_daemon.handlers.code.catalog import Catalog
from corral_daemon.handlers.code.hosts import Host, Hosts
from corral_daemon.handlers.code.nested import NestedCalls
from corral_daemon.handlers.code.store import Store
from corral_daemon.handlers.code.transcript import Transcript
from corral_daemon.tools.spec import Json

log = logging.getLogger(__name__)

_ERROR_LENGTH = 4000
_TOOL_CALL = re.compile(r"\btools\.(\w{1,300})\(")


class State(StrEnum):
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    TERMINATED = "terminated"


class Cell:
    def __init__(self, id: str, calls: NestedCalls, transcript: Transcript, store: Store) -> None:
        self.id = id
        self.calls = calls
        self.transcript = transcript
        self.state = State.RUNNING  # Until its host and its calls are done with.
        self.error: str | None = None
        self.refusal: Refusal | None = None  # Why it never began.
        self.abandoned = 0  # Calls that were still running when it ended.
        self._store = store
        self._ending = State.TERMINATED
        self._yielded = False
        self._changed = trio.lowlevel.ParkingLot()

    async def wait(self, seconds: float) -> None:
        """For the end, or for the script to yield."""
        with trio.move_on_after(seconds):
            while self.state is State.RUNNING and not self._yielded:
                await self._changed.park()
        self._yielded = False

    def stop(self) -> None:
        self.calls.scope.cancel()

    async def terminate(self) -> None:
        """Returns once the script and all its calls have gone."""
        self.stop()
        while self.state is State.RUNNING:
            await self._changed.park()

    async def run(self, hosts: Hosts, source: str, allowed: ScriptLimits) -> None:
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
        self, hosts: Hosts, source: str, allowed: ScriptLimits, nursery: trio.Nursery
    ) -> None:
        host, reusable = None, False
        try:
            with self.calls.scope:
                host = await hosts.start(source, self.calls.catalog, allowed)
                end = await self._serve(host, nursery)
                reusable = not end.last
                error = end.error and _explained(end.error[:_ERROR_LENGTH], allowed)
                self._end(error and error + _missing_tool(error, source, self.calls.catalog))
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
        self._ending = State.COMPLETED if error is None else State.FAILED

    async def _serve(self, host: Host, nursery: trio.Nursery) -> protocol.End:
        while True:
            match message := await host.receive():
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
