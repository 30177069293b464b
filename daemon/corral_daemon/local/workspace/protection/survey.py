"""Brings all that is known of one root up to date. It blocks, so the daemon runs it in a thread."""

import contextlib
import os
import stat
import time
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from corral_daemon.base.text import within, within_any
from corral_daemon.local.workspace.git import config, folders, history, programs
from corral_daemon.local.workspace.git.programs import UserConfig
from corral_daemon.local.workspace.protection import env_files
from corral_daemon.local.workspace.protection.entries import Contents
from corral_daemon.local.workspace.protection.planted import Incident, Inspector, Suspect, Version
from corral_daemon.local.workspace.protection.store import Ledger, Store
from corral_daemon.local.workspace.protection.tree import Kind, Tree
from corral_daemon.local.workspace.protection.writers import Rights, Writer
from corral_daemon.policy import protected
from corral_daemon.policy.patterns import Pattern
from corral_daemon.policy.protected import NamedByGit

_MADE = "repository made by a command"
_MADE_NESTED = "nested repository made by a command"


class Surroundings(NamedTuple):
    """What decides on hooks, and lies outside the root, where nothing is watched."""

    user: UserConfig
    tree: str | None  # Of the repository that the workspace is part of.
    times: tuple[int, ...]  # Of their configs.
    # The root's. No event tells when a folder above it is renamed, and another takes its place.
    inode: int


class Summary(NamedTuple):
    """What profiles are made from. It is never changed, so the loop can read it at any time."""

    # The protected paths that exist and are to be mounted, each with the files that it holds.
    mounted: dict[str, frozenset[str]] = {}
    from_history: frozenset[str] = frozenset()
    programs: frozenset[str] = frozenset()
    git_folders: frozenset[str] = frozenset()
    made: frozenset[str] = frozenset()  # Writable folders whose `.git` a command made.
    matches: frozenset[str] = frozenset()
    match_changes: int = 0
    env_files: dict[str, tuple[bytes, ...]] = {}
    git_configs: frozenset[str] = frozenset()
    named_by_git: dict[str, NamedByGit] = {}  # By working tree.


class Claim(NamedTuple):
    until: float  # A live daemon would have renewed it by then.
    rights: list[Rights]


class Survey:
    def __init__(
        self, root: str, store: Store, excluded: Container[str], *, only_patterns: bool = False
    ) -> None:
        self.tree = Tree(root, excluded, only_patterns=only_patterns)
        self.inspector = Inspector(self.tree, store)
        self.ledger = Ledger(store.ledger_folder(root))
        self.summary = Summary()
        self.surroundings: Surroundings | None = None
        # If the next look is to read every file again, the commands that may have mapped one.
        self.mappers: list[Writer] = []
        self._is_reconfigured = False
        self._summarized: object = None
        self._store = store
        self._env = env_files.SecretFiles(store, env_files.rewrite)
        self._configs = env_files.SecretFiles(store, config.public_copy)
        self._is_new = not only_patterns
        self._top_programs: set[str] = set()
        self._named_by_git: dict[str, NamedByGit] = {}
        self._repositories: dict[str, int] = {}  # The inode of each `.git`.
        self._made: set[str] = set()

    def close(self) -> None:
        self.ledger.close()
        self.tree.close()

    def configure(self, surroundings: Surroundings, patterns: Iterable[Pattern]) -> None:
        old, self.surroundings = self.surroundings, surroundings
        self._is_reconfigured = True
        self.tree.add_patterns(patterns)
        if old and old.inode != surroundings.inode:
            self.tree.dirty.add(self.tree.root)

    def look(
        self,
        find_writers: Callable[[], list[Writer]],
        ending: Writer | None,
        is_due: Callable[[Suspect], bool],
        pause: Callable[[], None],
    ) -> list[Incident]:
        """`find_writers` gives the commands that have run since the last look."""
        try:
            if not self._is_new:
                return self._look(find_writers, ending, is_due, pause)
            self._store.prune()
            with self.ledger.of_the_dead() as dead:
                incidents = self._recover(dead, pause)
            self._is_new, self.inspector.has_changed = False, True
            return incidents + self._look(find_writers, ending, is_due, pause)
        except BaseException:
            self.tree.dirty.add(self.tree.root)
            raise
        finally:
            self.tree.permissions.take_back()

    def _look(
        self,
        find_writers: Callable[[], list[Writer]],
        ending: Writer | None,
        is_due: Callable[[Suspect], bool],
        pause: Callable[[], None],
    ) -> list[Incident]:
        inspector, mappers, self.mappers = self.inspector, self.mappers, []
        differing = inspector.unlike_trusted() if mappers else set()
        touched, found = self._read(pause)
        # Only now, or a command could start, and change a file before that is read as the user's.
        writers = find_writers() if touched else []
        self._note_repositories(touched, writers)
        for path, now in found.items():
            self._judge(path, now, writers, ending)
        for path in differing:
            # Only a write through a mapping causes no event, and no editor saves in that way.
            # A pointer is also read again for other reasons.
            if path not in touched:
                inspector.judge(path, self.tree.permissions.read(path), mappers)
        incidents = inspector.enforce(is_due)
        may_lead_elsewhere = inspector.has_changed or not touched <= found.keys()
        if (may_lead_elsewhere or self._is_reconfigured) and not self.tree.only_patterns:
            self._follow_programs(find_writers, ending, pause)
            incidents += inspector.enforce(is_due)
        if inspector.has_changed:
            inspector.has_changed = False
            trusted = {os.fsencode(path): version for path, version in inspector.trusted.items()}
            self.ledger.save(msgspec.msgpack.encode(trusted))
        state = self.tree.changes, len(inspector.suspects), self.surroundings, self._named_by_git
        if state != self._summarized:
            self._summarized, summary = state, self._summarize()
            if summary != self.summary:  # Profiles are made again only for a new object.
                self.summary = summary
        return incidents

    def _read(self, pause: Callable[[], None]) -> tuple[set[str], dict[str, Contents | None]]:
        """All that may have changed, and what each file among that holds."""
        tree, inspector = self.tree, self.inspector
        touched = tree.refresh(pause)
        secret = self._env.secret, self._configs.secret
        known = (tree.entries, inspector.trusted, inspector.suspects, *secret)
        files = {path for path in touched if any(path in each for each in known)}
        if touched - files:  # A pointer may now lead elsewhere.
            files.update(inspector.pointers())
        return touched, {
            path: tree.permissions.read(path) if path in tree.entries else None
            for path in sorted(files, key=len)
        }

    def _judge(
        self, path: str, now: Contents | None, writers: Sequence[Writer], ending: Writer | None
    ) -> None:
        entry = self.tree.entries.get(path)
        # One that lies among settings, as `.gemini/.env` does, is of both kinds.
        is_env = entry is not None and protected.may_hold_secrets(path)
        self._env.update(path, now if is_env else None, writers, ending)
        is_config = entry is not None and entry.kind is Kind.CONFIG
        self._configs.update(path, now if is_config else None, writers, ending)
        if entry is None or entry.kind is not Kind.ENV:
            self.inspector.judge(path, now, writers)

    def _recover(
        self, dead: list[tuple[bytes, bytes]], pause: Callable[[], None]
    ) -> list[Incident]:
        """The first walk. What it finds is the user's, unless a dead daemon has claimed it."""
        until = 0.0
        writers: list[Writer] = []
        for packed_claim, trusted in dead:
            with contextlib.suppress(msgspec.DecodeError):  # It claims nothing.
                claim = msgspec.msgpack.decode(packed_claim, type=Claim)
                self.inspector.load(msgspec.msgpack.decode(trusted, type=dict[bytes, Version]))
                until, writers = max(until, claim.until), [*writers, *map(Writer, claim.rights)]
        for writer in writers:
            writer.has_reported = True
        self._find_programs()
        touched, found = self._read(pause)
        for path in (path for path in touched if path.endswith("/.git")):
            is_known = {path, f"{path}/config"} & self.inspector.trusted.keys()
            self._note_repositories({path}, [] if is_known else writers, is_first=True)
        for path, now in found.items():
            self._judge(path, now, writers if now and now.changed <= until else [], None)
        return self.inspector.enforce(lambda _: True)

    def _note_repositories(
        self, touched: set[str], writers: Sequence[Writer], *, is_first: bool = False
    ) -> None:
        """All that is in a repository that a command made is its work, the history too."""
        for path in (path for path in touched if path.endswith("/.git")):
            top, old = os.path.dirname(path), self._repositories.pop(path, None)
            self._made.discard(top)
            with contextlib.suppress(OSError):
                self._repositories[path] = inode = os.lstat(path).st_ino
                fact = _MADE, path, str(inode)
                able = [writer for writer in writers if writer.can_write(path)]
                # A nested one matters only once it is a workspace, and until then needs no view.
                nested = _MADE_NESTED, path, str(inode)
                if inode != old and able:
                    is_top = any(top in writer.rights.write for writer in able)
                    self._store.mark(*(fact if is_top else nested))
                elif inode != old and not is_first:
                    self._store.unmark(*fact)
                is_root = top == self.tree.root
                if self._store.is_marked(*fact) or (is_root and self._store.is_marked(*nested)):
                    self._made.add(top)

    # Hooks and included files

    def _follow_programs(
        self,
        find_writers: Callable[[], list[Writer]],
        ending: Writer | None,
        pause: Callable[[], None],
    ) -> None:
        """A file that comes under protection is the user's, unless it has only just changed."""
        before = self.tree.programs
        self._find_programs()
        added = self.tree.programs - before
        if not added:
            return
        _, found = self._read(pause)
        writers = find_writers()
        for path, now in found.items():
            is_covered_now = path not in self.inspector.trusted and within_any(path, added)
            changed = now.changed if now and is_covered_now else time.time()
            self._judge(
                path, now, [each for each in writers if changed > each.began - 0.02], ending
            )

    def _find_programs(self) -> None:
        self._is_reconfigured = False
        tree, trusted, around = self.tree, self.inspector.trusted, self.surroundings
        present = {path: version for path, version in trusted.items() if path in tree.entries}
        pointed_to = {os.fsdecode(version.target) for version in present.values() if version.target}
        # Before the first walk, a dead daemon's ledger says where the repositories are.
        known = {*tree.git_folders, *(present if tree.folders else trusted)}
        trees = {p.partition("/.git/")[0] for p in (f"{path}/" for path in known) if "/.git/" in p}
        tops = {tree.root, around.tree if around and around.tree else tree.root}
        found = {each: self._inside(self._programs_of(each)) for each in trees | tops}
        self._top_programs = set().union(*(found[top] for top in tops))
        self._named_by_git = {top: self._named_outside(top) for top in tops}
        users = [f"{around.user.home}/{name}" for name in protected.USERS_SETTINGS if around]
        linked = self._inside(users)
        self._top_programs |= linked
        for path, version in present.items():
            if stat.S_ISLNK(version.mode) and not version.target:
                targets = self._inside([path]) - {path}
                linked |= targets
                if os.path.dirname(tree.entries[path].part) == tree.root:
                    self._top_programs |= targets
        tree.set_programs(frozenset().union(*found.values(), linked), pointed_to)

    def _inside(self, paths: Iterable[str]) -> set[str]:
        routes = (step for path in paths for step in programs.route(path))
        return {path for path in routes if within(path, self.tree.root) and path != self.tree.root}

    def _programs_of(self, top: str) -> Iterator[str]:
        around = self.surroundings
        home = around.user.home if around else os.path.expanduser("~")
        files = list(around.user.files) if around else []
        own = _own_configs(top)
        common = os.path.dirname(own[0])
        every, settings = programs.with_includes([*files, *own], home, self._read_trusted)
        yield from (path for path in every if path not in own)
        yield from programs.programs(settings, top, home)
        if common not in self.tree.git_folders:  # Otherwise its links are among the entries.
            yield from filter(os.path.islink, programs.hooks(f"{common}/hooks", top))

    def _named_outside(self, top: str) -> NamedByGit:
        home = self.surroundings.user.home if self.surroundings else os.path.expanduser("~")
        own = _own_configs(top)
        every, settings = programs.with_includes(own, home, self._read_trusted)

        def outside(paths: Iterable[str]) -> tuple[str, ...]:
            named = (os.path.normpath(path) for path in paths)
            return tuple(p for p in named if not within(p, top) or within(p, f"{top}/.git"))

        files = (s.value for s in settings if s.key in programs.NAMING_FILES)
        return NamedByGit(
            outside(every[len(own) :]),
            outside(programs.expanded(file, top, home) for file in files),
            outside(programs.programs(settings, top, home)),
        )

    def _read_trusted(self, path: str) -> str:
        version = self.inspector.trusted.get(path)
        if version and stat.S_ISREG(version.mode):
            return os.fsdecode(version.data or b"")
        return "" if path in self.inspector.suspects else folders.read_text(path)

    def _summarize(self) -> Summary:
        tree, inspector = self.tree, self.inspector
        names = tree.folders[tree.root].names if tree.root in tree.folders else ()
        parts = [
            f"{tree.root}/{name}" for name in names if name.lower() in protected.SETTINGS_NAMES
        ]
        parts += (p for p in self._top_programs if p in tree.folders or p in tree.entries)
        files: dict[str, set[str]] = {part: set() for part in parts}
        for path in inspector.trusted.keys() & tree.entries.keys():
            files.get(tree.entries[path].part, set()).add(path)
        pending = {suspect.part for suspect in inspector.suspects.values()}
        return Summary(
            {part: frozenset(held) for part, held in files.items() if held or part not in pending},
            frozenset(inspector.from_history),
            tree.programs,
            frozenset(tree.git_folders),
            frozenset(self._made),
            frozenset(tree.matches),
            tree.match_changes,
            self._env.secret.copy(),
            frozenset(self._configs.secret),
            self._named_by_git,
        )


def _own_configs(top: str) -> list[str]:
    git = history.git_folder_of(top)
    common = os.path.realpath(folders.read_pointer(f"{git}/commondir") or git)
    return [f"{common}/config", f"{git}/config.worktree"]
