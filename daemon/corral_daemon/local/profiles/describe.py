"""A resolved profile and its seccomp filter, as data for a reviewer."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from corral_daemon.base.errors import Refusal
from corral_daemon.executor.interface import ProfileSource
from corral_daemon.local.profiles.limits import deciding
from corral_daemon.local.profiles.sources import layers
from corral_daemon.local.profiles.variables import credential_scope, fates
from corral_daemon.local.sandbox import seccomp_rules
from corral_daemon.local.sandbox.host import Host
from corral_daemon.local.sandbox.paths import ResolvedPaths, private_folder
from corral_daemon.local.sandbox.resolution import paths_now
from corral_daemon.local.sandbox.seccomp_rules import Above, Condition, Equals, notified, refusals
from corral_daemon.local.sandbox.verdict import judge
from corral_daemon.policy import defaults
from corral_daemon.policy.limits import spelled
from corral_daemon.policy.paths import PathContext
from corral_daemon.policy.profile import Profile, ProfileTable
from corral_daemon.policy.protected import RUN_OUTSIDE

Entry = dict[str, Any]


def describe_profile(
    host: Host, profile: Profile, source: ProfileSource, where: PathContext
) -> dict[str, Any]:
    try:
        _, tables = layers(source)
    except Refusal:
        tables = {}  # A file has changed since the session read it.
    return {
        **host.describe(profile),
        "base": profile.base,
        "workspace": profile.workspace,
        "cache": profile.cache,
        "rules": _rules(profile, paths_now(profile), tables),
        "variables": [
            {"name": name, "state": fate.state, "origin": fate.origin}
            for name, fate in fates(where.variables, profile).items()
        ],
        "limits": _limits(profile, host),
        "cgroup": host.cgroups.describe() if host.cgroups else None,
        "syscalls": _system_calls(host, profile) if profile.confined else None,
    }


def _entry(key: str, value: object, origin: str, state: str = "active") -> Entry:
    return {"key": key, "value": value, "origin": origin, "state": state}


def _rules(
    profile: Profile, paths: ResolvedPaths, tables: Mapping[str, ProfileTable]
) -> list[Entry]:
    """`tables` are the profile's layers, lowest first, for the origins that it does not keep."""
    entries = [*_paths(profile, paths)] if profile.confined else []
    for key, hosts in (("network.allow", profile.hosts), ("network.deny", profile.denied_hosts)):
        entries += (_entry(key, str(host), host.origin) for host in hosts)
    for each in profile.proxy_credentials:
        value = f"{each.env} {credential_scope(each)}"
        entries.append(_entry("proxy_credentials", value, each.origin))

    def add(key: str, values: Iterable[Any], has: Callable[[ProfileTable], Iterable[Any]]) -> None:
        for value in values:
            named = [f"{origin}: {key}" for origin, table in tables.items() if value in has(table)]
            shown = "=".join(value) if isinstance(value, tuple) else value
            otherwise = "Corral's own" if key == "env.set" else "grant"  # No grant sets one.
            entries.append(_entry(key, shown, named[-1] if named else otherwise))

    add("network.publish", profile.publish, lambda table: table.network.publish)
    add("git", ["commit"] if profile.git_commit else [], lambda table: [table.git])
    add("checkpoints", [] if profile.checkpoints else [False], lambda table: [table.checkpoints])
    add("env.pass", profile.passed_variables, lambda table: table.env.passed)
    add("env.drop", profile.dropped_variables, lambda table: table.env.drop)
    add("env.set", dict(profile.set_variables).items(), lambda table: table.env.set.items())
    return entries


def _limits(profile: Profile, host: Host) -> list[Entry]:
    found = deciding(profile.limits, tmp_on_disk=host.shares_tmp).values()
    return [
        _entry(f"limits.{name}", spelled(name, value), origin)
        for name, value, origin, _ in found
        if profile.confined or name != "tmp"
    ]


def _paths(profile: Profile, paths: ResolvedPaths) -> Iterator[Entry]:
    fixed = {path: origin for path, origin in paths.read_only.items() if path not in paths.copies}
    for key, asked, present in (
        ("files.read", profile.read, paths.read),
        ("files.write", profile.write, paths.write),
        ("files.devices", profile.devices, paths.devices),
        ("network.unix_sockets", profile.unix_sockets, paths.unix_sockets),
        ("files.read_only", profile.read_only, fixed),
    ):
        yield from (_entry(key, path, origin) for path, origin in present.items())
        yield from (_entry(key, *rule, "absent") for rule in asked if not os.path.exists(rule.path))
    for key, denied in (
        ("files.deny", profile.deny),
        ("credentials", profile.credentials),
        ("corral", profile.own),
    ):
        for path, origin in denied:
            real = os.path.realpath(path)
            yield _entry(key, real, origin, _state_of_denied(paths, real))
    yield from (_entry("private", folder, defaults.PRIVATE_HOME) for folder in paths.private)
    yield from (_entry("copy", path, paths.read_only[path]) for path in paths.copies)
    for root in paths.found.roots:
        for name in defaults.PROTECTED_NAMES:
            yield _entry("protected", f"{root}/**/{name}", RUN_OUTSIDE)
    for path in sorted({*paths.absent, *paths.found.programs}):
        if not os.path.lexists(path):
            yield _entry("protected", path, RUN_OUTSIDE, "absent")
    for pattern in profile.patterns:
        key = "files.deny" if pattern.denies else "files.read_only"
        matches = (path for path, _ in (*paths.found.denied, *paths.found.read_only))
        state = "active" if any(map(pattern.covers, matches)) else "absent"
        yield _entry(key, str(pattern), pattern.origin, state)
    yield from (_entry("files.deny", path, origin) for path, origin in paths.found.denied)


def _state_of_denied(paths: ResolvedPaths, path: str) -> str:
    if not os.path.exists(path):
        return "absent"
    is_open = judge(paths, "read", path).allowed and not private_folder(paths, path)
    return "lifted" if is_open and path not in paths.copies else "active"


def _system_calls(host: Host, profile: Profile) -> Entry:
    broker = host.broker_for(profile)
    return {
        "allowed": {group: list(names) for group, names in seccomp_rules.ALLOWED.items()},
        "refused": [
            {
                "call": refused.call,
                "when": " and ".join(map(_condition, refused.when)),
                "error": errno.errorcode.get(refused.error, "ignored"),
                "why": refused.why,
            }
            for refused in refusals(host.abi, broker)
        ],
        "brokered": sorted({call for call, _ in notified(host.abi, broker)}),
        "otherwise": "ENOSYS",
    }


def _condition(test: Condition) -> str:
    if not isinstance(test, Equals):
        return f"arg{test.argument} {'>' if isinstance(test, Above) else '!='} {test.value:#x}"
    mask = "" if test == Equals(test.argument, test.value) else f" & {test.mask:#x}"
    return f"arg{test.argument}{mask} == {test.value:#x}"
