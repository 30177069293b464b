"""Looks at what a profile's paths are on the host right now.

A mount silently drops off when the host replaces the file beneath it. So everything that a survey
relies on goes into a watch, which is checked before each command starts.
"""

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field

from corral_daemon.base import limits
from corral_daemon.base.errors import shortage
from corral_daemon.base.ostext import within, within_any
from corral_daemon.local.workspace import toolchains
from corral_daemon.local.workspace.git import folders as gitdirs
from corral_daemon.local.workspace.git import submodules
from corral_daemon.local.workspace.git.scope import PROTECTED, add_git_folders
from corral_daemon.policy import defaults
from corral_daemon.policy.profile import Profile, Rule
from corral_native.watch import Watch

_MAX_LINKS = 40
_PATHS_EACH = 6  # For a submodule, on average.


@dataclass
class Survey:
    """Resolved paths, each with the origin of its rule."""

    write: dict[str, str] = field(default_factory=dict)
    read: dict[str, str] = field(default_factory=dict)
    read_only: dict[str, str] = field(default_factory=dict)
    # A path that is absent stands for its first missing part.
    deny: dict[str, str] = field(default_factory=dict)
    # The denied paths that exist, and whether each is a folder.
    masks: dict[str, bool] = field(default_factory=dict)
    # Readable although they lie in a denied folder.
    exceptions: set[str] = field(default_factory=set)
    # Links that lead to a protected path. Replacing one would redirect the host.
    links: set[str] = field(default_factory=set)
    # Protected names, or what they point to, that do not exist: a command could create them.
    absent: list[str] = field(default_factory=list)
    # The session's saved output, which is among `read`.
    output_folder: str | None = None
    devices: dict[str, str] = field(default_factory=dict)
    unix_sockets: dict[str, str] = field(default_factory=dict)
    # Those of `deny` that a grant can open.
    credentials: set[str] = field(default_factory=set)
    # The working trees of submodules, checked out or not.
    submodules: list[str] = field(default_factory=list)
    # The workspace's own, and those of them that commits may go to.
    git_folders: list[str] = field(default_factory=list)
    committable: dict[str, str] = field(default_factory=dict)
    # Where the private copy of each of those lies, in a view that mounts one.
    git_copies: dict[str, str] = field(default_factory=dict)


def survey(profile: Profile, output_folder: str | None, watch: Watch) -> Survey:
    return _Surveyor(profile, output_folder, watch).run()


class _Surveyor:
    def __init__(self, profile: Profile, output_folder: str | None, watch: Watch) -> None:
        self._profile = profile
        self._watch = watch
        self._modes: dict[str, int] = {"/": stat.S_IFDIR}
        self._busy: dict[str, bool] = {}
        self._followed: dict[str, tuple[str, int]] = {}  # Folders, which many paths share.
        self._trees: set[str] = set()  # Working trees whose `.git` has been seen to.
        self._git: set[str] = set()  # Their git folders.
        self._above_git: set[str] = set()
        self._finder = submodules.Finder()
        self._submodule_count = 0
        self._found = Survey(dict(profile.write), dict(profile.read), output_folder=output_folder)

    def run(self) -> Survey:
        profile, found = self._profile, self._found
        found.read.setdefault(profile.workspace, "the workspace")
        if found.output_folder:
            found.read[found.output_folder] = "the session's saved output"
        if profile.cache:
            found.write[profile.cache] = "the workspace's cache"
        found.devices, found.unix_sockets = dict(profile.devices), dict(profile.unix_sockets)
        for roots in (found.write, found.read, found.devices, found.unix_sockets):
            for root in list(roots):
                if root == "/" or self._watch_root(root):
                    continue
                # A link on the way to a toolchain is shown as the link that it is.
                if not (self._modes[root] and roots[root] == toolchains.ORIGIN):
                    del roots[root]

        for root, _ in profile.write:
            if stat.S_ISDIR(self._modes.get(root, 0)):
                self._protect_names(root)
        repository = profile.repository
        if repository and repository.top != profile.workspace and profile.write:
            self._protect_repository(repository.top)
        self._look(profile.workspace, os.path.join(profile.workspace, ".git"))
        for rule in profile.read_only:
            self._make_read_only(rule)
        named = [rule.path for rule in (*profile.read, *profile.write)]
        # Whoever names a folder for its sockets does not mean the keys beside them.
        named += (p for p, _ in profile.unix_sockets if not stat.S_ISDIR(self._modes.get(p, 0)))
        # Naming a credential opens it, unless it is denied too.
        denied = [self._follow(rule.path)[0] for rule in (*profile.deny, *profile.own)]
        named = [path for path in named if not within_any(path, denied)]
        for rule in profile.credentials:
            found.credentials.add(self._deny(rule, named))
        for rule in profile.deny:
            found.credentials.discard(self._deny(rule, []))
        for rule in profile.own:
            self._claim(rule.path)
            lifted = [found.output_folder] if found.output_folder else []
            found.credentials.discard(self._deny(rule, lifted))
        add_git_folders(profile, found, self._is_hidden, self._watch_root)
        return found

    def _watch_root(self, root: str) -> bool:
        """Whether it exists. The view refuses a root that has become a link."""
        if root not in self._modes:
            self._watch.add(root)
            self._modes[root] = _mode(root)
        return self._modes[root] != 0 and not stat.S_ISLNK(self._modes[root])

    def _protect_names(self, root: str) -> None:
        for name in defaults.PROTECTED_NAMES:
            path = os.path.join(root, name)
            if path in self._found.write:
                continue
            if name == ".git":
                self._protect_repository(root)
            else:
                self._protect(path, f"{name} is protected")

    def _protect(self, path: str, origin: str) -> str | None:
        """What it leads to, if that exists."""
        target, mode = self._follow(path)
        if mode:
            self._found.read_only[target] = origin
            return target
        if self._is_writable(target):
            self._found.absent.append(target)
        return None

    def _protect_repository(self, top: str) -> None:
        """With its submodules, as the host's `git status` runs git in each of them."""
        todo = [top]
        for tree in todo:
            self._check_size(tree)
            if tree not in self._trees and f"{tree}/.git" not in self._found.write:
                self._trees.add(tree)
                todo += self._submodules(tree, self._protect_git(tree))

    def _protect_git(self, tree: str) -> list[str]:
        """Its git folders: its own, and then any common one."""
        dot_git = os.path.join(tree, ".git")
        if not (target := self._protect(dot_git, PROTECTED)):
            return []
        folders = [target] if stat.S_ISDIR(self._modes.get(target, 0)) else []
        if folders:
            self._note_git(target)
        pointed_to = gitdirs.pointed_to(dot_git)
        for folder in reversed(pointed_to):
            # A rule of its own would outrank the commit grant for the folder that holds it.
            if not self._is_in_git(folder, tree) and (target := self._protect(folder, PROTECTED)):
                self._note_git(target)
        return folders + [os.path.realpath(folder) for folder in pointed_to]

    def _is_in_git(self, path: str, tree: str) -> bool:
        """Whether it leads into a protected git folder, with nothing on the way left to pin."""
        if path.count("/") > limits.GIT_DEPTH:
            return False
        at, git = "/", None
        for name in path.split("/"):
            at = os.path.normpath(os.path.join(at, name))
            git = git if git and within(at, git) else at if at in self._git else None
            if not (git or within(tree, at) or at in self._above_git) or os.path.islink(at):
                return False
        return git is not None

    def _note_git(self, folder: str) -> None:
        self._git.add(folder)
        while (folder := os.path.dirname(folder)) not in self._above_git:
            self._above_git.add(folder)

    def _submodules(self, tree: str, folders: list[str]) -> Iterator[str]:
        if not folders:
            return
        settings = f"{folders[-1]}/config"
        self._watch.add(settings)
        self._watch.add(f"{tree}/.gitmodules")
        for path in self._finder.working_trees(tree, folders[0], settings):
            if not any(within(path, root) or within(root, path) for root in self._found.write):
                continue
            self._submodule_count += 1
            self._check_size(tree)
            target, mode = self._follow(path)
            if not mode:
                self._found.absent.append(f"{path}/.git")
            elif target == path and stat.S_ISDIR(mode):  # Git follows no link to a submodule.
                self._found.submodules.append(path)
                yield path

    def _check_size(self, tree: str) -> None:
        """Each path that is looked at takes a descriptor, and a look before every command."""
        if max(self._submodule_count, len(self._modes) / _PATHS_EACH) > limits.GIT_SUBMODULES:
            raise submodules.too_many(tree)

    def _make_read_only(self, rule: Rule) -> None:
        path, mode = self._follow(rule.path)
        if mode:
            self._found.read_only[path] = rule.origin

    def _claim(self, folder: str) -> None:
        """Only what exists can be masked, and a command must not get to write Corral's config."""
        if self._is_writable(os.path.realpath(folder)) and not os.path.lexists(folder):
            try:
                os.makedirs(folder, 0o700)
            except OSError as error:
                # No command can make it either, unless the cause is one that passes.
                if shortage(error):
                    raise
            self._modes = {path: mode for path, mode in self._modes.items() if mode}
            self._followed.clear()

    def _deny(self, rule: Rule, lifted: list[str]) -> str:
        path, mode = self._follow(rule.path)
        if not mode:
            self._found.deny.setdefault(path, rule.origin)
        elif path not in lifted:
            self._found.deny[path] = rule.origin
            inside = [other for other in lifted if within(other, path)]
            self._found.exceptions.update(inside)
            self._mask(path, mode, inside)
        return path

    def _mask(self, path: str, mode: int, exceptions: list[str]) -> None:
        if path in exceptions or stat.S_ISLNK(mode) or not mode:
            return
        if self._is_hidden(path):  # It needs a mask only if a root in it would show through.
            roots = (root for root in self._shown() if root != self._found.output_folder)
            if not any(within(root, path) and not within_any(root, exceptions) for root in roots):
                return
        if not exceptions:
            self._found.masks[path] = stat.S_ISDIR(mode)
            return
        # The folder stays open for the exceptions' sake, and must not take new entries.
        self._found.read_only.setdefault(path, "it holds denied files")
        self._watch.add(path, entries=True)
        for name in os.listdir(path):
            child = f"{path}/{name}"
            inside = [other for other in exceptions if within(other, child)]
            self._mask(child, self._look(path, child), inside)

    def _is_writable(self, path: str) -> bool:
        return within_any(path, self._found.write)

    def _shown(self) -> tuple[str, ...]:
        return (*self._found.write, *self._found.read, *self._found.unix_sockets)

    def _is_hidden(self, path: str) -> bool:
        """Whether the session's private folders cover the host's `path`."""
        for private in filter(path.startswith, defaults.PRIVATE_FOLDERS):
            if within(path, private):
                shown = self._shown()
                return not any(within(root, private) and within(path, root) for root in shown)
        return False

    def _look(self, folder: str, path: str) -> int:
        """The mode of `path`, an entry of `folder`, or 0 if it is absent."""
        if path in self._modes:
            return self._modes[path]
        if folder not in self._busy:
            # One look at a quiet folder covers all the names that are absent from it.
            self._busy[folder] = self._is_writable(folder) or self._is_hidden(folder)
            if not self._busy[folder]:
                self._watch.add(folder, entries=True)
        if self._busy[folder] or _mode(path):
            self._watch.add(path)
            self._modes[path] = _mode(path)
        return self._modes.setdefault(path, 0)

    def _follow(self, path: str) -> tuple[str, int]:
        """Resolve `path`: the file and its mode, or its first missing part and 0."""
        if path in self._found.write:
            return self._walk(path, [])
        folder, _, name = path.rpartition("/")
        if folder not in self._followed:
            roots = (root for root in self._found.write if within(folder, root))
            at = max(roots, key=len, default="/")
            self._followed[folder] = self._walk(at, folder[len(at) :].split("/")[::-1])
        at, mode = self._followed[folder]
        return self._walk(at, [name]) if mode else (at, 0)

    def _walk(self, at: str, todo: list[str]) -> tuple[str, int]:
        links = 0
        while todo:
            name = todo.pop()
            if name in ("", ".", ".."):
                at = os.path.dirname(at) if name == ".." else at
                continue
            folder, at = at, f"{at}/{name}" if at != "/" else f"/{name}"
            mode = self._look(folder, at)
            if not mode or links > _MAX_LINKS:
                return at, 0
            if stat.S_ISLNK(mode):
                links += 1
                self._found.links.add(at)
                target = os.readlink(at)
                todo += target.split("/")[::-1]
                at = "/" if target.startswith("/") else folder
        return at, self._modes.get(at, stat.S_IFDIR)


def _mode(path: str) -> int:
    # What the user cannot reach, a command cannot reach either.
    try:
        return os.lstat(path).st_mode
    except OSError:
        return 0
