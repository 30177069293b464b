"""The servers' own tools."""

import time
from collections.abc import Collection, Iterator
from functools import partial
from weakref import WeakKeyDictionary

from corral_daemon.handlers.mcp import names
from corral_daemon.handlers.mcp.listing import Listing
from corral_daemon.handlers.mcp.results import OpenSpill, tool_outcome
from corral_daemon.handlers.mcp.server import Server
from corral_daemon.handlers.mcp.servers import Binding, Servers, Unusable
from corral_daemon.tools.context import Context
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.outside import outside_tool, unusable
from corral_daemon.tools.spec import Key, Outcome, Skipped, Tool


def _origin(server: str) -> str:
    return f"the MCP server {server!r}"


class McpTools:
    def __init__(self, servers: Servers, open_spill: OpenSpill) -> None:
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

    def _make(
        self, binding: Binding, listing: Listing, namespaces: Collection[str], context: Context
    ) -> Iterator[Tool | Skipped]:
        server, table, origin = binding.server, binding.table, _origin(binding.server.name)
        listed = (tool.name for tool in listing.tools)
        valid = names.tool_names(server.name, binding.namespace, listed, namespaces)
        exposure = table.exposure(can_search=context.settings.provider.tool_search)
        for tool in listing.tools:
            key = Key(binding.namespace, valid[tool.name])
            if off := table.why_off(tool.name):
                yield Skipped(key, origin, "off", off)
            elif tool.problem:
                yield unusable(key, origin, tool.problem)
            else:
                yield outside_tool(
                    key,
                    origin,
                    tool.description,
                    tool.schema,
                    partial(_call, server, tool.name, table.tool_timeout_sec, self._open_spill),
                    namespace_description=listing.instructions,
                    exposure=exposure,
                    parallel=tool.read_only or table.supports_parallel_tool_calls,
                    read_only=tool.read_only,
                    ready=server.ready,
                )


async def _call(
    server: Server, name: str, seconds: float, open_spill: OpenSpill, invocation: Invocation
) -> Outcome:
    await server.ready_for(invocation)  # It may have died while this call was at the gate.
    began = time.monotonic()
    result = await server.request(
        lambda client: client.call_tool(name, invocation.arguments), seconds
    )
    return tool_outcome(result, time.monotonic() - began, open_spill)
