"""Child agents, whose models this client runs one turn at a time."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ..errors import CorralError
from ..functions import describe_error
from ..results import AgentMessage, Resumed
from .callbacks import Callbacks, OnAgent
from .connection import Connection, Params, log
from .session import Session

# Makes of an agent what `on_agent` is to get: the blocking SDK has a class of its own.
Wrap = Callable[["Agent"], object]


class Agent:
    """What `on_agent` gets: the same object for each of the agent's turns."""

    def __init__(
        self,
        connection: Connection,
        fields: Params,
        callbacks: Callbacks,
        on_agent: OnAgent,
        wrap: Wrap,
    ) -> None:
        self._connection = connection
        self._cancel: Callable[[], object] | None = None
        self.session = Session(connection, fields["agent"], callbacks)
        self.parent: str = fields["session"]
        self.path: str = fields["path"]
        self.task: str = fields["task"]
        self.model: str | None = fields["model"]
        self.reasoning_effort: str | None = fields["reasoning_effort"]
        self.fork_turns: str | None = fields["fork_turns"]
        self.history: list[Any] = []  # The host's own, to keep from turn to turn.
        self.interrupted = False
        self._run = partial(on_agent, wrap(self))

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
                    log().exception("the agent %s failed", self.path)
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


class Children:
    """The agents that one session has spawned."""

    def __init__(
        self, connection: Connection, callbacks: Callbacks, on_agent: OnAgent, wrap: Wrap
    ) -> None:
        self._connection = connection
        self._callbacks = callbacks
        self._on_agent = on_agent
        self._wrap = wrap
        self._agents: dict[str, Agent] = {}

    def start(self, request: Params) -> None:
        self._adopt(request).begin_turn()

    def take_event(self, event: Params) -> None:
        child = self._agents.get(event["agent"])
        match event["type"]:
            case "agent.resume":
                resumed = self._adopt(event)
                if event["state"] == "running":
                    resumed.begin_turn(resumed=True)
            case "agent.followup" if child:
                child.task = event["task"]
                child.begin_turn()
            case "agent.interrupt" if child:
                child.interrupt()
            case "agent.close" if child:
                del self._agents[child.session.id]
                child.interrupt()
                self._connection.forget(child.session.id)

    def _adopt(self, fields: Params) -> Agent:
        connection, session = self._connection, fields["agent"]
        callbacks = self._callbacks.for_child(fields["call_id"])
        callbacks.agents = Children(connection, callbacks, self._on_agent, self._wrap)
        connection.adopt(session, fields["session"])
        connection.delegate(session, callbacks)
        self._agents[session] = Agent(connection, fields, callbacks, self._on_agent, self._wrap)
        return self._agents[session]
