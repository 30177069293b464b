"""The daemon's sessions, and which connection holds each."""

from collections.abc import Callable, Iterator
from typing import Any

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.server.connection import Connection
from corral_daemon.server.session import Session
from corral_daemon.server.shared import Shared


class Sessions:
    def __init__(self, shared: Shared, on_change: Callable[[], None]) -> None:
        self.shared = shared
        self.stopping = False
        self._on_change = on_change
        self._all: set[Session] = set()  # With those still opening, or already closing.
        self._open: dict[str, Session] = {}
        self._lingering: dict[Session, trio.CancelScope] = {}

    def __iter__(self) -> Iterator[Session]:
        return iter(list(self._open.values()))

    def __len__(self) -> int:
        return len(self._all)

    def find(self, id: str) -> Session:
        if id not in self._open:
            raise Refusal("unknown_session", f"there is no session {id!r:.100}")
        return self._open[id]

    def held_by(self, connection: Connection, id: str) -> Session:
        session = self.find(id)
        if session.link.connection is not connection:
            problem = (
                "has another connection" if session.link.connection else "must be resumed first"
            )
            raise Refusal("session_busy", f"session {id} {problem}")
        return session

    async def open(self, connection: Connection, settings: dict[str, Any]) -> Session:
        if self.stopping:
            raise Refusal("stopping", "the daemon is shutting down")
        if len(self._all) >= limits.SESSIONS:
            raise Refusal("limit", f"the daemon has {limits.SESSIONS} sessions")
        session = Session(self.shared, connection)
        self._all.add(session)
        try:
            await session.configure(settings)
            if session.closing or not connection.open:
                raise Refusal("stopping", "the session was closed as it opened")
        except BaseException:
            await self.close(session)
            raise
        self._open[session.id] = session
        return session

    def resume(self, connection: Connection, id: str) -> Session:
        session = self.find(id)
        holder = session.link.connection
        if holder and holder is not connection and holder.check_open():
            raise Refusal("session_busy", f"session {id} has another connection")
        if timer := self._lingering.pop(session, None):
            timer.cancel()
        session.link.attach(connection)
        return session

    def disconnect(self, connection: Connection) -> None:
        for session in self:
            if session.link.connection is connection:
                session.link.connection = None
                self._lingering[session] = timer = trio.CancelScope()
                self.shared.nursery.start_soon(self._linger, session, timer)

    async def _linger(self, session: Session, timer: trio.CancelScope) -> None:
        with timer:
            await trio.sleep(session.steps.context.settings.linger)
        if not timer.cancel_called:
            await self.close(session)

    async def close(self, session: Session) -> None:
        self._open.pop(session.id, None)
        if timer := self._lingering.pop(session, None):
            timer.cancel()
        await session.aclose()
        self._all.discard(session)
        self._on_change()

    async def aclose(self) -> None:
        self.stopping = True
        async with trio.open_nursery() as nursery:
            for session in list(self._all):
                nursery.start_soon(self.close, session)
