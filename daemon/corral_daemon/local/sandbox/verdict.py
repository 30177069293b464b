"""What a view lets a command do to a path, and why. The kernel's answers are tested against it."""

import os
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from corral_daemon.base.ostext import within
from corral_daemon.local.sandbox.survey import Survey
from corral_daemon.local.workspace.git.names import may_commit, wants_commit
from corral_daemon.local.workspace.git.scope import PROTECTED
from corral_daemon.policy import defaults

Operation = Literal["read", "write", "connect"]
LISTED = "it holds an allowed path, so its names can be listed"


class Verdict(NamedTuple):
    allowed: bool
    rule: str  # Where it comes from.
    path: str | None = None  # What it names.


def _deepest(path: str, roots: Iterable[str]) -> str | None:
    return max((root for root in roots if within(path, root)), key=len, default=None)


def _denied(found: Survey, path: str) -> str | None:
    # Nothing is reached through a mask, not even what a wider rule names.
    masked = closed_by(found, path)
    denied = _deepest(masked or path, found.deny)
    if masked and denied:
        return denied
    if denied is None or any(within(path, e) and within(e, denied) for e in found.exceptions):
        return None
    # What is absent from a writable folder cannot be masked, so a command can create it.
    exists = denied in found.masks or denied in found.read_only
    return denied if exists or _deepest(denied, found.write) is None else None


def _is_listed(found: Survey, folder: str) -> bool:
    """A denied folder stays open on the way to an exception in it."""
    if closed_by(found, folder) or not any(within(e, folder) for e in found.exceptions):
        return False
    above = (root for root in (*found.read, *found.write) if within(folder, root))
    return any(not _denied(found, root) for root in above)


def private_folder(found: Survey, path: str) -> str | None:
    """The session's own folder that hides the host's `path`, if one does."""
    shown = _deepest(path, (*found.write, *found.read, *found.devices, *found.unix_sockets))
    private = _deepest(path, defaults.PRIVATE_FOLDERS)
    if not private or (shown and within(shown, private)) or closed_by(found, path):
        return None
    return private


def closed_by(found: Survey, path: str) -> str | None:
    """The mask that `path` is, or lies behind."""
    return min((mask for mask in found.masks if within(path, mask)), key=len, default=None)


def judge(found: Survey, operation: Operation, path: str) -> Verdict:
    """`path` is absolute, with its links resolved."""
    if private := private_folder(found, path):
        return Verdict(True, "the session has its own, and does not see the host's", private)
    if device := _deepest(path, found.devices):
        return Verdict(True, found.devices[device], device)
    if defaults.is_replaced(path):
        known = within(path, "/proc") or _deepest(path, defaults.DEV_ENTRIES) or path == "/dev"
        return Verdict(bool(known), "the session has its own /proc and a minimal /dev")
    if denied := _denied(found, path):
        if operation == "read" and _is_listed(found, path):
            return Verdict(True, LISTED, denied)
        return Verdict(False, found.deny[denied], denied)

    writable, fixed = _deepest(path, found.write), _deepest(path, found.read_only)
    if operation == "read":
        if root := _deepest(path, found.read) or writable:
            return Verdict(True, found.read.get(root) or found.write[root], root)
        return Verdict(False, "it is not in files.read")
    if operation == "connect":
        if root := _deepest(path, found.unix_sockets) or writable:
            return Verdict(True, found.unix_sockets.get(root) or found.write[root], root)
        return Verdict(False, "it is not in network.unix_sockets")
    if (git := _deepest(path, found.committable)) and may_commit(git, path):
        return Verdict(True, found.committable[git], git)
    if within(path, "/sys"):
        return Verdict(False, "it belongs to the kernel", "/sys")
    if fixed and len(fixed) >= len(writable or ""):
        return Verdict(False, found.read_only[fixed], fixed)
    if writable:
        return Verdict(True, found.write[writable], writable)
    return Verdict(False, "it is not in a writable path")


def smallest_grant(
    found: Survey, operation: Operation, path: str, *, replacing: bool = False
) -> dict[str, Any] | None:
    """For what `judge` forbids. `replacing`: the file is to be removed or renamed, not changed."""
    denied = _denied(found, path)
    if (denied and denied not in found.credentials) or within(path, "/sys"):
        return None
    if defaults.is_replaced(path):
        return {"files": {"devices": [path]}} if within(path, "/dev") else None
    # A git folder decides what the user's own git executes, whichever repository it belongs to.
    if git := _deepest(path, found.git_folders):
        lacking = operation == "write" and not _deepest(path, found.committable)
        return {"git": "commit"} if lacking and wants_commit(git, path) else None
    if ".git" in path.split("/") or PROTECTED in (
        origin for folder, origin in found.read_only.items() if within(path, folder)
    ):
        return None
    if operation == "connect":
        return {"network": {"unix_sockets": [path]}}
    if operation == "read":
        return {"files": {"read": [path]}}
    # Creating, removing or renaming a file changes its folder.
    if replacing:
        path = os.path.dirname(path)
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return {"files": {"write": [path]}}
