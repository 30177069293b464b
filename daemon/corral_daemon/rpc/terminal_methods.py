"""The terminal.* methods, by which a person watches or takes over any session's terminal."""

from corral_daemon.base.errors import Refusal
from corral_daemon.executor.process import Running
from corral_daemon.rpc.connection import Connection, Method
from corral_daemon.rpc.params import Cols, Params, Rows
from corral_daemon.session.sessions import Sessions
from corral_daemon.tools.spec import Json


class Named(Params):
    process_id: int


class Watch(Named):
    seen: int | None = None


class Type(Named):
    data: bytes


class Resize(Named):
    rows: Rows
    cols: Cols


class TerminalMethods:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions

    def table(self) -> dict[str, Method]:
        return {
            "terminal.watch": Method(Watch, self._watch),
            "terminal.take": Method(Named, self._take),
            "terminal.type": Method(Type, self._type),
            "terminal.resize": Method(Resize, self._resize),
        }

    def _process(self, params: Named) -> Running:
        return self._sessions.owner_of(params.process_id).jobs.get(params.process_id).running

    def _held(self, connection: Connection, params: Named) -> Running:
        process = self._process(params)
        if process.require_terminal().holder is not connection:
            message = f"this connection has not taken over process {params.process_id}"
            raise Refusal("not_taken", message)
        return process

    async def _watch(self, connection: Connection, params: Watch) -> Json:
        """The watcher asks for each picture, so a slow one holds up nothing."""
        return await self._process(params).next_picture(params.seen)

    async def _take(self, connection: Connection, params: Named) -> Json:
        """It lasts as long as the request does, so closing the connection hands it back."""
        session = self._sessions.owner_of(params.process_id)
        job = session.jobs.get(params.process_id)
        with job.running.require_terminal().taken_over(connection):
            session.orchestrator.audit.add("takeover", job.plan.call_id, {"process_id": job.id})
            await job.running.gone.wait()
        return {}

    async def _type(self, connection: Connection, params: Type) -> Json:
        stdin = self._held(connection, params).stdin
        assert stdin
        return {"accepted_bytes": await stdin.write(params.data, close=False)}

    async def _resize(self, connection: Connection, params: Resize) -> Json:
        terminal = self._held(connection, params).require_terminal()
        terminal.resize(params.rows, params.cols, by=connection)
        return {}
