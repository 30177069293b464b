"""The agent.* methods, for the client that runs an agent's model."""

from corral_daemon.rpc.connection import Connection, Method
from corral_daemon.rpc.params import FinishTurn, InSession
from corral_daemon.session.sessions import Sessions
from corral_daemon.tools.spec import Json


class AgentMethods:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions

    def table(self) -> dict[str, Method]:
        return {
            "agent.receive": Method(InSession, self._receive),
            "agent.finish": Method(FinishTurn, self._finish, urgent=True),
            "agent.list": Method(InSession, self._list),
        }

    async def _receive(self, connection: Connection, params: InSession) -> Json:
        return {"messages": self._sessions.held_by(connection, params.session).agent.receive()}

    async def _finish(self, connection: Connection, params: FinishTurn) -> Json:
        agent = self._sessions.held_by(connection, params.session).agent
        agent.finish(params.message, params.error)
        return {}

    async def _list(self, connection: Connection, params: InSession) -> Json:
        root = self._sessions.find(params.session).agent.root
        return {"agents": [agent.summary() for agent in root.family()]}
