"""The methods that widen a session's authority, and those that explain it."""

from typing import Any

from corral_daemon.base.errors import Refusal
from corral_daemon.server.connection import Connection, Method
from corral_daemon.server.params import InSession
from corral_daemon.server.sessions import Sessions
from corral_daemon.tools.spec import Json


class InEnvironment(InSession, kw_only=True):
    environment_id: str | None = None


class AddGrant(InEnvironment):
    grant: dict[str, Any]


class PolicyMethods:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions

    def table(self) -> dict[str, Method]:
        return {"session.grant": Method(AddGrant, self._grant)}

    async def _grant(self, connection: Connection, params: AddGrant) -> Json:
        session = self._sessions.held_by(connection, params.session)
        if session.agent.parent:
            raise Refusal("inherited", "a child session cannot be granted more than its parent has")
        context, orchestrator = session.steps.context, session.orchestrator
        environment = context.environment(params.environment_id)
        grant = orchestrator.grants.check(context.terms, environment, params.grant)
        orchestrator.audit.commit("grant", None, {"grant": grant, "cwd": environment.cwd})
        orchestrator.grants.remember(environment, grant)
        return {}
