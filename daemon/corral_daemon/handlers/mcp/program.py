"""Runs a server's program, in a cell of its own."""

import contextlib
import errno
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace

import trio

from corral_daemon.base import limits
from corral_daemon.handlers.mcp.endpoint import Program
from corral_daemon.local.process.command import Command
from corral_daemon.local.process.environment import Environment, open_environment, pack_variables
from corral_daemon.local.process.launch import launch
from corral_daemon.local.process.process import Process, Surroundings
from corral_daemon.local.sandbox.sandbox import Sandbox
from corral_daemon.policy.requirements import Requirements

_STDERR_LENGTH = 2000


@dataclass(frozen=True)
class Running:
    process: Process
    stdout: trio.lowlevel.FdStream


class Launcher:
    def __init__(
        self, program: Program, new_sandbox: Callable[[], Sandbox], around: Surroundings
    ) -> None:
        self._program = program
        self._new_sandbox = new_sandbox
        self._around = replace(around, open_spill=_no_spill)
        # Kept for restarts: a link planted since must not widen the profile.
        self._environment: Environment | None = None
        self._latest: Process | None = None

    def last_words(self) -> str:
        """The end of the latest run's stderr, ready to follow an error message."""
        tail = self._latest.outputs[0].peek()[-_STDERR_LENGTH:].strip() if self._latest else ""
        return f". Its stderr ends with:\n{tail}" if tail else ""

    @contextlib.asynccontextmanager
    async def run(self) -> AsyncIterator[Running]:
        """On the way out, the whole tree ends."""
        self._latest = None
        command = await self._command()
        sandbox = self._new_sandbox()
        try:
            launched = await launch(sandbox, command)
            # The process would buffer stdout and drop what overflows, so it gets stderr alone.
            stdout = trio.lowlevel.FdStream(launched.outputs.pop(0))
            self._latest = process = Process(0, command, launched, time.monotonic(), self._around)
            try:
                yield Running(process, stdout)
            finally:
                await _stop(process)
                await trio.aclose_forcefully(stdout)
        finally:
            await sandbox.aclose()

    async def _command(self) -> Command:
        program, place = self._program, self._program.place
        if self._environment is None:
            wanted = "danger-full-access" if program.profile is None else program.profile
            self._environment = await open_environment(
                "mcp", place.workspace, wanted, place.variables, program.umask, place.own
            )
        # The model drives a server as it does a shell, so the same ceilings hold.
        profile = Requirements.load().cap_profile(self._environment.profile, place)
        bare = replace(self._environment, place=replace(place, variables=program.inherited))
        variables = pack_variables(bare.variables(profile, plain=False) | program.given)
        command = Command("", list(program.argv), program.cwd, profile, variables, program.umask)
        command.stdin = command.silent = True
        return command


async def _stop(process: Process) -> None:
    """The protocol asks for the end of input first, and for signals only after that."""
    if process.stdin:
        process.stdin.close()
    with trio.CancelScope(shield=True), trio.move_on_after(limits.GRACE_SECONDS):
        await process.exited.wait()
    await process.kill()


def _no_spill() -> tuple[int, str]:
    """The session's commands can read spill files, and a server's log may hold its secrets."""
    raise OSError(errno.EPERM, "a server's stderr stays in memory")
