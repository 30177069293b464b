"""A session's commands, under the ids that clients and models know them by.

The executor runs a command and says what happens to it. A job turns that into events and audit
records, and remembers how much of it the model has been told.
"""

import math
import random
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

import trio

from corral_daemon.audit.log import Audit
from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.peer import Peer
from corral_daemon.executor.checkpoints import PathChange
from corral_daemon.executor.interface import Environment
from corral_daemon.executor.process import Connection, ExecPlan, Finished, ProcessStatus, Running
from corral_daemon.policy.denial import Denial
from corral_daemon.policy.profile import Profile

ApproveHost = Callable[["Job", str, int, str], Awaitable[bool]]


class Job:
    """One run of a command, and the executor's observer for it."""

    process: Finished | Running  # From its start on.

    # Defaults, which few commands change.
    end_reported = False  # Whether the model has read the exit code.
    bytes_reported = 0  # How much of the output it has read.
    denials: Sequence[Denial] = ()
    notices: Sequence[str] = ()
    changes: Sequence[PathChange] = ()  # All, as far as the limit.
    aborted = False  # The user answered one of its questions with `abort`.
    is_gone = False  # Its whole tree has ended.
    gone_at = math.inf
    _unreported_changes: Sequence[PathChange] = ()
    _denials_reported = 0
    _notices_reported = 0
    _created_reported: frozenset[str] = frozenset()
    _limit_at_exit: object = None

    def __init__(
        self,
        id: int,
        plan: ExecPlan,
        environment: Environment,
        escalated: bool,
        approve_host: ApproveHost | None,
        peer: Peer,
        audit: Audit,
    ) -> None:
        self.id = id
        self.plan = plan
        self.environment = environment
        self.escalated = escalated  # It has no sandbox only because that was approved.
        self._approve_host = approve_host
        self._peer = peer
        self._audit = audit

    @property
    def running(self) -> Running:
        """For a job in the table, or one that was started with `live`."""
        assert not isinstance(self.process, Finished)
        return self.process

    @property
    def state(self) -> str:
        if self.running.exit_code is None:
            return "running"
        return "exited" if self.is_gone else "background"

    async def kill(self) -> None:
        if not self.is_gone:
            await self.running.kill()

    def ending(self, status: ProcessStatus) -> dict[str, Any]:
        """What `exec.end` and `process.wait` have in common."""
        return {
            "exit_code": status.exit_code,
            "wall_time": status.wall_time,
            "timed_out": status.timed_out,
            "background": status.exit_code is not None and not status.gone,
            "denials": list(map(Denial._asdict, self.denials)),
            "notices": self.notices,
            "changes": list(map(PathChange.on_wire, self.changes)),
            **status.usage,
        }

    def take_news(self, status: ProcessStatus) -> dict[str, Any]:
        """The denials, protected names, notices and changes that no result has had yet."""
        if not (self.denials or self.notices or status.created or self._unreported_changes):
            return {"denials": [], "created": [], "notices": [], "changes": []}
        news = {
            "denials": [denial._asdict() for denial in self.denials[self._denials_reported :]],
            "created": self._newly_created(status),
            "notices": self.notices[self._notices_reported :],
            "changes": list(map(PathChange.on_wire, self._unreported_changes)),
        }
        self._unreported_changes = ()
        self._denials_reported = len(self.denials)
        self._notices_reported = len(self.notices)
        self._created_reported = self._created_reported.union(status.created)
        return news

    def _newly_created(self, status: ProcessStatus) -> list[str]:
        return [path for path in status.created if path not in self._created_reported]

    def announce_end(self, status: ProcessStatus, error: str | None = None) -> None:
        if not self._peer.quiet:
            fields = {"process_id": self.id, "created": self._newly_created(status), "error": error}
            self._peer.emit(self.plan.call_id, "exec.end", fields | self.ending(status))

    # What follows is the executor's to call: see `Observer`.

    async def may_connect(self, host: str, port: int, entry: str) -> bool:
        return self._approve_host is not None and await self._approve_host(self, host, port, entry)

    def connecting(self, host: str, port: int) -> None:
        self._audit.add("connecting", self.plan.call_id, {"host": host, "port": port})

    def connected(self, connection: Connection) -> None:
        self._audit.add("connect", self.plan.call_id, connection._asdict())

    def noticed(self, notice: str) -> None:
        self.notices = (*self.notices, notice)
        self._audit.add("notice", self.plan.call_id, {"text": notice})

    def changed(self, changes: Sequence[PathChange]) -> None:
        self.changes = _combined(self.changes, changes)
        self._unreported_changes = _combined(self._unreported_changes, changes)
        self._audit.add("changes", self.plan.call_id, changes_record(changes))

    def denied(self, denial: Denial) -> None:
        if not isinstance(self.denials, list):
            self.denials = []
        self.denials.append(denial)
        fields = {"operation": denial.operation, "target": denial.target, "grant": denial.grant}
        # Corral words the reason for git. Other evidence may be output, which can hold anything.
        if denial.operation == "git":
            fields["reason"] = denial.evidence
        self._audit.add("denial", self.plan.call_id, fields)

    def exited(self, status: ProcessStatus) -> None:
        fields = {"process_id": self.id, "exit_code": status.exit_code, **status.usage}
        self._audit.add("exit", self.plan.call_id, fields)
        self._limit_at_exit = status.usage["limit"]
        self.announce_end(status)
        if status.gone:
            self._end()

    def background_ended(self, status: ProcessStatus) -> None:
        if status.usage["limit"] and not self._limit_at_exit:
            self._audit.add("limit", self.plan.call_id, {"process_id": self.id, **status.usage})
        self._end()

    def _end(self) -> None:
        self.is_gone = True
        self.gone_at = time.monotonic()
        # It refers to the call, which refers to this. The cycle would keep the output's files open.
        self._approve_host = None


def changes_record(changes: Sequence[PathChange]) -> dict[str, Any]:
    first = changes[: limits.LISTED_CHANGES]
    return {"changes": [change._asdict() for change in first], "count": len(changes)}


def _combined(earlier: Sequence[PathChange], later: Sequence[PathChange]) -> list[PathChange]:
    """One for each path, and none for a path that came and went."""
    changes = {change.path: change for change in earlier}
    for change in later[: 2 * limits.LISTED_CHANGES]:
        first = changes.get(change.path)
        if first is None:
            if len(changes) < limits.LISTED_CHANGES:
                changes[change.path] = change
        elif first.kind != "add":
            changes[change.path] = (
                change._replace(kind="update") if change.kind == "add" else change
            )
        elif change.kind == "delete":
            del changes[change.path]
    return list(changes.values())


def _closed() -> Refusal:
    return Refusal("unknown_session", "the session has closed")


class JobTable:
    """The jobs that a later call can name. One that finished as it started is never among them."""

    def __init__(
        self,
        session_id: str,
        owners: dict[int, str],
        peer: Peer,
        audit: Audit,
        nursery: trio.Nursery,
    ) -> None:
        """`owners` has the session of every id in the daemon, which `corral kill` goes by."""
        self._session_id = session_id
        self._owners = owners
        self._peer = peer
        self._audit = audit
        self._nursery = nursery
        self._jobs: dict[int, Job] = {}
        self._starting = 0
        self._closed = False

    def __iter__(self) -> Iterator[Job]:
        return iter(list(self._jobs.values()))

    def get(self, id: int) -> Job:
        if id not in self._jobs:
            raise Refusal("unknown_process", f"Unknown process id {id}")
        return self._jobs[id]

    async def start(
        self,
        plan: ExecPlan,
        environment: Environment,
        profile: Profile,
        approve_host: ApproveHost,
        *,
        escalated: bool,
        live: bool,
    ) -> Job:
        """A launch that fails has its begin and end events too."""
        began, peer, executor = time.monotonic(), self._peer, environment.executor
        job = Job(self._claim_id(), plan, environment, escalated, approve_host, peer, self._audit)
        if not peer.quiet:
            fields = {"process_id": job.id, "command": plan.argv, "cwd": plan.cwd}
            peer.emit(plan.call_id, "exec.begin", fields)
        self._starting += 1
        try:
            self._make_room()
            job.process = await (executor.spawn if live else executor.start)(plan, profile, job)
        except BaseException as error:
            del self._owners[job.id]
            reason = error.message if isinstance(error, Refusal) else "aborted"
            job.announce_end(ProcessStatus(None, time.monotonic() - began, gone=True), reason)
            raise
        finally:
            self._starting -= 1
        if isinstance(job.process, Finished):
            del self._owners[job.id]
            return job
        self._jobs[job.id] = job
        if self._closed:  # During the launch, so `aclose` has missed it.
            await self.remove(job)
            raise _closed()
        if job.aborted:  # In its first moments, before there was a process to kill.
            self.kill_soon(job)
        return job

    def _claim_id(self) -> int:
        while True:
            id = random.getrandbits(16) + 1000
            if id not in self._owners:
                self._owners[id] = self._session_id
                return id

    def _make_room(self) -> None:
        if self._closed:
            raise _closed()
        if len(self._owners) > limits.PROCESSES_IN_DAEMON:
            raise Refusal("limit", f"the daemon has {limits.PROCESSES_IN_DAEMON} processes")
        if len(self._jobs) + self._starting <= limits.PROCESSES:
            return
        ended = [job for job in self if job.is_gone]
        if not ended:
            most = f"this session has {limits.PROCESSES} live processes"
            raise Refusal("limit", f"{most}. End one before starting another")
        # Not the first to start: that may be a long build whose result is yet to be read.
        self.forget(min(ended, key=lambda job: job.gone_at))

    def kill_soon(self, job: Job) -> None:
        job.aborted = True
        if self._jobs.get(job.id) is job:
            self._nursery.start_soon(job.kill)

    def forget(self, job: Job) -> None:
        """Drop a job that is gone. Calls that still hold it can read what it wrote."""
        if self._jobs.get(job.id) is job:
            del self._jobs[job.id]
            del self._owners[job.id]

    async def remove(self, job: Job) -> None:
        await job.kill()
        self.forget(job)

    async def kill_all(self) -> None:
        async with trio.open_nursery() as nursery:
            for job in self:
                if not job.is_gone:
                    nursery.start_soon(job.kill)

    async def aclose(self) -> None:
        self._closed = True
        with trio.CancelScope(shield=True):
            await self.kill_all()
        for job in self:
            self.forget(job)
