"""Turns the smallest grant for a command's denial into the one that is worth proposing."""

import os

from corral_daemon.base.text import within, within_any
from corral_daemon.local.sandbox.paths import ResolvedPaths, deepest
from corral_daemon.policy.denial import Denial, because
from corral_daemon.policy.profile import Profile


def with_useful_grant(denial: Denial, profile: Profile, paths: ResolvedPaths) -> Denial:
    files = (denial.grant or {}).get("files", {})
    wide = [p for p in (*files.get("read", ()), *files.get("write", ())) if _is_wide(p, profile)]
    if wide:
        return denial._replace(evidence=because(_instead(denial, wide[0])), grant=None)
    top = profile.repository.top if profile.repository else None
    if top and "write" in files and _needs_repository(denial.target, top, profile, paths):
        return denial._replace(grant={"files": {"write": [top]}})
    return denial


def _is_wide(folder: str, profile: Profile) -> bool:
    """Whoever pastes a hint must not give away the machine or the home by it."""
    homes = profile.home.folders if profile.home else ()
    return folder == "/" or any(within(home, folder) for home in homes)


def _instead(denial: Denial, folder: str) -> str:
    why = f"that takes all of {folder}, which is too much to propose"
    if denial.operation == "read":
        return f"{why}. Name what is needed in it"
    if os.path.lexists(denial.target):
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
        and not _is_wide(top, profile)
    )
