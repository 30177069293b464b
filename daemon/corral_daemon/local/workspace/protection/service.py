"""The executor's face of protection: profiles with what the index found, and calls under watch."""

import contextlib
import math
import os
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.poller import Poller
from corral_daemon.base.text import within, within_any
from corral_daemon.local.workspace.git import programs
from corral_daemon.local.workspace.protection import env_files, profiles
from corral_daemon.local.workspace.protection.guard import Guard
from corral_daemon.local.workspace.protection.planted import PLANTED
from corral_daemon.local.workspace.protection.store import Store
from corral_daemon.local.workspace.protection.survey import Summary, Surroundings, Survey
from corral_daemon.local.workspace.protection.writers import Rights, Writer
from corral_daemon.policy import defaults, protected
from corral_daemon.policy.denial import Denial
from corral_daemon.policy.paths import PathContext
from corral_daemon.policy.patterns import Pattern
from corral_daemon.policy.profile import Profile

# What every program writes in. A change there says nothing about a command.
_SHARED = (*defaults.PRIVATE_FOLDERS, "/var/tmp")
_MOST_PLANTINGS = 3  # Of one file, after which the command is ended.
_RECHECK_SECONDS = 0.05


class Guards:
    """The daemon's. One stays warm after its last session, as `corral run` needs."""

    def __init__(
        self, state: str, own_paths: Sequence[str], poller: Poller, nursery: trio.Nursery
    ) -> None:
        self.store = Store(state)
        self._excluded = {"/proc", "/sys", "/dev", *map(os.path.realpath, (state, *own_paths))}
        self._poller = poller
        self._nursery = nursery
        # Not trio's own few, which long walks would take from every other session.
        self._threads = trio.CapacityLimiter(limits.SESSIONS)
        self._guards: dict[tuple[str, bool], Guard] = {}
        self._idle: dict[Guard, tuple[str, bool]] = {}  # Oldest first.

    def attach(self, root: str, only_patterns: bool) -> Guard:
        guard = self._guards.get((root, only_patterns))
        if guard is None:
            survey = Survey(root, self.store, self._excluded, only_patterns=only_patterns)
            guard = Guard(survey, self.store.state, self._poller, self._nursery, self._threads)
            self._guards[root, only_patterns] = guard
        if self._idle.pop(guard, None) and guard.expiry:
            guard.expiry.deadline = math.inf
        guard.users += 1
        return guard

    def detach(self, key: tuple[str, bool]) -> None:
        guard = self._guards[key]
        guard.users -= 1
        if guard.users:
            return
        if guard.expiry is None:
            guard.expiry = trio.CancelScope()
            self._nursery.start_soon(self._expire, guard, guard.expiry)
        guard.expiry.deadline = trio.current_time() + limits.WARM_SECONDS
        self._idle[guard] = key
        for oldest in list(self._idle)[: -limits.WARM_WORKSPACES]:
            if oldest.expiry:
                oldest.expiry.cancel()

    async def _expire(self, guard: Guard, expiry: trio.CancelScope) -> None:
        with expiry:
            await trio.sleep_forever()
        # A session that has just closed may still be ending its commands.
        while guard.writers and guard in self._idle:
            await trio.sleep(limits.GRACE_SECONDS)
        guard.expiry = None
        if guard in self._idle:
            del self._guards[self._idle.pop(guard)]
            await guard.aclose()

    def close(self) -> None:
        """Once its nursery has ended."""
        for guard in self._guards.values():
            guard.close()


class Watched(Writer):
    """One call. It must be ended."""

    denied: Callable[[Denial], None] | None = None
    noticed: Callable[[str], None] | None = None
    _stop: Callable[[], None] | None = None
    _is_stopped = False
    _plantings: Counter[str] | None = None

    def __init__(self, rights: Rights, guards: list[Guard]) -> None:
        super().__init__(rights)
        self._guards = guards
        for guard in guards:
            guard.add(self)

    def is_due(self) -> bool:
        return any(map(Guard.is_due, self._guards))

    def follow(self, find_keeper: Callable[[], int | None], stop: Callable[[], None]) -> None:
        """For a command that did not end at once."""
        self.find_keeper, self._stop = find_keeper, stop
        for guard in self._guards:
            guard.follow()

    async def settle(self) -> None:
        """At its exit, and when its last process has gone. Never cancelled."""
        self.has_exited = True
        await self._look(is_ending=True)

    async def before_result(self) -> bool:
        """For a call that lives on. False if it keeps planting, and must be ended first."""
        is_rechecked = False
        for _ in range(2 * _MOST_PLANTINGS):
            earlier = self._plantings.total() if self._plantings else 0
            await self._look(is_ending=False)
            is_quiet = not self._plantings or (is_rechecked and self._plantings.total() == earlier)
            self.has_reported = is_rechecked = True
            if is_quiet or self._is_stopped:
                break
            await trio.sleep(_RECHECK_SECONDS)
        else:
            if self.has_exited:
                self._end_command()
        return not self._is_stopped

    async def _look(self, *, is_ending: bool) -> None:
        for guard in self._guards:
            # The user may edit as soon as they see a result, and by then it needs a sample.
            if guard.is_due() or not (is_ending or self.has_reported):
                with trio.CancelScope(shield=True):
                    try:
                        await guard.look(self, is_ending=is_ending)
                    except Refusal as refusal:
                        self.tell([], f"{refusal.message}. The next call checks it first.")

    def tell(self, denials: list[Denial], notice: str) -> None:
        plantings = self._plantings = self._plantings or Counter()
        is_news = not denials or any(denial.target not in plantings for denial in denials)
        plantings.update(denial.target for denial in denials)
        if self.denied:
            for denial in denials:
                self.denied(denial)
        if self.noticed and is_news and len(plantings) < 100:
            self.noticed(notice)
        if max(plantings.values(), default=0) >= _MOST_PLANTINGS:
            self._end_command()

    def _end_command(self) -> None:
        if self._stop and not self._is_stopped:
            self._is_stopped = True
            if self.noticed:
                self.noticed("The command was ended, as it kept putting a protected file back.")
            self._stop()

    def end(self) -> None:
        for guard in self._guards:
            guard.remove(self)
        self._guards, self._stop, self.denied, self.noticed = [], None, None, None


class _Plan(NamedTuple):
    """What one profile comes to, for as long as its guards have found nothing new."""

    guards: list[Guard]
    written: list[Guard]  # Those that its commands can write in.
    summaries: list[Summary]
    index_changes: int | None  # None if it does not depend on what git tracks.
    profile: Profile
    rights: Rights


class Protection:
    """For one runtime."""

    def __init__(
        self, guards: Guards, forget_view: Callable[[Profile], None], *, notes_objects: bool
    ) -> None:
        """`notes_objects`: whether this host has a broker to note what commands add to git."""
        self._all = guards
        self._forget_view = forget_view
        self._notes_objects = notes_objects
        self._attached: dict[tuple[str, bool], Guard] = {}
        self._plans: dict[Profile, _Plan] = {}
        self._closed = False

    def close(self) -> None:
        self._closed = True
        self._plans.clear()
        while self._attached:
            self._all.detach(self._attached.popitem()[0])

    async def complete(self, profile: Profile, where: PathContext) -> Profile:
        """With what its folders hold now."""
        if not profile.confined or profile.found:
            return profile
        return (self._current(profile) or await self._plan(profile, where)).profile

    async def begin(
        self, profile: Profile, where: PathContext, noticed: Callable[[str], None] | None
    ) -> tuple[Profile, Watched | None]:
        """The profile to launch with, and the call if it can write anything that is watched."""
        if not profile.confined:
            return profile, None
        plan = self._current(profile) or await self._plan(profile, where)
        for guard in plan.guards:
            while noticed and guard.notices:
                noticed(guard.notices.pop(0))
        if not plan.written:
            return plan.profile, None
        watched = Watched(plan.rights, plan.written)
        watched.noticed = noticed
        return plan.profile, watched

    def is_guarded(self, path: str) -> bool:
        """Whether a grant must name it, though it lies in a writable folder."""
        summaries = (guard.survey.summary for guard in self._attached.values())
        return any(within_any(path, (*each.programs, *each.git_folders)) for each in summaries)

    def was_set_aside(self, name: bytes, digest: bytes) -> bool:
        return self._all.store.is_marked(PLANTED, name, digest)

    def holds_secrets(self, path: str, data: bytes, profile: Profile) -> bool:
        """Whether `data`, which `path` has or once had, is what commands get stand-ins for."""
        named = any(path == rule.path for rule in (*profile.read, *profile.write))
        if named or not (profile.confined and protected.may_hold_secrets(path)):
            return False
        if not env_files.is_users_secret(self._all.store, data):
            return False
        made = {top for guard in self._attached.values() for top in guard.survey.summary.made}
        return bool(env_files.untracked({path: ()}, profiles.guarded_tree(profile, made)))

    def _current(self, profile: Profile) -> _Plan | None:
        plan = self._plans.get(profile)
        if plan is None:
            return None
        for guard, summary in zip(plan.guards, plan.summaries):  # noqa: B905
            if guard.is_due() or guard.survey.summary is not summary:
                return None
        return plan if plan.index_changes is None or _is_alike(plan) else None

    async def _plan(self, profile: Profile, where: PathContext) -> _Plan:
        old = self._plans.get(profile)
        guards = old.guards if old else await self._guards_for(profile, where)
        for guard in guards:
            if guard.is_due():
                await guard.look()
        summaries = [guard.survey.summary for guard in guards]
        if old and old.summaries == summaries and (old.index_changes is None or _is_alike(old)):
            self._plans[profile] = plan = old._replace(summaries=summaries)
            return plan

        write = [rule.path for rule in profile.write]
        written = [
            guard
            for guard in guards
            if not guard.tree.only_patterns and any(within(path, guard.tree.root) for path in write)
        ]
        changes = sum(guard.tree.index_changes for guard in guards)
        roots = tuple(guard.tree.root for guard in written)
        work = partial(profiles.with_found, profile, where, summaries, roots)
        reads_files = profiles.reads_files(profile, summaries)
        whole = await trio.to_thread.run_sync(work) if reads_files else work()
        if old and whole == old.profile:
            whole = old.profile
        elif old:
            self._forget_view(old.profile)
        rights = profiles.rights_of(whole, summaries, has_history=self._notes_objects)
        plan = _Plan(guards, written, summaries, changes if reads_files else None, whole, rights)
        if len(self._plans) >= 4 * limits.VIEWS:
            del self._plans[next(iter(self._plans))]
        self._plans[profile] = plan
        return plan

    async def _guards_for(self, profile: Profile, where: PathContext) -> list[Guard]:
        homes = [os.path.realpath(home) for home in where.homes]
        named = [profile.workspace, *(rule.path for rule in profile.write)]
        if profile.repository:  # All of it is readable, also where the workspace is only a part.
            named.append(profile.repository.top)
        able = [path for path in named if _is_project(path, profile.workspace, homes)]
        roots = [a for a in dict.fromkeys(able) if not any(within(a, b) and a != b for b in able)]
        wanted: dict[tuple[str, bool], list[Pattern]] = {(root, False): [] for root in roots}
        for pattern in profile.patterns:
            holder = next((root for root in roots if within(pattern.folder, root)), None)
            wanted.setdefault((holder or pattern.folder, not holder), []).append(pattern)
        user = programs.user_config(where.variables, where.home)
        guards = []
        for key, patterns in wanted.items():
            if self._closed:
                raise Refusal("unknown_session", "the session has closed")
            guard = self._attached.get(key) or self._all.attach(*key)
            self._attached[key] = guard
            around = _surroundings(user, profile, key[0])
            if guard.survey.surroundings != around or not guard.tree.patterns.issuperset(patterns):
                await guard.look(first=partial(guard.survey.configure, around, patterns))
            guards.append(guard)
        return guards


def _is_alike(plan: _Plan) -> bool:
    return plan.index_changes == sum(guard.tree.index_changes for guard in plan.guards)


def _is_project(path: str, workspace: str, homes: list[str]) -> bool:
    """Whoever makes a home, a protected folder or a repository writable means all that is in it."""
    if any(within(home, path) for home in homes):
        return False
    if path == workspace:
        return True
    if path in _SHARED or within(path, workspace) or not os.path.isdir(path):
        return False
    is_git = os.path.exists(f"{path}/HEAD") and os.path.exists(f"{path}/objects")
    return not (is_git or os.path.basename(path) in defaults.PROTECTED_NAMES)


def _surroundings(user: programs.UserConfig, profile: Profile, root: str) -> Surroundings:
    repository, files = profile.repository, list(user.files)
    if repository and not within(repository.folder, root):
        files += (f"{repository.folder}/config", f"{repository.folder}/hooks")
    times, inode = [], 0
    for path in files:
        with contextlib.suppress(OSError):
            times.append(os.stat(path).st_ctime_ns)
    with contextlib.suppress(OSError):
        inode = os.stat(root).st_ino
    return Surroundings(user, repository.top if repository else None, tuple(times), inode)
