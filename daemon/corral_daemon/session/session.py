"""One agent's conversation: puts the layers together, and owns all that they start."""

import contextlib
import secrets
from functools import partial
from typing import Any

import trio

from corral_daemon.audit.log import SPENT, Audit
from corral_daemon.base.errors import Refusal
from corral_daemon.base.peer import LargeResults
from corral_daemon.base.spill import Spills
from corral_daemon.executor.interface import Runtime
from corral_daemon.handlers.code.hosts import ScriptHosts
from corral_daemon.handlers.code.tools import CodeTools
from corral_daemon.handlers.collaboration.agent import Agent
from corral_daemon.handlers.collaboration.family import Spawner
from corral_daemon.handlers.collaboration.tools import CollaborationTools
from corral_daemon.handlers.conversation import ConversationTools
from corral_daemon.handlers.dynamic import DynamicTools
from corral_daemon.handlers.extensions.tools import ExtensionTools
from corral_daemon.handlers.images.fitting import Images
from corral_daemon.handlers.mcp.servers import Servers
from corral_daemon.handlers.mcp.tools import McpTools, ResourceTools
from corral_daemon.handlers.patch.tools import PatchTools
from corral_daemon.handlers.patch.tracker import Tracker
from corral_daemon.handlers.shell.tools import ShellTools
from corral_daemon.handlers.view_image import ViewImage
from corral_daemon.orchestrator.approvals import Approvals
from corral_daemon.orchestrator.file_calls import FileCalls
from corral_daemon.orchestrator.grants import Grants
from corral_daemon.orchestrator.jobs import JobTable
from corral_daemon.orchestrator.orchestrator import Orchestrator
from corral_daemon.policy.profile import Profile
from corral_daemon.session.configure import make_context
from corral_daemon.session.link import Client, Link
from corral_daemon.session.remotes import Remotes, Via
from corral_daemon.session.shared import Shared
from corral_daemon.tools import search
from corral_daemon.tools.context import Context
from corral_daemon.tools.dispatch import Dispatcher
from corral_daemon.tools.formats.format import Format
from corral_daemon.tools.formats.menu import Menu
from corral_daemon.tools.hooks.runner import Hooks
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.lifecycle import Lifecycle, record_session
from corral_daemon.tools.plan import Step, ToolSource, hosted_tools
from corral_daemon.tools.spec import Kind
from corral_daemon.tools.steps import Steps


class Session:
    def __init__(
        self, shared: Shared, connection: Client, spawn: Spawner, parent: "Session | None" = None
    ) -> None:
        self.id = secrets.token_hex(8)
        self.link = Link(self.id, connection)
        self.closed = trio.Event()
        self.closing = False
        self._shared = shared
        self._given: dict[str, Any] = {}
        self._configuring = trio.StrictFIFOLock()

        audit = Audit(shared.audit, self.id, parent.orchestrator.audit if parent else None)
        audit.share.members[audit] = self._stop_unrecorded
        self._spills = Spills(shared.scratch)
        self._runtime = shared.open_runtime(self.link, self._spills)
        self._remotes = Remotes(partial(shared.open_remote, self.link, self._spills))
        # MCP servers and scripts get sandboxes of their own, out of the commands' reach. They save
        # no output: commands can read those files, and a server's log may hold its secrets.
        open_runtime = partial(shared.open_runtime, self.link)
        self._mcp = Servers(open_runtime, audit, self.link, shared.nursery, self._tools_changed)
        self._collides = False
        self.agent = Agent(self.id, self.link)
        self._collaboration = CollaborationTools(self.agent, spawn)
        self._extensions = ExtensionTools(self.id, shared.extensions, shared.nursery)

        grants = Grants()
        self.jobs = JobTable(self.id, shared.process_owners, self.link, audit, shared.nursery)
        approvals = Approvals(self.link, audit, grants)
        self._approvals = approvals
        self.orchestrator: Orchestrator = Orchestrator(self.jobs, approvals, grants, audit)
        self.patches = Tracker()
        self.files = FileCalls(self.orchestrator)

        self._hooks = Hooks(self.id, self._mcp.call_for_hook, audit)
        self._lifecycle = Lifecycle(self.link, [shared.stats], audit)
        images = Images(open_runtime)
        self.dispatcher = Dispatcher(self._lifecycle, self._hooks, self._replan, images.fit)
        hosts = ScriptHosts(open_runtime())
        self._code = CodeTools(
            self.dispatcher,
            hosts,
            self.link,
            shared.nursery,
            self._spills.open,
            self._prepared_step,
        )
        self._dynamic = DynamicTools(self.link)
        running = self.link.calls = self.dispatcher.running.values()
        self.steps = Steps(
            self._sources(), lambda: (invocation.turn for invocation in running), self._code.tools
        )

    def _sources(self) -> list[ToolSource]:
        """In the order of registration: the first with a name keeps it."""
        large = LargeResults(self.link)
        patch = PatchTools(self.orchestrator, self.link, self.patches, large)
        return [
            patch.intercepting(ShellTools(self.orchestrator).tools),
            patch.tools,
            ResourceTools(self._mcp, self._spills.open).tools,
            ConversationTools(self.link).tools,
            ViewImage(self.orchestrator, large).tools,
            self._collaboration.tools,
            McpTools(self._mcp, self._approvals, self._spills.open).tools,
            self._extensions.tools,
            self._dynamic.tools,
            hosted_tools,
        ]

    def runtime(self, via: Via) -> Runtime:
        return self._remotes.runtime(via) if via else self._runtime

    async def configure(self, changes: dict[str, Any]) -> None:
        """If this fails, the settings stay as they were."""
        async with self._configuring:
            given = self._given | changes
            umask = self._shared.umask
            await self.adopt(
                await make_context(given, self.id, self._runtime, self._remotes, umask)
            )
            self._given = given

    async def adopt(self, context: Context) -> None:
        """A child is given its context ready made."""
        profiles = [
            await self.orchestrator.grants.profile(context.policy, environment)
            for environment in context.environments.values()
        ]
        await self._extensions.prepare(context)
        await self._dynamic.prepare(context)
        by_host: dict[Via, list[Profile]] = {(): []}
        for environment, profile in zip(context.environments.values(), profiles, strict=True):
            by_host.setdefault(environment.via, []).append(profile)
        for via, hosted in by_host.items():
            await self.runtime(via).prepare(hosted)
        for environment, profile in zip(context.environments.values(), profiles, strict=True):
            self.orchestrator.audit.share.secrets.add(await environment.executor.secrets(profile))
        self.steps.configure(context)
        self._extensions.watch(context, self._tools_changed)
        # A call pays only for the listeners that the session has had a use for.
        if self.agent.parent:
            self._lifecycle.add(self.agent)
        if context.config.extensions:
            self._lifecycle.add(self._extensions)
        parent = self.agent.parent
        record_session(self.orchestrator.audit, context, profiles, parent.id if parent else None)

    def _stop_unrecorded(self) -> None:
        """Its share of the audit log is spent."""
        self.dispatcher.refusal = ("audit_failed", SPENT)
        self._shared.nursery.start_soon(self.jobs.kill_all)

    @property
    def is_working(self) -> bool:
        """Whether a call is in flight, or a command's exit is yet to be had."""
        return bool(self.dispatcher.running) or any(
            not job.end_reported if job.plan.for_model else job.state == "running"
            for job in self.jobs
        )

    def warnings(self) -> dict[str, list[str]]:
        """For the reply to a change of settings. MCP servers may have yet to list their tools."""
        step = self.steps.current
        found = step.warnings(all_listed=not step.context.config.mcp_servers)
        lists = {
            "warnings": [text for _, text in found],
            "rule_warnings": [text for setting, text in found if setting == "rules"],
        }
        return {key: texts for key, texts in lists.items() if texts}

    async def prepare_step(self) -> None:
        """Give the sources that start on demand their chance, before a menu is made."""
        await self._mcp.prepare(self.steps.context)
        self._refuse_collision()

    async def open_step(self, format: Format, added: list[ToolSource]) -> tuple[int, Menu]:
        """`added` are the sources that only this step has."""
        await self.prepare_step()
        context = self.steps.context
        chosen = await self._extensions.choose(context)
        if not (chosen or added):
            return self.steps.open(format)
        replaced: dict[ToolSource, ToolSource] = {self._extensions.tools: chosen} if chosen else {}
        return self.steps.open_own(format, context, replaced, added)

    async def set_login(self, server: str, *, wanted: bool) -> None:
        await self._mcp.named(self.steps.context, server).server.set_login(wanted=wanted)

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
                    await trio.lowlevel.checkpoint()
                    nursery.start_soon(self.jobs.kill_all)
                # Only now: a call whose command has just begun is owed `aborted`, and its output.
                await self.jobs.aclose()
                await self._mcp.aclose()
                await self._hooks.aclose()
                await self._remotes.aclose()
                await self._runtime.aclose()
                self._spills.close()
            finally:
                del self.orchestrator.audit.share.members[self.orchestrator.audit]
                self.closed.set()
