"""Finds denials in a failed command's output.

A command can print anything, so a path counts only if the profile really forbids it, and what is
found here can raise a question but never grants anything.
"""

import os
import re
import stat
from collections.abc import Iterator

from corral_daemon.base.ostext import within
from corral_daemon.local.denials.complaints import Complaint, complaints
from corral_daemon.local.sandbox.survey import Survey
from corral_daemon.local.sandbox.verdict import judge, smallest_grant
from corral_daemon.policy.denial import MAX_DENIALS, Denial, Operation
from corral_daemon.policy.rules.reading import Reading

_MAX_FOLDERS = 8
_HOME = re.compile(r"^(?:~|\$HOME|\$\{HOME\})(?=/|$)")
_TAKES_FOLDER = ("git", "make", "tar", "ninja", "env", "go")  # After -C.


def read_denials(output: bytes, cwd: str, script: str, found: Survey) -> list[Denial]:
    denials: dict[tuple[str, str], Denial] = {}
    visited: list[str] | None = None
    for complaint in complaints(output, script):
        visited = _folders(cwd, script) if visited is None else visited
        for denial in _denials(complaint, complaint.folders or visited, found):
            denials.setdefault((denial.operation, denial.target), denial)
    return list(denials.values())[:MAX_DENIALS]


def _folders(cwd: str, script: str) -> list[str]:
    """Where a relative path may have been meant, in order. Empty if that cannot be told."""
    folders, at = [cwd], cwd
    for words, _, _ in Reading(script).commands:
        moves = words[0] in ("cd", "pushd")
        if moves:
            named = words[-1] if len(words) > 1 else "~"
        elif words[0] in _TAKES_FOLDER and "-C" in words[:-1]:
            named = words[words.index("-C") + 1]
        else:
            continue
        named = _HOME.sub(lambda _: os.path.expanduser("~"), named)
        if "$" in named or "`" in named or len(folders) > _MAX_FOLDERS:
            return []
        folder = os.path.join(at, named)
        if os.path.isdir(folder):
            folders.append(folder)
            at = folder if moves else at
    return folders


def _denials(complaint: Complaint, folders: list[str], found: Survey) -> Iterator[Denial]:
    for name in complaint.names:
        if "\0" in name:
            continue
        paths = [name] if os.path.isabs(name) else [os.path.join(at, name) for at in folders]
        # Rather a folder that has the file, or the way to it, than one that has neither.
        paths.sort(key=lambda p: (not os.path.lexists(p), not os.path.isdir(os.path.dirname(p))))
        denial = next(filter(None, (_denial(path, complaint, found) for path in paths)), None)
        if denial:
            yield denial
            if complaint.act != "replace":  # A rename changes both of its folders.
                return


def _denial(path: str, complaint: Complaint, found: Survey) -> Denial | None:
    replacing = complaint.act == "replace"
    folder, name = os.path.split(path)
    try:
        if replacing and os.path.islink(path):  # It is the link that would go.
            path = os.path.join(os.path.realpath(folder), name)
        else:
            path = os.path.realpath(path)
    except OSError:  # A link in /proc that the user cannot read either.
        return None
    operation: Operation = "read" if complaint.act == "open" else "write"
    if not replacing and _is_socket(path):
        operation = "connect"
    if judge(found, operation, path).allowed or not user_could(operation, path, replacing):
        return None
    grant = smallest_grant(found, operation, path, replacing=replacing)
    return Denial(operation, path, complaint.evidence[:500], grant)


def _is_socket(path: str) -> bool:
    try:
        return stat.S_ISSOCK(os.stat(path).st_mode)
    except OSError:
        return False


def user_could(operation: Operation, path: str, replacing: bool) -> bool:
    """If not, it would have failed with no sandbox too, and no grant would help."""
    if operation == "read":
        return os.access(path, os.R_OK)
    if (os.path.exists(path) and not replacing) or within(path, "/dev"):
        return os.access(path, os.W_OK)
    folder = os.path.dirname(path)
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    return os.access(folder, os.W_OK)
