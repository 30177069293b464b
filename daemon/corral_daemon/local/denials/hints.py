"""Turns the smallest grant for a command's denial into the one that is worth proposing."""

import os

from corral_daemon.base.text import within, within_any
from corral_daemon.local.sandbox.paths import ResolvedPaths, deepest
from corral_daemon.policy.denial import Denial, because
from corral_daemon.policy.profile import Profile


def with_useful_grant(denial: Denial, profile: Profile, paths: ResolvedPaths) -> Denial:
    wide = profile.wide_folder(denial.grant)
    if wide:
        # Whoever pastes a hint must not give that away by it.
        return denial._replace(evidence=because(_instead(denial, wide)), grant=None)
    top = profile.repository.top if profile.repository else None
    writes = "write" in (denial.grant or {}).get("files", {})
    if top and writes and _needs_repository(denial.target, top, profile, paths):
        return denial._replace(grant={"files": {"write": [top]}})
    return denial


def _instead(denial: Denial, folder: str) -> str:
    why = f"that takes all of {folder}, which is too much to propose"
    if denial.operation == "read":
        return f"{why}. Name what is needed in it"
    # A name such as `.gitconfig.lock` is the draft of a file, and must not be left there.
    if any(map(os.path.lexists, (denial.target, os.path.splitext(denial.target)[0]))):
        return f"{why}. Do it outside the sandbox"
    first = os.path.join(folder, os.path.relpath(denial.target, folder).partition("/")[0])
    return f"{why}. Create {first} outside the sandbox, and then allow writing to it"


def _needs_repository(path: str, top: str, profile: Profile, paths: ResolvedPaths) -> bool:
    """From a subfolder, tools write caches, locks and builds at the top, and stop at the first."""
    return (
        within(path, top)
        and within_any(profile.workspace, paths.write)
        and not within_any(path, (profile.workspace, *paths.write))
        and deepest(path, paths.read_only) is None
        and not profile.wide_folder({"files": {"write": [top]}})
    )
