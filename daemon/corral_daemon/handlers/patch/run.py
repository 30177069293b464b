"""One call of apply_patch, from its text to its outcome."""

import os
import time
from contextlib import AsyncExitStack
from functools import partial
from typing import NamedTuple

from corral_daemon.base.errors import Refusal
from corral_daemon.base.ostext import within
from corral_daemon.base.peer import Peer
from corral_daemon.handlers.patch import language, report
from corral_daemon.handlers.patch.language import Patch, PatchError
from corral_daemon.handlers.patch.pacing import paced
from corral_daemon.handlers.patch.plan import Change, Planner
from corral_daemon.handlers.patch.rewrite import CHANGED, WriteError
from corral_daemon.handlers.patch.specs import Arguments
from corral_daemon.handlers.patch.tracker import Tracker
from corral_daemon.handlers.patch.transaction import Transaction
from corral_daemon.local.process.environment import Environment
from corral_daemon.orchestrator.file_changes import FileChanges
from corral_daemon.orchestrator.orchestrator import Orchestrator
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.spec import Outcome, Status


class Services(NamedTuple):
    """What a session's patches share."""

    orchestrator: Orchestrator
    changes: FileChanges
    peer: Peer
    tracker: Tracker


class Run:
    def __init__(self, services: Services, invocation: Invocation) -> None:
        self._services = services
        self._invocation = invocation
        self._arguments: Arguments = invocation.arguments
        self._facts = report.Facts()
        self._cwd: str | None = None
        self._announced = False

    async def outcome(self) -> Outcome:
        status = Status.ABORTED
        try:
            outcome = await self._attempt()
            status = outcome.status
            outcome.details["patch"] = self._facts.fields()
            return outcome
        except Exception as error:
            if not (isinstance(error, Refusal) and error.code == "aborted"):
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
        began, facts = time.monotonic(), self._facts
        try:
            patch = await paced(partial(language.parse, self._arguments.input))
            facts.operations = patch.operations
            environment = self._environment(patch)
            folder = self._arguments.folder
            self._cwd = cwd = os.path.join(environment.cwd, folder) if folder else environment.cwd
            self._announce()
            if not patch.operations:
                return Outcome("patch rejected: empty patch", Status.FAILED)
            await self._apply(patch, environment, cwd)
        except PatchError as error:
            return report.unverified(str(error))
        except WriteError as error:
            return report.unwritten(facts, error, time.monotonic() - began)
        except Refusal as refusal:
            if refusal.code != "rejected":
                raise
            return report.rejected(facts, refusal.message)
        return report.applied(facts, time.monotonic() - began)

    def _environment(self, patch: Patch) -> Environment:
        named = {self._arguments.environment_id, patch.environment_id} - {None, ""}
        if len(named) > 1:
            raise PatchError("invalid patch: the call and the patch name different environments")
        return self._invocation.step.context.environment(next(iter(named), None))

    async def _apply(self, patch: Patch, environment: Environment, cwd: str) -> None:
        orchestrator, authority, _, tracker = self._services
        caller, facts = self._invocation, self._facts
        async with AsyncExitStack() as stack:
            enter = partial(orchestrator.files, caller, environment)
            files = await stack.enter_async_context(enter())
            facts.sandbox = files.enforced
            planner = Planner(files, cwd)
            writes = await planner.locate(patch.operations)
            ruling = authority.judge(caller, environment, files.survey, writes)
            facts.denials = ruling.denials
            changes: list[Change] | None = None
            # Nobody is asked about a patch that does not fit. What they approve is what is written.
            if ruling.readable and not ruling.hopeless:
                changes = await planner.plan()
            if ruling.situations:
                await stack.aclose()
                await authority.approve(caller, ruling, cwd, self._arguments.input)
                enter = partial(enter, ruling.grant)
                files = await stack.enter_async_context(enter())
                facts.denials, facts.sandbox = [], files.enforced
                planner = Planner(files, cwd)
                for then, now in zip(writes, await planner.locate(patch.operations), strict=False):
                    if then != now:  # A link on the way leads somewhere else.
                        raise WriteError(then.path, CHANGED)
            changes = changes or await planner.plan()
            authority.record(caller, ruling, cwd, sandboxed=files.survey is not None)
            transaction = Transaction(files, enter)
            facts.left = transaction.left
            await transaction.run(changes)
            # No checkpoint from here on: the patch is applied, and the model must hear so.
            tracker.add(changes, transaction.modes, environment.cwd)
            for name in files.survey.absent if files.survey else ():
                if any(change.target and within(change.target, name) for change in changes):
                    facts.created.append(name)
