"""One agent's conversation: puts the layers together, and owns all that they start."""

import contextlib
import secrets
from typing import Any

import trio

from corral_daemon.audit.log import Audit
from corral_daemon.base.errors import Refusal
from corral_daemon.handlers.code.hosts import Hosts
from corral_daemon.handlers.code.tools import CodeTools
from corral_daemon.handlers.collaboration.agent import Agent
from corral_daemon.handlers.collaboration.tools import CollaborationTools, Spawner
from corral_daemon.handlers.conversation import ConversationTools
from corral_daemon.handlers.dynamic import DynamicTools
from corral_daemon.handlers.extensions.tools import ExtensionTools
from corral_daemon.handlers.mcp.resources import ResourceTools
from corral_daemon.handlers.mcp.servers import Servers
from corral_daemon.handlers.mcp.tools import McpTools
from corral_daemon.handlers.patch.tools import PatchTools
from corral_daemon.handlers.patch.tracker import Tracker
from corral_daemon.handlers.shell.tools import ShellTools
from corral_daemon.handlers.view_image import ViewImage
from corral_daemon.local.process.errands import Errands
from corral_daemon.local.process.process import Surroundings
from corral_daemon.local.process.spill import Spills
from corral_daemon.local.process.table import ProcessTable
from corral_daemon.local.proxy import Network
from corral_daemon.local.sandbox.sandbox import Sandbox
from corral_daemon.orchestrator.approvals import Approvals
from corral_daemon.orchestrator.orchestrator import Orchestrator
from corral_daemon.policy.grants import Grants
from corral_daemon.rpc.program_calls import ProgramCalls
from corral_daemon.rpc.shared import Shared
from corral_daemon.session.configure import make_context
from corral_daemon.session.link import Client, Link
from corral_daemon.tools import search
from corral_daemon.tools.audit import AuditListener
from corral_daemon.tools.context import Context
from corral_daemon.tools.dispatch import Dispatcher
from corral_daemon.tools.hooks.runner import Hooks
from corral_daemon.tools.hosted import hosted_tools
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.lifecycle import Lifecycle
from corral_daemon.tools.plan import Step, ToolSource
from corral_daemon.tools.spec import Kind
from corral_daemon.tools.steps import Steps


class Session:
    def __init__(self, shared: Shared, connection: Client, spawn: Spawner) -> None:
        self.id = secrets.token_hex(8)
        self.link = Link(self.id, connection)
        self.closed = trio.Event()
        self.closing = False
        self._shared = shared
        self._given: dict[str, Any] = {}
        self._configuring = trio.StrictFIFOLock()

        self._spills = Spills(shared.scratch)
        self._sandbox = Sandbox(shared.host, shared.poller, self._spills.path)
        around = Surroundings(
            self.link, shared.poller, shared.nursery, self._spills.open, shared.watchdog
        )
        self.processes = ProcessTable(self._sandbox, around, shared.process_owners, self.id)
        self._errands = Errands(ProcessTable(self._sandbox, around, {}, self.id))
        self._mcp = Servers(
            lambda: Sandbox(shared.host, shared.poller, None), around, self._tools_changed
        )
        self._collides = False
        self.agent = Agent(self.id, self.link)
        self._collaboration = CollaborationTools(self.agent, spawn)
        self._extensions = ExtensionTools(self.id, shared.extensions, shared.nursery)

        self._network = Network(self._sandbox, shared.poller, shared.nursery)
        audit, grants = Audit(shared.audit, self.id), Grants()
        approvals = Approvals(self.link, audit, grants)
        self.orchestrator = Orchestrator(
            self.processes, self._sandbox, self._network, approvals, grants, audit
        )
        self.program_calls = ProgramCalls(audit)
        self.patches = Tracker()

        lifecycle = Lifecycle(
            self.link, [AuditListener(audit), shared.stats, self.agent, self._extensions]
        )
        self.dispatcher = Dispatcher(lifecycle, Hooks(self.id, self._errands), self._replan)
        hosts = Hosts(Sandbox(shared.host, shared.poller, None), around, shared.own_paths)
        self._code = CodeTools(self.dispatcher, hosts, around, self._prepared_step)
        running = self.link.calls = self.dispatcher.running.values()
        self.steps = Steps(
            self._sources(), lambda: (invocation.turn for invocation in running), self._code.tools
        )

    def _sources(self) -> list[ToolSource]:
        """In the order of registration: the first with a name keeps it."""
        patch = PatchTools(self.orchestrator, self.link, self.patches)
        return [
            patch.intercepting(ShellTools(self.orchestrator, self.processes).tools),
            patch.tools,
            ResourceTools(self._mcp, self._spills.open).tools,
            ConversationTools(self.link).tools,
            ViewImage(self.orchestrator, self.link).tools,
            self._collaboration.tools,
            McpTools(self._mcp, self._spills.open).tools,
            self._extensions.tools,
            DynamicTools(self.link).tools,
            hosted_tools,
        ]

    async def configure(self, changes: dict[str, Any]) -> None:
        """If this fails, the settings stay as they were."""
        async with self._configuring:
            given = self._given | changes
            await self.adopt(await make_context(given, self.id, self._shared))
            self._given = given

    async def adopt(self, context: Context) -> None:
        """A child is given its context ready made."""
        grants = self.orchestrator.grants
        profiles = [grants.profile(context.terms, e) for e in context.environments.values()]
        for profile in profiles:
            # Warms the cell, and refuses now what the host cannot enforce.
            (await self._sandbox.keeper(profile)).release()
        await self._network.prepare(*profiles)
        await self._extensions.prepare(context)
        await self._sandbox.resize_tmp(profiles)
        self.steps.configure(context)
        self._extensions.watch(context, self._tools_changed)
        places = {e.name: [e.cwd, e.profile.name] for e in context.environments.values()}
        fields = {"approval": context.terms.policy, "environments": places}
        self.orchestrator.audit.add("session", None, fields)

    async def prepare_step(self) -> None:
        """Give the sources that start on demand their chance, before a menu is made."""
        await self._mcp.prepare(self.steps.context)
        self._refuse_collision()

    async def _prepared_step(self) -> Step:
        await self.prepare_step()
        return self.steps.current

    async def _replan(self, invocation: Invocation) -> None:
        """For a call with no step, to a tool that is not known yet."""
        call = invocation.call
        if call.key == search.KEY:
            await self.prepare_step()
        elif call.key.namespace and await self._mcp.prepare_one(
            self.steps.context, call.key.namespace
        ):
            self._refuse_collision()
        else:
            return
        invocation.step = self.steps.current
        tool = invocation.step.registry.get(call.key)
        if tool and tool.kind is Kind.SEARCH and call.kind is Kind.FUNCTION:
            call.kind = Kind.SEARCH

    def _tools_changed(self) -> None:
        if not self.steps.context.settings.strict_collisions:
            self.steps.invalidate()
            return
        # If the new tools collide, calls with no step go on under the last good plan.
        self._collides = True
        with contextlib.suppress(Refusal):
            self._refuse_collision()

    def _refuse_collision(self) -> None:
        if self._collides:
            self.steps.configure(self.steps.context)
            self._collides = False

    async def aclose(self) -> None:
        """Returns once every call has its outcome and every process is gone."""
        with trio.CancelScope(shield=True):
            if self.closing:
                await self.closed.wait()
                return
            self.closing = True
            try:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._code.aclose)
                    nursery.start_soon(self.dispatcher.cancel_all)
                    nursery.start_soon(self.program_calls.cancel_all)
                    await trio.lowlevel.checkpoint()
                    for process in self.processes:
                        if not process.gone.is_set():
                            nursery.start_soon(process.kill)
                # Only now: a call whose command has just begun is owed `aborted`, and its output.
                await self.processes.aclose()
                await self._mcp.aclose()
                await self._errands.aclose()
                await self._network.aclose()
                await self._sandbox.aclose()
                self._spills.close()
            finally:
                self.closed.set()
