"""A resolved profile and the seccomp filter, as data for a reviewer."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from corral_daemon.local.sandbox import syscalls
from corral_daemon.local.sandbox.conditions import Above, Condition, Equals
from corral_daemon.local.sandbox.host import Host
from corral_daemon.local.sandbox.notified import notified
from corral_daemon.local.sandbox.paths import private_folder
from corral_daemon.local.sandbox.refusals import refusals
from corral_daemon.local.sandbox.survey import Survey
from corral_daemon.local.sandbox.verdict import judge
from corral_daemon.policy.profile import Profile, ProfileTable
from corral_daemon.policy.resource_limits import deciding, spelled

Entry = dict[str, Any]


def _entry(key: str, value: object, origin: str, state: str = "active") -> Entry:
    return {"key": key, "value": value, "origin": origin, "state": state}


def rules(profile: Profile, found: Survey, tables: Mapping[str, ProfileTable]) -> list[Entry]:
    """`tables` are the profile's layers, lowest first, for the origins that it does not keep."""
    entries = [*_paths(profile, found)] if profile.confined else []
    for key, hosts in (("network.allow", profile.hosts), ("network.deny", profile.denied_hosts)):
        entries += (_entry(key, str(host), host.origin) for host in hosts)

    def add(key: str, values: Iterable[Any], has: Callable[[ProfileTable], Iterable[Any]]) -> None:
        for value in values:
            named = [f"{origin}: {key}" for origin, table in tables.items() if value in has(table)]
            shown = "=".join(value) if isinstance(value, tuple) else value
            entries.append(_entry(key, shown, named[-1] if named else "grant"))

    add("network.publish", profile.publish, lambda table: table.network.publish)
    add("git", ["commit"] if profile.git_commit else [], lambda table: [table.git])
    add("env.pass", profile.passed_variables, lambda table: table.env.passed)
    add("env.drop", profile.dropped_variables, lambda table: table.env.drop)
    add("env.set", dict(profile.set_variables).items(), lambda table: table.env.set.items())
    return entries


def limits(profile: Profile, host: Host) -> list[Entry]:
    found = deciding(profile.limits, brokered=host.tier == "brokered").values()
    return [
        _entry(f"limits.{name}", spelled(name, value), origin)
        for name, value, origin, _ in found
        if profile.confined or name != "tmp"
    ]


def _paths(profile: Profile, found: Survey) -> Iterator[Entry]:
    for key, asked, present in (
        ("files.read", profile.read, found.read),
        ("files.write", profile.write, found.write),
        ("files.devices", profile.devices, found.devices),
        ("network.unix_sockets", profile.unix_sockets, found.unix_sockets),
        ("files.read_only", profile.read_only, found.read_only),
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
            yield _entry(key, real, origin, _state_of_denied(found, real))


def _state_of_denied(found: Survey, path: str) -> str:
    if not os.path.exists(path):
        return "absent"
    is_open = judge(found, "read", path).allowed and not private_folder(found, path)
    return "lifted" if is_open else "active"


def system_calls(host: Host, profile: Profile) -> Entry:
    broker = host.broker_for(profile)
    return {
        "allowed": {group: list(names) for group, names in syscalls.ALLOWED.items()},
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
