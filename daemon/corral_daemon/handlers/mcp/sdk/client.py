"""One connection to a server, in either version of the protocol."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from typing import Any

import trio
from mcp import ClientSession, types
from mcp.client.oauth import OAuthError
from mcp.client.subscriptions import SubscriptionLost, listen
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp_types.methods import validate_server_result

from corral.version import VERSION
from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.handlers.mcp.config import Remote
from corral_daemon.handlers.mcp.listing import Listed, Listing, make_listing, read_tool
from corral_daemon.handlers.mcp.program import Launcher
from corral_daemon.handlers.mcp.questions import Questions
from corral_daemon.handlers.mcp.sdk import ConnectionLost, SessionEnded
from corral_daemon.handlers.mcp.sdk.oauth import Authorization
from corral_daemon.handlers.mcp.sdk.transports import describe, open_http, open_stdio
from corral_daemon.tools.spec import Json

_RETRY_SECONDS = 0.2
_LONGEST_PAUSE = 60


@contextlib.asynccontextmanager
async def connect(
    endpoint: Launcher | Remote, questions: Questions, on_change: Callable[[], None]
) -> AsyncIterator["Client"]:
    """Raises a Refusal if it fails, then or later. `on_change` hears that the tools may differ."""
    streams = (
        open_http(endpoint, questions) if isinstance(endpoint, Remote) else open_stdio(endpoint)
    )
    try:
        async with streams as (incoming, outgoing):
            client = Client(incoming, outgoing, questions, on_change)
            async with client.session, trio.open_nursery() as nursery:
                await client.greet()
                nursery.start_soon(client.subscribe)
                yield client
                nursery.cancel_scope.cancel()
    except Exception as error:
        raise Refusal("mcp_failed", describe(error)) from None
    except BaseExceptionGroup as group:  # Whoever cancelled it has no use for how it also failed.
        raise group.subgroup(trio.Cancelled) or group from None


async def set_login(remote: Remote, questions: Questions, *, wanted: bool) -> None:
    """Logs in anew, or else revokes and deletes the tokens."""
    if remote.login is None:
        raise Refusal("invalid_params", "it is given a token, and so has no use for OAuth")
    with _as_refusal():
        auth = Authorization(remote, remote.login, questions).auth
        if not wanted:
            await auth.delete_tokens()
        elif remote.login.table.grant == "client_credentials":
            await auth.refresh()
        elif questions.can_ask:
            questions.login_declined = False
            await auth.authorize()
        else:
            raise Refusal("invalid_params", "a login needs a session that allows elicitation")


class Client:
    """A request that is cancelled tells the server so, and its late reply is dropped."""

    def __init__(
        self, incoming: Any, outgoing: Any, questions: Questions, on_change: Callable[[], None]
    ) -> None:
        self._questions = questions
        self._on_change = on_change
        self._page: list[Listed] = []
        self._shown_to_sdk: set[str] = set()
        self.session = ClientSession(
            incoming,
            outgoing,
            elicitation_callback=self._elicit if questions.can_ask else None,
            message_handler=self._hear,
            client_info=types.Implementation(name="corral", version=VERSION),
            middleware=[self._screen_tools],
            validate_tool_results=False,
        )

    async def greet(self) -> None:
        """The handshake comes first: some older servers exit or fall silent on anything else."""
        try:
            await self.session.initialize()
        except MCPError as refusal:
            try:
                await self.session.discover()
            except MCPError:
                raise refusal from None

    async def subscribe(self) -> None:
        """A server with no handshake announces changes only to those who ask."""
        tools = self._capabilities.tools
        pause = 1
        while self.session.discover_result and tools and tools.list_changed:
            with contextlib.suppress(MCPError, OAuthError, SubscriptionLost):
                async with listen(self.session, tools_list_changed=True) as changes:
                    self._on_change()  # One may have come just before.
                    async for _ in changes:
                        pause = 1
            await trio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _hear(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._on_change()

    async def _elicit(
        self, context: object, params: types.ElicitRequestParams
    ) -> types.ElicitResult | types.ErrorData:
        try:
            if isinstance(params, types.ElicitRequestURLParams):
                answer = await self._questions.visit(params.message, params.url)
            else:
                answer = await self._questions.fill_in(params.message, params.requested_schema)
            return types.ElicitResult(**answer)
        except (Refusal, ValueError) as error:
            return types.ErrorData(code=types.INVALID_PARAMS, message=describe(error))

    @property
    def _capabilities(self) -> types.ServerCapabilities:
        return self.session.server_capabilities or types.ServerCapabilities()

    def _next_cursor(self, page: types.PaginatedResult) -> str | None:
        """From 2026-07-28 an empty one is a cursor like any other. Before, it often meant none."""
        return page.next_cursor if self.session.discover_result else page.next_cursor or None

    async def list_tools(self) -> Listing:
        """One at a time."""
        tools: list[Listed] = []

        async def read_page(params: types.PaginatedRequestParams | None) -> str | None:
            page = await self.session.list_tools(params=params)
            dropped = self._shown_to_sdk - {tool.name for tool in page.tools}
            tools.extend(
                tool._replace(problem="it has a bad x-mcp-header") if tool.name in dropped else tool
                for tool in self._page
            )
            if len(tools) > limits.TOOLS:
                raise Refusal("limit", f"it lists more than {limits.TOOLS} tools")
            return self._next_cursor(page)

        if self._capabilities.tools is not None:
            await _walk(read_page)
        return await trio.to_thread.run_sync(make_listing, self.session.instructions, tools)

    async def _screen_tools(self, message: Any, send: Callable[[Any], Awaitable[Json]]) -> Json:
        """The SDK refuses a whole page for one odd tool, so it sees only those that it accepts."""
        result = await send(message)
        tools = result.get("tools") if message.method == "tools/list" else None
        if not isinstance(tools, list):
            return result

        def acceptable(tool: Any) -> bool:
            version = self.session.protocol_version or ""
            try:
                validate_server_result("tools/list", version, result | {"tools": [tool]})
            except ValueError:
                return False
            return True

        accepted = await trio.to_thread.run_sync(list, filter(acceptable, tools))
        self._page = list(map(read_tool, tools))
        self._shown_to_sdk = {tool["name"] for tool in accepted}
        return result | {"tools": accepted}

    async def call_tool(self, name: str, arguments: Json) -> Json:
        return await self._final(partial(self.session.call_tool, name, arguments))

    async def read_resource(self, uri: str) -> Json:
        return await self._final(partial(self.session.read_resource, uri))

    async def _final(self, send: Callable[..., Awaitable[types.Result]]) -> Json:
        """A server may answer "not yet", with questions or a state. The caller has the deadline."""
        state = None
        answers: dict[str, types.ElicitResult] = {}
        with _as_refusal():
            while True:
                result = await send(
                    request_state=state, input_responses=answers or None, allow_input_required=True
                )
                if not isinstance(result, types.InputRequiredResult):
                    return _plain(result)
                state, asked = result.request_state, result.input_requests or {}
                answers = {name: await self._answer(request) for name, request in asked.items()}
                if not answers:
                    await trio.sleep(_RETRY_SECONDS)

    async def _answer(self, request: types.InputRequest) -> types.ElicitResult:
        if not (isinstance(request, types.ElicitRequest) and self._questions.can_ask):
            raise Refusal(
                "mcp_failed", "it asks the user for input, which this session cannot give"
            )
        answer = await self._elicit(None, request.params)
        if isinstance(answer, types.ErrorData):
            raise Refusal("mcp_failed", answer.message)
        return answer

    async def list_resources(self, field: str, cursor: str | None, *, whole: bool) -> Json:
        """`field` is `resources` or `resourceTemplates`."""
        found: Json = {field: []}
        session = self.session
        ask = session.list_resources if field == "resources" else session.list_resource_templates

        async def read_page(params: types.PaginatedRequestParams | None) -> str | None:
            page = await ask(params=params)
            found[field] += _plain(page)[field]
            # The model's empty cursor means none, so it cannot be asked to send that back.
            if page.next_cursor and not whole:
                found["nextCursor"] = page.next_cursor
                return None
            return self._next_cursor(page)

        if self._capabilities.resources is not None:
            await _walk(read_page, cursor or None)
        return found


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except SessionNotFoundError:
        raise SessionEnded("it has ended the session") from None
    except ConnectionClosedError as error:
        raise ConnectionLost(f"the connection was lost: {error.message}") from None
    except (MCPError, OAuthError, ValueError) as error:
        raise Refusal("mcp_failed", describe(error)) from None


async def _walk(
    read_page: Callable[[types.PaginatedRequestParams | None], Awaitable[str | None]],
    cursor: str | None = None,
) -> None:
    seen: set[str] = set()
    with _as_refusal():
        while True:
            params = None if cursor is None else types.PaginatedRequestParams(cursor=cursor)
            cursor = await read_page(params)
            if cursor is None:
                return
            if cursor in seen or len(seen) == limits.MCP_PAGES:
                raise Refusal("limit", "the pages of its list never end")
            seen.add(cursor)


def _plain(result: types.Result) -> Json:
    return result.model_dump(by_alias=True, mode="json", exclude_unset=True)
