"""The step.* and tool.* methods."""

from typing import Any

from corral_daemon.base.errors import Refusal
from corral_daemon.server.connection import Connection, Method
from corral_daemon.server.params import InSession
from corral_daemon.server.sessions import Sessions
from corral_daemon.tools import router
from corral_daemon.tools.spec import Call, Json, Kind, key_of


class InStep(InSession):
    step: int


class Dispatch(InStep):
    items: list[dict[str, Any]]
    stream: bool = False


class InCall(InSession):
    call_id: str


class ToolCall(InCall):
    name: str
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    step: int | None = None
    stream: bool = False


class ToolMethods:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions

    def table(self) -> dict[str, Method]:
        return {
            "step.open": Method(InSession, self._open_step),
            "step.close": Method(InStep, self._close_step),
            "step.dispatch": Method(Dispatch, self._dispatch, outlives=True),
            "tool.call": Method(ToolCall, self._call, outlives=True),
            "tool.cancel": Method(InCall, self._cancel, urgent=True),
        }

    async def _open_step(self, connection: Connection, params: InSession) -> Json:
        session = self._sessions.held_by(connection, params.session)
        return {"step": session.open_step(), "tools": session.current.menu}

    async def _close_step(self, connection: Connection, params: InStep) -> Json:
        self._sessions.held_by(connection, params.session).close_step(params.step)
        return {}

    async def _dispatch(self, connection: Connection, params: Dispatch) -> Json:
        session = self._sessions.held_by(connection, params.session)
        calls, step = router.calls_in(params.items), session.step(params.step)
        invocations = session.dispatcher.admit(calls, step, stream=params.stream)
        results = await session.dispatcher.run_all(invocations)
        if not connection.open:
            for result in results:
                session.link.redirect(result)
        return {"items": [result["item"] for result in results], "results": results}

    async def _call(self, connection: Connection, params: ToolCall) -> Json:
        session = self._sessions.held_by(connection, params.session)
        router.check_call_id(params.call_id)
        key = key_of(params.namespace, params.name)
        if params.input is None:
            call = Call(params.call_id, key, Kind.FUNCTION, params.arguments or {})
        elif params.arguments is None:
            call = Call(params.call_id, key, Kind.FREEFORM, params.input)
        else:
            raise Refusal("invalid_params", "tool.call takes `arguments` or `input`, not both")
        step = session.step(params.step)
        [invocation] = session.dispatcher.admit([call], step, stream=params.stream)
        result = await session.dispatcher.run(invocation)
        if not connection.open:
            session.link.redirect(result)
        if "error" in result:
            raise Refusal(**result["error"])
        return result

    async def _cancel(self, connection: Connection, params: InCall) -> Json:
        await self._sessions.held_by(connection, params.session).dispatcher.cancel(params.call_id)
        return {}
