"""Adds to a profile what the index has found in its folders, so that its view can enforce that."""

import contextlib
import hashlib
import os
import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.text import within, within_any
from corral_daemon.local.sandbox.paths import deepest
from corral_daemon.local.workspace.git import config, folders, history, programs
from corral_daemon.local.workspace.protection import entries, env_files
from corral_daemon.local.workspace.protection.survey import Summary
from corral_daemon.local.workspace.protection.writers import Rights
from corral_daemon.policy import protected
from corral_daemon.policy.paths import PathContext
from corral_daemon.policy.profile import Profile
from corral_daemon.policy.protected import Found, NamedByGit

# The user's own agents write in these while commands run, so they stay mounted even if tracked.
_ALWAYS_MOUNTED = (".codex", ".claude", ".agents", ".mcp.json")
_ONLY_READ = "it holds secrets, and is named only for reading"


def reads_files(profile: Profile, summaries: Sequence[Summary]) -> bool:
    """Whether `with_found` does, and its answer depends on what git tracks."""
    return any(each.env_files or (profile.git_commit and each.mounted) for each in summaries)


def guarded_tree(profile: Profile, made: Container[str]) -> str | None:
    """The working tree whose git folder commands have never written but through the guard."""
    top = profile.repository.top if profile.repository else profile.workspace
    return None if top in made or any(r.path.endswith("/.git") for r in profile.write) else top


def with_found(
    profile: Profile, where: PathContext, summaries: Sequence[Summary], roots: tuple[str, ...]
) -> Profile:
    made = frozenset(top for each in summaries for top in each.made)
    tree = guarded_tree(profile, made)
    named = {rule.path for rule in (*profile.read, *profile.write)}
    secret = {path: ids for each in summaries for path, ids in each.env_files.items()}
    untracked = env_files.untracked(secret, tree)
    denied, read_only = _matches(profile, summaries)
    written = {rule.path for rule in profile.write}
    read_only += tuple((path, _ONLY_READ) for path in sorted(untracked.keys() & named - written))
    found = Found(
        roots,
        tuple(sorted(pair for each in summaries for pair in _mounts(profile, each, roots, tree))),
        frozenset(path for each in summaries for path in each.programs),
        denied,
        read_only,
        sum(each.match_changes for each in summaries) if denied or read_only else 0,
        tuple(sorted(untracked.keys() - named)),
        tuple(sorted({path for each in summaries for path in each.git_configs})),
        made,
        _named_by_git(profile, summaries, tree),
    )
    variables = profile.set_variables
    if found.stand_ins and profile.cache:
        trees = {path: untracked[path] or profile.workspace for path in found.stand_ins}
        with contextlib.suppress(OSError):  # The git guard still keeps them out of the index.
            variables = (_ignoring(trees, profile.cache, where, tree, written), *variables)
    return replace(profile, found=found, set_variables=variables)


def _named_by_git(profile: Profile, summaries: Sequence[Summary], tree: str | None) -> NamedByGit:
    """These are opened in the home, so a repository that a command made names none."""
    named = (each.named_by_git[tree] for each in summaries if tree and tree in each.named_by_git)
    return next(named, NamedByGit()) if profile.repository else NamedByGit()


def rights_of(profile: Profile, summaries: Sequence[Summary], *, has_history: bool) -> Rights:
    assert profile.found
    write = tuple(rule.path for rule in profile.write)
    git = [f"{top}/.git" for top in write if any(f"{top}/.git" in s.git_folders for s in summaries)]
    read_only = (*(path for path, _ in profile.found.protected), *(set(git) - set(write)))
    repository = ""
    is_users = guarded_tree(profile, profile.found.made_repositories) is not None
    if has_history and is_users and profile.git_commit and profile.repository:
        repository = profile.repository.folder
    return Rights(profile.workspace, write, read_only, profile.found.roots, repository)


def _mounts(
    profile: Profile, summary: Summary, roots: tuple[str, ...], tree: str | None
) -> Iterable[tuple[str, str]]:
    """What git tracks whole is only watched under the commit grant, so a switch can update it."""
    write = {rule.path for rule in profile.write}
    parts = [part for part in summary.mounted if within_any(part, roots) and part not in write]
    tracked: Container[str] = ()
    if profile.git_commit and tree and parts:
        tracked = history.tracked(tree, [part for part in parts if within(part, tree)])
    for part in parts:
        name, files = os.path.basename(part), summary.mounted[part]
        may_switch = name not in _ALWAYS_MOUNTED or part in summary.from_history
        if not (may_switch and files and all(path in tracked for path in files)):
            yield (
                part,
                protected.RUN_OUTSIDE if part in summary.programs else f"{name} is protected",
            )


def _matches(
    profile: Profile, summaries: Sequence[Summary]
) -> tuple[tuple[tuple[str, str], ...], tuple[tuple[str, str], ...]]:
    """The denied paths and the read-only ones, less those that lie in another."""
    denied: dict[str, str] = {}
    read_only: dict[str, str] = {}
    write = {rule.path for rule in profile.write}
    every = {path for each in summaries for path in each.matches} if profile.patterns else ()
    for path in sorted(every):
        for pattern in profile.patterns:
            if deepest(path, denied) or not pattern.matches(path):
                continue
            if pattern.denies:
                denied[path] = f"{pattern.origin}: {pattern}"
            elif path not in write and not deepest(path, read_only) and deepest(path, write):
                read_only[path] = f"{pattern.origin}: {pattern}"
    if len(denied) + len(read_only) > limits.MATCHED_PATHS:
        raise Refusal(
            "limit",
            f"the profile's patterns match more than {limits.MATCHED_PATHS:,} paths, such as "
            f"{next(reversed(denied or read_only))}. Name their folders instead, or remove some",
        )
    return tuple(denied.items()), tuple(read_only.items())


def _ignoring(
    trees: dict[str, str], cache: str, where: PathContext, tree: str | None, written: set[str]
) -> tuple[str, str]:
    """A variable that has git ignore these files, so that `add -A` and `stash -u` pass them by.

    Git takes only one such list, so this one begins with the user's.
    """
    user = programs.user_config(where.variables, where.home)
    files = list(user.files)
    if tree:
        git = history.git_folder_of(tree)
        files.append(f"{folders.read_pointer(f'{git}/commondir') or git}/config")
    named = config.values(programs.with_includes(files, user.home)[1], "core.excludesfile")
    own = programs.expanded(named[-1], tree or "/", user.home) if named else f"{user.folder}/ignore"
    *links, real = programs.route(own)
    # A command could have made such a link, to have a secret copied into its cache.
    is_suspect = any(within_any(link, (where.workspace, cache, *written)) for link in links)
    lines = [] if is_suspect else [os.fsdecode(entries.read_plain(real))]
    for path, top in trees.items():
        name = re.sub(r"[][*?\\ ]", r"\\\g<0>", os.path.relpath(path, top))
        lines.append("/" + name.replace("\n", "?"))
    text = os.fsencode("\n".join([*lines, ""]))
    path = f"{cache}/git-ignore-{hashlib.sha256(text).hexdigest()[:12]}"
    if folders.read_bytes(path, len(text) + 1) != text:
        os.makedirs(cache, 0o700, exist_ok=True)  # A workspace's first view has yet to make it.
        folders.replace(path, text)
    quoted = path.replace("'", "'\\''")
    earlier = where.variables.get("GIT_CONFIG_PARAMETERS", "")
    return "GIT_CONFIG_PARAMETERS", f"{earlier} 'core.excludesfile={quoted}'".lstrip()
