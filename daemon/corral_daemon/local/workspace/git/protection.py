"""Makes git folders read-only, and finds those that the git guard is to change for commands.

The user's `git status` runs git in each submodule, so their `.git` is protected too. The index
knows where they are, but it grows with the tree and changes all the time. So this reads what git
keeps about each submodule, and `.gitmodules`.

A command can write `.gitmodules`, and make up repositories with any number of submodules. So the
submodules are taken in the order in which they can be trusted, up to a limit, and only one that
the user's own git folder knows of can be one too many.
"""

import os
import stat
from collections import deque
from collections.abc import Iterator
from enum import IntEnum

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal, shortage
from corral_daemon.base.text import within, within_any
from corral_daemon.local.sandbox.paths import (
    GitFolder,
    ResolvedPaths,
    Walker,
    deepest,
    with_parents,
)
from corral_daemon.local.workspace.git import config, folders, names
from corral_daemon.policy.profile import Profile
from corral_native import git_index

PROTECTED = ".git is protected"

# What a submodule may cost, on average. Real ones take less.
_PATHS_EACH = 6
_CHARACTERS_EACH = 4096
_MAX_DEPTH = 64
# What these count as, in characters.
_ENTRY_CHARACTERS = 256  # Of a folder.
_LINE_CHARACTERS = 32  # Of a config, or a section of one.


class _Source(IntEnum):
    """What says that there is a submodule, the most trusted first."""

    GIT_FOLDER = 0  # Of the repository, or one inside that.
    OTHER_GIT_FOLDER = 1  # One that a command made, or may have put in a submodule's tree.
    GITMODULES = 2


class _TooMany(Exception):
    pass


def protect_repositories(tops: list[str], walker: Walker, made: frozenset[str]) -> None:
    """`made` are those whose `.git` a command made."""
    _Search(walker).run(tops, made)


class _Search:
    def __init__(self, walker: Walker) -> None:
        self._walker = walker
        self._paths = walker.paths
        # Working trees whose submodules are yet to be listed, with their git folders.
        self._todo: dict[_Source, deque[tuple[str, list[str]]]] = {s: deque() for s in _Source}
        self._trees: set[str] = set()
        self._submodules: set[str] = set()
        self._git: set[str] = set()
        self._above_git: set[str] = set()
        self._git_listed: set[str] = set()  # Those whose submodules have been read.
        self._characters_left = limits.GIT_SUBMODULES * _CHARACTERS_EACH

    def run(self, tops: list[str], made: frozenset[str]) -> None:
        for top in tops:
            source = _Source.OTHER_GIT_FOLDER if top in made else _Source.GIT_FOLDER
            self._add_tree(top, source, is_top=True)
        for source, todo in self._todo.items():
            while todo:
                tree, git = todo.popleft()
                try:
                    for path in self._submodules_of(tree, git, source):
                        self._add_submodule(path, source)
                except _TooMany:
                    if source is not _Source.GIT_FOLDER:
                        return
                    most = f"at most {limits.GIT_SUBMODULES:,} can be protected"
                    raise Refusal("limit", f"{git[0]} has too many submodules: {most}") from None

    def _add_tree(self, tree: str, source: _Source, *, is_top: bool = False) -> None:
        if tree in self._trees or f"{tree}/.git" in self._paths.write:
            return
        self._trees.add(tree)
        git = self._protect_git(tree)
        if not git:
            return
        self._paths.working_trees.setdefault(git[0], tree)
        if not is_top and git[0] not in self._paths.module_folders:
            source = max(source, _Source.OTHER_GIT_FOLDER)
        for each in {source, _Source.GITMODULES}:
            self._todo[each].append((tree, git))

    def _protect_git(self, tree: str) -> list[str]:
        """Its git folders: its own, and then any common one."""
        dot_git = os.path.join(tree, ".git")
        target = self._walker.protect(dot_git, PROTECTED)
        if not target:
            return []
        own = [target] if self._walker.is_folder(target) else []
        for folder in own:
            self._note_git(folder)
        pointed_to = folders.pointed_to(dot_git)
        for folder in reversed(pointed_to):
            # A rule of its own would outrank the commit grant for the folder that holds it.
            if not self._is_in_git(folder, tree):
                target = self._walker.protect(folder, PROTECTED)
                if target:
                    self._note_git(target)
        return own + [os.path.realpath(folder) for folder in pointed_to]

    def _is_in_git(self, path: str, tree: str) -> bool:
        """Whether it leads into a protected git folder, with nothing on the way left to pin."""
        if path.count("/") > _MAX_DEPTH:
            return False
        at, git = "/", None
        for name in path.split("/"):
            at = os.path.normpath(os.path.join(at, name))
            if not (git and within(at, git)):
                git = at if at in self._git else None
            if not (git or within(tree, at) or at in self._above_git) or os.path.islink(at):
                return False
        return git is not None

    def _note_git(self, folder: str) -> None:
        self._git.add(folder)
        self._above_git |= with_parents([os.path.dirname(folder)])

    def _submodules_of(self, tree: str, git: list[str], source: _Source) -> Iterator[str]:
        named: list[str] = []
        if source is _Source.GITMODULES:
            self._walker.watch.add(f"{tree}/.gitmodules")
            named += config.values(self._read(f"{tree}/.gitmodules"), "submodule.*.path")
        if git[0] not in self._git_listed:
            self._walker.watch.add(f"{git[-1]}/config")
            # A submodule's name is its path unless it was moved, or the user chose another.
            settings = self._read(f"{git[-1]}/config")
            named += (s.subsection for s in settings if s.key.startswith("submodule.*."))
            named += self._linked_back(git[0])
        for path in sorted({os.path.normpath(os.path.join(tree, path)) for path in named}):
            writable = any(within(path, root) or within(root, path) for root in self._paths.write)
            if writable and path != tree and within(path, tree):
                yield path

    def _linked_back(self, git: str) -> Iterator[str]:
        """The working trees that the git folders under `modules` name."""
        self._git_listed.add(git)
        todo = [f"{git}/modules"]
        for parent in todo:
            for folder in self._folders_in(parent):
                if not os.path.isfile(f"{folder}/HEAD"):
                    todo.append(folder)  # A submodule's name may hold slashes.
                    continue
                self._paths.module_folders.add(folder)
                for path in config.values(self._read(f"{folder}/config"), "core.worktree"):
                    yield os.path.join(folder, path)

    def _add_submodule(self, path: str, source: _Source) -> None:
        if path in self._submodules:
            return
        self._submodules.add(path)
        cost = len(self._submodules)
        if source is not _Source.GIT_FOLDER:  # Each path takes a look before every command.
            cost = max(cost, len(self._walker.modes) // _PATHS_EACH)
        if cost > limits.GIT_SUBMODULES:
            raise _TooMany
        target, mode = self._walker.follow(path)
        if not mode:
            self._paths.absent.append(f"{path}/.git")
        elif target == path and stat.S_ISDIR(mode):  # Git follows no link to a submodule.
            self._add_tree(path, source)
            if source is not _Source.GITMODULES and f"{path}/.git" in self._paths.read_only:
                self._paths.registered_submodules.add(path)

    def _folders_in(self, parent: str) -> Iterator[str]:
        try:
            with os.scandir(parent) as entries:
                for entry in entries:
                    self._spend(_ENTRY_CHARACTERS)
                    if entry.is_dir(follow_symlinks=False):
                        yield entry.path
        except OSError as error:  # What the user cannot reach, the user's git cannot use.
            if shortage(error):
                raise

    def _read(self, path: str) -> list[config.Setting]:
        text = folders.read_text(path)
        self._spend(len(text) + _LINE_CHARACTERS * (text.count("\n") + text.count("[")))
        return config.read(text)

    def _spend(self, characters: int) -> None:
        self._characters_left -= characters
        if self._characters_left < 0:
            raise _TooMany


def add_git_folders(profile: Profile, walker: Walker) -> None:
    """The last step of resolving a profile, as all its other rules outrank the commit grant."""
    paths = walker.paths
    rules = {path for path, origin in paths.read_only.items() if origin != PROTECTED}
    for folder in dict.fromkeys(_candidates(profile, walker)):
        if folders.is_git_folder(folder) and _needs_and_takes_grant(folder, paths, rules):
            paths.git_folders.append(folder)
            if profile.git_commit and walker.watch_root(folder):
                paths.committable[folder] = 'git = "commit"'
    paths.module_folders = {
        f for f in paths.module_folders if deepest(os.path.dirname(f), paths.git_folders)
    } - set(paths.git_folders)
    if paths.committable or (paths.git_folders and profile.write):
        _add_guarded(walker)


def _candidates(profile: Profile, walker: Walker) -> Iterator[str]:
    paths, repository = walker.paths, profile.repository

    def is_shown(path: str) -> bool:
        return not walker.is_hidden(path) and within_any(path, (*paths.read, *paths.write))

    # No pointer is followed here, so this one may have been made since the session began.
    own = os.path.join(profile.workspace, ".git")
    yield own
    if repository and repository.folder != own:
        folder = repository.folder
        if repository.top != profile.workspace:
            # Its history holds what lies beside the workspace, and git takes unseen for deleted.
            if is_shown(repository.top) and is_shown(folder):
                yield folder
        elif folders.is_git_folder(folder) and not within_any(folder, paths.deny):
            if not is_shown(folder) and walker.watch_root(folder):
                paths.read[folder] = "the workspace's git folder"
            yield folder
    # A submodule that was added in place keeps its git folder in its working tree.
    for folder, tree in paths.working_trees.items():
        if folder == f"{tree}/.git" and within(tree, profile.workspace):
            yield folder


def _needs_and_takes_grant(folder: str, paths: ResolvedPaths, rules: set[str]) -> bool:
    """`rules` are the profile's own read-only paths."""
    writable, fixed = deepest(folder, paths.write), deepest(folder, paths.read_only)
    if len(writable or "") > len(fixed or ""):
        return False  # It is writable as it is.
    if any(within(path, folder) or within(folder, path) for path in paths.deny):
        return False
    for path in rules:
        if within(folder, path):
            return False
        if within(path, folder):
            inner = deepest(path, paths.module_folders) or folder
            if names.holds_commits(path[len(inner) + 1 :]):
                return False
    return True


def _add_guarded(walker: Walker) -> None:
    """With no grant, the guard is needed only for Git LFS, and to keep denied files from git."""
    paths = walker.paths
    every = {*paths.git_folders, *paths.module_folders}
    hiding = {deepest(own, every) for own in paths.working_trees if _lists_denied_files(own, paths)}
    if paths.committable:  # The guard must see each index, to keep stand-ins out of it.
        trees = paths.working_trees.items()
        hiding |= {
            deepest(own, every) for own, t in trees if any(within(c, t) for c in paths.copies)
        }
    else:
        lfs = f"{paths.git_folders[0]}/lfs"
        walker.watch.add(lfs)
        if not hiding and not any(os.path.isdir(f"{folder}/lfs") for folder in every):
            return
    for folder in every:
        paths.guarded[folder] = GitFolder(folder, folders.hash_size(folder), folder in hiding)


def _lists_denied_files(git: str, paths: ResolvedPaths) -> bool:
    denied = paths.denied_in_tree_of(git)
    if not denied:
        return False
    index = folders.read_bytes(f"{git}/index")
    return bool(git_index.entries_within(index, folders.hash_size(git), denied).entries)
