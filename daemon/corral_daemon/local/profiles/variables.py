"""What becomes of each variable under a profile, and why.

A second copy of the rules could drift from what commands get. So this builds a command's real
variables, and finds the cause of a difference by building them again with one rule changed.
"""

import os
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from corral_daemon.executor.process import ExecPlan
from corral_daemon.local.process.unattended import is_switched_off
from corral_daemon.local.process.variables import Variables
from corral_daemon.policy.credentials import Credential
from corral_daemon.policy.profile import Profile

State = Literal["inherited", "passed", "withheld", "dropped", "stand-in", "set"]

_HARMLESS = "1"


class Fate(NamedTuple):
    state: State
    origin: str
    rule: str | None = None

    @property
    def is_seen(self) -> bool:
        """Whether commands get the user's own value."""
        return self.state in ("inherited", "passed")


def fate_of(name: str, given: Mapping[str, str], profile: Profile) -> Fate:
    """One that is not in `given` is judged by its name."""
    value = given.get(name, _HARMLESS)
    context = {"HOME": given["HOME"]} if "HOME" in given else {}  # Caches are named after it.

    def under(profile: Profile, value: str = value) -> str | None:
        return _built({**context, name: value}, profile).get(name)

    for credential in profile.proxy_credentials:
        if credential.env == name:
            sent = [credential_scope(c) for c in profile.proxy_credentials if c.env == name]
            why = f"commands get a stand-in, and the proxy sends the value {'; '.join(sent)}"
            return Fate("stand-in", why, "credentials")
    if name in dict(profile.set_variables):
        return Fate("set", "the profile sets another value", "env.set")
    seen = under(profile)
    if seen == value:
        passing = [each for each in profile.passed_variables if fnmatchcase(name, each)]
        if passing and under(replace(profile, passed_variables=())) != value:
            return Fate("passed", "it would be withheld, but env.pass names it", passing[0])
        return Fate("inherited", "no rule withholds it")
    passed = replace(profile, passed_variables=(name,))
    if under(passed) == value:
        if is_switched_off(name):
            return Fate("set", "it could wait for a person, so Corral sets or removes it")
        if seen is not None:
            return Fate("withheld", "its URL has a password, and commands get it without that")
        by_name = under(profile, _HARMLESS) is None
        return Fate("withheld", f"its {'name' if by_name else 'value'} looks like a secret")
    if under(replace(passed, dropped_variables=())) == value:
        for pattern in profile.dropped_variables:
            if under(replace(passed, dropped_variables=(pattern,))) is None:
                return Fate("dropped", "env.drop names it", pattern)
    return Fate("set", "Corral sets it for commands")


def fates(given: Mapping[str, str], profile: Profile) -> dict[str, Fate]:
    """Of all that are not simply inherited."""
    built = _built(given, replace(profile, passed_variables=()))
    ruled = {each.env for each in profile.proxy_credentials}
    names = [name for name in given if built.get(name) != given[name] or name in ruled]
    return {name: fate_of(name, given, profile) for name in sorted(names)}


def _built(given: Mapping[str, str], profile: Profile) -> dict[str, str]:
    packed = Variables(given).packed(ExecPlan("", (), profile.workspace), profile)
    entries = (entry.partition("=") for entry in os.fsdecode(packed).split("\0") if entry)
    return {name: value for name, _, value in entries}


def credential_scope(credential: Credential) -> str:
    methods = f", for {' '.join(credential.methods)}" if credential.methods else ""
    paths = f", under {' '.join(credential.paths)}" if credential.paths else ""
    return f"to {' '.join(map(str, credential.hosts)) or 'no host'}{methods}{paths}"
