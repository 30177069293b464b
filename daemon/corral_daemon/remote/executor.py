"""The near side's runtime, executors and files. executor/interface.py describes each method.

They outlast a link. What the far side keeps for them is made again on the next link, when it is
first needed. Commands and open blocks are not: they end with their link.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from os.path import basename
from typing import Any, TypeVar, cast

import msgspec
import trio

from corral_daemon.base.errors import Refusal
from corral_daemon.base.peer import Peer
from corral_daemon.base.poller import Poller
from corral_daemon.base.settings import Settings
from corral_daemon.executor.checkpoints import ChangeObserver
from corral_daemon.executor.interface import Executor, Layers, ProfileSource
from corral_daemon.executor.process import (
    ExecPlan,
    Finished,
    Observer,
    Running,
    Service,
    WaitCondition,
)
from corral_daemon.policy.profile import Profile
from corral_daemon.policy.requirements import Requirements
from corral_daemon.remote.carrier import Carrier, Route
from corral_daemon.remote.forms import CALLS, Form, Opened
from corral_daemon.remote.link import Lease, Link
from corral_daemon.remote.process import OpenSpill, RemoteProcess, ServiceStdout

T = TypeVar("T")


@dataclass(frozen=True)
class NearServices:
    """What a remote runtime needs of this host."""

    peer: Peer
    poller: Poller
    nursery: trio.Nursery
    open_spill: OpenSpill
    read_profile: Callable[[ProfileSource], Layers]
    check_condition: Callable[[WaitCondition], None]
    silence_seconds: float


def _forwards(role: str) -> Callable[[type[T]], type[T]]:
    """Gives a class each `async` method of that role that it lacks, as a call of its `_call`."""

    def forwarder(form: Form) -> Callable[..., Awaitable[Any]]:
        async def forward(self: Any, *args: Any, **keywords: Any) -> Any:
            bound = form.signature.bind(self, *args, **keywords)
            bound.apply_defaults()
            return await self._call(form, *list(bound.arguments.values())[1:])

        return forward

    def decorate(cls: type[T]) -> type[T]:
        for form in CALLS.values():
            is_plain = form.waits and not form.is_block
            if form.role == role and is_plain and not hasattr(cls, form.method):
                setattr(cls, form.method, forwarder(form))
        return cls

    return decorate


class RemoteRuntime:
    def __init__(self, via: tuple[str, ...], services: NearServices) -> None:
        """It starts no program until it is first used."""
        self.via = via
        self.program_variables: Mapping[str, str] = {}
        self.services = services
        self._link: Link | None = None
        self._old_links: list[Link] = []  # Whose programs may still be ending.
        self._connecting = trio.StrictFIFOLock()
        self._greeting = trio.CancelScope()
        self._attempts = 0
        self._refusal: Refusal | None = None  # The last attempt's.
        self._closed = False
        self._latest: dict[str, RemoteExecutor] = {}  # By workspace.
        self._prepared: Sequence[Profile] = ()
        self._settings: Settings | None = None

    @property
    def is_connected(self) -> bool:
        return self._link is not None and self._link.is_up

    async def link(self) -> Link:
        """Calls that wait for one attempt share its failure, and do not each wait for another."""
        attempts = self._attempts
        async with self._connecting:
            if self._refusal and attempts != self._attempts:
                raise Refusal(self._refusal.code, self._refusal.message)
            self._refusal = None
            try:
                if not (self._closed or self.is_connected):
                    with trio.CancelScope() as self._greeting:
                        await self._connect()
            except Refusal as refusal:
                self._attempts, self._refusal = self._attempts + 1, refusal
                raise
        if self._closed or self._link is None:
            raise Refusal("unknown_session", "the session has closed")
        return self._link

    async def _connect(self) -> None:
        services = self.services
        carrier = Carrier(Route(self.via, self.program_variables), services.poller)
        try:
            await carrier.greet(services.silence_seconds)
        except BaseException:
            await carrier.aclose(patient=False)
            raise
        link = Link(
            carrier, services.silence_seconds, services.peer, services.poller, services.nursery
        )
        self._old_links = [link, *(old for old in self._old_links if not old.closed.is_set())]
        try:
            if self._settings:
                await self._check_settings(link, self._settings)
            # The ports that it publishes, and the size of its /tmp. A command meets any refusal.
            with suppress(Refusal):
                await self._prepare(link, self._prepared)
        except BaseException:
            link.close()
            raise
        self._link = link

    async def check_settings(self, settings: Settings) -> None:
        before, self._settings = self._settings, None
        try:
            await self._check_settings(await self.link(), settings)
            before = settings
        finally:
            self._settings = before

    async def _check_settings(self, link: Link, settings: Settings) -> None:
        await link.call(CALLS["Far.check_settings"], 0, (settings.approval, settings.one_shot))

    async def open_executor(self, cwd: str, variables: Mapping[str, str], umask: int) -> Executor:
        link = await self.link()
        lease = link.lease()
        opened = await link.call(CALLS["Far.open"], 0, (cwd, variables, umask), lease)
        return self._executor(opened, variables, umask, lease)

    def adopt_executor(self, model: Executor, variables: Mapping[str, str]) -> Executor:
        other = cast(RemoteExecutor, model)
        self.program_variables = other.runtime.program_variables
        self._settings = other.runtime._settings
        return self._executor(other.opened, variables, other.umask, None)

    def _executor(
        self, opened: Opened, variables: Mapping[str, str], umask: int, lease: Lease | None
    ) -> Executor:
        executor = RemoteExecutor(self, opened, variables, umask, lease)
        self._latest[executor.path_context.workspace] = executor
        return cast(Executor, executor)

    async def prepare(self, profiles: Sequence[Profile]) -> None:
        await self._prepare(await self.link(), profiles)
        self._prepared = profiles

    async def _prepare(self, link: Link, profiles: Sequence[Profile]) -> None:
        for profile in profiles:
            await self._latest[profile.workspace].open_on(link)
        if profiles:
            await link.call(CALLS["Far.prepare"], 0, (profiles,))

    async def aclose(self) -> None:
        self._closed = True
        self._greeting.cancel()
        with trio.CancelScope(shield=True):
            async with self._connecting:
                if self._link:
                    self._link.is_lost = False
                    with suppress(Refusal):
                        await self._link.call(CALLS["Far.aclose"], 0, ())
                    self._link.close()
                for link in self._old_links:
                    await link.closed.wait()
                self._latest.clear()


@_forwards("Executor")
class RemoteExecutor:
    def __init__(
        self,
        runtime: RemoteRuntime,
        opened: Opened,
        variables: Mapping[str, str],
        umask: int,
        lease: Lease | None,
    ) -> None:
        self.opened = opened
        self.umask = umask
        self.path_context = replace(opened.path_context, variables=variables)
        self.runtime = runtime
        self._lease = lease
        self._opening = trio.StrictFIFOLock()
        self._knows_login = False

    @property
    def checkpoints(self) -> "RemoteCheckpoints":
        return RemoteCheckpoints(self)

    async def lease(self) -> Lease:
        if self._lease and self._lease.link.is_up:
            return self._lease
        return await self.open_on(await self.runtime.link())

    async def open_on(self, link: Link) -> Lease:
        async with self._opening:
            if self._lease is None or self._lease.link is not link:
                where, lease = self.path_context, link.lease()
                arguments = where.workspace, where.variables, self.umask
                opened: Opened = await link.call(CALLS["Far.open"], 0, arguments, lease)
                if opened.path_context.workspace != where.workspace:
                    raise Refusal("invalid_params", f"cwd: {where.workspace} has become a link")
                self.opened, self._lease, self._knows_login = opened, lease, False
            return self._lease

    async def _call(self, form: Form, *arguments: Any) -> Any:
        sent = list(arguments)
        for index, name in enumerate(form.passing):
            if form.signature.parameters[name].annotation == ProfileSource:
                sent[index] = await self._layers(sent[index])
            elif isinstance(sent[index], Requirements):
                sent[index] = _without_rules(sent[index])
        lease = await self.lease()
        result = await lease.link.call(form, lease.handle, sent)
        if isinstance(result, Profile):
            # What is asked, and what `approved_always` saves, depends on these.
            is_confined = form.method == "without_writes" or _is_confined(sent[0])
            if (result.confined, result.workspace) != (is_confined, self.path_context.workspace):
                raise lease.link.reject("a profile is not the one that was asked for")
        return result

    async def _layers(self, source: ProfileSource) -> Layers:
        """A profile's files are this host's."""
        if isinstance(source, Layers):
            return source
        return await trio.to_thread.run_sync(self.runtime.services.read_profile, source)

    async def describe(self, profile: Profile, source: ProfileSource) -> Any:
        try:
            layers = await self._layers(source)
        except Refusal:  # A file has changed since the session read it.
            layers = Layers(profile.base, {})
        return await self._call(CALLS["Executor.describe"], profile, layers)

    async def secrets(self, profile: Profile) -> dict[str, str]:
        """They stay on their host, which could otherwise blank any word out of the audit log."""
        return {}

    def shell(self, wanted: str = "") -> str:
        return self.opened.shells.get(basename(wanted), "/bin/sh")

    def check_condition(self, condition: WaitCondition) -> None:
        self.runtime.services.check_condition(condition)

    async def start(
        self, plan: ExecPlan, profile: Profile, observer: Observer
    ) -> Finished | Running:
        process, finished = await self._start("Executor.start", plan, profile, observer)
        return finished or process

    async def spawn(
        self, plan: ExecPlan, profile: Profile, observer: Observer | None = None
    ) -> Running:
        return (await self._start("Executor.spawn", plan, profile, observer))[0]

    async def spawn_service(self, plan: ExecPlan, profile: Profile) -> Service:
        process, _ = await self._start("Executor.spawn_service", plan, profile, None)
        return Service(process, ServiceStdout(process.lease))

    async def _start(
        self, name: str, plan: ExecPlan, profile: Profile, observer: Observer | None
    ) -> tuple[RemoteProcess, Finished | None]:
        own, is_service = await self.lease(), name == "Executor.spawn_service"
        link, lease = own.link, own.link.lease()
        if plan.session_env is not None:  # All of a client's variables, and none of them named.
            plan = plan._replace(session_env=None)
        streams = 1 if plan.for_model or plan.tty or is_service else 2
        open_spill = self.runtime.services.open_spill
        process = RemoteProcess(
            plan, lease, observer, streams, open_spill, self.opened.spill_folder
        )
        arguments = (plan, profile) if is_service else (plan, profile, observer)
        try:
            started = await link.call(CALLS[name], own.handle, arguments, lease)
        except BaseException:
            link.forget(lease.handle)
            raise
        return process, process.begin(started)

    async def load_login(self, profile: Profile, call_id: str) -> None:
        await self.lease()
        if not self._knows_login:
            await self._call(CALLS["Executor.load_login"], profile, call_id)
            self._knows_login = True

    @asynccontextmanager
    async def files(self, profile: Profile) -> AsyncIterator["RemoteFiles"]:
        files = RemoteFiles(profile)
        async with self.block("Executor.files", files, profile) as (files.lease, files.enforced):
            yield files

    @asynccontextmanager
    async def block(
        self, name: str, observer: object, *arguments: Any
    ) -> AsyncIterator[tuple[Lease, Any]]:
        """Keeps a context manager of the far side open."""
        own = await self.lease()
        link, lease = own.link, own.link.lease()
        link.observers[lease.handle] = observer
        try:
            value = await link.call(CALLS[name], own.handle, arguments, lease)
            try:
                yield lease, value
            finally:
                # A link that is down has ended the block, and what was done in it stands.
                with trio.CancelScope(shield=True), suppress(Refusal):
                    await link.call(CALLS["Far.leave"], 0, (lease.handle,))
        finally:
            link.forget(lease.handle)


def _is_confined(asked: Profile | Layers) -> bool:
    return asked.confined if isinstance(asked, Profile) else asked.base != "danger-full-access"


def _without_rules(requirements: Requirements) -> Requirements:
    """Those are applied on this side."""
    files = requirements.files.items()
    return Requirements({path: msgspec.structs.replace(file, rules=()) for path, file in files})


@_forwards("Checkpoints")
class RemoteCheckpoints:
    def __init__(self, executor: RemoteExecutor) -> None:
        self._executor = executor

    async def _call(self, form: Form, *arguments: Any) -> Any:
        lease = await self._executor.lease()
        return await lease.link.call(form, lease.handle, arguments)

    def recording(
        self, profile: Profile, call_id: str, summary: str, observer: ChangeObserver
    ) -> AbstractAsyncContextManager[object]:
        arguments = profile, call_id, summary, observer
        return self._executor.block("Checkpoints.recording", _Changes(observer), *arguments)

    def tell_notices(self, observer: ChangeObserver) -> None:
        """The far side has told them with a live command's changes."""


class _Changes:
    """Of an observer, only what a block may call."""

    def __init__(self, observer: ChangeObserver) -> None:
        self.noticed = observer.noticed
        self.changed = observer.changed


@_forwards("Files")
class RemoteFiles:
    lease: Lease
    enforced: dict[str, Any]

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.confined = profile.confined
        self._notices: list[str] = []

    async def _call(self, form: Form, *arguments: Any) -> Any:
        return await self.lease.link.call(form, self.lease.handle, arguments)

    def noticed(self, notice: str) -> None:
        self._notices.append(notice)

    def take_notices(self) -> list[str]:
        notices, self._notices = self._notices, []
        return notices
