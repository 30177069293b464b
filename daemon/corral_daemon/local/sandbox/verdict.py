"""What a view lets a command do to a path, and why. The kernel's answers are tested against it."""

import os
from typing import Any, NamedTuple

from corral_daemon.base.text import within
from corral_daemon.local.sandbox.paths import (
    ResolvedPaths,
    closed_by,
    deepest,
    private_folder,
    private_home,
)
from corral_daemon.local.workspace.git import folders, names
from corral_daemon.local.workspace.git.protection import PROTECTED
from corral_daemon.policy import defaults
from corral_daemon.policy.denial import Operation
from corral_daemon.policy.protected import GIT_SECRETS

LISTED = "it holds an allowed path, so its names can be listed"
_ON_THE_WAY = "it lies on the way to an open path, so its names can be listed"


class Verdict(NamedTuple):
    allowed: bool
    rule: str  # Where it comes from.
    path: str | None = None  # What it names.


def _denied(paths: ResolvedPaths, path: str) -> str | None:
    # Nothing is reached through a mask, not even what a wider rule names.
    masked = closed_by(paths, path)
    denied = deepest(masked or path, paths.deny)
    if masked and denied:
        return denied
    if denied is None or any(within(path, e) and within(e, denied) for e in paths.exceptions):
        return None
    # What is absent from a writable folder cannot be masked, so a command can create it.
    exists = denied in paths.masks or denied in paths.read_only
    return denied if exists or deepest(denied, paths.write) is None else None


def _is_listed(paths: ResolvedPaths, folder: str) -> bool:
    """A denied folder stays open on the way to an exception in it."""
    if private_home(paths, folder):
        return False
    if closed_by(paths, folder) or not any(within(e, folder) for e in paths.exceptions):
        return False
    above = (root for root in (*paths.read, *paths.write) if within(folder, root))
    return any(not _denied(paths, root) for root in above)


def judge(paths: ResolvedPaths, operation: Operation, path: str) -> Verdict:
    """`path` is absolute, with its links resolved."""
    private = private_folder(paths, path)
    if private:
        return Verdict(True, "the session has its own, and does not see the host's", private)
    device = deepest(path, paths.devices)
    if device:
        return Verdict(True, paths.devices[device], device)
    if defaults.is_replaced(path):
        known = within(path, "/proc") or deepest(path, defaults.DEV_ENTRIES) or path == "/dev"
        return Verdict(bool(known), "the session has its own /proc and a minimal /dev")
    if operation == "read" and path in paths.outline:
        return Verdict(True, _ON_THE_WAY, private_home(paths, path))
    denied = _denied(paths, path)
    if denied:
        if operation == "read" and _is_listed(paths, path):
            return Verdict(True, LISTED, denied)
        return Verdict(False, paths.deny[denied], denied)

    writable, fixed = deepest(path, paths.write), deepest(path, paths.read_only)
    if path in paths.copies:
        return Verdict(operation == "read", paths.read_only[path], path)
    home = private_home(paths, path)
    if home and operation == "read":
        return Verdict(False, defaults.PRIVATE_HOME, home)
    if operation == "read":
        root = deepest(path, paths.read) or writable
        if root:
            return Verdict(True, paths.read.get(root) or paths.write[root], root)
        return Verdict(False, "it is not in files.read")
    if operation == "connect":
        root = deepest(path, paths.unix_sockets) or writable
        if root:
            return Verdict(True, paths.unix_sockets.get(root) or paths.write[root], root)
        return Verdict(False, "it is not in network.unix_sockets")
    git = paths.guarded_folder(path)
    if git and max(len(fixed or ""), len(writable or "")) <= len(git.path):
        name = path[len(git.path) + 1 :]
        if paths.committable and names.may_change(name):
            return Verdict(True, 'git = "commit"', git.path)
        if names.may_change(name, names.FOR_LFS):
            return Verdict(True, "Git LFS may add objects", git.path)
    if within(path, "/sys"):
        return Verdict(False, "it belongs to the kernel", "/sys")
    if fixed and len(fixed) >= len(writable or ""):
        return Verdict(False, paths.read_only[fixed], fixed)
    if writable:
        return Verdict(True, paths.write[writable], writable)
    return Verdict(False, "it is not in a writable path")


def smallest_grant(
    paths: ResolvedPaths, operation: Operation, path: str, *, replacing: bool = False
) -> dict[str, Any] | None:
    """For what `judge` forbids. `replacing`: the file is to be removed or renamed, not changed."""
    denied = _denied(paths, path)
    if (denied and denied not in paths.credentials) or within(path, "/sys"):
        return None
    if defaults.is_replaced(path):
        is_missing = within(path, "/dev") and path not in defaults.DEVICES
        return {"files": {"devices": [path]}} if is_missing else None
    if paths.output_folder and within(path, paths.output_folder):
        return None
    # A git folder decides what the user's own git executes, whichever repository it belongs to.
    name = paths.name_in_git(path)
    if paths.read_only.get(path) == GIT_SECRETS and paths.committable and name is not None:
        return {"files": {"read": [path]}}  # It is only the copy that cannot be changed.
    if name is not None:
        lacking = operation == "write" and not paths.committable
        helps = names.may_change(name) or name == "objects"
        return {"git": "commit"} if lacking and helps else None
    if operation == "read":
        before, objects, _ = f"{path}/".partition("/.git/objects/")  # Git needs all of them.
        return {"files": {"read": [f"{before}/.git/objects" if objects else path]}}
    if ".git" in path.split("/") or PROTECTED in (
        origin for folder, origin in paths.read_only.items() if within(path, folder)
    ):
        return None
    if operation == "connect":
        return {"network": {"unix_sockets": [path]}}
    held = [each for each in paths.copies if within(each, path) and each != path]
    if replacing and held and judge(paths, "write", path).allowed:  # Only those keep it in place.
        for_git = [each for each in held if paths.read_only[each] == GIT_SECRETS]
        files = {"read": for_git, "write": [each for each in held if each not in for_git]}
        return {"files": {key: named for key, named in files.items() if named}}
    # Creating, removing or renaming a file changes its folder.
    if replacing and path not in paths.copies:
        path = os.path.dirname(path)
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return {"files": {"write": [_bare_repository_around(path) or path]}}


def _bare_repository_around(path: str) -> str | None:
    """A push writes both objects and refs, so a grant for one of them would not get it through."""
    for part in ("/objects/", "/refs/"):
        folder, found, _ = f"{path}/".partition(part)
        if found and folders.is_git_folder(folder):
            return folder
    return None
