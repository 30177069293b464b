"""A session's servers, and which of them each step is bound to."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import trio

from corral_daemon.audit.log import Audit
from corral_daemon.base.errors import Refusal
from corral_daemon.base.peer import Peer
from corral_daemon.executor.interface import Runtime
from corral_daemon.handlers.mcp.config import (
    Program,
    ServerTable,
    endpoint_of,
    has_switch,
    read_table,
)
from corral_daemon.handlers.mcp.listing import namespaces_of
from corral_daemon.handlers.mcp.program import Launcher
from corral_daemon.handlers.mcp.questions import Questions
from corral_daemon.handlers.mcp.server import Request, Server
from corral_daemon.tools.context import Context
from corral_daemon.tools.spec import Json


@dataclass(frozen=True, eq=False)
class Binding:
    namespace: str
    table: ServerTable
    server: Server

    async def request(self, ask: Request, call_id: str = "") -> Json:
        return await self.server.request(ask, self.table.tool_timeout_sec, call_id)


class Unusable(NamedTuple):
    namespace: str
    state: str
    reason: str
    required: bool = False


def _allows_elicitation(context: Context) -> bool:
    approval = context.settings.approval
    is_refused = not isinstance(approval, str) and not approval.granular.mcp_elicitations
    return context.settings.features.mcp_elicitation and not is_refused


class Servers:
    def __init__(
        self,
        open_runtime: Callable[[], Runtime],
        audit: Audit,
        peer: Peer,
        nursery: trio.Nursery,
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` hears that a new plan would differ from the last."""
        self.wanted = False  # Until then, a session pays nothing for its servers.
        self.audit = audit
        self._peer = peer
        self._open_runtime = open_runtime
        self._nursery = nursery
        self._on_change = on_change
        self._servers: dict[bytes, Server] = {}
        self._stopping: list[Server] = []
        # A context lives for as long as a step or a call needs it.
        self._bound: WeakKeyDictionary[Context, dict[str, Binding | Unusable]] = WeakKeyDictionary()
        self._closed = False

    def of(self, context: Context) -> dict[str, Binding | Unusable]:
        """By their names in config.toml. Starts none."""
        if context not in self._bound:
            entries = context.config.mcp_servers
            self._bound[context] = {
                name: self._bind(name, namespace, entries[name], context)
                for name, namespace in namespaces_of(entries).items()
            }
        return self._bound[context]

    async def prepare(self, context: Context) -> None:
        """Start them all, and give those whose tools are unknown a moment to list them."""
        self._stop_unbound()
        if not context.config.mcp_servers:
            return
        self._want()
        entries = self.of(context).values()
        bindings = [entry for entry in entries if isinstance(entry, Binding)]
        for entry in entries:
            if isinstance(entry, Unusable) and entry.required:
                raise Refusal("invalid_config", entry.reason)
        for binding in bindings:
            binding.server.warm_up()
        for binding in bindings:
            if binding.table.required and not binding.server.has_started:
                await binding.server.ready()
            await binding.server.wait_for_list()

    async def prepare_one(self, context: Context, namespace: str) -> bool:
        """Start the server with this namespace and wait for its tools. False if there is none."""
        for entry in self.of(context).values():
            if entry.namespace != namespace:
                continue
            if isinstance(entry, Binding):
                self._want()
                await entry.server.ready()
                return True
            if entry.state == "invalid":
                raise Refusal("invalid_config", entry.reason)
        return False

    async def call_for_hook(self, context: Context, name: str, tool: str, arguments: Json) -> Json:
        """The user's own call, which the limits on the model's tools do not concern."""
        return await self.named(context, name).request(
            lambda client: client.call_tool(tool, arguments)
        )

    def named(self, context: Context, name: str) -> Binding:
        entry = self.of(context).get(name)
        if not isinstance(entry, Binding):
            problem = entry.reason if entry else f"there is no MCP server {name!r}"
            raise Refusal("mcp_failed", problem)
        return entry

    async def aclose(self) -> None:
        self._closed = True
        servers = [*self._servers.values(), *self._stopping]
        for server in servers:
            server.stop()
        for server in servers:
            await server.wait_until_gone()

    def _want(self) -> None:
        if not self.wanted:
            self.wanted = True
            self._on_change()

    def _bind(self, name: str, namespace: str, entry: Any, context: Context) -> Binding | Unusable:
        if self._closed:
            return Unusable(namespace, "off", "the session has closed")
        if context.settings.restricted:
            return Unusable(namespace, "not_allowed", "the session is restricted")
        if has_switch(entry, "enabled", False):
            return Unusable(namespace, "off", f"mcp_servers.{name}.enabled is false")
        try:
            table = read_table(name, entry)
            endpoint = endpoint_of(name, table, context)
        except Refusal as refusal:
            return Unusable(
                namespace, "invalid", refusal.message, has_switch(entry, "required", True)
            )
        # Hashed, because it outlives the session, and variables and headers hold secrets.
        seconds, can_ask = table.startup_seconds, _allows_elicitation(context)
        identity = hashlib.sha256(repr((name, endpoint, seconds, can_ask)).encode()).digest()
        if identity not in self._servers:
            connector = (
                Launcher(name, endpoint, self._open_runtime, self.audit)
                if isinstance(endpoint, Program)
                else endpoint
            )
            questions = Questions(name, self._peer if can_ask else None)
            server = Server(
                name, identity, connector, questions, seconds, self._nursery, self._on_change
            )
            self._servers[identity] = server
        return Binding(namespace, table, self._servers[identity])

    def _stop_unbound(self) -> None:
        """Stop those that an earlier config.toml had, once their last step is released."""
        entries = (entry for bound in self._bound.values() for entry in bound.values())
        needed = {entry.server for entry in entries if isinstance(entry, Binding)}
        self._stopping = [server for server in self._stopping if not server.gone]
        for identity, server in list(self._servers.items()):
            if server not in needed:
                server.stop()
                self._stopping.append(self._servers.pop(identity))
