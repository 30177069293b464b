"""The servers' own tools, and the core tools that list and read their resources."""

import json
import logging
import time
from collections.abc import Collection, Iterator
from functools import partial
from weakref import WeakKeyDictionary

import msgspec
import trio

from corral_daemon.base.errors import Refusal
from corral_daemon.base.text import visible
from corral_daemon.handlers.mcp.config import has_switch, ignored_keys
from corral_daemon.handlers.mcp.listing import Listing, tool_names
from corral_daemon.handlers.mcp.restrictions import Restrictions
from corral_daemon.handlers.mcp.results import OpenSpill, json_outcome, tool_outcome
from corral_daemon.handlers.mcp.server import Server
from corral_daemon.handlers.mcp.servers import Binding, Servers, Unusable
from corral_daemon.orchestrator.approvals import Approvals, Question
from corral_daemon.policy.approval import Situation
from corral_daemon.tools.arguments import parser
from corral_daemon.tools.context import Context
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.outside import outside_tool, unusable
from corral_daemon.tools.spec import Json, Key, Outcome, Skipped, Tool, object_schema, typed

log = logging.getLogger(__name__)

_ORIGIN = "the MCP server"


def _origin(server: str) -> str:
    return f"{_ORIGIN} {server!r}"


def is_mcp_tool(tool: Tool) -> bool:
    return tool.origin.startswith(_ORIGIN)


class _ToolQuestion(Question):
    def summary(self) -> str:
        return f"{visible(self.reason)}\nArguments: {visible(self.details['input'])}"


class McpTools:
    def __init__(self, servers: Servers, approvals: Approvals, open_spill: OpenSpill) -> None:
        self._approvals = approvals
        self._servers = servers
        self._open_spill = open_spill
        # So that one server's new list does not compile every other's schemas again.
        self._made: WeakKeyDictionary[Binding, tuple[Listing, list[Tool | Skipped]]]
        self._made = WeakKeyDictionary()

    def tools(self, context: Context) -> Iterator[Tool | Skipped]:
        """What concerns a whole server is recorded under the tool name `*`."""
        entries = self._servers.of(context) if self._servers.wanted else {}
        namespaces = [entry.namespace for entry in entries.values()]
        for name, entry in entries.items():
            every = Key(entry.namespace, "*")
            if isinstance(entry, Unusable):
                yield Skipped(every, _origin(name), entry.state, entry.reason)
                continue
            listing, problem = entry.server.listing, entry.server.problem
            if problem:
                yield Skipped(every, _origin(name), "unavailable", problem)
            elif listing is None:
                yield Skipped(every, _origin(name), "starting", "it has not listed its tools yet")
            if listing is not None:
                if entry not in self._made or self._made[entry][0] is not listing:
                    made = self._make(entry, listing, namespaces, context)
                    self._made[entry] = listing, list(made)
                yield from self._made[entry][1]
            for key, why in ignored_keys(context.config.mcp_servers[name]).items():
                reason = f"`{key}` is ignored: {why}"
                yield Skipped(Key(entry.namespace, key), _origin(name), "warning", reason)

    def _make(
        self, binding: Binding, listing: Listing, namespaces: Collection[str], context: Context
    ) -> Iterator[Tool | Skipped]:
        server, table, origin = binding.server, binding.table, _origin(binding.server.name)
        listed = (tool.name for tool in listing.tools)
        valid = tool_names(server.name, binding.namespace, listed, namespaces)
        exposure = table.exposure(can_search=context.settings.provider.tool_search)
        restrictions = Restrictions(server.name, binding.namespace, table, valid)
        for name, reason in restrictions.unmatched:
            log.warning("%s: %s", origin, reason)
            yield Skipped(Key(binding.namespace, name), origin, "warning", reason)
        for tool, parse in zip(listing.tools, listing.parsers, strict=True):
            key = Key(binding.namespace, valid[tool.name])
            off = restrictions.why_off(tool.name)
            if off:
                yield Skipped(key, origin, "off", off)
            elif tool.problem:
                yield unusable(key, origin, tool.problem)
            else:
                asks, tokens = restrictions.asks(tool), restrictions.tokens(tool.name)
                seconds = table.tool_timeout_sec
                yield outside_tool(
                    key,
                    origin,
                    tool.description,
                    parse,
                    partial(self._call, server, tool.name, seconds, asks, tokens),
                    namespace_description=listing.instructions,
                    exposure=exposure,
                    parallel=tool.read_only or table.supports_parallel_tool_calls,
                    read_only=tool.read_only,
                    ready=server.ready,
                )

    async def _call(
        self,
        server: Server,
        name: str,
        seconds: float,
        asks: bool,
        tokens: int,
        invocation: Invocation,
    ) -> Outcome:
        if asks:
            await self._ask(server.name, name, invocation)
        await server.ready_for(invocation)  # It may have died while this call was at the gate.
        fields = {"kind": "mcp_tool", "name": f"{server.name}/{name}"}
        self._servers.audit.commit("external", invocation.call_id, fields)
        began = time.monotonic()
        result = await server.request(
            lambda client: client.call_tool(name, invocation.arguments), seconds, invocation.call_id
        )
        return await tool_outcome(result, time.monotonic() - began, self._open_spill, tokens)

    async def _ask(self, server: str, name: str, invocation: Invocation) -> None:
        key = (Situation.TOOL, server, name)
        may_ask = invocation.policy.asks_about(Situation.TOOL)
        if may_ask and self._approvals.is_remembered(key):
            return
        outside = invocation.step.context.outside
        reason = f"The approval mode of {_origin(server)} asks about its tool {name!r}."
        question = _ToolQuestion([Situation.TOOL], reason, outside, outside.cwd, key=key)
        question.details["input"] = json.dumps(
            invocation.arguments, ensure_ascii=False, default=repr
        )
        await self._approvals.obtain(invocation, question)


class _List(msgspec.Struct):
    server: str = ""
    cursor: str = ""


class _Read(msgspec.Struct):
    server: str
    uri: str


_LIST_SCHEMA = object_schema(
    [],
    server=typed("string", "One server's name. Default: every server."),
    cursor=typed("string", "The `nextCursor` of that server's previous page."),
)
_READ_SCHEMA = object_schema(
    ["server", "uri"],
    server=typed("string", "The server's name, as a listing gives it."),
    uri=typed("string", "A listed URI, or one made from a template."),
)
_DESCRIPTIONS = {
    "list_mcp_resources": "Lists what MCP servers offer to read, such as files and schemas.",
    "list_mcp_resource_templates": "Lists the URI patterns that MCP servers can read.",
    "read_mcp_resource": "Reads one resource from an MCP server.",
}


class ResourceTools:
    def __init__(self, servers: Servers, open_spill: OpenSpill) -> None:
        self._servers = servers
        self._open_spill = open_spill

    def tools(self, context: Context) -> Iterator[Tool | Skipped]:
        off = context.why_off("mcp_resources")
        if all(
            has_switch(entry, "enabled", False) for entry in context.config.mcp_servers.values()
        ):
            off = off or "no MCP server is configured"
        if off:
            yield from (Skipped(Key(None, name), "core", "off", off) for name in _DESCRIPTIONS)
            return
        behaviours = (
            (_LIST_SCHEMA, parser(_List), partial(self._list, "resources")),
            (_LIST_SCHEMA, parser(_List), partial(self._list, "resourceTemplates")),
            (_READ_SCHEMA, parser(_Read), partial(self._read)),
        )
        for name, (schema, parse, run) in zip(_DESCRIPTIONS, behaviours, strict=True):
            yield Tool(
                key=Key(None, name),
                description=_DESCRIPTIONS[name],
                parameters=schema,
                parse=parse,
                run=run,
                parallel=True,
                read_only=True,
            )

    async def _read(self, invocation: Invocation) -> Outcome:
        name, uri = invocation.arguments.server, invocation.arguments.uri
        binding = await self._started(name, invocation)
        result = await binding.request(lambda client: client.read_resource(uri), invocation.call_id)
        found = {"server": name, "uri": uri, "contents": result["contents"]}
        return await json_outcome(found, self._open_spill)

    async def _list(self, field: str, invocation: Invocation) -> Outcome:
        name, cursor = invocation.arguments.server, invocation.arguments.cursor
        if name:
            binding = await self._started(name, invocation)
            found = {"server": name} | await _list_one(binding, field, cursor, whole=False)
        elif cursor:
            raise Refusal("invalid_params", "a cursor needs the `server` that gave it")
        else:
            found = await self._list_all(field, invocation)
        return await json_outcome(found, self._open_spill)

    async def _list_all(self, field: str, invocation: Invocation) -> Json:
        """A server that is slow to start, or fails, does not cost the others' resources."""
        entries = self._servers.of(invocation.step.context)
        found: dict[str, list[Json]] = {name: [] for name in entries}
        errors: dict[str, str] = {}

        async def collect(name: str, binding: Binding) -> None:
            try:
                await binding.server.ready_soon()
                found[name] = (await _list_one(binding, field, "", whole=True))[field]
            except Refusal as refusal:
                errors[name] = refusal.message

        async with invocation.standing_aside(), trio.open_nursery() as nursery:
            for name, entry in entries.items():
                if isinstance(entry, Binding):
                    nursery.start_soon(collect, name, entry)
        listed: Json = {field: [item for items in found.values() for item in items]}
        return listed | {"errors": dict(sorted(errors.items()))} if errors else listed

    async def _started(self, name: str, invocation: Invocation) -> Binding:
        entries = self._servers.of(invocation.step.context)
        entry = entries.get(name)
        if entry is None:
            problem = f"there is no MCP server {name!r:.100}; there are: {', '.join(entries)}"
            raise Refusal("invalid_params", problem)
        if isinstance(entry, Unusable):
            raise Refusal("invalid_params", entry.reason)
        await entry.server.ready_for(invocation)
        return entry


async def _list_one(binding: Binding, field: str, cursor: str, *, whole: bool) -> Json:
    page = await binding.request(lambda client: client.list_resources(field, cursor, whole=whole))
    return page | {field: [{"server": binding.server.name} | item for item in page[field]]}
