"""The methods that give the net diff of a session's patches."""

from functools import partial

from corral_daemon.handlers.patch import tracker
from corral_daemon.handlers.patch.pacing import paced
from corral_daemon.rpc.connection import Connection, Method
from corral_daemon.rpc.params import InSession, SinceMark
from corral_daemon.session.sessions import Sessions
from corral_daemon.tools.spec import Json


class PatchMethods:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions

    def table(self) -> dict[str, Method]:
        return {
            "patch.mark": Method(InSession, self._mark),
            "patch.diff": Method(SinceMark, self._diff),
        }

    async def _mark(self, connection: Connection, params: InSession) -> Json:
        return {"mark": self._sessions.held_by(connection, params.session).patches.mark()}

    async def _diff(self, connection: Connection, params: SinceMark) -> Json:
        session = self._sessions.held_by(connection, params.session)
        environment = session.steps.context.environment(params.environment_id)
        nets = session.patches.since(params.mark, environment.host)
        diff, omitted = await paced(partial(tracker.diff, nets, environment.cwd))
        left_out = [{"path": path, "reason": reason} for path, reason in omitted.items()]
        return {"diff": diff, "omitted": left_out}
