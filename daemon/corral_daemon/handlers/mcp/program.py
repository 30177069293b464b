"""Runs a server's program, in a sandbox of its own."""

import contextlib
from collections.abc import AsyncIterator, Callable

import trio

from corral_daemon.audit.log import Audit
from corral_daemon.base import config, limits
from corral_daemon.executor.interface import Runtime
from corral_daemon.executor.process import ExecPlan, Running, Service
from corral_daemon.handlers.mcp.config import Program
from corral_daemon.policy import home
from corral_daemon.policy.profile import Profile
from corral_daemon.policy.requirements import Requirements

_STDERR_LENGTH = 2000


class Launcher:
    def __init__(
        self, name: str, program: Program, open_runtime: Callable[[], Runtime], audit: Audit
    ) -> None:
        self._name = name
        self._audit = audit
        self._program = program
        self._open_runtime = open_runtime
        # Kept for restarts: a link planted since must not widen it.
        self._profile: Profile | None = None
        self._latest: Running | None = None

    def last_words(self) -> str:
        """The end of the latest run's stderr, ready to follow an error message."""
        tail = self._latest.outputs[0].peek()[-_STDERR_LENGTH:].strip() if self._latest else ""
        return f". Its stderr ends with:\n{tail}" if tail else ""

    @contextlib.asynccontextmanager
    async def run(self) -> AsyncIterator[Service]:
        """On the way out, the whole tree ends."""
        self._latest = None
        async with contextlib.aclosing(self._open_runtime()) as runtime:
            service = await self._start(runtime)
            self._latest = service.process
            try:
                yield service
            finally:
                await _stop(service.process)
                await trio.aclose_forcefully(service.stdout)

    async def _start(self, runtime: Runtime) -> Service:
        program, where = self._program, self._program.path_context
        # All of the session's variables say where its credentials are. The server gets only a few.
        variables = home.leading_to(where.variables, program.argv, program.cwd, program.given)
        resolver = await runtime.open_executor(where.workspace, variables, program.umask)
        if self._profile is None:
            source = "danger-full-access" if program.profile is None else program.profile
            self._profile = await resolver.resolve(source)
        # The model drives a server as it does a shell, so the same ceilings hold.
        profile = await resolver.cap(self._profile, await config.in_thread(Requirements.load))
        executor = runtime.adopt_executor(resolver, program.inherited)
        plan = ExecPlan("", program.argv, program.cwd, stdin=True, env=program.given)
        # Its arguments stay out, as people put passwords there.
        fields = {"kind": "mcp_server", "name": self._name, "sandboxed": profile.confined}
        self._audit.commit("external", None, fields | {"rights": self._audit.rights(profile)})
        return await executor.spawn_service(plan, profile)


async def _stop(process: Running) -> None:
    """The protocol asks for the end of input first, and for signals only after that."""
    if process.stdin:
        process.stdin.close()
    with trio.move_on_after(limits.GRACE_SECONDS, shield=True):
        await process.exited.wait()
    await process.kill()
