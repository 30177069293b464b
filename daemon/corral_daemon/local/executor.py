"""The executor for this host. executor/interface.py describes each method."""

import os
import time
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import trio

from corral_daemon.base.errors import Refusal
from corral_daemon.base.peer import Peer
from corral_daemon.base.poller import Poller
from corral_daemon.base.spill import Spills
from corral_daemon.executor.files import Files
from corral_daemon.executor.interface import (
    Executor,
    Explainable,
    Explanation,
    ProfileSource,
    Proposal,
    Remark,
)
from corral_daemon.executor.process import (
    ExecPlan,
    Finished,
    Observer,
    Running,
    Service,
    WaitCondition,
)
from corral_daemon.local.denials.collector import DenialCollector
from corral_daemon.local.home.view import for_login
from corral_daemon.local.process.launch import Launched, launch
from corral_daemon.local.process.process import Process, ProcessServices, finish_at_once
from corral_daemon.local.process.programs import Programs
from corral_daemon.local.process.variables import LOGIN_SCRIPT, Variables, find_shell
from corral_daemon.local.process.watchdog import Watchdog
from corral_daemon.local.profiles import compare, describe, explain, learn, resolve, risks, sources
from corral_daemon.local.proxy import Network
from corral_daemon.local.sandbox import copies
from corral_daemon.local.sandbox.files import open_files
from corral_daemon.local.sandbox.host import Host
from corral_daemon.local.sandbox.sandbox import Sandbox
from corral_daemon.local.terminal.screen import Screen, require_emulator
from corral_daemon.local.terminal.waiting import Condition
from corral_daemon.local.workspace.checkpoints.service import LocalCheckpoints
from corral_daemon.local.workspace.checkpoints.tracker import Call
from corral_daemon.local.workspace.checkpoints.trackers import Trackers
from corral_daemon.local.workspace.protection.service import Guards, Protection, Watched
from corral_daemon.policy.denial import Denial
from corral_daemon.policy.limits import Limits
from corral_daemon.policy.paths import PathContext
from corral_daemon.policy.profile import Grant, Profile
from corral_daemon.policy.requirements import Requirements

_LOGIN_SECONDS = 10
# No timer runs during the wait for a brief command, so a shorter timeout would be missed.
_BRIEF_SECONDS = 1


class LocalRuntime:
    def __init__(
        self,
        host: Host,
        poller: Poller,
        nursery: trio.Nursery,
        watchdog: Watchdog,
        trackers: Trackers,
        guards: Guards,
        own_paths: tuple[str, ...],
        peer: Peer,
        spills: Spills | None,
    ) -> None:
        """With no `spills`, output that does not fit in memory is dropped."""
        self.host = host
        self.sandbox = Sandbox(host, poller, spills.path if spills else None)
        self.network = Network(self.sandbox, poller, nursery, spills.path if spills else None)
        self.programs = Programs(spills.path) if spills else None
        open_spill = spills.open if spills else lambda: None
        self.services = ProcessServices(peer, poller, nursery, open_spill, watchdog)
        self._own_paths = own_paths
        self._trackers = trackers
        self.protection = Protection(guards, self.sandbox.retire, notes_objects=host.notifies)
        self._places: dict[str, PathContext] = {}  # By workspace.
        self._checkpoints: dict[str, LocalCheckpoints] = {}

    def checkpoints(self, where: PathContext) -> LocalCheckpoints:
        """They outlast the executors, which each change of settings replaces."""
        self._places[where.workspace] = where
        if where.workspace not in self._checkpoints:
            made = LocalCheckpoints(self._trackers, where, self.protection)
            self._checkpoints[where.workspace] = made
        return self._checkpoints[where.workspace]

    async def open_executor(self, cwd: str, variables: Mapping[str, str], umask: int) -> Executor:
        if not os.path.isabs(cwd):
            raise Refusal("invalid_params", f"cwd must be an absolute path, not {cwd!r}")
        if not os.path.isdir(cwd):
            problem = "is not a folder" if os.path.lexists(cwd) else "does not exist"
            raise Refusal("invalid_params", f"cwd: {cwd} {problem}")
        homes = sources.account_homes()
        where = PathContext(os.path.realpath(cwd), variables, self._own_paths, homes)
        return LocalExecutor(self, where, umask)

    def adopt_executor(self, model: Executor, variables: Mapping[str, str]) -> Executor:
        assert isinstance(model, LocalExecutor)
        return LocalExecutor(self, replace(model.path_context, variables=variables), model.umask)

    async def prepare(self, profiles: Sequence[Profile]) -> None:
        for profile in profiles:
            whole = await self.protection.complete(profile, self._places[profile.workspace])
            keeper = await self.sandbox.keeper(whole)
            keeper.release()
        await self.network.prepare(*profiles)
        await self.sandbox.resize_tmp(profiles)

    async def aclose(self) -> None:
        with trio.CancelScope(shield=True):
            await self.network.aclose()
            await self.sandbox.aclose()
            for checkpoints in self._checkpoints.values():
                checkpoints.close()
            self.protection.close()


class LocalExecutor:
    def __init__(self, runtime: LocalRuntime, path_context: PathContext, umask: int) -> None:
        self.path_context = path_context
        self.umask = umask
        self.checkpoints = runtime.checkpoints(path_context)
        self._runtime = runtime
        self._variables = Variables(path_context.variables)

    # Commands

    def shell(self, wanted: str = "") -> str:
        return find_shell(wanted, self.path_context.variables.get("SHELL", ""))

    async def start(
        self, plan: ExecPlan, profile: Profile, observer: Observer
    ) -> Finished | Running:
        interactive = plan.tty or plan.stdin or plan.stream
        hurried = plan.timeout is not None and plan.timeout <= _BRIEF_SECONDS
        if interactive or hurried:
            return await self.spawn(plan, profile, observer)
        call = await self.checkpoints.begin(profile, plan.call_id, plan.argv, observer)
        services, began = self._runtime.services, time.monotonic()
        denials = DenialCollector(plan, profile, self.path_context, observer)
        launched = await self._launch(plan, profile, denials, call, services.peer)
        watched = launched.watched
        if watched and launched.exited and watched.is_due():
            await watched.settle()
        if call and launched.exited and call.tracker.is_due():
            await call.settle()
        finished = finish_at_once(launched, began, denials, services)
        if finished and watched:
            watched.end()
        if finished and call:
            call.end()
        return finished or Process(plan, launched, None, began, denials, services, call)

    async def spawn(
        self, plan: ExecPlan, profile: Profile, observer: Observer | None = None
    ) -> Running:
        # Before the launch, so that a failure leaves no process.
        screen = Screen(plan.rows, plan.cols) if plan.tty else None
        denials = DenialCollector(plan, profile, self.path_context, observer) if observer else None
        call = None
        if observer:
            call = await self.checkpoints.begin(profile, plan.call_id, plan.argv, observer)
        began = time.monotonic()
        launched = await self._launch(plan, profile, denials, call)
        return Process(plan, launched, screen, began, denials, self._runtime.services, call)

    async def spawn_service(self, plan: ExecPlan, profile: Profile) -> Service:
        launched = await self._launch(plan, profile, None)
        stdout = trio.lowlevel.FdStream(launched.outputs.pop(0))
        process = Process(plan, launched, None, time.monotonic(), None, self._runtime.services)
        return Service(process, stdout)

    async def _launch(
        self,
        plan: ExecPlan,
        profile: Profile,
        denials: DenialCollector | None,
        call: Call | None = None,
        brief_for: Peer | None = None,
    ) -> Launched:
        sandbox, network = self._runtime.sandbox, self._runtime.network
        watched: Watched | None = None
        try:
            whole, watched = await self._runtime.protection.begin(
                profile, self.path_context, denials.observer.noticed if denials else None
            )
            variables, vault = self._variables.packed(plan, whole), None
            if plan.programs and self._runtime.programs:
                variables = self._runtime.programs.offer(plan.programs, variables, plan.argv[-1])
            if profile.proxy_credentials:
                vault = await network.vault(profile, self.path_context)
                variables = vault.with_stand_ins(variables)
            if denials and profile.confined:
                where, observer = self.path_context, denials.observer
                denials.ticket = await network.admit(profile, where, vault, observer, denials.add)
                variables += denials.ticket.variables
            if denials and watched:
                watched.denied = denials.add
            launched = await launch(sandbox, plan, whole, variables, self.umask, brief_for)
        except BaseException:
            if denials:
                denials.close_proxy()
            if watched:
                await watched.settle()
                watched.end()
            if call:
                await call.settle()  # It may have run before it was cancelled.
                call.end()
            raise
        if denials and denials.ticket:
            denials.ticket.keeper = launched.keeper
        if watched:
            watched.read_only = launched.keeper.view.paths.read_only
            launched = launched._replace(watched=watched)
        if denials and sandbox.notices:
            for notice in sandbox.take_notices():
                denials.observer.noticed(notice)
        return launched

    async def load_login(self, profile: Profile, call_id: str) -> None:
        if self._variables.knows_login:
            return
        profile = for_login(profile)
        shell, cwd = self.shell(), profile.workspace
        plan = ExecPlan(call_id, [shell, "-lc", LOGIN_SCRIPT], cwd, timeout=_LOGIN_SECONDS)
        process = await self.spawn(plan, profile)
        try:
            await process.exited.wait()
        finally:
            await process.kill()
        stdout = process.outputs[0]
        _, listing = stdout.read(0, stdout.size)
        given = self._variables.packed(plan, profile)
        if profile.proxy_credentials:  # Or stand-ins would pass for what the start-up files set.
            vault = await self._runtime.network.vault(profile, self.path_context)
            given = vault.with_stand_ins(given)
        if process.exit_code != 0 or not self._variables.learn_login(listing, given, profile):
            timed_out = process.status.timed_out
            problem = "timed out" if timed_out else f"exited with code {process.exit_code}"
            message = f"the login shell {shell} {problem}; retry without login"
            raise Refusal("launch_failed", message)

    def check_condition(self, condition: WaitCondition) -> None:
        Condition(condition.pattern, condition.quiet_seconds)
        if condition.on_screen:
            require_emulator()

    # Files

    @asynccontextmanager
    async def files(self, profile: Profile) -> AsyncIterator[Files]:
        sandbox, protection = self._runtime.sandbox, self._runtime.protection
        whole, watched = await protection.begin(profile, self.path_context, sandbox.notices.append)
        try:
            async with open_files(sandbox, whole, self.umask) as files:
                yield files
        finally:
            if watched:
                await watched.settle()
                watched.end()

    async def _completed(self, profile: Profile) -> Profile:
        return await self._runtime.protection.complete(profile, self.path_context)

    async def real_path(self, path: str) -> str:
        return os.path.realpath(path)

    # Profiles

    async def resolve(self, source: ProfileSource) -> Profile:
        where = self.path_context
        if isinstance(source, str) and source in sources.BUILT_IN:
            profile = resolve.resolve(source, where)
        else:  # A long one takes a second to read.
            profile = await trio.to_thread.run_sync(resolve.resolve, source, where)
        return profile

    async def without_writes(self, profile: Profile) -> Profile:
        return sources.without_writes(profile, self.path_context)

    async def cap(self, profile: Profile, requirements: Requirements) -> Profile:
        return requirements.cap_profile(profile, self.path_context, os.path.realpath)

    async def limits(self, profile: Profile) -> Limits:
        return self._runtime.host.limits(profile)

    async def pin_grant(self, wanted: Any) -> Grant:
        # A network set in it can take seconds.
        return await trio.to_thread.run_sync(resolve.pin_grant, wanted, self.path_context)

    async def widen(self, profile: Profile, grant: Grant, requirements: Requirements) -> Profile:
        if grant.get("files", {}).get("write"):
            await self._completed(profile)  # So that what git runs is known.
        if resolve.names_a_set(grant):  # It is from a rules file.
            return await trio.to_thread.run_sync(self._widen, profile, requirements, grant)
        return self._widen(profile, requirements, grant)

    def _widen(self, profile: Profile, requirements: Requirements, grant: Grant) -> Profile:
        is_guarded = self._runtime.protection.is_guarded
        wider = resolve.with_grant(profile, grant, self.path_context, is_guarded)
        return requirements.cap_profile(wider, self.path_context, os.path.realpath)

    async def describe(self, profile: Profile, source: ProfileSource) -> dict[str, Any]:
        profile = replace(profile, found=(await self._completed(profile)).found)
        host, where = self._runtime.host, self.path_context
        return await trio.to_thread.run_sync(
            describe.describe_profile, host, profile, source, where
        )

    async def secrets(self, profile: Profile) -> dict[str, str]:
        whole = await self._completed(profile)
        files = self._runtime.sandbox.copied_files(whole)
        if whole.found:
            files.update(whole.found.stand_ins, whole.found.git_configs)
        return copies.secrets_in_files(sorted(files - {copies.ACCOUNTS}))

    async def risks(self, profile: Profile) -> list[Remark]:
        return await risks.find(profile, self.path_context, partial(self.spawn, profile=profile))

    async def compare(
        self, old: ProfileSource, new: ProfileSource
    ) -> tuple[list[Remark], list[Remark]]:
        host, where = self._runtime.host, self.path_context
        both = [await trio.to_thread.run_sync(compare.resolved, each, where) for each in (old, new)]
        if any(map(compare.names_inner_path, both)):  # So that what git runs is known.
            await self._completed(sources.built_in("workspace", where))
        widenings = partial(compare.widenings, host, where, self._runtime.protection.is_guarded)
        return widenings(*both), widenings(*reversed(both))

    async def explain(self, profile: Profile, operation: Explainable, target: str) -> Explanation:
        profile = await self._completed(profile)
        return explain.explain(self._runtime.host, profile, self.path_context, operation, target)

    async def propose(
        self, profile: Profile, denials: Iterable[Denial], requirements: Requirements
    ) -> Proposal:
        check = partial(self._widen, profile, requirements)
        where = self.path_context
        return await trio.to_thread.run_sync(learn.propose, denials, profile, where, check)
