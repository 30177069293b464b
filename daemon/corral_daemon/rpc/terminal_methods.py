"""The terminal.* methods, by which a person watches or takes over any session's terminal."""

import time

from corral_daemon.base.errors import Refusal
from corral_daemon.local.process.process import Process
from corral_daemon.local.terminal.pacing import give_way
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

    def _process(self, params: Named) -> Process:
        return self._sessions.owner_of(params.process_id).processes.get(params.process_id)

    def _held(self, connection: Connection, params: Named) -> Process:
        process = self._process(params)
        if process.require_terminal().holder is not connection:
            raise Refusal("not_taken", f"this connection has not taken over process {process.id}")
        return process

    async def _watch(self, connection: Connection, params: Watch) -> Json:
        """The watcher asks for each picture, so a slow one holds up nothing."""
        process = self._process(params)
        terminal = process.require_terminal()
        while terminal.version == params.seen and not process.gone.is_set():
            await process.activity.park()
        ended = process.gone.is_set()
        await terminal.settle()
        began = time.thread_time()
        picture = terminal.screen.styled()._asdict() | {
            "version": terminal.version,
            "modes": terminal.screen.modes,
            "exit_code": process.exit_code if ended else None,
        }
        await give_way(time.thread_time() - began)
        return picture

    async def _take(self, connection: Connection, params: Named) -> Json:
        """It lasts as long as the request does, so closing the connection hands it back."""
        process = self._process(params)
        audit = self._sessions.owner_of(process.id).orchestrator.audit
        with process.require_terminal().taken_over(connection):
            audit.add("takeover", process.command.call_id, {"process_id": process.id})
            await process.gone.wait()
        return {}

    async def _type(self, connection: Connection, params: Type) -> Json:
        stdin = self._held(connection, params).stdin
        assert stdin
        return {"accepted_bytes": await stdin.write(params.data, close=False)}

    async def _resize(self, connection: Connection, params: Resize) -> Json:
        terminal = self._held(connection, params).require_terminal()
        terminal.resize(params.rows, params.cols, by=connection)
        return {}
