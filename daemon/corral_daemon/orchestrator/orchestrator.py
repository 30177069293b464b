"""The one way from "run this" to a process."""

from corral_daemon.base.errors import Refusal
from corral_daemon.process.command import Command
from corral_daemon.process.process import Process
from corral_daemon.process.table import ProcessTable


class Orchestrator:
    def __init__(self, processes: ProcessTable) -> None:
        self._processes = processes

    async def start(self, command: Command, *, escalated: bool = False) -> Process:
        if escalated:
            raise Refusal("rejected", "this session cannot approve running outside the sandbox")
        return await self._processes.start(command)
