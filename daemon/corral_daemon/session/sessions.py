"""The daemon's sessions, and which connection holds each."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from typing import Any

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.handlers.collaboration.agent import State
from corral_daemon.rpc.shared import Shared
from corral_daemon.session.children import Children
from corral_daemon.session.link import Client
from corral_daemon.session.session import Session

STOPPING = "the daemon is shutting down, and takes no new work"


class Sessions:
    def __init__(self, shared: Shared, on_change: Callable[[], None]) -> None:
        self.shared = shared
        self.stopping = False
        self.children = Children(self)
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
        if (id := self.shared.process_owners.get(process_id)) is None:
            raise Refusal("unknown_process", f"Unknown process id {process_id}")
        return self.find(id)

    def held_by(self, connection: Client, id: str) -> Session:
        session = self.find(id)
        if session.link.connection is not connection:
            problem = (
                "has another connection" if session.link.connection else "must be resumed first"
            )
            raise Refusal("session_busy", f"session {id} {problem}")
        return session

    def children_of(self, session: Session) -> list[Session]:
        return [self._all[child.id] for child in session.agent.children.values()]

    def _family(self, session: Session) -> list[Session]:
        return [self._all[agent.id] for agent in session.agent.family()]

    async def open(self, connection: Client, settings: dict[str, Any]) -> Session:
        async with self.opening(connection) as session:
            await session.configure(settings)
            if not connection.open:
                raise Refusal("stopping", "the session was closed as it opened")
        return session

    @asynccontextmanager
    async def opening(self, connection: Client) -> AsyncIterator[Session]:
        """A new session, for the block to configure. It is closed if the block fails."""
        if self.stopping:
            raise Refusal("stopping", STOPPING)
        if len(self._all) >= limits.SESSIONS:
            raise Refusal("limit", f"the daemon has {limits.SESSIONS} sessions")
        session = Session(self.shared, connection, self.children.spawn)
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
        if session.link.connection and session.link.connection.check_open():
            raise Refusal("session_busy", f"session {id} has another connection")
        if timer := self._lingering.pop(session, None):
            timer.cancel()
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
                self._lingering[session] = timer = trio.CancelScope()
                self.shared.nursery.start_soon(self._linger, session, timer)

    async def _linger(self, session: Session, timer: trio.CancelScope) -> None:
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
        if timer := self._lingering.pop(session, None):
            timer.cancel()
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
