"""Answers an MCP client, under 2025-11-25 (and those before it) and 2026-07-28."""

import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import trio
from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel.server import NotificationOptions, Server
from mcp.server.session import ServerSession
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared.subscriptions import ToolsListChanged
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError
from rich.text import Text

from .._display import printable
from ..errors import CorralError
from ..version import VERSION
from . import folder, nesting
from .backend import Backend
from .calls import CANNOT_ASK, UNREADABLE, Call, Calls, Question, answer_of, can_ask, form_of

Context = ServerRequestContext[Any]
Reply = types.CallToolResult | types.InputRequiredResult

_INSTRUCTIONS = (
    "These tools run commands and edit files in a sandbox, with the project as its workspace. "
    "A result says what the sandbox denied, and how to ask for it."
)
_FORM = "approval"
# No message says that a client has given up on a question that it took away.
_ABANDONED_SECONDS = 3600
_STARTING_POLL_SECONDS = 1
_PROGRESS_SECONDS = 0.5
_TAIL_BYTES = 2048
_LINE_LENGTH = 200


@dataclass
class _Parked:
    call: Call
    question: Question
    resumed: trio.Event = field(default_factory=trio.Event)


async def serve(settings: dict[str, Any], grant: dict[str, Any], keep_cwd: bool) -> None:
    """Until the end of input. A session that cannot open raises before anything is read."""
    calls = Calls()
    backend = Backend(
        settings, grant, keep_cwd, on_event=calls.on_event, on_approval=calls.on_approval
    )
    await backend.open()
    try:
        async with trio.open_nursery() as nursery, stdio_server() as (reader, writer):
            server = _Handlers(backend, calls, nursery).server()
            options = server.create_initialization_options(NotificationOptions(tools_changed=True))
            await server.run(reader, writer, options)
            nursery.cancel_scope.cancel()
    finally:
        await backend.close()


class _Handlers:
    def __init__(self, backend: Backend, calls: Calls, nursery: trio.Nursery) -> None:
        self._backend = backend
        self._calls = calls
        self._nursery = nursery
        self._parked: dict[str, _Parked] = {}
        self._changes = InMemorySubscriptionBus()
        self._watching = trio.CancelScope()

    def server(self) -> Server[Any]:
        return Server(
            "corral",
            version=VERSION,
            instructions=_INSTRUCTIONS + (folder.INSTRUCTIONS if self._backend.folder else ""),
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            on_subscriptions_listen=ListenHandler(self._changes),
        )

    async def _list_tools(self, context: Context, params: object) -> types.ListToolsResult:
        client = context.session.client_params
        if client and client.client_info.name == nesting.DAEMON_NAME:
            raise MCPError(types.INVALID_REQUEST, nesting.MESSAGE)
        try:
            starting = await self._backend.starting()
            tools = await self._backend.tools()
        except CorralError as error:
            raise MCPError(types.INTERNAL_ERROR, str(error)) from None
        self._watching.cancel()
        self._watching = trio.CancelScope()
        self._nursery.start_soon(self._announce_late_tools, context, starting, self._watching)
        return types.ListToolsResult(tools=list(map(types.Tool.model_validate, tools)))

    async def _announce_late_tools(
        self, context: Context, starting: set[str | None], scope: trio.CancelScope
    ) -> None:
        """Clients list once, and would never see the tools of a server that is slow to start."""
        with scope, suppress(CorralError):
            while starting:
                await trio.sleep(_STARTING_POLL_SECONDS)
                before, starting = starting, await self._backend.starting()
                if starting == before:
                    continue
                if context.protocol_version in MODERN_PROTOCOL_VERSIONS:
                    await self._changes.publish(ToolsListChanged())
                else:
                    await context.session.send_tool_list_changed()

    async def _call_tool(self, context: Context, params: types.CallToolRequestParams) -> Reply:
        if params.request_state is None:
            call = Call(params.name, params.arguments or {})
            self._calls.start(self._nursery, self._backend, call)
        else:
            call = self._resume(params.request_state, params)
        try:
            async with trio.open_nursery() as nursery:
                if (context.meta or {}).get("progress_token") is not None:
                    nursery.start_soon(_report_progress, context.session, self._backend, call)
                reply = await self._attend(context, call)
                nursery.cancel_scope.cancel()
        except BaseException:
            await call.cancel(self._backend)
            raise
        failed = isinstance(reply, types.CallToolResult) and reply.is_error
        if failed and self._backend.lacks(call.name):
            raise MCPError(types.INVALID_PARAMS, f"there is no tool {call.name!r:.200}")
        return reply

    async def _attend(self, context: Context, call: Call) -> Reply:
        while question := await call.next_question():
            if not can_ask(context.session.client_capabilities):
                question.settle(CANNOT_ASK)
            elif context.protocol_version in MODERN_PROTOCOL_VERSIONS:
                return self._park(call, question)
            else:
                await _elicit(context, question)
        call.refuse_questions()
        return types.CallToolResult.model_validate(call.result)

    def _park(self, call: Call, question: Question) -> types.InputRequiredResult:
        state = secrets.token_urlsafe()
        self._parked[state] = _Parked(call, question)
        self._nursery.start_soon(self._expire, state, self._parked[state])
        form = types.ElicitRequestFormParams(
            message=question.request.summary, requested_schema=form_of(question.request)
        )
        return types.InputRequiredResult(
            input_requests={_FORM: types.ElicitRequest(params=form)}, request_state=state
        )

    def _resume(self, state: str, params: types.CallToolRequestParams) -> Call:
        """Without an answer, the question stays open and is asked again."""
        parked = self._parked.get(state)
        asked = params.name, params.arguments or {}
        if parked is None or (parked.call.name, parked.call.arguments) != asked:
            message = "requestState has expired, has been used, or belongs to another call"
            raise MCPError(types.INVALID_PARAMS, message)
        self._parked.pop(state).resumed.set()
        if response := (params.input_responses or {}).get(_FORM):
            parked.question.settle(answer_of(parked.question.request, response))
        return parked.call

    async def _expire(self, state: str, parked: _Parked) -> None:
        with trio.move_on_after(_ABANDONED_SECONDS):
            await parked.resumed.wait()
        if self._parked.pop(state, None):
            await parked.call.cancel(self._backend)


async def _elicit(context: Context, question: Question) -> None:
    """Takes the form back if the daemon withdraws the question."""
    request = question.request

    async def ask() -> None:
        try:
            schema = form_of(request)
            result = await context.session.elicit_form(request.summary, schema, context.request_id)
        except (MCPError, ValidationError):
            question.settle(UNREADABLE)
        else:
            question.settle(answer_of(request, result))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(ask)
        await question.closed.wait()
        nursery.cancel_scope.cancel()


async def _report_progress(session: ServerSession, backend: Backend, call: Call) -> None:
    """Tells the client that a call is alive, and what its command last printed.

    It samples the output: a stream of every byte would slow a command that prints much.
    """
    offset, line = 0, f"Running {printable(call.name)}"
    process_id = call.process_id
    while True:
        await trio.sleep(_PROGRESS_SECONDS)
        if call.process_id != process_id:  # It has started, or started again with a grant.
            offset, process_id = 0, call.process_id
        if process_id is not None:
            data, offset = await backend.read(process_id, offset)
            line = _last_line(data) or line
        await session.report_progress(round(trio.current_time() - call.began, 3), message=line)


def _last_line(data: bytes) -> str:
    lines = data[-_TAIL_BYTES:].decode(errors="replace").strip().splitlines()
    return printable(Text.from_ansi(lines[-1]).plain[:_LINE_LENGTH]) if lines else ""
