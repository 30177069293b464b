"""Explains the failures of git in a sandbox that name no path, or that leave its exit code at 0."""

import os
import re

from corral_daemon.base.text import within_any
from corral_daemon.local.sandbox.paths import ResolvedPaths, deepest
from corral_daemon.local.sandbox.verdict import judge, smallest_grant
from corral_daemon.local.workspace.git import folders
from corral_daemon.policy import defaults
from corral_daemon.policy.denial import Denial, because
from corral_daemon.policy.protected import GIT_SECRETS

_NO_OBJECT = b"error: unable to create temporary file: Read-only file system"
_STASH = re.compile(r"(?m)(^|[;(]\s*)git\s+stash\b(?!\s+(list|show))")
# All that `git stash` says when it cannot lock the index. Older versions say nothing.
_NO_INDEX = (b"", b"error: could not write index")
_NO_REBASE = re.compile(rb"could not create temporary .*/(rebase-merge): (?:Read-only|Permission)")
_NO_CONFIG = re.compile(rb"could not write config file .*: Device or resource busy")
_NO_ALTERNATE = re.compile(rb"unable to normalize alternate object path: (/[^\r\n\0]+)")
_FATAL = 128  # The exit status of a git that gives up.
_NO_LOGIN = re.compile(rb"could not read (?:Username|Password)|Authentication failed|error: 40[13]")

# By how the name in the git folder begins.
_NOT_GRANTED = {
    "gc.pid": "git gc removes objects, and the commit grant only adds them",
    "modules": "a new submodule brings a config and hooks, which the user's git would run",
    "rebase-": "the guard does not know this file of a rebase, so it does not last",
}


def pathless_denial(output: bytes, script: str, paths: ResolvedPaths) -> Denial | None:
    borrowed = _NO_ALTERNATE.search(output)
    objects = os.path.realpath(os.fsdecode(borrowed[1])) if borrowed else ""
    if objects and not judge(paths, "read", objects).allowed:
        why = "the repository borrows its objects from there"
        return Denial("read", objects, why, smallest_grant(paths, "read", objects))
    if not paths.git_folders:
        return None
    folder = paths.git_folders[0]
    if paths.committable:
        if _NO_CONFIG.search(output) and f"{folder}/config" in paths.read_only:
            return Denial("git", f"{folder}/config", paths.read_only[f"{folder}/config"], None)
        return None
    if _NO_OBJECT in output:
        name, evidence = "objects", _NO_OBJECT.decode()
    elif output.strip() in _NO_INDEX and _STASH.search(script):
        name, evidence = "index", "git stash failed, and cannot work without writing there"
    else:
        return None
    return Denial("write", f"{folder}/{name}", evidence, {"git": "commit"})


def may_have_needed_index(exit_code: int, script: str) -> bool:
    """Whether a failure that does not name the index's lock may still have been for want of it."""
    return exit_code == _FATAL or bool(_STASH.search(script))


def repository_denial(output: bytes, cwd: str, paths: ResolvedPaths) -> Denial | None:
    """Git takes a `.git` that leads to a closed folder for no repository at all."""
    if b"fatal: not a git repository" not in output:
        return None
    while cwd != os.path.dirname(cwd) and not os.path.lexists(f"{cwd}/.git"):
        cwd = os.path.dirname(cwd)
    dot_git = os.path.join(cwd, ".git")
    folder = os.path.realpath([dot_git, *folders.pointed_to(dot_git)][-1])
    if not folders.is_git_folder(folder) or judge(paths, "read", folder).allowed:
        return None
    why = because(f"the folder that {dot_git} leads to is closed")
    return Denial("read", folder, why, smallest_grant(paths, "read", folder))


def login_denial(output: bytes, cwd: str, paths: ResolvedPaths) -> Denial | None:
    """Git may have missed the token that was taken out of its repository's config."""
    configs = [path for path in paths.copies if paths.read_only.get(path) == GIT_SECRETS]
    if not (configs and _NO_LOGIN.search(output)):
        return None
    nearest = max(configs, key=lambda path: (len(os.path.commonpath([path, cwd])), -len(path)))
    why = f"{GIT_SECRETS}, and git failed to log in"
    return Denial("read", nearest, why, {"files": {"read": [nearest]}})


def denial_despite_success(output: bytes, paths: ResolvedPaths) -> Denial | None:
    """Some releases of git exit with 0 when they cannot begin a rebase."""
    stopped = _NO_REBASE.search(output)
    if not stopped or not paths.git_folders or paths.committable:
        return None
    folder = f"{paths.git_folders[0]}/{stopped[1].decode()}"
    return Denial("git", folder, "git could not begin the rebase", {"git": "commit"})


def denial_to_git(path: str, paths: ResolvedPaths) -> Denial | None:
    """For a write that a broker refused to git itself, if the user must hear of it in any case."""
    if not paths.committable:
        return None
    name = paths.name_in_git(path)
    # Git tidies up and renews times where it can, and does as well without.
    if name is not None and (not name or name.startswith("sharedindex.")):
        return None
    if name is not None:
        for start, why in _NOT_GRANTED.items():
            if name.startswith(start):
                return Denial("git", path, f"{why}. Run that outside the sandbox", None)
        if path in paths.copies:
            why = f"{GIT_SECRETS}, which they cannot change"
            return Denial("git", path, why, smallest_grant(paths, "write", path))
        return Denial("git", path, "the commit grant does not cover it", None)
    if not within_any(path, paths.working_trees.values()) or ".git" in path.split("/"):
        return None
    # Git tries to remove each folder that it has removed a file from.
    if os.path.isdir(path) or judge(paths, "write", path).allowed:
        return None
    # Git moves HEAD and the index all the same, so the next `commit -a` would undo the difference.
    why = (
        "git could not update it, so it now looks like an edit. Do not commit that: "
        "run `git restore` on it with the grant, or remove it if git no longer tracks it"
    )
    protected = deepest(path, paths.read_only)
    if protected and os.path.basename(protected) in defaults.PROTECTED_NAMES:
        grant = smallest_grant(paths, "write", protected)
    else:
        grant = smallest_grant(paths, "write", path, replacing=True)
    return Denial("git", path, why, grant)
