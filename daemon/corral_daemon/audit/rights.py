"""A resolved profile as the `rights` record gives it, under the keys of a profile's file."""

from collections.abc import Iterable
from typing import Any

from corral_daemon.policy.home import private_folders
from corral_daemon.policy.profile import Profile, Rule


def rights_of(profile: Profile) -> dict[str, Any]:
    """What every profile protects is left out: the `daemon` record's version decides that."""
    return {
        "profile": profile.name,
        "base": profile.base,
        "workspace": profile.workspace,
        "sandboxed": profile.confined,
        "git": "commit" if profile.git_commit else "read",
        "checkpoints": profile.checkpoints,
        "files": {
            "read": _paths(profile.read),
            "private": private_folders(profile),
            "write": _paths(profile.write),
            "devices": _paths(profile.devices),
            "read_only": _paths(profile.read_only) + _patterns(profile, denies=False),
            "deny": _paths(profile.deny) + _patterns(profile, denies=True),
        },
        "network": {
            "allow": list(map(str, profile.hosts)),
            "deny": list(map(str, profile.denied_hosts)),
            "unix_sockets": _paths(profile.unix_sockets),
            "publish": profile.publish,
        },
        "env": {
            "pass": profile.passed_variables,
            "drop": profile.dropped_variables,
            "set": list(dict(profile.set_variables)),
        },
        "credentials": [
            {
                "env": each.env,
                "hosts": list(map(str, each.hosts)),
                "methods": each.methods,
                "paths": each.paths,
            }
            for each in profile.proxy_credentials
        ],
        "limits": _limits(profile),
    }


def _paths(rules: Iterable[Rule]) -> list[str]:
    return [rule.path for rule in rules]


def _patterns(profile: Profile, *, denies: bool) -> list[str]:
    return [str(pattern) for pattern in profile.patterns if pattern.denies == denies]


def _limits(profile: Profile) -> dict[str, int]:
    found: dict[str, int] = {}
    for name, value, _, is_cap in profile.limits:
        found[name] = min(value, found.get(name, value)) if is_cap else value
    return found
