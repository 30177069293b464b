"""One call of apply_patch, from its text to a result in the layout that models are trained on."""

import json
import os
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from corral_daemon.base.peer import Peer
from corral_daemon.base.text import visible
from corral_daemon.executor.checkpoints import PathChange
from corral_daemon.executor.files import CHANGED, Change, Files, WriteError
from corral_daemon.executor.interface import Environment
from corral_daemon.executor.process import NO_USAGE
from corral_daemon.handlers.patch import language
from corral_daemon.handlers.patch.language import Operation, Patch, PatchError
from corral_daemon.handlers.patch.pacing import Pacing, paced
from corral_daemon.handlers.patch.plan import Planner
from corral_daemon.handlers.patch.tracker import Tracker
from corral_daemon.orchestrator.approvals import Aborted, Rejected
from corral_daemon.orchestrator.file_changes import FileChanges
from corral_daemon.orchestrator.jobs import changes_record
from corral_daemon.orchestrator.orchestrator import Orchestrator
from corral_daemon.policy.denial import MAX_DENIALS, Denial
from corral_daemon.tools.context import expand_home
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.spec import Json, Outcome, Status

_SHORT_PATCH = 4096  # Characters. It is parsed sooner than a thread wakes.


class Arguments(NamedTuple):
    input: str
    environment_id: str | None = None
    folder: str = ""  # Where a command would have run, from the workspace.
    operation: Operation | None = None  # Of Write or Edit, in place of `input`.


class Services(NamedTuple):
    """What a session's patches share."""

    orchestrator: Orchestrator
    changes: FileChanges
    peer: Peer
    tracker: Tracker


async def _parse(text: str) -> Patch:
    if len(text) <= _SHORT_PATCH:
        return language.parse(text)
    return await paced(partial(language.parse, text))


class PatchCall:
    def __init__(self, services: Services, invocation: Invocation) -> None:
        self._services = services
        self._invocation = invocation
        self._arguments: Arguments = invocation.arguments
        self._facts = _Facts()
        self._cwd: str | None = None
        self._announced = False

    async def outcome(self) -> Outcome:
        status = Status.ABORTED
        try:
            outcome = await self._attempt()
            status = outcome.status
            text = "\n".join([*map(visible, self._facts.notices), str(outcome.output)])
            return Outcome(text, status, {"patch": self._facts.fields()})
        except Exception as error:
            if not isinstance(error, Aborted):
                status = Status.FAILED
            raise
        finally:
            self._announce()
            fields = {"status": status, **self._facts.fields()}
            self._services.peer.emit(self._invocation.call_id, "patch.end", fields)

    def _announce(self) -> None:
        if not self._announced:
            self._announced = True
            fields = {"cwd": self._cwd, "changes": self._facts.fields()["changes"]}
            self._services.peer.emit(self._invocation.call_id, "patch.begin", fields)

    async def _attempt(self) -> Outcome:
        began, facts, single = time.monotonic(), self._facts, self._arguments.operation
        try:
            patch = Patch([single]) if single else await _parse(self._arguments.input)
            facts.operations = patch.operations
            environment = self._environment(patch)
            if single:
                patch.operations[0] = replace(single, path=expand_home(single.path, environment))
            folder = self._arguments.folder
            self._cwd = cwd = os.path.join(environment.cwd, folder) if folder else environment.cwd
            self._announce()
            if not patch.operations:
                return Outcome("patch rejected: empty patch", Status.FAILED)
            await self._apply(patch, environment, cwd)
        except PatchError as error:
            return Outcome(str(error), Status.FAILED) if single else unverified(str(error))
        except WriteError as error:
            facts.left = error.left
            return _unwritten(facts, error, time.monotonic() - began)
        except Rejected as refusal:
            return _rejected(facts, refusal.message)
        return _written(facts) if single else _applied(facts, time.monotonic() - began)

    def _environment(self, patch: Patch) -> Environment:
        named = {self._arguments.environment_id, patch.environment_id} - {None, ""}
        if len(named) > 1:
            raise PatchError("invalid patch: the call and the patch name different environments")
        return self._invocation.step.context.environment(next(iter(named), None))

    async def _apply(self, patch: Patch, environment: Environment, cwd: str) -> None:
        orchestrator, authority, _, tracker = self._services
        caller, facts = self._invocation, self._facts
        async with AsyncExitStack() as stack:
            open_files = partial(orchestrator.files, caller, environment)
            files = await stack.enter_async_context(open_files())
            self._note(files)
            planner = Planner(files, cwd, Pacing())
            writes = await planner.locate(patch.operations)
            ruling = await authority.judge(caller, environment, files, writes)
            facts.denials = ruling.denials
            changes: list[Change] | None = None
            # Nobody is asked about a patch that does not fit. What they approve is what is written.
            if ruling.readable and not ruling.hopeless:
                changes = await planner.plan()
            if ruling.situations:
                await stack.aclose()
                text = self._arguments.input or language.render(patch)
                await authority.approve(caller, ruling, cwd, text)
                files = await stack.enter_async_context(open_files(ruling.grant))
                self._note(files)
                facts.denials = []
                planner = Planner(files, cwd, Pacing())
                for then, now in zip(writes, await planner.locate(patch.operations), strict=False):
                    if then != now:  # A link on the way leads somewhere else.
                        raise WriteError(then.path, CHANGED)
            changes = changes or await planner.plan()
            authority.record(caller, ruling, cwd, files.profile)
            name = caller.call.key.name if self._arguments.operation else "apply_patch"
            summary = " ".join([name, *(each.path for each in patch.operations[:20])])
            checkpoints = environment.executor.checkpoints
            async with checkpoints.recording(files.profile, caller.call_id, summary, self):
                modes, facts.created, facts.left = await files.apply(changes)
            # No checkpoint from here on: the patch is applied, and the model must hear so.
            tracker.add(changes, modes, environment.cwd, environment.host)

    def _note(self, files: Files) -> None:
        self._facts.sandbox = files.enforced
        for notice in files.take_notices():
            self.noticed(notice)

    def noticed(self, notice: str) -> None:
        self._facts.notices.append(notice)
        self._services.orchestrator.audit.add("notice", self._invocation.call_id, {"text": notice})

    def changed(self, changes: Sequence[PathChange]) -> None:
        fields = changes_record(changes)
        self._services.orchestrator.audit.add("changes", self._invocation.call_id, fields)


@dataclass
class _Facts:
    """What is known of a call so far."""

    operations: list[Operation] = field(default_factory=list)
    denials: list[Denial] = field(default_factory=list)
    created: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    sandbox: Json | None = None

    def fields(self) -> Json:
        return {
            "changes": [
                {"kind": each.kind, "path": each.path, "move_to": each.move_to}
                for each in self.operations
            ],
            "denials": [denial._asdict() for denial in self.denials],
            "created": self.created,
            "left": self.left,
            "notices": self.notices,
            "sandbox": self.sandbox,
        }


def _applied(facts: _Facts, seconds: float) -> Outcome:
    lines = language.summary(facts.operations)
    return Outcome(_exited(0, seconds, lines + _remarks(facts)))


def _written(facts: _Facts) -> Outcome:
    """In the words that models know from Write and Edit."""
    (operation,) = facts.operations
    line = f"The file {visible(operation.path)} has been updated successfully."
    if operation.kind == "add":
        line = f"File created successfully at: {visible(operation.path)}"
    return Outcome("\n".join([line, *_remarks(facts)]))


def _remarks(facts: _Facts) -> list[str]:
    return [
        *(f"Created {visible(path)}, which is protected from now on" for path in facts.created),
        *(f"Could not remove {visible(path)}, which holds a deleted file" for path in facts.left),
    ]


def _unwritten(facts: _Facts, error: WriteError, seconds: float) -> Outcome:
    lines = [f"Failed to write file {visible(error.path)}: {error.why}"]
    lines += [f"Could not undo the change to {visible(path)}" for path in facts.left]
    if error.originals:
        lines.append(f"The user can find the old contents in {visible(error.originals)}")
    lines.append("No other file was changed." if facts.left else "No file was changed.")
    return Outcome(_exited(1, seconds, lines), Status.FAILED)


def unverified(problem: str) -> Outcome:
    return Outcome(f"apply_patch verification failed: {problem}", Status.FAILED)


def _rejected(facts: _Facts, message: str) -> Outcome:
    lines = [f"patch {message}"]
    for denial in sorted(facts.denials, key=lambda each: each.grant is not None)[:MAX_DENIALS]:
        remedy = f"It needs the grant {json.dumps(denial.grant)}."
        lines.append(
            f"Sandbox denied: write {visible(denial.target)} ({visible(denial.evidence)}). "
            + (remedy if denial.grant else "No grant can allow it.")
        )
    return Outcome("\n".join(lines), Status.REJECTED)


def as_command(outcome: Outcome) -> Outcome:
    """For a patch that came through exec_command."""
    if outcome.status is not Status.COMPLETED:
        return outcome
    patch = outcome.details["patch"]
    ran = {
        "exit_code": 0,
        "process_id": None,
        "output": outcome.output,
        "wall_time": 0.0,
        "omitted_bytes": 0,
        "timed_out": False,
        "changes": _path_changes(patch["changes"]),
        **NO_USAGE,
        **{name: patch[name] for name in ("denials", "created", "notices", "sandbox")},
    }
    text = f"Wall time: 0.0000 seconds\nOutput:\n{outcome.output}"
    return Outcome(text, details={"exec": ran, "patch": patch}, hook_response=outcome.output)


def _path_changes(operations: list[Json]) -> list[Json]:
    """As a command's result has them, in which a move is a deletion and an addition."""
    changes = []
    for each in operations:
        changes.append(
            {"kind": "delete" if each["move_to"] else each["kind"], "path": each["path"]}
        )
        if each["move_to"]:
            changes.append({"kind": "add", "path": each["move_to"]})
    return changes


def _exited(code: int, seconds: float, lines: list[str]) -> str:
    header = f"Exit code: {code}\nWall time: {round(seconds, 1):g} seconds\nOutput:"
    return "\n".join([header, *lines, ""])
