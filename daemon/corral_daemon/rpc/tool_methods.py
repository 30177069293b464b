"""The step.* and tool.* methods."""

from functools import partial
from weakref import WeakKeyDictionary

import trio

from corral_daemon.base.errors import Refusal
from corral_daemon.handlers.plugins import PluginTools
from corral_daemon.rpc import wire
from corral_daemon.rpc.connection import Connection, Method
from corral_daemon.rpc.params import (
    Dispatch,
    ExplainTools,
    InCall,
    InStep,
    OfServer,
    OpenStep,
    ToolCall,
)
from corral_daemon.session.sessions import Sessions
from corral_daemon.tools import search
from corral_daemon.tools.formats import responses
from corral_daemon.tools.formats.menu import Menu, format_named
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.plan import Step, ToolSource, explain
from corral_daemon.tools.results import check_call_id
from corral_daemon.tools.spec import Call, Json, Kind, Source, key_of


class ToolMethods:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._packed_menus: WeakKeyDictionary[Menu, bytes] = WeakKeyDictionary()

    def table(self) -> dict[str, Method]:
        return {
            "step.open": Method(OpenStep, self._open_step),
            "step.close": Method(InStep, self._close_step),
            "step.dispatch": Method(Dispatch, self._dispatch, outlives=True),
            "tool.call": Method(ToolCall, self._call, outlives=True),
            "tool.cancel": Method(InCall, self._cancel, urgent=True),
            "tool.explain": Method(ExplainTools, self._explain),
            "mcp.login": Method(OfServer, partial(self._set_login, wanted=True)),
            "mcp.logout": Method(OfServer, partial(self._set_login, wanted=False)),
        }

    async def _open_step(self, connection: Connection, params: OpenStep) -> wire.Packed:
        format = format_named(params.format)
        session = self._sessions.held_by(connection, params.session)
        added: list[ToolSource] = []
        if params.plugins:
            reload = partial(self._sessions.update, session, {})
            added.append(PluginTools(params.plugins, session.link, reload).tools)
        id, menu = await session.open_step(format, added)
        if menu not in self._packed_menus:
            slow = menu.has_outside_tools
            entries = await trio.to_thread.run_sync(menu.entries) if slow else menu.entries()
            self._packed_menus[menu] = wire.pack(entries)
        return wire.Packed(wire.pack({"step": id, "tools": None})[:-1] + self._packed_menus[menu])

    async def _close_step(self, connection: Connection, params: InStep) -> Json:
        self._sessions.held_by(connection, params.session).steps.close(params.step)
        return {}

    async def _dispatch(self, connection: Connection, params: Dispatch) -> Json:
        session = self._sessions.held_by(connection, params.session)
        menu = session.steps.get(params.step)
        calls = menu.calls_in(params.items)
        invocations = [
            Invocation(call, menu.step, Source.MODEL, turn=params.step, stream=params.stream)
            for call in map(menu.resolve, calls)
        ]
        session.dispatcher.admit(*invocations)
        if params.cancelled:
            for invocation in invocations:
                invocation.cancel()
        made = {call.call_id: call for call in calls}
        with session.link.gathering(connection) as finished:
            results = await session.dispatcher.run_all(
                invocations, lambda result: finished(menu.finish(made[result["call_id"]], result))
            )
        return {"items": menu.format.history(results), "results": results}

    async def _call(self, connection: Connection, params: ToolCall) -> Json:
        session = self._sessions.held_by(connection, params.session)
        menu = None if params.step is None else session.steps.get(params.step)
        step = menu.step if menu else session.steps.current
        made = _call_of(params, step)
        call = menu.resolve(made) if menu else made
        invocation = Invocation(
            call,
            step,
            Source.MODEL,
            turn=params.step or 0,
            stream=params.stream,
            entered=connection.borrow_scope(),
        )
        session.dispatcher.admit(invocation)
        result = await session.dispatcher.run(invocation)
        if menu:
            menu.finish(made, result)
        else:
            result["item"] = responses.FORMAT.item(call, result)
        session.link.ensure(connection, result)
        if "error" in result:
            raise Refusal(**result["error"])
        return result

    async def _explain(self, connection: Connection, params: ExplainTools) -> Json:
        session = self._sessions.find(params.session)
        await session.prepare_step()
        return {"tools": explain(session.steps.current, params.name)}

    async def _set_login(self, connection: Connection, params: OfServer, *, wanted: bool) -> Json:
        session = self._sessions.held_by(connection, params.session)
        await session.set_login(params.server, wanted=wanted)
        return {}

    async def _cancel(self, connection: Connection, params: InCall) -> Json:
        session = self._sessions.held_by(connection, params.session)
        await session.dispatcher.cancel(params.call_id)
        return {}


def _call_of(params: ToolCall, step: Step) -> Call:
    check_call_id(params.call_id)
    key = key_of(params.namespace, params.name)
    if params.input is not None:
        if params.arguments is not None:
            raise Refusal("invalid_params", "tool.call takes `arguments` or `input`, not both")
        return Call(params.call_id, key, Kind.FREEFORM, params.input, params.extra)
    tool = step.registry.get(key) if key == search.KEY else None
    kind = Kind.SEARCH if tool and tool.kind is Kind.SEARCH else Kind.FUNCTION
    return Call(params.call_id, key, kind, params.arguments or {}, params.extra)
