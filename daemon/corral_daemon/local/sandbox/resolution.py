"""Resolves a profile's rules against the host, with the protections that every profile gets."""

import contextlib
import os
import stat
from functools import partial

from corral_daemon.base.errors import shortage
from corral_daemon.base.text import within, within_any
from corral_daemon.local.home import mirror
from corral_daemon.local.home import view as home_view
from corral_daemon.local.sandbox import copies
from corral_daemon.local.sandbox.paths import ResolvedPaths, Walker, private_home
from corral_daemon.local.sandbox.verdict import judge
from corral_daemon.local.workspace import toolchains
from corral_daemon.local.workspace.git import config, folders, protection
from corral_daemon.local.workspace.protection import env_files
from corral_daemon.policy import defaults
from corral_daemon.policy.profile import Profile, Rule
from corral_daemon.policy.protected import (
    GIT_SECRETS,
    REGISTRY_SETTINGS,
    SETTINGS,
    STAND_INS,
    Found,
)
from corral_daemon.policy.secrets.files import without_secrets
from corral_native.watch import Watch


def resolve_paths(profile: Profile, output_folder: str | None, watch: Watch) -> ResolvedPaths:
    """`watch` gets all that the answer depends on, but for what was found in the home."""
    paths = ResolvedPaths(dict(profile.write), dict(profile.read), output_folder=output_folder)
    walker = Walker(paths, watch)
    _add_roots(profile, walker)
    home_view.close_home(profile, walker)
    _add_protected(profile, walker)
    _add_denied(profile, walker)
    if profile.found:
        _add_found(profile.found, walker)
    _add_git_configs(profile, walker)
    copies.drop_hidden(walker)
    _add_git_includes(walker)
    home_view.add_settings(profile, walker)
    protection.add_git_folders(profile, walker)
    mirror.add_account(profile, paths)
    home_view.add_outline(profile, paths)
    return paths


def paths_now(profile: Profile) -> ResolvedPaths:
    """For a question about the profile, which needs no watch."""
    if not profile.confined:
        return ResolvedPaths()
    with contextlib.closing(Watch()) as watch:
        return resolve_paths(profile, None, watch)


def _add_roots(profile: Profile, walker: Walker) -> None:
    paths = walker.paths
    paths.read.setdefault(profile.workspace, "the workspace")
    if paths.output_folder:
        paths.read[paths.output_folder] = "the session's saved output"
    if profile.cache:
        paths.write[profile.cache] = "the workspace's cache"
    paths.devices, paths.unix_sockets = dict(profile.devices), dict(profile.unix_sockets)
    for roots in (paths.write, paths.read, paths.devices, paths.unix_sockets):
        for root in list(roots):
            if root == "/" or walker.watch_root(root):
                continue
            # A link on the way to a toolchain is shown as the link that it is.
            if not (walker.modes[root] and roots[root] == toolchains.ORIGIN):
                del roots[root]


def _add_protected(profile: Profile, walker: Walker) -> None:
    tops = [root for root, _ in profile.write if walker.is_folder(root)]
    found = walker.paths.found = profile.found or Found()
    for path, origin in found.protected:
        walker.protect(path, origin)
    for top in (top for top in tops if top not in found.roots):
        for name in defaults.PROTECTED_NAMES:
            path = os.path.join(top, name)
            if name != ".git" and path not in walker.paths.write:
                walker.protect(path, f"{name} is protected")
    if profile.repository and profile.write:
        tops.insert(0, profile.repository.top)
    protection.protect_repositories(tops, walker, found.made_repositories)
    walker.look(profile.workspace, os.path.join(profile.workspace, ".git"))
    for rule in profile.read_only:
        path, mode = walker.follow(rule.path)
        if mode:
            walker.paths.read_only[path] = rule.origin


def _add_denied(profile: Profile, walker: Walker) -> None:
    paths = walker.paths
    named = [rule.path for rule in (*profile.read, *profile.write)]
    # Whoever names a folder for its sockets does not mean the keys beside them.
    named += (path for path, _ in profile.unix_sockets if not walker.is_folder(path))
    # Naming a credential opens it, unless it is denied too.
    denied = [walker.follow(rule.path)[0] for rule in (*profile.deny, *profile.own)]
    named = [path for path in named if not within_any(path, denied)]
    for rule in home_view.exposed_credentials(profile, walker):
        paths.credentials.add(_deny(walker, rule, named))
    for rule in profile.deny:
        if private_home(paths, rule.path):
            walker.watch.add(rule.path)  # The host may make it a link to what is open.
        paths.credentials.discard(_deny(walker, rule, []))
    for rule in profile.own:
        _create_if_writable(walker, rule.path)
        lifted = [paths.output_folder] if paths.output_folder else []
        paths.credentials.discard(_deny(walker, rule, lifted))


def _add_found(found: Found, walker: Walker) -> None:
    """The index tells when a match comes or goes, so none is checked before each command."""
    paths = walker.paths
    for path, origin in found.read_only:
        target, mode = _match(walker, path)
        if mode and target not in paths.write:
            paths.read_only[target] = origin
    for path, origin in found.denied:
        target, mode = _match(walker, path)
        if mode:
            paths.deny[target] = origin
            paths.credentials.discard(target)
            _mask(walker, target, mode, [])
    for path in found.stand_ins:
        target = os.path.realpath(path)
        # A copy must not open what is closed, wherever a link leads.
        if not judge(paths, "read", target).allowed:
            continue
        name = os.path.basename(path)
        if name in REGISTRY_SETTINGS:
            copies.show_copy(walker, path, SETTINGS, partial(without_secrets, name))
        else:
            copies.show_copy(walker, path, STAND_INS, env_files.rewrite)


def _add_git_configs(profile: Profile, walker: Walker) -> None:
    found, repository = walker.paths.found, profile.repository
    files = list(found.git_configs)
    # That of a linked worktree, for one, lies where nothing is indexed.
    if repository and not within_any(repository.folder, found.roots):
        files.append(f"{repository.folder}/config")
        # There may be thousands, and each that is shown costs a look before every command.
        others = folders.configs_in(repository.folder)
        files += (path for path in others if config.public_copy(folders.read_bytes(path)))
    for path in files:
        copies.show_copy(walker, path, GIT_SECRETS, config.public_copy)


def _add_git_includes(walker: Walker) -> None:
    """Those in the private home that hold no secret are left to be copied as settings."""
    paths = walker.paths
    for path in map(os.path.realpath, paths.found.named_by_git.includes):
        if private_home(paths, path):
            is_shown = path in paths.in_home.settings and not within_any(path, paths.deny)
        else:
            is_open = judge(paths, "read", path).allowed and not walker.is_hidden(path)
            is_shown = is_open and "/.git/" in path
        if is_shown:
            copies.show_copy(walker, path, GIT_SECRETS, config.public_copy)


def _match(walker: Walker, path: str) -> tuple[str, int]:
    """A command may have made a link that matches, to close a folder that every command needs."""
    mode = walker.mode_of(path)
    if stat.S_ISLNK(mode):
        path, mode = walker.follow(path)
        is_inside = within_any(os.path.dirname(path), walker.paths.write)
        if not (is_inside or stat.S_ISREG(mode)):
            return path, 0
    return path, mode


def _create_if_writable(walker: Walker, folder: str) -> None:
    """Only what exists can be masked, and a command must not get to write Corral's config."""
    if within_any(os.path.realpath(folder), walker.paths.write) and not os.path.lexists(folder):
        try:
            os.makedirs(folder, 0o700)
        except OSError as error:
            # No command can make it either, unless the cause is one that passes.
            if shortage(error):
                raise
        walker.forget_absent()


def _deny(walker: Walker, rule: Rule, lifted: list[str]) -> str:
    path, mode = walker.follow(rule.path)
    if not mode:
        walker.paths.deny.setdefault(path, rule.origin)
    elif path not in lifted:
        walker.paths.deny[path] = rule.origin
        inside = [other for other in lifted if within(other, path)]
        walker.paths.exceptions.update(inside)
        _mask(walker, path, mode, inside)
    return path


def _mask(walker: Walker, path: str, mode: int, exceptions: list[str]) -> None:
    paths = walker.paths
    if path in exceptions or stat.S_ISLNK(mode) or not mode:
        return
    if walker.is_hidden(path):  # It needs a mask only if a root in it would show through.
        roots = (root for root in walker.shown_roots() if root != paths.output_folder)
        if not any(within(root, path) and not within_any(root, exceptions) for root in roots):
            return
    if not exceptions:
        paths.masks[path] = stat.S_ISDIR(mode)
        return
    # The folder stays open for the exceptions' sake, and must not take new entries.
    paths.read_only.setdefault(path, "it holds denied files")
    walker.watch.add(path, entries=True)
    for name in os.listdir(path):
        child = f"{path}/{name}"
        inside = [other for other in exceptions if within(other, child)]
        _mask(walker, child, walker.look(path, child), inside)
