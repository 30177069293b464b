"""Sessions that last under a name, for clients that come and go.

An ordinary session has one connection. But each `corral run --session` is a process of its own, and
several can be in one pipeline. So they are the session's guests: each hears only of its own calls,
and one that reads slowly holds up no other.
"""

from typing import Any

import trio

from corral_daemon.base.errors import Refusal
from corral_daemon.session.link import Client
from corral_daemon.session.session import Session
from corral_daemon.session.sessions import Sessions


class NamedSessions:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._opening = trio.Lock()  # Or two first runs would each open one.

    async def join(
        self, connection: Client, name: str, settings: dict[str, Any] | None
    ) -> tuple[Session, bool]:
        """With `settings`, it is opened if there is none. The flag says whether it was."""
        session, is_new = self._find(name), False
        if session is None and settings is not None:
            async with self._opening:
                session = self._find(name)
                if session is None:
                    session, is_new = await self._sessions.open(connection, settings), True
                    session.link.name, session.link.connection = name, None
        if session is None:
            raise Refusal("unknown_session", f"there is no session named {name!r}")
        session.link.guests.setdefault(connection, set())
        self._sessions.stop_lingering(session)
        return session, is_new

    def disconnect(self, connection: Client) -> None:
        """Its commands end with it. What they have left in the background goes on."""
        for session in self._sessions:
            if connection in session.link.guests:
                calls = session.link.dismiss(connection)
                for job in session.jobs:
                    if job.plan.call_id in calls and job.state == "running":
                        session.jobs.kill_soon(job)
                for call_id in calls & session.dispatcher.running.keys():
                    session.dispatcher.running[call_id].cancel()
                if not session.link.guests:
                    self._sessions.linger(session)

    def _find(self, name: str) -> Session | None:
        return next((each for each in self._sessions if each.link.name == name), None)
