"""Puts the private home into a view's paths.

With namespaces, each private folder is covered by an outline of itself: the folders on the way to
what is open, filled with empty entries of mode 000 in place of all that is closed. The open paths
are mounted into that. An empty folder would be simpler, but a closed file must give "permission
denied" and not seem absent. Without namespaces, Landlock simply has no rule for what is closed.
"""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from corral_daemon.base.text import within, within_any
from corral_daemon.local.home.search import GITDIR_IN_HOME, search
from corral_daemon.local.sandbox import copies
from corral_daemon.local.sandbox.paths import ResolvedPaths, Walker, private_home, with_parents
from corral_daemon.policy import defaults, home
from corral_daemon.policy.profile import EVERYTHING, Home, Profile, Rule
from corral_daemon.policy.protected import SETTINGS
from corral_daemon.policy.secrets.files import without_secrets


def close_home(profile: Profile, walker: Walker) -> None:
    """Closes the private folders, and opens the toolchains in them."""
    paths = walker.paths
    # A read list that leaves the home out has no use for a search.
    may_read = profile.home and any(
        within(root, folder) or within(folder, root)
        for root in (*paths.read, *paths.write)
        for folder in profile.home.private + profile.home.folders
    )
    if may_read:
        paths.in_home = search(profile)
    paths.private = [folder for folder in home.private_folders(profile) if os.path.isdir(folder)]
    for path, (origin, _) in paths.in_home.open.items():
        if private_home(paths, path):
            paths.read[path] = origin
    for path, origin in paths.unix_sockets.items():
        if walker.is_folder(path) and private_home(paths, path):
            paths.read[path] = origin


def exposed_credentials(profile: Profile, walker: Walker) -> Iterator[Rule]:
    """Those that need a rule of their own: the private home does not close them, nor a copy."""
    found = walker.paths.in_home
    holders = with_parents(walker.shown_roots())
    # Nearly all lie in a private folder and in nothing that is open there.
    private = tuple(f"{folder}/" for folder in walker.paths.private)
    opened = tuple(f"{root}/" for root in walker.shown_roots() if root.startswith(private))
    for rule in profile.credentials:
        if rule.path in found.linked_credentials:
            if os.path.realpath(rule.path) not in found.settings:
                yield rule
        elif rule.path not in found.settings:
            is_closed = rule.path.startswith(private) and not rule.path.startswith(opened)
            if not is_closed or rule.path in holders:
                yield rule


def add_settings(profile: Profile, walker: Walker) -> None:
    """Where the profile names a folder, the settings in it are real unless they are credentials."""
    paths, found = walker.paths, walker.paths.in_home
    named = [path for path, origin in (*profile.read, *profile.write) if origin != EVERYTHING]
    named.append(profile.workspace)
    credentials = {rule.path for rule in profile.credentials}
    credentials.update(map(os.path.realpath, found.linked_credentials))
    for path in sorted(found.settings):
        if private_home(paths, path):
            is_wanted = True
        elif walker.is_hidden(path) or not within_any(path, walker.shown_roots()):
            is_wanted = False
        else:
            is_wanted = path in credentials or (bool(paths.private) and not within_any(path, named))
        if within_any(path, paths.deny) or not profile.home:
            continue
        if is_wanted:
            copies.show_copy(walker, path, SETTINGS, partial(_safe_copy, path, profile.home))
        elif path in found.names_home_to_git and _is_only_read(paths, path):
            copies.show_copy(walker, path, SETTINGS, partial(_with_real_home, profile.home))


def _is_only_read(paths: ResolvedPaths, path: str) -> bool:
    return within_any(path, paths.read) and not within_any(path, paths.write)


def _safe_copy(path: str, where: Home, text: bytes) -> bytes:
    return _with_real_home(where, without_secrets(os.path.basename(path), text))


def _with_real_home(where: Home, text: bytes) -> bytes:
    """Git matches `includeIf "gitdir:~/work/"` against real paths, and HOME is a mirror."""
    real = re.sub(rb'[][*?\\"]', rb"?", os.fsencode(where.folders[0]))
    return GITDIR_IN_HOME.sub(lambda condition: condition[1] + real, text)


def add_outline(profile: Profile, paths: ResolvedPaths) -> None:
    shown = (*paths.read, *paths.write, *paths.unix_sockets, *paths.copies, *paths.masks)
    links = (*paths.in_home.links, *_links_to_named(profile, paths))
    holders = [os.path.dirname(path) for path in (*shown, *links)]
    # Tools try many names in these, and must hear that one is absent.
    holders += (*paths.private, *filter(paths.in_home.watched.get, paths.in_home.watched))
    paths.outline = sorted(
        folder
        for folder in with_parents(holders)
        if private_home(paths, folder) and not within_any(folder, paths.masks)
    )


def _links_to_named(profile: Profile, paths: ResolvedPaths) -> Iterator[str]:
    """A grant names a real file, which its tool may know only by a link among the dotfiles."""
    rules = (*profile.read, *profile.write)
    named = [
        path for path, _ in rules if within_any(path, paths.private) and path != profile.workspace
    ]
    if not (named and profile.home):
        return
    for pattern in (".*/*", ".config/*/*"):
        for name in glob.iglob(pattern, root_dir=profile.home.folders[0]):
            path = f"{profile.home.folders[0]}/{name}"
            if os.path.islink(path):
                target = os.path.realpath(path)
                if any(within(target, root) or within(root, target) for root in named):
                    yield path


def for_login(profile: Profile) -> Profile:
    """The profile under which a login shell reads the user's start-up files, once.

    Those may read anything in the home, and run programs from PATH. So that they run nothing of a
    command's making, all that commands can write is closed instead.
    """
    private = home.private_folders(profile)
    if not private:
        return profile
    roots = [
        profile.workspace,
        *(rule.path for rule in profile.write),
        *filter(None, [profile.cache]),
    ]
    closed = tuple(
        Rule(root, "a login shell runs nothing from there")
        for root in dict.fromkeys(roots)
        if not any(within(folder, root) for folder in (*private, *defaults.PRIVATE_FOLDERS))
    )
    alone = replace(profile, devices=(), unix_sockets=(), hosts=(), publish=(), git_commit=False)
    elsewhere = replace(alone, workspace="/", repository=None, write=(), cache=None)
    return replace(elsewhere, home=None, deny=profile.deny + closed)
