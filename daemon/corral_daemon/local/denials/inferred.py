"""Infers denied paths from a command's error messages.

A mount or Landlock refuses a path and tells nobody but the command, so all that Corral has is a
message such as "touch: cannot touch 'x': Read-only file system". A command can print anything. So
a path counts only if the profile really forbids it, and what is found here can raise a question
but never grants anything.
"""

import os
import re
import stat
from collections.abc import Iterator

from corral_daemon.base.text import within, within_any
from corral_daemon.local.denials.messages import Complaint, Message, is_about_writing
from corral_daemon.local.denials.script import Script
from corral_daemon.local.sandbox.paths import ResolvedPaths, private_folder
from corral_daemon.local.sandbox.verdict import judge, smallest_grant
from corral_daemon.policy import defaults
from corral_daemon.policy.denial import MAX_DENIALS, Denial, Operation, because

# These look at their target before they make it, and the private home stops that already.
_LOOKS_FIRST = re.compile(r"(cp|mv|ln|install): ")
_LOCKS_CONFIG = "could not lock config file"
_DANGLES = re.compile("File exists|No such file|EEXIST|ENOENT")
# Here they would lead to the daemon's own files.
_OF_THE_PROCESS = ("/proc", *defaults.DEV_LINKS, "/dev/pts")


def path_denials(complaints: list[Complaint], script: Script, paths: ResolvedPaths) -> list[Denial]:
    denials: dict[tuple[str, str], Denial] = {}
    for complaint in complaints:
        for denial in _denials(complaint, script, paths):
            denials.setdefault((denial.operation, denial.target), denial)
        if len(denials) >= MAX_DENIALS:
            break
    return list(denials.values())


def unnamed_write(complaints: list[Complaint]) -> Denial | None:
    """Rust's errors, for one, have no path. Hardly anything but a sandbox is read-only."""
    if any(each.cause == "read-only" and not each.names for each in complaints):
        why = "most folders are read-only. The message names none, but `corral run --trace` will"
        return Denial("write", "an unknown path", because(why), None)
    return None


def reserved_name_denials(
    messages: list[Message], script: Script, paths: ResolvedPaths
) -> Iterator[Denial]:
    """The mirror links to `~/.ssh` and the like even if they are absent, so that none is planted.

    Such a name can neither be made ("File exists") nor be used ("No such file or directory").
    """
    for message in messages:
        for link in paths.links if _DANGLES.search(message.line) else ():
            named = re.search(rf"{re.escape(link)}(/[^\s:'\"’]*|(?![\w.-]))", message.line)
            if not named or os.path.exists(link):
                continue
            if is_about_writing(message, named[0], script):
                real = os.path.realpath(link)
                why = "this stays in your real home, which has none. Create it outside the sandbox"
                yield Denial("write", real, because(why), None)


def places(name: str, complaint: Complaint, script: Script) -> list[str]:
    """The paths that `name` may stand for, the likeliest first."""
    if "\0" in name or within_any(name, _OF_THE_PROCESS):
        return []
    if os.path.isabs(name):
        return [name]
    found = [os.path.join(at, name) for at in complaint.folders or script.folders]
    # Rather a folder that has the file, or the way to it, than one that has neither.
    found.sort(key=lambda p: (not os.path.lexists(p), not os.path.isdir(os.path.dirname(p))))
    return found


def _denials(complaint: Complaint, script: Script, paths: ResolvedPaths) -> Iterator[Denial]:
    for name in complaint.names:
        found = (_denial(path, complaint, paths) for path in places(name, complaint, script))
        denial = next(filter(None, found), None)
        if denial:
            yield denial
            if complaint.act != "replace":  # A rename changes both of its folders.
                return


def _denial(path: str, complaint: Complaint, paths: ResolvedPaths) -> Denial | None:
    replacing = complaint.act == "replace"
    folder, name = os.path.split(path)
    try:
        # It is the link that would go, unless it only stands for a file in the real home.
        is_mirrored = path in paths.links and os.path.realpath(path) in paths.copies
        if replacing and os.path.islink(path) and not is_mirrored:
            path = os.path.join(os.path.realpath(folder), name)
        else:
            path = os.path.realpath(path)
    except OSError:  # A link to /proc that the user cannot read either.
        return None
    if _LOCKS_CONFIG in complaint.evidence and paths.name_in_git(path) is None:
        path += ".lock"  # That is what git could not make, and no grant for the file would help.
    operation: Operation = "read" if complaint.act == "open" else "write"
    if not replacing and is_socket(path):
        operation = "connect"
    evidence: str | None = complaint.evidence
    if complaint.cause == "absent":
        evidence = _why_absent(paths, operation, path, replacing)
    else:
        looks_first = _LOOKS_FIRST.match(complaint.evidence) and not os.path.lexists(path)
        if operation == "read" and looks_first:
            operation = "write"
        if judge(paths, operation, path).allowed:
            return None
    if evidence is None or not user_could(operation, path, replacing):
        return None
    grant = smallest_grant(paths, operation, path, replacing=replacing)
    return Denial(operation, path, evidence, grant)


def _why_absent(
    paths: ResolvedPaths, operation: Operation, path: str, replacing: bool
) -> str | None:
    """None unless the host has what the command missed: the file, or the folder for a new one."""
    private = private_folder(paths, path)
    is_new = operation == "write" and not replacing and not os.path.exists(path)
    missed = os.path.dirname(path) if is_new else path
    if missed in (private, "/dev") or not os.path.exists(missed):
        return None
    if private:
        return because(f"{private} is the session's own, and this is in the host's")
    if within(path, "/dev") and not judge(paths, operation, path).allowed:
        return because("/dev has only the basic devices")
    return None


def is_socket(path: str) -> bool:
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
