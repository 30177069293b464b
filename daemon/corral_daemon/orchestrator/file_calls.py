"""A program's own reads and changes of files, under the authority that a model's calls have.

A change names its paths beforehand, so it is judged and asked about first, as a patch is. A read
must be cheap, so it is simply tried, and only a failure is looked into, as a command's is.
"""

import errno
import os
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar

import trio

from corral_daemon.audit.log import Audit
from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.text import visible
from corral_daemon.executor.checkpoints import PathChange
from corral_daemon.executor.files import Files, Write
from corral_daemon.executor.interface import Environment, Executor
from corral_daemon.executor.process import ExecPlan
from corral_daemon.orchestrator.approvals import Caller, CannotAsk, Question, Rejected
from corral_daemon.orchestrator.file_changes import FileChanges, Ruling
from corral_daemon.orchestrator.jobs import changes_record
from corral_daemon.orchestrator.orchestrator import Orchestrator
from corral_daemon.policy.approval import SessionPolicy, Situation
from corral_daemon.policy.denial import MAX_DENIALS, Denial
from corral_daemon.policy.profile import Grant, Profile

T = TypeVar("T")

# What a sandbox makes of a path that it hides.
_MAY_BE_DENIED = (errno.EACCES, errno.EPERM, errno.ENOENT)


class Denied(Refusal):
    """The code is `denied`, or `rejected` if someone was asked and said no."""

    def __init__(self, path: str, denials: Sequence[Denial], rejection: str | None = None) -> None:
        shown = denials[:MAX_DENIALS]
        causes = [f"{d.operation} {visible(d.target)} ({visible(d.evidence)})" for d in shown]
        parts = [f"the sandbox denied: {', '.join(causes)}" if shown else None, rejection]
        super().__init__("rejected" if rejection else "denied", "; ".join(filter(None, parts)))
        self.path = path
        self.denials = shown


class FileChange(NamedTuple):
    operation: str
    writes: list[Write]  # With the paths as they were given.
    act: Callable[..., Awaitable[None]]  # Takes the files, and then those paths, located.
    follow: bool = False  # Whether a link at the end of a path means its target.


class FileCalls:
    def __init__(self, orchestrator: Orchestrator) -> None:
        self._orchestrator = orchestrator
        self._authority = FileChanges(orchestrator)
        # Each call in progress takes two processes in the sandbox.
        self._turns = trio.Semaphore(limits.FILE_CALLS)

    async def read(
        self,
        policy: SessionPolicy,
        environment: Environment,
        operation: str,
        path: str,
        look: Callable[[Files], Awaitable[T]],
        grant: Grant | None = None,
    ) -> T:
        orchestrator = self._orchestrator
        profile = await orchestrator.grants.profile(policy, environment, grant)
        record = self._record(operation, [path], profile, grant)
        orchestrator.audit.add("file", None, record | environment.via_field)
        try:
            self._turns.acquire_nowait()  # `acquire` would cost a turn of the loop.
        except trio.WouldBlock:
            await self._turns.acquire()
        try:
            async with environment.executor.files(profile) as files:
                try:
                    return await look(files)
                except OSError as error:
                    denial = await files.check_read(path) if error.errno in _MAY_BE_DENIED else None
                    if denial is None:
                        raise
        finally:
            self._turns.release()
        fields = {"operation": "read", "target": denial.target, "grant": denial.grant}
        orchestrator.audit.add("denial", None, fields)
        raise Denied(path, [denial])

    async def approve_read(self, caller: Caller, environment: Environment, denied: Denied) -> Grant:
        """The grant with which a read may be tried again."""
        denial = denied.denials[0]
        try:
            grant = await self._orchestrator.grants.pin(caller.policy, environment, denial.grant)
        except Refusal:
            raise denied from None
        reason = "The sandbox denied a read of this file. It would be read with this grant added."
        question = Question([Situation.RETRY], reason, environment, environment.cwd, grant=grant)
        question.details = {"paths": [denial.target], "denials": [denial._asdict()]}
        await self._ask(caller, question, denied.path, denied.denials)
        return grant

    async def change(
        self, caller: Caller, environment: Environment, change: FileChange
    ) -> list[str]:
        """Returns the notices about the workspace."""
        orchestrator, executor = self._orchestrator, environment.executor
        async with self._turns, orchestrator.files(caller, environment) as files:
            writes = await _located(files, change)
            ruling = await self._authority.judge(caller, environment, files, writes)
        await self._approve_change(caller, ruling, change)

        paths = [write.path for write in writes]
        profile = await orchestrator.grants.profile(caller.policy, environment, ruling.grant)
        fields = self._record(change.operation, paths, profile, ruling.grant)
        orchestrator.audit.commit("file", caller.call_id, fields | environment.via_field)
        observer = _Observer(orchestrator.audit, caller.call_id)
        summary = " ".join([f"file.{change.operation}", *(write.path for write in change.writes)])
        recording = executor.checkpoints.recording(profile, caller.call_id, summary, observer)
        async with self._turns, recording, executor.files(profile) as files:
            if ruling.situations and await _located(files, change) != writes:
                why = "A link on the way to it changed during the approval"
                raise OSError(errno.ESTALE, why, change.writes[0].path)
            # Locating has dropped the slash, by which the caller says that it means a folder.
            means_folder = any(w.removes and w.path.endswith("/") for w in change.writes)
            if means_folder and not (await files.status(paths[0])).is_folder:
                raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), paths[0])
            await change.act(files, *paths)
        for notice in files.take_notices():
            observer.noticed(notice)
        return observer.notices

    async def _approve_change(self, caller: Caller, ruling: Ruling, change: FileChange) -> None:
        path, environment = change.writes[0].path, ruling.environment
        if ruling.denials and not ruling.grant:
            raise Denied(path, ruling.denials)
        key = ("file", change.operation, *ruling.keys())
        is_remembered = self._orchestrator.approvals.is_remembered(key)
        if not ruling.situations or (is_remembered and not ruling.denials):
            return
        reason = f"A program would {change.operation} these files"
        reason += ", in the sandbox, with this grant added." if ruling.grant else "."
        question = Question(ruling.situations, reason, environment, environment.cwd)
        question.grant, question.key, question.details = ruling.grant, key, {"paths": ruling.paths}
        question.lasting = ruling.lasting
        await self._ask(caller, question, path, ruling.denials)

    async def _ask(
        self, caller: Caller, question: Question, path: str, denials: Sequence[Denial]
    ) -> None:
        try:
            await self._orchestrator.approvals.obtain(caller, question)
        except CannotAsk:
            raise Denied(path, denials) from None
        except Rejected as rejected:
            raise Denied(path, denials, rejected.message) from None

    def _record(
        self, operation: str, paths: list[str], profile: Profile, grant: Grant | None
    ) -> dict[str, object]:
        return {
            "operation": operation,
            "paths": paths,
            "cwd": profile.workspace,
            "profile": profile.name,
            "rights": self._orchestrator.audit.rights(profile),
            "grant": grant,
            "sandboxed": profile.confined,
        }


class _Observer:
    def __init__(self, audit: Audit, call_id: str) -> None:
        self._audit = audit
        self._call_id = call_id
        self.notices: list[str] = []

    def noticed(self, notice: str) -> None:
        self.notices.append(notice)
        self._audit.add("notice", self._call_id, {"text": notice})

    def changed(self, changes: Sequence[PathChange]) -> None:
        self._audit.add("changes", self._call_id, changes_record(changes))


async def _located(files: Files, change: FileChange) -> list[Write]:
    return [
        write._replace(path=await files.locate(write.path, follow=change.follow))
        for write in change.writes
    ]


async def move(
    executor: Executor, files: Files, source: str, target: str, *, overwrite: bool
) -> None:
    try:
        await files.move(source, target, overwrite=overwrite)
        return
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
    # The sandbox's /tmp is another mount. `mv` would delete the target before it knows that the
    # copy fits, so the copy is made beside the target, and then renamed.
    name = f".corral-{secrets.token_hex(6)}"
    copy = os.path.join(os.path.dirname(target), name)
    try:
        await _copy(executor, files.profile, name, source, copy)
        await files.move(copy, target, overwrite=overwrite)
    except BaseException as error:
        with trio.CancelScope(shield=True), suppress(OSError, Refusal):
            await files.remove(copy, recursive=True)
        if isinstance(error, OSError):
            error.filename = source
        raise
    await files.remove(source, recursive=True)


async def _copy(executor: Executor, profile: Profile, id: str, source: str, copy: str) -> None:
    """`cp` keeps the links, modes and times of a tree."""
    plan = ExecPlan(id, ["cp", "-aT", "--", source, copy], profile.workspace, env={"LC_ALL": "C"})
    process = await executor.spawn(plan, profile)
    try:
        await process.exited.wait()
    finally:
        await process.kill()
    if process.status.cut_off:
        raise Refusal("remote_failed", "the link to the remote environment failed. Nothing moved")
    if process.exit_code:
        complaint = process.outputs[1].peek().strip()
        for number in errno.errorcode:
            if complaint.endswith(f": {os.strerror(number)}"):
                raise OSError(number, os.strerror(number))
        raise OSError(errno.EIO, visible(complaint))
