"""The session.* methods."""

import os
from typing import Any

from corral_daemon.base.errors import Refusal
from corral_daemon.rpc.connection import Connection, Method
from corral_daemon.rpc.params import InSession, Join, given_settings
from corral_daemon.rpc.process_methods import listing
from corral_daemon.session.named import NamedSessions
from corral_daemon.session.sessions import Sessions
from corral_daemon.tools.spec import Json, Source

# No value of these means "not set", so in an update nil does.
_CLEARABLE = ("allowed_tools", "env", "environments", "purpose", "umask")


class SessionMethods:
    def __init__(self, sessions: Sessions, named: NamedSessions) -> None:
        self._named = named
        self._sessions = sessions

    def table(self) -> dict[str, Method]:
        return {
            "session.open": Method(dict[str, Any], self._open),
            "session.join": Method(Join, self._join),
            "session.update": Method(dict[str, Any], self._update),
            "session.resume": Method(InSession, self._resume),
            "session.close": Method(InSession, self._close, outlives=True, urgent=True),
        }

    async def _open(self, connection: Connection, settings: Json) -> Json:
        settings = given_settings(settings)
        quiet = settings.pop("quiet", False)
        if not isinstance(quiet, bool):
            raise Refusal("invalid_params", "session.open: `quiet` must be true or false")
        session = await self._sessions.open(connection, settings)
        session.link.quiet = quiet
        return {"session": session.id, **session.warnings()}

    async def _join(self, connection: Connection, params: Join) -> Json:
        given = None if params.settings is None else given_settings(params.settings)
        session, is_new = await self._named.join(connection, params.name, given)
        if not connection.open:  # It went while the session opened, and so has not been dismissed.
            self._named.disconnect(connection)
        context = session.steps.context
        return {
            "session": session.id,
            "opened": is_new,
            "cwd": os.fsencode(context.outside.cwd),
            "profile": context.settings.profile,
            "trace": context.settings.trace,
            **(session.warnings() if is_new else {}),
        }

    async def _update(self, connection: Connection, params: Json) -> Json:
        id = params.pop("session", None)
        if not isinstance(id, str):
            raise Refusal("invalid_params", "session.update: `session` must be a string")
        session = self._sessions.held_by(connection, id)
        cleared = {name: None for name in _CLEARABLE if params.get(name, True) is None}
        await self._sessions.update(session, given_settings(params) | cleared)
        return session.warnings()

    async def _resume(self, connection: Connection, params: InSession) -> Json:
        session = self._sessions.resume(connection, params.session)
        session.link.quiet = False
        results = list(session.link.missed)
        session.link.missed.clear()
        for result in results:
            session.link.ensure(connection, result)
        return {
            "session": session.id,
            "processes": listing(session),
            "results": results,
            "calls": [
                id
                for id, call in session.dispatcher.running.items()
                if call.source is not Source.PROGRAM
            ],
            "approvals": [
                {"session": session.id, **request}
                for request in session.orchestrator.approvals.waiting()
            ],
        }

    async def _close(self, connection: Connection, params: InSession) -> Json:
        await self._sessions.close(self._sessions.held_by(connection, params.session))
        return {}
