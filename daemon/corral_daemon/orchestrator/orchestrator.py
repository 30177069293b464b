"""The one way from "run this" to a process."""

from contextlib import AbstractAsyncContextManager

from corral_daemon.base.errors import Refusal
from corral_daemon.process.command import Command
from corral_daemon.process.environment import Environment
from corral_daemon.process.process import Process
from corral_daemon.process.table import ProcessTable
from corral_daemon.sandbox.files import Files, open_files
from corral_daemon.sandbox.sandbox import Sandbox


class Orchestrator:
    def __init__(self, processes: ProcessTable, sandbox: Sandbox) -> None:
        self._processes = processes
        self._sandbox = sandbox

    def files(self, environment: Environment) -> AbstractAsyncContextManager[Files]:
        return open_files(self._sandbox, environment.profile, environment.umask)

    async def start(self, command: Command, *, escalated: bool = False) -> Process:
        if escalated:
            raise Refusal("rejected", "this session cannot approve running outside the sandbox")
        return await self._processes.start(command)
