"""Which git folders the grant covers under a profile, as its paths stand on the host."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from corral_daemon.base.ostext import within, within_any
from corral_daemon.local.workspace.git import names
from corral_daemon.local.workspace.git.folders import is_git_folder
from corral_daemon.policy.profile import Profile

if TYPE_CHECKING:
    from corral_daemon.local.sandbox.survey import Survey

PROTECTED = ".git is protected"


def add_git_folders(
    profile: Profile,
    found: "Survey",
    is_hidden: Callable[[str], bool],
    watch: Callable[[str], bool],
) -> None:
    """Completes a survey that has all of the profile's rules."""

    def is_shown(path: str) -> bool:
        return not is_hidden(path) and within_any(path, (*found.read, *found.write))

    # No pointer is followed here, so this one may have been made since the session began.
    folders = [os.path.join(profile.workspace, ".git")]
    if (repository := profile.repository) and repository.folder not in folders:
        folder = repository.folder
        if repository.top != profile.workspace:
            # Its history holds what lies beside the workspace, and git takes unseen for deleted.
            if is_shown(repository.top) and is_shown(folder):
                folders.append(folder)
        elif is_git_folder(folder) and not within_any(folder, found.deny):
            if not is_shown(folder) and watch(folder):
                found.read[folder] = "the workspace's git folder"
            folders.append(folder)
    # A submodule that was added in place keeps its git folder in its working tree.
    folders += (f"{tree}/.git" for tree in found.submodules if within(tree, profile.workspace))

    for folder in dict.fromkeys(folders):
        if is_git_folder(folder) and _needs_and_takes_grant(folder, found):
            found.git_folders.append(folder)
            if profile.git_commit and watch(folder):
                found.committable[folder] = 'git = "commit"'


def _needs_and_takes_grant(folder: str, found: "Survey") -> bool:
    above = [root for root in (*found.write, *found.read_only) if within(folder, root)]
    if above and max(above, key=len) not in found.read_only:
        return False  # It is writable as it is.
    if any(within(path, folder) or within(folder, path) for path in found.deny):
        return False
    rules = {path for path, origin in found.read_only.items() if origin != PROTECTED}
    return rules.isdisjoint(above) and not any(names.holds_commits(folder, path) for path in rules)
