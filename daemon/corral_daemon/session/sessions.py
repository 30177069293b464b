"""The daemon's sessions: which connection holds each, and which is whose child.

A spawned agent is a session of its own, and must never have a right that its parent lacks. Copying
the settings once is not enough, as the parent can give up rights later. So each update is passed
down the tree, and ends the calls and processes that relied on what was lost.
"""

import logging
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.handlers.collaboration.agent import Agent, State
from corral_daemon.handlers.collaboration.family import Spawn
from corral_daemon.session import inheritance
from corral_daemon.session.link import Client
from corral_daemon.session.session import Session
from corral_daemon.session.shared import Shared
from corral_daemon.tools.context import Context
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.spec import Json

log = logging.getLogger(__name__)

STOPPING = "the daemon is shutting down, and takes no new work"


class Sessions:
    def __init__(self, shared: Shared, on_change: Callable[[], None]) -> None:
        self.shared = shared
        self.stopping = False
        self._on_change = on_change
        self._all: dict[str, Session] = {}  # With those still opening, or already closing.
        self._open: dict[str, Session] = {}
        self._closing: set[Session] = set()
        self._lingering: dict[Session, trio.CancelScope] = {}

    def __iter__(self) -> Iterator[Session]:
        return iter(list(self._open.values()))

    def __len__(self) -> int:
        return len(self._all)

    def find(self, id: str) -> Session:
        if id not in self._open:
            raise Refusal("unknown_session", f"there is no session {id!r:.100}")
        return self._open[id]

    def owner_of(self, process_id: int) -> Session:
        id = self.shared.process_owners.get(process_id)
        if id is None:
            raise Refusal("unknown_process", f"Unknown process id {process_id}")
        return self.find(id)

    def held_by(self, connection: Client, id: str) -> Session:
        session = self.find(id)
        if session.link.connection is not connection and connection not in session.link.guests:
            problem = (
                "has another connection" if session.link.connection else "must be resumed first"
            )
            raise Refusal("session_busy", f"session {id} {problem}")
        return session

    def _children_of(self, session: Session) -> list[Session]:
        return [self._all[child.id] for child in session.agent.children.values()]

    def _family(self, session: Session) -> list[Session]:
        return [self._all[agent.id] for agent in session.agent.family()]

    async def open(self, connection: Client, settings: dict[str, Any]) -> Session:
        async with self._opening(connection) as session:
            await session.configure(settings)
            if not connection.open:
                raise Refusal("stopping", "the session was closed as it opened")
        return session

    @asynccontextmanager
    async def _opening(
        self, connection: Client, parent: Session | None = None
    ) -> AsyncIterator[Session]:
        """A new session, for the block to configure. It is closed if the block fails."""
        if self.stopping:
            raise Refusal("stopping", STOPPING)
        if len(self._all) >= limits.SESSIONS:
            raise Refusal("limit", f"the daemon has {limits.SESSIONS} sessions")
        session = Session(self.shared, connection, self._spawn, parent)
        self._all[session.id] = session
        try:
            yield session
            if session.closing or session in self._closing:
                raise Refusal("stopping", "the session was closed as it opened")
        except BaseException:
            await self.close(session)
            raise
        self._open[session.id] = session

    def resume(self, connection: Client, id: str) -> Session:
        session = self.find(id)
        if session.link.connection is connection:
            return session
        if session.agent.parent:
            root = session.agent.root.id
            raise Refusal("session_busy", f"session {id} is a child, and is resumed with {root}")
        if session.link.name:
            raise Refusal("session_busy", f"session {id} has a name, and is joined by that")
        if session.link.connection and session.link.connection.check_open():
            raise Refusal("session_busy", f"session {id} has another connection")
        self.stop_lingering(session)
        family = self._family(session)
        for member in family:
            member.link.attach(connection)
        for member in family:
            if member.agent.hosted:
                member.agent.announce("agent.resume")
            if member.agent.state is State.STOPPING:  # The host that would end its turn is gone.
                member.agent.finish()
        return session

    def disconnect(self, connection: Client) -> None:
        for session in self:
            if session.link.connection is connection and not session.agent.parent:
                for member in self._family(session):
                    member.link.connection = None
                self.linger(session)

    def linger(self, session: Session) -> None:
        self._lingering[session] = timer = trio.CancelScope()
        self.shared.nursery.start_soon(self._close_later, session, timer)

    def stop_lingering(self, session: Session) -> None:
        if session in self._lingering:
            self._lingering.pop(session).cancel()

    async def _close_later(self, session: Session, timer: trio.CancelScope) -> None:
        with timer:
            await trio.sleep(session.steps.context.settings.linger)
        if not timer.cancel_called:
            await self.close(session)

    async def close(self, session: Session) -> None:
        """Its descendants end with it."""
        if session.id not in self._all:
            return
        family = self._family(session)
        for member in reversed(family):
            self._open.pop(member.id, None)
            member.agent.leave()
        self.stop_lingering(session)
        self._closing.update(family)
        with trio.CancelScope(shield=True):
            async with trio.open_nursery() as nursery:
                # Not just `family`: one that began to close earlier has left it already.
                for other in self._closing:
                    if other.agent.is_under(session.agent):
                        nursery.start_soon(other.aclose)
        for member in family:
            self._all.pop(member.id, None)
            self._closing.discard(member)
        self._on_change()

    async def aclose(self) -> None:
        self.stopping = True
        async with trio.open_nursery() as nursery:
            for session in list(self._all.values()):
                nursery.start_soon(self.close, session)

    # Child agents

    async def _spawn(self, agent: Agent, invocation: Invocation) -> Agent:
        async with agent.settling:
            child = await self._open_child(self.find(agent.id), invocation)
        try:
            await agent.peer.request(invocation.call_id, "agent.run", child.agent.description())
        except BaseException:
            await self.close(child)
            raise
        child.agent.hosted = True
        return child.agent

    async def _open_child(self, parent: Session, invocation: Invocation) -> Session:
        asked: Spawn = invocation.arguments
        parent.agent.check_child(asked.task_name)
        context = _narrower(invocation.step.context, parent.steps.context)
        if parent.link.connection is None:
            raise Refusal("client_error", "no client is connected to run it")
        wishes = {
            "model": asked.model,
            "reasoning_effort": asked.reasoning_effort,
            "fork_turns": None if asked.fork_turns is None else str(asked.fork_turns),
        }
        async with self._opening(parent.link.connection, parent) as child:
            call_id = invocation.call_id
            parent.agent.adopt(child.agent, asked.task_name, call_id, asked.message, wishes)
            child.agent.forbids = partial(_is_revoked, child)
            child.agent.end_processes = child.jobs.kill_all
            child.agent.discard = partial(self.close, child)
            await child.adopt(inheritance.inherited(context, child.id, child.runtime))
        return child

    async def update(self, session: Session, changes: Json) -> None:
        """Returns once no descendant is left with a right that the session has given up."""
        async with session.agent.settling:
            parent = session.agent.parent
            if parent:
                outer = self.find(parent.id).steps.context
                await session.adopt(inheritance.updated(session.steps.context, changes, outer))
            else:
                await session.configure(changes)
            with trio.CancelScope(shield=True):
                await self._pass_down(session)

    async def _pass_down(self, parent: Session) -> None:
        if parent.agent.children:
            async with trio.open_nursery() as nursery:
                for child in self._children_of(parent):
                    nursery.start_soon(self._narrow, child, parent.steps.context)

    async def _narrow(self, child: Session, outer: Context) -> None:
        before = child.steps.context
        if child.closing or inheritance.is_within(before, outer):
            return
        try:
            provider = before.settings.provider
            await child.adopt(inheritance.inherited(outer, child.id, child.runtime, provider))
        except Exception as error:
            log.warning("closed %s, which cannot take its parent's settings: %s", child.id, error)
            await self.close(child)
            return
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._pass_down, child)
            nursery.start_soon(child.agent.cancel_calls, child.agent.forbids)
            if not inheritance.runs_within(before, outer):
                nursery.start_soon(child.jobs.kill_all)


def _narrower(frozen: Context, current: Context) -> Context:
    """A step may be older than the parent's settings, and a child outlasts the call."""
    if inheritance.is_within(frozen, current):
        return frozen
    if inheritance.is_within(current, frozen):
        return current
    raise Refusal("inherited", "the session's settings have changed since this step; try again")


def _is_revoked(child: Session, invocation: Invocation) -> bool:
    """Whether the call's step gives it a right that the child has lost since."""
    step, key = invocation.step, invocation.call.key
    if step.context is child.steps.context:
        return False
    lost = step.registry.get(key) and not child.steps.current.registry.get(key)
    return bool(lost) or not inheritance.runs_within(step.context, child.steps.context)
