"""A child agent, whose model this client runs one turn at a time."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ..errors import CorralError
from ..functions import describe_error
from ..results import AgentMessage, Resumed
from .connection import Connection, Params
from .duties import Duties, OnAgent
from .session import Session

log = logging.getLogger("corral")


class Agent:
    """What `on_agent` gets: the same object for each of the agent's turns."""

    def __init__(
        self, connection: Connection, fields: Params, duties: Duties, on_agent: OnAgent
    ) -> None:
        self._connection = connection
        self._cancel: Callable[[], object] | None = None
        self.session = Session(connection, fields["agent"], duties)
        self.parent: str = fields["session"]
        self.path: str = fields["path"]
        self.task: str = fields["task"]
        self.model: str | None = fields["model"]
        self.reasoning_effort: str | None = fields["reasoning_effort"]
        self.fork_turns: str | None = fields["fork_turns"]
        self.history: list[Any] = []  # The host's own, to keep from turn to turn.
        self.interrupted = False
        self._run = partial(on_agent, duties.face(self))

    async def receive(self) -> list[AgentMessage]:
        """The messages that have come. Raises `aborted` if the turn was interrupted."""
        if self.interrupted:
            raise CorralError("aborted", f"{self.path} was interrupted")
        return await self.session.receive()

    def begin_turn(self, *, resumed: bool = False) -> None:
        self.interrupted = False
        self._connection.spawn(partial(self._turn, resumed))

    def interrupt(self) -> None:
        self.interrupted = True
        if self._cancel:
            self._cancel()

    async def _turn(self, resumed: bool) -> None:
        """The daemon begins no other turn until this one is reported, interrupted or not."""
        ending: Params = {}
        with self._connection.cancellable() as self._cancel:
            try:
                if resumed:
                    self.session.resumed = Resumed.from_wire(await self._call("session.resume"))
                if not self.interrupted:
                    ending["message"] = await self._connection.run(self._run)
            except (Exception, SystemExit) as error:
                ended = isinstance(error, CorralError) and error.code == "disconnected"
                if not (self.interrupted or ended):
                    log.exception("the agent %s failed", self.path)
                ending["error"] = describe_error(error)
            finally:
                self._cancel = None
        try:
            await self._call("agent.finish", **ending)
        except CorralError as error:
            # Either the agent is gone, or its answer is too long or is not text.
            with suppress(CorralError):
                await self._call("agent.finish", error=describe_error(error))

    async def _call(self, method: str, **fields: object) -> Any:
        return await self._connection.call(method, {"session": self.session.id, **fields})
