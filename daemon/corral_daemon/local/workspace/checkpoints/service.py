"""The executor's checkpoints on this host. executor/checkpoints.py describes each method."""

import contextlib
import hashlib
import os
import secrets
import stat
import time
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.text import visible, within, within_any
from corral_daemon.executor.checkpoints import (
    ChangeObserver,
    Checkpoint,
    Comparison,
    FileDifference,
    Restored,
)
from corral_daemon.local.sandbox.paths import deepest
from corral_daemon.local.sandbox.resolution import paths_now
from corral_daemon.local.sandbox.verdict import judge
from corral_daemon.local.workspace.checkpoints import restore
from corral_daemon.local.workspace.checkpoints.calls import (
    joined,
    latest_call,
    made_by,
    own_changes,
)
from corral_daemon.local.workspace.checkpoints.history import (
    Change,
    History,
    listed,
    net,
    new_author,
    parents,
)
from corral_daemon.local.workspace.checkpoints.notices import Listener, some_of
from corral_daemon.local.workspace.checkpoints.opening import opened
from corral_daemon.local.workspace.checkpoints.repositories import has_committed, top_of
from corral_daemon.local.workspace.checkpoints.restore import Plan, Selection, everything
from corral_daemon.local.workspace.checkpoints.store import Version, is_folder
from corral_daemon.local.workspace.checkpoints.tracker import Call, Tracker
from corral_daemon.local.workspace.checkpoints.trackers import Trackers
from corral_daemon.local.workspace.checkpoints.unread import record_unread
from corral_daemon.local.workspace.protection.service import Protection
from corral_daemon.policy.paths import PathContext
from corral_daemon.policy.profile import Profile

_BLOCK_BYTES = 4096


class LocalCheckpoints:
    """For one workspace of one runtime."""

    def __init__(self, trackers: Trackers, where: PathContext, protection: Protection) -> None:
        self._trackers = trackers
        self._protection = protection
        self._root = where.workspace
        self._where = where
        self._listener = Listener(where.variables.get("CORRAL_SESSION_ID", ""))
        self._tracker: Tracker | None = None
        self._recorded: Profile | None = None  # The last that was found to be.
        self._closed = False

    def close(self) -> None:
        self._closed, self._recorded = True, None
        if self._tracker:
            self._trackers.detach(self._tracker, self._listener)
            self._tracker = None

    def _attach(self, profile: Profile) -> Tracker:
        if self._closed:
            raise Refusal("unknown_session", "the session has closed")
        if not profile.checkpoints:
            raise Refusal("no_checkpoints", "the profile has `checkpoints = false`")
        if self._tracker is None:
            if any(within(os.path.realpath(home), self._root) for home in self._where.homes):
                raise Refusal("no_checkpoints", f"the workspace {self._root} holds the home folder")
            self._tracker = self._trackers.attach(self._root, self._listener)
        return self._tracker

    def _may_write(self, profile: Profile) -> bool:
        roots = (rule.path for rule in profile.write)
        overlaps = (within(root, self._root) or within(self._root, root) for root in roots)
        return not profile.confined or any(overlaps)

    # Calls

    async def begin(
        self, profile: Profile, call_id: str, what: Sequence[str] | str, observer: ChangeObserver
    ) -> Call | None:
        """None if the call is not recorded. Otherwise it must be ended."""
        listener, tracker = self._listener, self._tracker
        if profile is not self._recorded:
            tracker = self._tracker_for_call(profile)
        call = None
        if tracker:
            await tracker.prepare()
            if tracker.problem:
                listener.add_problem(tracker.problem)
            else:
                call = Call(tracker, listener, observer, call_id, what)
                tracker.add(call)
        if listener.notices:
            listener.tell(observer)
        return call

    def _tracker_for_call(self, profile: Profile) -> Tracker | None:
        if self._closed or not (profile.checkpoints and self._may_write(profile)):
            return None
        try:
            tracker = self._attach(profile)
        except Refusal as refusal:
            self._listener.add_problem(f"Changes here cannot be undone, as {refusal.message}.")
            return None
        self._recorded = profile
        return tracker

    @contextlib.asynccontextmanager
    async def recording(
        self, profile: Profile, call_id: str, summary: str, observer: ChangeObserver
    ) -> AsyncIterator[None]:
        call = await self.begin(profile, call_id, summary, observer)
        try:
            yield
        finally:
            if call:
                await call.settle()
                call.end()

    def tell_notices(self, observer: ChangeObserver) -> None:
        self._listener.tell(observer)

    async def covers(self, profile: Profile) -> bool:
        if not (profile.confined and all(within(path, self._root) for path, _ in profile.write)):
            return False
        tracker = self._tracker_for_call(profile)
        if tracker is None:
            return False
        await tracker.prepare()
        return tracker.problem is None

    # The history

    async def create(self, profile: Profile, label: str) -> str:
        author = new_author("label", label, None, self._listener.session, time.time())

        def add(history: History) -> str:
            with history.store.transaction(history.db):
                return str(history.add_mark(author))

        return await self._attach(profile).use(add, create=True)

    async def history(self, profile: Profile) -> list[Checkpoint]:
        try:
            return await self._attach(profile).read(partial(self._describe, profile))
        except Refusal as refusal:
            if refusal.code != "unknown_checkpoint":
                raise
            return []

    def _describe(self, profile: Profile, history: History) -> list[Checkpoint]:
        readable = self._readable(profile)
        found: list[Checkpoint] = []
        for pieces in reversed(joined(history)):
            mark, changes = pieces[0], made_by(history, pieces)
            _, kind, began, summary, call_id, _ = mark.author
            if not (changes or kind == "label"):
                continue
            # So that the list fits in a frame, only the latest few name many paths.
            most = limits.LISTED_CHANGES if len(found) < 10 else 20
            every = listed(changes)
            shown = [each for each in every[:most] if readable(os.fsencode(each.path))]
            destroyed = [change.path for change in changes if change.destroys_unrecorded]
            lost = _names(list(filter(readable, destroyed[:most])))
            found.append(
                Checkpoint(str(mark.id), kind, began, summary, call_id, shown, len(every), lost)
            )
        return found[::-1]

    async def compare(self, profile: Profile, since: str | None, until: str | None) -> Comparison:
        def compare(history: History) -> Comparison:
            if since is None:
                first = latest_call(history, everything)
                changes = own_changes(history, first)
            else:
                first, last = history.find(since), history.find(until) if until else None
                if last and last.start < first.start:
                    backwards = reversed(history.since(last, first))
                    changes = net(Change(c.path, c.new, c.old) for c in backwards)
                    first = last
                else:
                    changes = net(history.since(first, last))
            whole = _comparison(history, changes, self._readable(profile, history.since(first)))
            secret = {each.path for each in whole.files if holds_secrets(each)}
            files = [each for each in whole.files if each.path not in secret]
            return Comparison(whole.changes, files, whole.omitted | dict.fromkeys(secret, "denied"))

        def holds_secrets(file: FileDifference) -> bool:
            path, holds = f"{self._root}/{file.path}", self._protection.holds_secrets
            return holds(path, file.old, profile) or holds(path, file.new, profile)

        await self._protection.complete(profile, self._where)
        return await self._attach(profile).use(compare)

    def _readable(self, profile: Profile, changes: Sequence[Change] = ()) -> Selection:
        """A rule denies where it leads today. Before `changes` it may have led elsewhere."""
        if not profile.confined:
            return everything
        paths = paths_now(profile)
        named = [rule.path for rule in profile.deny]

        def readable(name: bytes) -> bool:
            path = f"{self._root}/{os.fsdecode(name)}"
            # A denied file that has been deleted is nobody's secret to the sandbox, but is here.
            denied = deepest(path, paths.deny)
            if denied and not any(within(e, denied) and within(path, e) for e in paths.exceptions):
                return False
            if within_any(path, named):
                return False
            if any(pattern.denies and pattern.covers(path) for pattern in profile.patterns):
                return False
            return judge(paths, "read", path).allowed

        for name, old, _, _ in changes:
            if old and stat.S_ISLNK(old.mode):
                link = f"{self._root}/{os.fsdecode(name)}"
                target = os.path.normpath(os.path.join(link, "..", os.fsdecode(old.content)))
                named += [target + path[len(link) :] for path in named if within(path, link)]
                if any(pattern.denies and pattern.covers(link) for pattern in profile.patterns):
                    named.append(target)
        return readable

    def _selection(self, paths: Sequence[str] | None) -> Selection:
        if paths is None:
            return everything
        chosen = []
        for text in paths:
            path = os.path.normpath(os.path.join(self._root, text))
            if not within(path, self._root):  # The workspace may have been named through a link.
                folder, name = os.path.split(path)
                path = os.path.join(os.path.realpath(folder), name)
            if not within(path, self._root):
                message = f"paths: {visible(text)} is outside the workspace {self._root}"
                raise Refusal("invalid_params", message)
            chosen.append(path)
        return lambda name: within_any(f"{self._root}/{os.fsdecode(name)}", chosen)

    # Restoring

    async def restore(
        self,
        profile: Profile,
        checkpoint: str | None,
        paths: Sequence[str] | None = None,
        *,
        force: bool = False,
        dry_run: bool = False,
    ) -> Restored:
        if not (dry_run or self._may_write(profile)):
            raise Refusal("forbidden", f"the profile {profile.name} cannot write the workspace")
        tracker = self._attach(profile)
        work = partial(self._restore, tracker, checkpoint, self._selection(paths), force, dry_run)
        return await tracker.use(work)

    def _restore(
        self,
        tracker: Tracker,
        checkpoint: str | None,
        selected: Selection,
        force: bool,
        dry_run: bool,
        history: History,
    ) -> Restored:
        mark = latest_call(history, selected) if checkpoint is None else history.find(checkpoint)
        record_unread(tracker.recorder, history, mark, selected)
        since = history.since(mark, alone=checkpoint is None)
        plan = restore.plan_undo(history, since, selected, force=force)
        self._leave_out_planted(plan)
        conflicts, unrecorded = _names(plan.conflicts), _names(plan.unrecorded)
        if conflicts and not force:
            return Restored([], conflicts, unrecorded, [])
        notices = _unrecorded_notices(plan)
        if any(has_committed(top, mark.author.time) for top in _repositories(history, plan)):
            notices.append(
                "Git's HEAD has moved since, as by a commit. Undo changes only files: "
                "the commits, the branches and the index stay as they are."
            )
        if checkpoint is None and plan.unrecorded and not plan.targets:
            with contextlib.suppress(Refusal):
                earlier = latest_call(history, selected, restorable=True)
                if earlier != mark:
                    notices.append(
                        f"To take back an earlier call, name its checkpoint: {earlier.id}"
                    )
        changes = [Change(path, history.version(path), new) for path, new in plan.targets.items()]
        restored = [change.path for change in listed(changes)]
        if dry_run or not changes:
            return Restored(restored, conflicts, unrecorded, notices)

        with opened(history.root) as root:
            _check_room(root, plan)
        summary = f"back to checkpoint {mark.id}"
        if mark.author.kind != "restore" and mark.author.summary:
            summary += ", " if mark.author.kind == "label" else ", before: "
            summary += visible(mark.author.summary)
        author = new_author("restore", summary, None, self._listener.session, time.time())
        _check_written(tracker.recorder.restore(history, author, plan.targets))
        made = history.marks("AND token = ?", author.token)
        return Restored(restored, conflicts, unrecorded, notices, str(made[0].id) if made else None)

    def _leave_out_planted(self, plan: Plan) -> None:
        """A checkpoint can hold a file that a live command had planted, and that was set aside."""
        for path, target in list(plan.targets.items()):
            if target and not is_folder(target):
                data = target.content if stat.S_ISLNK(target.mode) else None
                digest = hashlib.sha256(data).digest() if data else target.content
                if self._protection.was_set_aside(os.path.basename(path), digest):
                    del plan.targets[path]
                    plan.conflicts.discard(path)

    async def export(
        self, profile: Profile, checkpoint: str, into: str, paths: Sequence[str] | None = None
    ) -> Restored:
        selected = self._selection(paths)
        folder, name = os.path.split(os.path.normpath(os.path.join(self._root, into)))
        writable = [self._root, *(rule.path for rule in profile.write)]

        def copy(history: History) -> Restored:
            mark = history.find(checkpoint)
            readable = self._readable(profile, history.since(mark))
            plan = restore.plan_copy(history, mark, lambda path: selected(path) and readable(path))
            self._leave_out_planted(plan)
            with contextlib.ExitStack() as stack:
                try:
                    # Where commands write, a link may be one that they left.
                    real = folder if within_any(folder, writable) else os.path.realpath(folder)
                    parent = stack.enter_context(opened(os.fsencode(real)))
                    _check_room(parent, plan)
                    os.mkdir(name, 0o700, dir_fd=parent)
                    root = stack.enter_context(opened(os.fsencode(name), parent))
                except OSError as error:
                    message = f"into: cannot make the new folder {visible(into)}: {error.strerror}"
                    raise Refusal("invalid_params", message) from None
                temporary = restore.temporary_name(secrets.token_hex(6))
                _check_written(restore.write(history, root, plan.targets, temporary))
                restore.set_mode(root, os.stat(self._root).st_mode)
            made = listed([Change(path, None, new) for path, new in plan.targets.items()])
            unrecorded = _names(plan.unrecorded)
            return Restored([each.path for each in made], [], unrecorded, [])

        return await self._attach(profile).use(copy)


def _names(paths: Sequence[bytes] | set[bytes]) -> list[str]:
    return sorted(map(os.fsdecode, paths))


def _comparison(
    history: History, changes: list[Change], readable: Callable[[bytes], bool]
) -> Comparison:
    shown, files, omitted = [], [], {}
    room = 4 * limits.DIFF_BYTES
    for change in sorted(changes, key=lambda change: change.path):
        path = os.fsdecode(change.path)
        if not readable(change.path):
            omitted[path] = "denied"
            continue
        shown.append(change)
        # Git knows files and links, and no folders.
        old, new = (None if is_folder(v) and v and v.kept else v for v in (change.old, change.new))
        size = sum(version.size for version in (old, new) if version)
        if not (history.has(old) and history.has(new)):
            omitted[path] = "unrecorded"
        elif size > room:
            omitted[path] = "too_large"
        elif old or new:
            room -= size
            files.append(FileDifference(path, *_side(history, old), *_side(history, new)))
    return Comparison(listed(shown), files, omitted)


def _side(history: History, version: Version | None) -> tuple[int, bytes]:
    return (version.mode, history.data(version)) if version else (0, b"")


def _unrecorded_notices(plan: Plan) -> list[str]:
    reasons = {
        "as undo has no copy": plan.unrecorded - plan.only_copies,
        "as they are too large to keep a copy of. Force replaces them, for good": plan.only_copies,
    }
    return [
        f"Left as they are, {why}: {some_of(_names(paths))}"
        for why, paths in reasons.items()
        if paths
    ]


def _check_room(folder: int, plan: Plan) -> None:
    needed = sum(target.size + _BLOCK_BYTES for target in plan.targets.values() if target)
    disk = os.statvfs(folder)
    if disk.f_blocks and needed > disk.f_bavail * disk.f_frsize:
        message = f"nothing was restored, as the disk lacks the {needed:,} bytes that it takes"
        raise Refusal("exhausted", message)


def _check_written(failed: dict[bytes, str]) -> None:
    if failed:
        why = next(iter(failed.values()))
        message = f"the rest was restored, but not {some_of(_names(list(failed)))}: {why}"
        raise Refusal("restore_failed", message)


def _repositories(history: History, plan: Plan) -> list[str]:
    """The tops of the one that holds the workspace, and of those in it that `plan` touches."""
    root = os.fsdecode(history.root)
    folders = {folder for path in plan.targets for folder in parents(path)}
    inner = (folder for folder in folders if history.version(folder + b"/.git"))
    return [top_of(root), *(f"{root}/{os.fsdecode(folder)}" for folder in inner)]
