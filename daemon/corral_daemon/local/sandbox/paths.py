"""A profile's paths as they stand on the host, and the walk that resolves them.

A mount silently drops off when the host replaces the file beneath it. So everything that the walk
looks at goes into a watch, which is checked before each command starts.
"""

import os
import stat
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from corral_daemon.base.text import within, within_any
from corral_daemon.local.home.lookup import Opened
from corral_daemon.local.workspace.protection.entries import mode_behind_locks
from corral_daemon.policy import defaults
from corral_daemon.policy.protected import Found
from corral_native.watch import Watch

MAX_LINKS = 40


class GitFolder(NamedTuple):
    """One that the git guard changes for commands."""

    path: str
    hash_size: int
    hides: bool  # Its index lists denied files.


@dataclass
class ResolvedPaths:
    """Where a path maps to a string, that is the origin of its rule."""

    write: dict[str, str] = field(default_factory=dict)
    read: dict[str, str] = field(default_factory=dict)
    read_only: dict[str, str] = field(default_factory=dict)
    devices: dict[str, str] = field(default_factory=dict)
    unix_sockets: dict[str, str] = field(default_factory=dict)
    # A path that is absent stands for its first missing part.
    deny: dict[str, str] = field(default_factory=dict)
    # Those of `deny` that a grant can open.
    credentials: set[str] = field(default_factory=set)
    # The denied paths that exist, and whether each is a folder.
    masks: dict[str, bool] = field(default_factory=dict)
    # Readable although they lie in a denied folder.
    exceptions: set[str] = field(default_factory=set)
    # Files that read as these bytes instead (see copies.py). They are among `read_only`.
    copies: dict[str, bytes] = field(default_factory=dict)
    # The home and the like, where only `read`, `write` and `copies` are open.
    private: list[str] = field(default_factory=list)
    # The folders in those on the way to what is open. Their names can be listed.
    outline: list[str] = field(default_factory=list)
    in_home: Opened = field(default_factory=Opened)
    # Links that lead to a protected path. Replacing one would redirect the host.
    links: set[str] = field(default_factory=set)
    # Protected names, or what they point to, that do not exist: a command could create them.
    absent: list[str] = field(default_factory=list)
    found: Found = field(default_factory=Found)
    # The session's saved output, which is among `read`.
    output_folder: str | None = None

    # The workspace's git folders that the commit grant would cover, and those that it does.
    git_folders: list[str] = field(default_factory=list)
    committable: dict[str, str] = field(default_factory=dict)
    # The git folders of submodules, which lie in those.
    module_folders: set[str] = field(default_factory=set)
    # Each working tree, by its own git folder. The outermost comes first.
    working_trees: dict[str, str] = field(default_factory=dict)
    # The working trees of the submodules that a git folder knows of, and not only `.gitmodules`.
    registered_submodules: set[str] = field(default_factory=set)
    guarded: dict[str, GitFolder] = field(default_factory=dict)

    def guarded_folder(self, path: str) -> GitFolder | None:
        return self.guarded.get(deepest(path, self.guarded) or "")

    def name_in_git(self, path: str) -> str | None:
        """Relative to the innermost git folder of the workspace's that holds it."""
        outer = deepest(path, self.git_folders)
        if outer is None:
            return None
        return path[len(deepest(path, self.module_folders) or outer) + 1 :]

    def denied_in_tree_of(self, git_folder: str) -> list[bytes]:
        """As its index would name them."""
        tree = self.working_trees.get(git_folder)
        inside = [path for path in self.masks if tree and within(path, tree) and path != tree]
        return [os.fsencode(os.path.relpath(path, tree)) for path in inside]


def deepest(path: str, folders: Container[str]) -> str | None:
    """The innermost of `folders` that is `path`, or holds it."""
    while path not in folders:
        parent = os.path.dirname(path)
        if parent == path:
            return None
        path = parent
    return path


def with_parents(paths: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for path in paths:
        while path not in found:
            found.add(path)
            path = os.path.dirname(path)
    return found


def closed_by(paths: ResolvedPaths, path: str) -> str | None:
    """The mask that `path` is, or lies behind."""
    return min((mask for mask in paths.masks if within(path, mask)), key=len, default=None)


def private_home(paths: ResolvedPaths, path: str) -> str | None:
    """The private folder that closes `path`, if one does."""
    for folder in filter(path.startswith, paths.private):
        if within(path, folder):
            while len(path) > len(folder):
                if path in paths.read or path in paths.write:
                    return None
                path = path.rpartition("/")[0]
            return folder
    return None


def placeholder_of(paths: ResolvedPaths, path: str) -> str | None:
    """With mounts, the empty entry of the private home that `path` is, or lies behind."""
    folder = deepest(path, paths.outline) if private_home(paths, path) else None
    if folder is None or folder == path:
        return None
    return "/".join(path.split("/")[: folder.count("/") + 2])


def private_folder(paths: ResolvedPaths, path: str) -> str | None:
    """The session's own folder that hides the host's `path`, if one does."""
    roots = {*paths.write, *paths.read, *paths.devices, *paths.unix_sockets, *paths.private}
    shown = deepest(path, roots)
    private = deepest(path, defaults.PRIVATE_FOLDERS)
    if not private or (shown and within(shown, private)) or closed_by(paths, path):
        return None
    return private


class Walker:
    """Resolves paths as the kernel does, and watches all that the answers depend on."""

    def __init__(self, paths: ResolvedPaths, watch: Watch) -> None:
        self.paths = paths
        self.watch = watch
        self.modes: dict[str, int] = {"/": stat.S_IFDIR}  # 0 for what is absent.
        self._busy: dict[str, bool] = {}  # Whether a folder's entries change all the time.
        self._followed: dict[str, tuple[str, int]] = {}  # Folders, which many paths share.

    def is_folder(self, path: str) -> bool:
        """Of a path that has been looked at."""
        return stat.S_ISDIR(self.modes.get(path, 0))

    def watch_root(self, root: str) -> bool:
        """Whether it exists. The view refuses a root that has become a link."""
        if root not in self.modes:
            self.watch.add(root)
            self.modes[root] = self.mode_of(root)
        return self.modes[root] != 0 and not stat.S_ISLNK(self.modes[root])

    def mode_of(self, path: str) -> int:
        """0 if it is absent, or if no command can reach it."""
        try:
            return os.lstat(path).st_mode
        except PermissionError:
            return mode_behind_locks(path, self.paths.write)
        except OSError:
            return 0

    def forget_absent(self) -> None:
        self.modes = {path: mode for path, mode in self.modes.items() if mode}
        self._followed.clear()

    def protect(self, path: str, origin: str) -> str | None:
        """Makes it read-only, and gives what it leads to if that exists."""
        target, mode = self.follow(path)
        if mode:
            self.paths.read_only[target] = origin
            return target
        if within_any(target, self.paths.write):
            self.paths.absent.append(target)
        return None

    def shown_roots(self) -> tuple[str, ...]:
        return (*self.paths.write, *self.paths.read, *self.paths.unix_sockets)

    def is_hidden(self, path: str) -> bool:
        """Whether the private home, or the session's own folders, cover the host's `path`."""
        if private_home(self.paths, path):
            return True
        for private in filter(path.startswith, defaults.PRIVATE_FOLDERS):
            if within(path, private):
                shown = self.shown_roots()
                return not any(within(root, private) and within(path, root) for root in shown)
        return False

    def look(self, folder: str, path: str) -> int:
        """The mode of `path`, an entry of `folder`, or 0 if it is absent."""
        if path in self.modes:
            return self.modes[path]
        if within_any(path, self.paths.private) and self.is_hidden(path):
            # It is closed whatever the host puts there. Only a link could lead to what is not.
            self.modes[path] = _mode(path)
            if stat.S_ISLNK(self.modes[path]):
                self.watch.add(path)
            return self.modes[path]
        if folder not in self._busy:
            self._busy[folder] = (
                within_any(folder, self.paths.write)
                or self.is_hidden(folder)
                or ".git" in folder.split("/")
            )
            # One look at a quiet folder covers all the names that are absent from it.
            if not self._busy[folder]:
                self.watch.add(folder, entries=True)
        if self._busy[folder] or _mode(path):
            self.watch.add(path)
            self.modes[path] = self.mode_of(path)
        return self.modes.setdefault(path, 0)

    def follow(self, path: str) -> tuple[str, int]:
        """The file that `path` leads to and its mode, or its first missing part and 0."""
        if path in self.paths.write:
            return self._walk(path, [])
        folder, _, name = path.rpartition("/")
        if folder not in self._followed:
            known = (*self.paths.write, *self.paths.private)
            roots = (root for root in known if within(folder, root))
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
            mode = self.look(folder, at)
            if not mode or links > MAX_LINKS:
                return at, 0
            if stat.S_ISLNK(mode):
                links += 1
                self.paths.links.add(at)
                target = os.readlink(at)
                todo += target.split("/")[::-1]
                at = "/" if target.startswith("/") else folder
        return at, self.modes.get(at, stat.S_IFDIR)


def _mode(path: str) -> int:
    # Where commands cannot write, what the user cannot reach is out of their reach too.
    try:
        return os.lstat(path).st_mode
    except OSError:
        return 0
