"""Rules that restrict nothing here, beside something that their author probably meant.

A rule for an absent path or an unset variable is valid, as one profile serves many projects. So
these are only pointed out, by `corral policy show` and `corral doctor`.
"""

import fnmatch
import functools
import glob
import itertools
import os
from collections.abc import Callable, Iterator

from corral_daemon.base import spelling
from corral_daemon.base.text import within, within_any
from corral_daemon.executor.interface import Remark
from corral_daemon.policy.paths import PathContext
from corral_daemon.policy.patterns import Pattern
from corral_daemon.policy.profile import Profile

_MOST_LISTED = 20_000
# Packages come with sample keys and settings, which are not what a rule is about.
_NOT_LISTED = ("node_modules", "site-packages", ".git")

_Listing = Callable[[], list[str]]


def find(profile: Profile, where: PathContext) -> Iterator[Remark]:
    listing = functools.cache(
        lambda: list(itertools.islice(_beneath(profile.workspace), _MOST_LISTED))
    )
    for key, rules in (("files.deny", profile.deny), ("files.read_only", profile.read_only)):
        for path, _ in rules:
            why = _of_path(profile, path, listing, denies=key == "files.deny")
            if why:
                yield Remark(key, path, why)
    for pattern in profile.patterns:
        why = _of_pattern(profile, pattern, listing)
        if why:
            yield Remark("files.deny" if pattern.denies else "files.read_only", str(pattern), why)
    yield from _of_variables(profile, where)


def _of_path(profile: Profile, path: str, listing: _Listing, *, denies: bool) -> str | None:
    if os.path.lexists(path):
        return None
    meant = _existing(profile, path)
    if meant and not _is_covered(profile, meant, denies=denies):
        return f"it does not exist, so it protects nothing. Did you mean {meant}?"
    folder, name = os.path.split(path)
    if folder != profile.workspace:
        return None
    return _missed(profile, Pattern(folder, (glob.escape(name),), denies, ""), listing)


def _of_pattern(profile: Profile, pattern: Pattern, listing: _Listing) -> str | None:
    if os.path.lexists(pattern.folder):
        is_listed = within(pattern.folder, profile.workspace)
        return _missed(profile, pattern, listing) if is_listed else None
    meant = _existing(profile, pattern.folder)
    return meant and f"its folder does not exist, so it protects nothing. Did you mean {meant}?"


def _existing(profile: Profile, absent: str) -> str | None:
    """In a .gitignore, `/keys` is at the top of the workspace."""
    in_workspace = profile.workspace + absent
    return in_workspace if os.path.lexists(in_workspace) else _near_spelling(absent)


def _near_spelling(path: str) -> str | None:
    """A path that exists, and that `path` may be a slip for, in any of its parts."""
    found = "/"
    for name in filter(None, path.split("/")):
        if not os.path.lexists(os.path.join(found, name)):
            try:
                near = spelling.closest(name, os.listdir(found), 0.7)
            except OSError:
                return None
            if near is None:
                return None
            name = near
        found = os.path.join(found, name)
    return found


def _missed(profile: Profile, pattern: Pattern, listing: _Listing) -> str | None:
    """For a pattern that matches nothing: a path that it would at any depth, or in another case."""
    parts = tuple(part.lower() for part in pattern.parts)
    if parts[0] != "**":
        parts = ("**", *parts)
    loose = pattern._replace(folder=pattern.folder.lower(), parts=parts)
    named = (p for p in listing() if fnmatch.fnmatchcase(os.path.basename(p).lower(), parts[-1]))
    near = [path for path in named if loose.matches(path.lower())]
    if any(map(pattern.matches, near)):
        return None
    for path in near:
        if not _is_covered(profile, path, denies=pattern.denies):
            return f"it does not cover {path}. Case matters, and only `**/` means any depth"
    return None


def _is_covered(profile: Profile, path: str, *, denies: bool) -> bool:
    rules = profile.deny if denies else profile.deny + profile.read_only
    by_pattern = any(each.denies >= denies and each.covers(path) for each in profile.patterns)
    return by_pattern or within_any(path, (rule.path for rule in rules))


def _beneath(top: str) -> Iterator[str]:
    for folder, folders, files in os.walk(top):
        folders[:] = sorted(name for name in folders if name not in _NOT_LISTED)
        yield from (os.path.join(folder, name) for name in (*folders, *sorted(files)))


def _of_variables(profile: Profile, where: PathContext) -> Iterator[Remark]:
    def drops(entry: str, name: str) -> bool:
        return fnmatch.fnmatchcase(name.upper(), entry.upper())

    entries = profile.dropped_variables
    kept = [name for name in sorted(where.variables) if not any(drops(e, name) for e in entries)]
    for entry in entries:
        if any(drops(entry, name) for name in where.variables):
            continue
        for name in kept:
            if spelling.is_slip(entry, name) or spelling.folded(entry) == spelling.folded(name):
                yield Remark("env.drop", entry, f"you have no such variable. Did you mean {name}?")
                break
