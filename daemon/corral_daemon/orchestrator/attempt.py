"""One run of a command: its way out to the network, its denials and its audit records."""

import re
import shlex
from collections.abc import Awaitable, Callable, Sequence

from corral_daemon.audit.log import Audit
from corral_daemon.base import limits
from corral_daemon.local.denials import observed
from corral_daemon.local.denials.denials import MAX_DENIALS, read_denials
from corral_daemon.local.process.command import Command
from corral_daemon.local.process.process import Process
from corral_daemon.local.process.table import ProcessTable
from corral_daemon.local.proxy import Network, Ticket
from corral_daemon.local.workspace.git.symptoms import pathless_denial
from corral_daemon.policy.denial import Denial
from corral_native.output import Output

# An error is near the end of the output, unless it is the first of many lines.
_EVIDENCE_BYTES = 32 << 10


class Attempt:
    def __init__(self, command: Command, audit: Audit) -> None:
        self._command = command
        self._audit = audit
        self._ticket: Ticket | None = None
        self._limit_at_exit: str | None = None
        self._seen: set[tuple[str, str]] = set()

    async def start(
        self,
        processes: ProcessTable,
        network: Network,
        approve_host: Callable[[str, int], Awaitable[bool]],
        fields: dict[str, object],
    ) -> Process:
        command, profile = self._command, self._command.profile
        command.watcher = self
        fields |= {"command": command.argv, "cwd": command.cwd, "profile": profile.name}
        fields["sandboxed"] = profile.confined
        if not profile.confined:
            self._audit.commit("attempt", command.call_id, fields)
            return await self._launch(processes)
        self._audit.add("attempt", command.call_id, fields)
        self._ticket = await network.admit(profile, approve_host, self.denied)
        command.variables += self._ticket.variables
        try:
            return await self._launch(processes)
        except BaseException:
            self.gone()
            raise

    async def _launch(self, processes: ProcessTable) -> Process:
        process = await processes.start(self._command)
        for notice in self._command.notices:
            self._audit.add("notice", self._command.call_id, {"text": notice})
        return process

    def denied(self, denial: Denial) -> None:
        key = (denial.operation, denial.target)
        most = limits.TRACED_DENIALS if self._command.profile.trace else 8 * MAX_DENIALS
        if denial.operation == "git":  # One file, such as the config, is refused for many reasons.
            key, most = (denial.evidence, denial.target), most + 8 * MAX_DENIALS
        if key not in self._seen and len(self._seen) < most:
            self._seen.add(key)
            self._command.denials.append(denial)
            # The evidence is the command's output, which may hold anything.
            fields = {"operation": denial.operation, "target": denial.target, "grant": denial.grant}
            self._audit.add("denial", self._command.call_id, fields)

    def exited(self, process: Process) -> None:
        command = self._command
        if command.profile.trace:
            for denial in observed.all_denials(process.reports, process.survey):
                self.denied(denial)
        elif process.exit_code and command.profile.confined:
            output = b"\n".join(map(_both_ends, process.outputs))
            if process.enforced["tier"] == "namespaces":
                script = _script(command.argv)
                for denial in read_denials(output, command.cwd, script, process.survey):
                    self.denied(denial)
                if git := pathless_denial(output, script, process.survey):
                    self.denied(git)
            for denial in observed.likely_causes(process.reports, process.survey, output):
                self.denied(denial)
        fields = {"process_id": process.id, "exit_code": process.exit_code}
        self._limit_at_exit = process.meter.met
        self._audit.add("exit", command.call_id, fields | process.meter.fields())

    def background_ended(self, process: Process) -> None:
        if process.meter.met != self._limit_at_exit:
            fields = {"process_id": process.id, **process.meter.fields()}
            self._audit.add("limit", self._command.call_id, fields)

    def gone(self) -> None:
        if self._ticket:
            self._ticket.close()


def _both_ends(output: Output) -> bytes:
    end = output.read(max(output.size - _EVIDENCE_BYTES, 0), _EVIDENCE_BYTES)[1]
    return output.read(0, _EVIDENCE_BYTES)[1] + b"\n" + end if output.size > len(end) else end


def _script(argv: Sequence[str]) -> str:
    """What was given to a shell, or else the command as one would type it there."""
    return argv[-1] if len(argv) > 2 and re.fullmatch(r"-\w*c", argv[-2]) else shlex.join(argv)
