"""The checkpoint.* methods: a workspace's history, its diffs, and undo."""

from functools import partial
from typing import Annotated

from msgspec import Meta

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.text import OsText, on_wire
from corral_daemon.executor.checkpoints import Comparison
from corral_daemon.executor.interface import Environment
from corral_daemon.handlers.patch.pacing import Pause, paced
from corral_daemon.handlers.patch.unified import Version, unified
from corral_daemon.rpc.connection import Connection, Method
from corral_daemon.rpc.params import InSession
from corral_daemon.session.sessions import Sessions
from corral_daemon.tools.spec import Json

Name = Annotated[str, Meta(min_length=1, max_length=limits.ID_LENGTH)]
_MOST_PATHS = limits.FRAME_ITEMS // 32  # In each list, so that an answer fits in a frame.


class InEnvironment(InSession, kw_only=True):
    environment_id: str | None = None


class Create(InEnvironment):
    label: Annotated[str, Meta(max_length=limits.LABEL_LENGTH)] | None = None


class Diff(InEnvironment):
    since: Name | None = None
    until: Name | None = None

    def __post_init__(self) -> None:
        if self.until and not self.since:
            raise ValueError("`until` needs `since`")


class Restore(InEnvironment):
    checkpoint: Name | None = None
    paths: Annotated[list[OsText], Meta(max_length=limits.PATCH_FILES)] | None = None
    force: bool = False
    dry_run: bool = False
    into: OsText | None = None

    def __post_init__(self) -> None:
        if self.into is not None and (self.dry_run or not self.checkpoint):
            raise ValueError("`into` needs `checkpoint`, and has no `dry_run`")


def _paths(paths: list[str]) -> list[str | bytes]:
    return list(map(on_wire, paths[:_MOST_PATHS]))


def _render(comparison: Comparison, pause: Pause) -> tuple[bytes, dict[str, str]]:
    parts, omitted = [], dict(comparison.omitted)
    room = limits.DIFF_BYTES
    for path, old_mode, old, new_mode, new in comparison.files:
        part = unified(path, Version(old_mode, old), Version(new_mode, new), pause)
        if len(part) > room:
            omitted[path] = "too_large"
        else:
            parts.append(part)
            room -= len(part)
    return b"".join(parts), omitted


class CheckpointMethods:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions

    def table(self) -> dict[str, Method]:
        return {
            "checkpoint.create": Method(Create, self._create),
            "checkpoint.list": Method(InEnvironment, self._list),
            "checkpoint.diff": Method(Diff, self._diff),
            "checkpoint.restore": Method(Restore, self._restore),
        }

    def _environment(self, connection: Connection, params: InEnvironment) -> Environment:
        session = self._sessions.held_by(connection, params.session)
        return session.steps.context.environment(params.environment_id)

    async def _create(self, connection: Connection, params: Create) -> Json:
        environment = self._environment(connection, params)
        checkpoints = environment.executor.checkpoints
        return {"checkpoint": await checkpoints.create(environment.profile, params.label or "")}

    async def _list(self, connection: Connection, params: InEnvironment) -> Json:
        environment = self._environment(connection, params)
        checkpoints = []
        for each in await environment.executor.checkpoints.history(environment.profile):
            label = each.summary if each.kind == "label" and each.summary else None
            changes = [change.on_wire() for change in each.changes]
            fields = {"label": label, "changes": changes, "unrecorded": _paths(each.unrecorded)}
            checkpoints.append(each._asdict() | fields)
        return {"checkpoints": checkpoints}

    async def _diff(self, connection: Connection, params: Diff) -> Json:
        environment = self._environment(connection, params)
        checkpoints = environment.executor.checkpoints
        comparison = await checkpoints.compare(environment.profile, params.since, params.until)
        diff, omitted = await paced(partial(_render, comparison))
        left_out = list(omitted.items())[:_MOST_PATHS]
        return {
            "diff": diff,
            "changes": [change.on_wire() for change in comparison.changes[:_MOST_PATHS]],
            "omitted": [{"path": on_wire(path), "reason": reason} for path, reason in left_out],
        }

    async def _restore(self, connection: Connection, params: Restore) -> Json:
        session = self._sessions.held_by(connection, params.session)
        if session.steps.context.policy.restricted:
            raise Refusal("forbidden", "a restricted session cannot restore a checkpoint")
        environment = self._environment(connection, params)
        checkpoints, profile = environment.executor.checkpoints, environment.profile
        if params.into is not None and params.checkpoint:
            done = await checkpoints.export(profile, params.checkpoint, params.into, params.paths)
        else:
            done = await checkpoints.restore(
                profile, params.checkpoint, params.paths, force=params.force, dry_run=params.dry_run
            )
        if done.restored and not params.dry_run:
            fields = {
                "checkpoint": params.checkpoint,
                "cwd": environment.cwd,
                "into": params.into,
                "force": params.force,
                "paths": done.restored[: limits.LISTED_CHANGES],
                "count": len(done.restored),
            }
            session.orchestrator.audit.add("restore", None, fields | environment.via_field)
        return done._asdict() | {
            "restored": _paths(done.restored),
            "restored_count": len(done.restored),
            "conflicts": _paths(done.conflicts),
            "unrecorded": _paths(done.unrecorded),
        }
