"""What one profile allows that another does not, for `corral policy diff`.

Comparing the two files would not do: a rule can come through `extends`, a wider rule can cover it,
and naming a path lifts protections from it. So the resolved profiles are compared, in two ways.
Their rules are compared as written, which holds also for paths that are absent here. And both are
asked for their verdict on every path that either treats specially on this host.

CI relies on the answer. Where it is in doubt, a difference counts as a widening, and so does any
change to a field that this module does not know.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields, replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from corral_daemon.base.errors import Refusal
from corral_daemon.base.text import within, within_any
from corral_daemon.executor.interface import ProfileSource, Remark
from corral_daemon.local.profiles import resolve
from corral_daemon.local.profiles.sources import layers
from corral_daemon.local.profiles.variables import credential_scope, fate_of
from corral_daemon.local.sandbox.copies import ACCOUNTS
from corral_daemon.local.sandbox.host import Host
from corral_daemon.local.sandbox.paths import ResolvedPaths, private_folder
from corral_daemon.local.sandbox.resolution import paths_now
from corral_daemon.local.sandbox.verdict import judge
from corral_daemon.policy.credentials import Credential
from corral_daemon.policy.denial import Operation
from corral_daemon.policy.limits import spelled
from corral_daemon.policy.paths import PathContext
from corral_daemon.policy.patterns import Pattern
from corral_daemon.policy.profile import EVERYTHING, Profile, Rule


class _Pair(NamedTuple):
    old: Profile
    new: Profile
    where: PathContext
    host: Host
    is_guarded: Callable[[str], bool]


def resolved(source: ProfileSource, where: PathContext) -> Profile:
    """Less the rules by which a profile protects its own files, which no two share."""
    profile, (_, tables) = resolve.resolve(source, where, to_run=False), layers(source)
    kept = (r for r in profile.read_only if r.path not in tables or "files." in r.origin)
    return replace(profile, read_only=tuple(kept))


def names_inner_path(profile: Profile) -> bool:
    """Naming a path in the workspace adds nothing, unless it is one that git runs."""
    return any(within(os.path.dirname(path), profile.workspace) for path, _ in profile.write)


def widenings(
    host: Host, where: PathContext, is_guarded: Callable[[str], bool], old: Profile, new: Profile
) -> list[Remark]:
    """What only `new` allows."""
    pair = _Pair(old, new, where, host, is_guarded)
    found = [each for compare in _WITH_ANY_PROFILE.values() for each in compare(pair)]
    if old.confined and not new.confined:
        return [Remark("extends", new.base, "commands run with no sandbox"), *found]
    if not old.confined:
        return found
    found += (each for compare in _WITH_A_SANDBOX.values() for each in compare(pair))
    found += _by_verdict(pair, [each.value for each in found if each.key.startswith("files.")])
    for name in (field.name for field in fields(new) if field.compare):
        is_known = name in _WITH_ANY_PROFILE or name in _WITH_A_SANDBOX or name in _NO_RIGHTS
        if not is_known and getattr(old, name) != getattr(new, name):
            found.append(Remark(name, str(getattr(new, name)), "it differs"))
    return list(dict.fromkeys(found))


# Files


def _opened(pair: _Pair, operation: str) -> Iterator[Remark]:
    old: tuple[Rule, ...] = getattr(pair.old, operation)
    had = {rule.path for rule in old if rule.origin != EVERYTHING}  # Naming `/` opens the home.
    for path, origin in getattr(pair.new, operation):
        if path not in had and (path, origin) not in old and not _is_allowed(pair, operation, path):
            yield Remark(f"files.{operation}", path, f"commands may {operation} it")


def _is_allowed(pair: _Pair, operation: str, path: str) -> bool:
    grant = {"files": {operation: [path]}}
    try:
        return resolve.with_grant(pair.old, grant, pair.where, pair.is_guarded) == pair.old
    except Refusal:
        return False


def _named(key: str, old: Iterable[Rule], new: Iterable[Rule]) -> Iterator[Remark]:
    had = [rule.path for rule in old]
    for path, _ in new:
        if path not in had:
            yield Remark(key, path, "commands may use it")


def _real(rules: Iterable[Rule]) -> list[str]:
    return [os.path.realpath(rule.path) for rule in rules]


def _undenied(pair: _Pair) -> Iterator[Remark]:
    still = _real(pair.new.deny)
    for path in _real(pair.old.deny):
        by_pattern = any(each.denies and each.covers(path) for each in pair.new.patterns)
        if not (by_pattern or within_any(path, still)):
            yield Remark("files.deny", path, "it is no longer denied")


def _unprotected(pair: _Pair) -> Iterator[Remark]:
    denied, fixed, roots = _real(pair.new.deny), _real(pair.new.read_only), _real(pair.new.write)
    for path in _real(pair.old.read_only):
        # The innermost rule decides. A writable path inside this one is compared as such.
        root = max((root for root in roots if within(path, root)), key=len, default=None)
        if root is None or within_any(path, denied):
            continue
        if any(each.covers(path) and not each.covers(root) for each in pair.new.patterns):
            continue
        if not any(within(path, each) and within(each, root) for each in fixed):
            yield Remark("files.read_only", path, "it is no longer read-only")


def _unmatched(pair: _Pair) -> Iterator[Remark]:
    denied, roots = _real(pair.new.deny), _real(pair.new.write)
    for old in pair.old.patterns:
        matters = old.denies or any(within(old.folder, r) or within(r, old.folder) for r in roots)
        kept = any(new.denies >= old.denies and _takes_in(new, old) for new in pair.new.patterns)
        if matters and not (kept or within_any(old.folder, denied)):
            key, state = ("deny", "denied") if old.denies else ("read_only", "read-only")
            yield Remark(f"files.{key}", str(old), f"what it matches is no longer {state}")


def _takes_in(wide: Pattern, other: Pattern) -> bool:
    """Only a `*` is sure to match whatever the other's wildcards stand for, within a name."""
    is_sure = set("".join(wide.parts + other.parts)).isdisjoint("?[") and (
        "**" not in other.parts or wide.parts[:-1] == ("**",)
    )
    return str(wide) == str(other) or (is_sure and wide.matches(str(other)))


def _by_verdict(pair: _Pair, reported: list[str]) -> Iterator[Remark]:
    old, new = paths_now(pair.old), paths_now(pair.new)
    special = {pair.where.home}
    for paths in (old, new):
        special.update(paths.read, paths.write, paths.read_only, paths.deny, paths.absent)
    operations: tuple[Operation, ...] = ("write", "read")
    for path in sorted(special - {pair.new.cache, ACCOUNTS}):  # That copy hides nothing.
        if within_any(path, reported) or not os.path.lexists(path):
            continue
        for operation in operations:
            if _reaches(new, operation, path) and not _reaches(old, operation, path):
                yield Remark(f"files.{operation}", path, f"commands may {operation} it")
                reported.append(path)
                break


def _reaches(paths: ResolvedPaths, operation: Operation, path: str) -> bool:
    """Whether a command gets at the host's own file."""
    is_another = path in paths.copies or private_folder(paths, path)
    return not is_another and judge(paths, operation, path).allowed


# The network


def _hosts(pair: _Pair) -> Iterator[Remark]:
    for host in pair.new.hosts:
        if not any(had.covers(host) for had in pair.old.hosts):
            yield Remark("network.allow", str(host), "commands may connect to it")


def _denied_hosts(pair: _Pair) -> Iterator[Remark]:
    for host in pair.old.denied_hosts:
        if not any(still.spans(host.host, host.port) for still in pair.new.denied_hosts):
            yield Remark("network.deny", str(host), "it is no longer denied")


def _unknown_hosts(pair: _Pair) -> Iterator[Remark]:
    for problem in pair.new.set_problems:
        if problem not in pair.old.set_problems:
            yield Remark("network.allow", "@", f"a set may have more hosts elsewhere: {problem}")


def _published(pair: _Pair) -> Iterator[Remark]:
    for port in pair.new.publish:
        if port not in pair.old.publish:
            yield Remark("network.publish", str(port), "the host can reach this port")


def _credentials(pair: _Pair) -> Iterator[Remark]:
    old, new = pair.old.proxy_credentials, pair.new.proxy_credentials
    for credential in new:
        for host in credential.hosts:
            one = credential._replace(hosts=(host,))
            if not any(_sends_too(had, one) for had in old):
                yield Remark("credentials", credential.env, f"it is sent {credential_scope(one)}")
    for name in {each.env for each in old} - {each.env for each in new}:
        if fate_of(name, {}, pair.new).is_seen:
            yield Remark("credentials", name, "commands may see its value, and not a stand-in")


def _sends_too(had: Credential, one: Credential) -> bool:
    def covers(listed: tuple[str, ...], others: tuple[str, ...]) -> bool:
        return not listed or (bool(others) and set(others) <= set(listed))

    return (
        had.env == one.env
        and any(host.covers(one.hosts[0]) for host in had.hosts)
        and covers(had.methods, one.methods)
        and covers(had.paths, one.paths)
    )


# Variables, and the rest


def _uncovered(patterns: Iterable[str], others: tuple[str, ...]) -> list[str]:
    """Those of `patterns` that may match a name which none of `others` does."""

    def covers(other: str, pattern: str) -> bool:
        # Only a `*` is sure to take in whatever a wildcard of the pattern stands for.
        is_sure = set(pattern).isdisjoint("*?[") or set(other + pattern).isdisjoint("?[")
        return other == pattern or (is_sure and fnmatchcase(pattern, other))

    return [each for each in patterns if not any(covers(other, each) for other in others)]


def _passed(pair: _Pair) -> Iterator[Remark]:
    for name in _uncovered(pair.new.passed_variables, pair.old.passed_variables):
        yield Remark("env.pass", name, "commands see it, even if it is a secret")


def _dropped(pair: _Pair) -> Iterator[Remark]:
    old, new = (tuple(map(str.upper, each.dropped_variables)) for each in (pair.old, pair.new))
    for name in _uncovered(old, new):
        yield Remark("env.drop", name, "it is no longer dropped")


def _set(pair: _Pair) -> Iterator[Remark]:
    """A value can be a secret, hide one, or choose what an unsandboxed command loads."""
    old, new = dict(pair.old.set_variables), dict(pair.new.set_variables)
    for name in old | new:
        if old.get(name) != new.get(name):
            how = "is no longer set" if name not in new else "is set to a new value"
            yield Remark("env.set", name, f"it {how}")


def _limits(pair: _Pair) -> Iterator[Remark]:
    old, new = pair.host.limits(pair.old), pair.host.limits(pair.new)
    for name, before, after in zip(new._fields, old, new, strict=True):
        if after > before:
            yield Remark(f"limits.{name}", spelled(name, after), f"it was {spelled(name, before)}")


def _git(pair: _Pair) -> Iterator[Remark]:
    if pair.new.git_commit > pair.old.git_commit:
        yield Remark("git", "commit", "commands may commit")


def _checkpoints(pair: _Pair) -> Iterator[Remark]:
    if pair.new.checkpoints < pair.old.checkpoints:
        yield Remark("checkpoints", "false", "what commands change cannot be undone")


# By the field of a profile that each compares.
_Comparisons = dict[str, Callable[[_Pair], Iterable[Remark]]]
_WITH_ANY_PROFILE: _Comparisons = {
    "dropped_variables": _dropped,
    "set_variables": _set,
    "limits": _limits,
    "checkpoints": _checkpoints,
}
_WITH_A_SANDBOX: _Comparisons = {
    "write": lambda pair: _opened(pair, "write"),
    "read": lambda pair: _opened(pair, "read"),
    "devices": lambda pair: _named("files.devices", pair.old.devices, pair.new.devices),
    "unix_sockets": lambda pair: _named(
        "network.unix_sockets", pair.old.unix_sockets, pair.new.unix_sockets
    ),
    "deny": _undenied,
    "patterns": _unmatched,
    "read_only": _unprotected,
    "git_commit": _git,
    "hosts": _hosts,
    "denied_hosts": _denied_hosts,
    "set_problems": _unknown_hosts,
    "publish": _published,
    "proxy_credentials": _credentials,
    "passed_variables": _passed,
}
# The cache comes with a writable workspace.
_NO_RIGHTS = ("name", "base", "cache")
