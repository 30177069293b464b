"""Turns the profile that a client names into the one that is enforced, and adds grants to it.

Commands write the workspace, so they can change what a path means: `build` may be a link to
`~/.ssh` by the time that it is opened. A path that widens the sandbox is therefore resolved once,
here, and refused if a command could have made a link on its way. A grant is pinned to real paths
before a person sees it, and refused if one of them has become a link since.
"""

import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import msgspec

from corral_daemon.base import limits
from corral_daemon.base.text import convert, within
from corral_daemon.executor.interface import ProfileSource
from corral_daemon.local.profiles import agents
from corral_daemon.local.profiles.sources import INLINE, built_in, invalid, layers
from corral_daemon.local.workspace.toolchains import with_toolchains
from corral_daemon.policy import defaults, home, patterns
from corral_daemon.policy.credentials import Credential
from corral_daemon.policy.hosts import HostRule
from corral_daemon.policy.paths import PathContext, absolute, unexpanded
from corral_daemon.policy.patterns import Pattern
from corral_daemon.policy.profile import (
    EVERYTHING,
    WORKSPACE,
    GrantTable,
    Profile,
    ProfileTable,
    Rule,
)
from corral_daemon.policy.protected import may_hold_secrets

_GRANT = "grant"
_WITHOUT_MARKS = str.maketrans("*?[]{}", "xxxxxx")
_MAX_LINKS = 40


def resolve(wanted: ProfileSource, where: PathContext, *, to_run: bool = True) -> Profile:
    """One that is only to be compared may name writable paths that this machine lacks."""
    base, tables = layers(wanted)
    profile = built_in(base, where)
    for origin, table in tables.items():
        if origin in agents.AGENTS:
            table = agents.table(origin, where, to_run=to_run)
        profile = _apply(profile, table, origin, where)
    if not profile.confined:
        return profile
    _check(profile, profile.write if to_run else (), where)
    return with_toolchains(profile, where)


def pin_grant(wanted: Any, where: PathContext) -> dict[str, Any]:
    """The grant in its one spelling, with links resolved: what is approved is what is applied."""
    table = _grant_table(wanted)

    def real(paths: Iterable[str]) -> list[str]:
        return [os.path.realpath(rule.path) for rule in _rules(paths, _GRANT, where)]

    files, network = table.files, table.network
    hosts, problems = _hosts(network.allow, _GRANT, where)
    if problems and not hosts:
        raise invalid(f"{_GRANT}: {problems[0]}")
    sections: dict[str, dict[str, list[Any]]] = {
        "files": {key: real(getattr(files, key)) for key in files.__struct_fields__},
        "network": {
            "allow": list(map(str, hosts)),
            "unix_sockets": real(network.unix_sockets),
            "publish": list(network.publish),
        },
        "env": {"pass": list(map(str, table.env.passed))},
    }
    grant = {name: {k: v for k, v in keys.items() if v} for name, keys in sections.items()}
    return {name: value for name, value in {"git": table.git, **grant}.items() if value}


def with_grant(
    profile: Profile,
    grant: Mapping[str, Any],
    where: PathContext,
    is_guarded: Callable[[str], bool] = lambda _: False,
) -> Profile:
    """`grant` is pinned. The profile comes back equal if it allowed all of that already.

    `is_guarded` knows the paths that are protected by what git does with them, not by their names.
    """
    if not profile.confined:
        return profile
    table = _grant_table(grant)
    files = table.files
    for path in (*files.read, *files.write, *files.devices, *table.network.unix_sockets):
        if os.path.realpath(path) != path:
            raise invalid(f"{_GRANT}: {path} has become a link")
        for rule in (*profile.deny, *profile.own):
            if within(path, os.path.realpath(rule.path)):
                raise invalid(f"{_GRANT}: no grant can open {path}, which is denied: {rule.origin}")
        for pattern in profile.patterns:
            if pattern.denies and pattern.covers(path):
                raise invalid(f"{_GRANT}: no grant can open {path}, which is denied: {pattern}")
    read = tuple(
        Rule(path, _GRANT) for path in files.read if not _already_allows(profile, "read", path)
    )
    unnamed = set(files.write) - {rule.path for rule in profile.write}
    write = tuple(
        path
        for path in files.write
        if not _already_allows(profile, "write", path) or (path in unnamed and is_guarded(path))
    )
    table = msgspec.structs.replace(table, files=msgspec.structs.replace(files, write=write))
    wider = replace(_widen(profile, table, _GRANT, where), read=_also_reading(profile.read, read))
    # A path that was granted earlier may have gone since, which is no fault of this grant.
    _check(wider, _without(wider.write, profile.write), where)
    return wider


def _grant_table(wanted: Any) -> GrantTable:
    try:
        return convert(wanted, GrantTable)
    except msgspec.ValidationError as error:
        raise invalid(f"{_GRANT}: {error}") from None


def _already_allows(profile: Profile, operation: str, path: str) -> bool:
    """Whether the profile allows this, with no exception that could apply."""
    roots = profile.write if operation == "write" else profile.read + profile.write
    private = home.private_folders(profile)
    if any(within(folder, path) for folder in private):
        return False
    if any(path == root for root, _ in roots) and all(path != p for p, _ in profile.read_only):
        return True  # Naming it has lifted whatever a grant could.
    folder, name = os.path.split(path)
    if ".env" in name or may_hold_secrets(path) or (".git" in folder and os.path.isfile(path)):
        return False  # It may read as a copy, until it is named.
    if operation == "write" and any(pattern.covers(path) for pattern in profile.patterns):
        return False
    closed = profile.credentials + (profile.read_only if operation == "write" else ())
    hidden = [folder for folder in (*defaults.PRIVATE_FOLDERS, *private) if within(path, folder)]
    if operation == "read" and within(path, profile.workspace):
        roots += (Rule(profile.workspace, WORKSPACE),)
    return (
        any(within(path, root) and all(within(root, f) for f in hidden) for root, _ in roots)
        and not any(within(path, os.path.realpath(rule.path)) for rule in closed)
        and (operation == "read" or set(path.split("/")).isdisjoint(defaults.PROTECTED_NAMES))
    )


def _rules(written: Iterable[str], origin: str, where: PathContext) -> tuple[Rule, ...]:
    rules = []
    for text in written:
        if not text:
            raise invalid(f"{origin}: a path is empty")
        path = absolute(text, where.workspace, where.home)
        problem = unexpanded(text)
        if problem and not os.path.lexists(path):
            raise invalid(f"{origin}: {problem}")
        rules.append(Rule(path if "/../" in f"{path}/" else os.path.normpath(path), origin))
    return tuple(rules)


def _restricting(
    written: Iterable[str], origin: str, where: PathContext, *, denies: bool
) -> tuple[tuple[Rule, ...], tuple[Pattern, ...]]:
    """A file's exact name is no pattern, unless it has a `*`: a command could make such a file."""
    plain, found = [], []
    for text in written:
        exists = os.path.lexists(absolute(text, where.workspace, where.home))
        if exists or not patterns.is_pattern(text):
            plain.append(text)
            if "*" not in text:
                continue
        problem = unexpanded(text.translate(_WITHOUT_MARKS))
        try:
            if problem:
                raise ValueError(problem.partition(": ")[2] or "it cannot be a pattern")
            for start, parts in map(patterns.split, patterns.spellings(text)):
                if parts:
                    folder = os.path.realpath(absolute(start, where.workspace, where.home))
                    found.append(Pattern(folder, parts, denies, origin))
                else:
                    plain.append(start)
        except ValueError as error:
            if not exists:
                raise invalid(f"{origin}: {text!r}: {error}") from None
    return _rules(plain, origin, where), tuple(found)


def _opening(
    written: Iterable[str], origin: str, writable: Iterable[Rule], where: PathContext
) -> tuple[Rule, ...]:
    """Paths that widen the sandbox. A link where commands write may be one that they left."""
    rules = _rules(written, origin, where)
    real = tuple(Rule(os.path.realpath(path), origin) for path, _ in rules)
    roots = [where.workspace, *(rule.path for rule in writable)]
    for (path, _), (target, _) in zip(rules, real, strict=True):
        if any(within(folder, root) for folder in _link_folders(path) for root in roots):
            raise invalid(
                f"{origin}: {path} goes through a link that a command could have made. "
                f"If {target} is what you mean, name that"
            )
    return real


def _link_folders(path: str) -> Iterator[str]:
    """The real folder of each link on the way to `path`."""
    at, todo, links = "/", path.split("/")[::-1], 0
    while todo and links < _MAX_LINKS:
        folder, at = at, os.path.normpath(os.path.join(at, todo.pop()))
        if os.path.islink(at):
            yield folder
            target, links = os.readlink(at), links + 1
            todo += target.split("/")[::-1]
            at = "/" if target.startswith("/") else folder


def names_a_set(grant: Mapping[str, Any]) -> bool:
    return any(entry.startswith("@") for entry in _grant_table(grant).network.allow)


def _hosts(
    written: Iterable[str], origin: str, where: PathContext, writable: Iterable[Rule] = ()
) -> tuple[tuple[HostRule, ...], tuple[str, ...]]:
    """With each set's hosts in its place, and why any of those may be missing."""
    hosts: list[HostRule] = []
    problems = []
    try:
        for text in written:
            if not text.startswith("@"):
                hosts.append(HostRule.parse(text, origin))
                continue
            from corral_daemon.local.proxy import sets  # Few profiles pay for loading it.

            found = sets.expand(text, where, [rule.path for rule in writable])
            hosts += (rule._replace(origin=f"{origin}: {rule.origin}") for rule in found.hosts)
            problems += [found.problem] if found.problem else []
    except ValueError as error:
        raise invalid(f"{origin}: {error}") from None
    return tuple(hosts), tuple(problems)


def _without(rules: tuple[Rule, ...], others: tuple[Rule, ...]) -> tuple[Rule, ...]:
    named = {rule.path for rule in others}
    return tuple(rule for rule in rules if rule.path not in named)


def _union(rules: tuple[Rule, ...], more: tuple[Rule, ...]) -> tuple[Rule, ...]:
    return rules + _without(more, rules)


def _also_reading(rules: tuple[Rule, ...], more: tuple[Rule, ...]) -> tuple[Rule, ...]:
    """A `/` that someone has named takes the default one's place, and so opens the home."""
    if any(rule.path == "/" for rule in more):
        rules = tuple(rule for rule in rules if rule.origin != EVERYTHING)
    return _union(rules, more)


def _widen(
    base: Profile, table: GrantTable | ProfileTable, origin: str, where: PathContext
) -> Profile:
    named = (absolute(text, where.workspace, where.home) for text in table.files.write)
    writable = [*base.write, *(Rule(os.path.realpath(path), origin) for path in named)]

    def paths(key: str, written: Iterable[str]) -> tuple[Rule, ...]:
        named_by = origin if origin == _GRANT else f"{origin}: {key}"
        return _opening(written, named_by, writable, where)

    write = paths("files.write", table.files.write)
    devices = paths("files.devices", table.files.devices)
    sockets = paths("network.unix_sockets", table.network.unix_sockets)
    hosts, problems = _hosts(table.network.allow, f"{origin}: network.allow", where, writable)
    return replace(
        base,
        write=_without(base.write, write) + write,
        read_only=_without(base.read_only, write),
        devices=_union(base.devices, devices),
        unix_sockets=_union(base.unix_sockets, sockets),
        git_commit=base.git_commit if table.git is None else table.git == "commit",
        hosts=base.hosts + tuple(h for h in hosts if not any(b.covers(h) for b in base.hosts)),
        set_problems=tuple(dict.fromkeys(base.set_problems + problems)),
        publish=tuple(dict.fromkeys(base.publish + table.network.publish)),
        passed_variables=tuple(dict.fromkeys(base.passed_variables + table.env.passed)),
    )


def _apply(base: Profile, table: ProfileTable, origin: str, where: PathContext) -> Profile:
    files, env = table.files, table.env
    if any(not name or "=" in name for name in env.set):
        raise invalid(f"{origin}: env.set: a name is empty, or holds `=`")
    base = replace(
        base,
        name=base.name if origin == INLINE else os.path.basename(origin).removesuffix(".toml"),
        dropped_variables=base.dropped_variables + env.drop,
        set_variables=base.set_variables + tuple(env.set.items()),
        limits=(*base.limits, *table.limits.entries(origin)),
        checkpoints=base.checkpoints if table.checkpoints is None else table.checkpoints,
    )
    if not base.confined:
        if files.read is not None or files.read_only or files.deny or table.network.deny:
            raise invalid(f"{origin}: {base.base} has no sandbox, so it cannot restrict anything")
        if table.limits.tmp is not None:
            raise invalid(f"{origin}: limits.tmp: {base.base} has no /tmp of its own to limit")
        if table.credentials:
            raise invalid(f"{origin}: credentials: {base.base} has no proxy to keep them in")
        return base

    profile = _with_credentials(_widen(base, table, origin, where), table, origin)
    read = profile.read
    if files.read is not None:
        named = _opening(files.read, f"{origin}: files.read", profile.write, where)
        read = _union(tuple(rule for rule in read if rule.origin != EVERYTHING), named)
    read = _also_reading(
        read, _opening(files.also_read, f"{origin}: files.also_read", profile.write, where)
    )
    denied_hosts, problems = _hosts(table.network.deny, f"{origin}: network.deny", where)
    if problems:  # It would deny less than it says.
        raise invalid(f"{origin}: network.deny: {problems[0]}")
    read_only, fixed = _restricting(
        files.read_only, f"{origin}: files.read_only", where, denies=False
    )
    deny, denied = _restricting(files.deny, f"{origin}: files.deny", where, denies=True)
    if os.path.isabs(origin):  # Or a command could write itself a wider one for the next session.
        read_only += (Rule(origin, "it is the profile's own file"),)
    return replace(
        profile,
        read=read,
        read_only=profile.read_only + read_only,
        deny=base.deny + deny,
        patterns=base.patterns + fixed + denied,
        denied_hosts=base.denied_hosts + denied_hosts,
    )


def _with_credentials(profile: Profile, table: ProfileTable, origin: str) -> Profile:
    origin = f"{origin}: credentials"
    try:
        added = tuple(Credential.parse(entry, origin) for entry in table.credentials)
    except ValueError as error:
        raise invalid(f"{origin}: {error}") from None
    credentials, hosts = profile.proxy_credentials + added, profile.hosts
    for credential in credentials:
        if credential.env in dict(profile.set_variables):
            raise invalid(f"{origin}: {credential.env} comes from the client, not from env.set")
        hosts += tuple(new for new in credential.hosts if not any(h.covers(new) for h in hosts))
    return replace(profile, proxy_credentials=credentials, hosts=hosts)


def _check(profile: Profile, write: tuple[Rule, ...], where: PathContext) -> None:
    named = (profile.write, profile.read, profile.read_only, profile.deny, profile.unix_sockets)
    if sum(map(len, (*named, profile.devices, profile.patterns))) > limits.PROFILE_PATHS:
        raise invalid(f"a profile may name at most {limits.PROFILE_PATHS} paths")
    for path, origin in (*profile.deny, *profile.read_only):
        if defaults.is_replaced(path):
            raise invalid(f"{origin}: {path} is the sandbox's own, and cannot be restricted")
    for path, origin in profile.devices:
        if not (within(path, "/dev") and defaults.is_replaced(path)) or path == "/dev":
            raise invalid(f"{origin}: {path} is not a device under /dev")
        if within(path, "/dev/pts") or (os.path.exists(path) and _is_disk(path)):
            raise invalid(f"{origin}: {path} would give away the host's disks or terminals")
    for path, origin in write:
        # Naming a protected path that is absent lets a command make it.
        is_inside = any(within(path, root) and path != root for root, _ in profile.write)
        is_protected = origin == _GRANT or not set(path.split("/")).isdisjoint(
            defaults.PROTECTED_NAMES
        )
        if not (os.path.exists(path) or (is_inside and is_protected)):
            raise invalid(f"{origin}: {path} does not exist; make it, or name the folder above it")
        if defaults.is_replaced(path) or within(path, "/sys"):
            raise invalid(f"{origin}: {path} belongs to the kernel, and cannot be made writable")
        if origin == WORKSPACE and any(within(os.path.realpath(h), path) for h in where.homes):
            raise invalid(
                f"the workspace {path} holds the home folder, which commands could then change. "
                "Work in a project's folder, or name this one with --write (files.write)"
            )


def _is_disk(path: str) -> bool:
    return stat.S_ISBLK(os.stat(path).st_mode)
