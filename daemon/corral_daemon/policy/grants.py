"""What a session has been granted, and so the profile that its commands really get."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.local.process.environment import Environment
from corral_daemon.policy.profile import Profile
from corral_daemon.policy.resolve import pin_grant, with_grant
from corral_daemon.policy.terms import Terms

Grant = dict[str, Any]


class Grants:
    def __init__(self) -> None:
        self._remembered: dict[tuple[str, str, str], list[Grant]] = {}
        # Each with the number of remembered grants that are in it.
        self._profiles: WeakKeyDictionary[Environment, tuple[Profile, int]] = WeakKeyDictionary()

    def profile(self, terms: Terms, environment: Environment) -> Profile:
        known = self._profiles.get(environment)
        profile, count = known or (_with_rules(terms, environment), 0)
        grants = () if terms.restricted else self._remembered.get(_key(environment), ())
        if not known or count < len(grants):
            profile = _with_grants(profile, grants[count:], terms, environment)
            self._profiles[environment] = profile, len(grants)
        return profile

    def check(self, terms: Terms, environment: Environment, wanted: Any) -> Grant:
        """The grant with its paths resolved, as a person is shown it and as it is applied."""
        if terms.restricted:
            raise Refusal("forbidden", "a restricted session takes no grants")
        grant = pin_grant(wanted, environment.place)
        self.widened(terms, environment, grant)
        return grant

    def widened(self, terms: Terms, environment: Environment, grant: Grant) -> Profile:
        return widen(self.profile(terms, environment), grant, terms, environment)

    def remember(self, environment: Environment, grant: Grant) -> None:
        grants = self._remembered.get(key := _key(environment), [])
        if grant not in grants:
            if len(grants) >= limits.PROFILE_PATHS:
                raise Refusal("limit", f"an environment remembers {limits.PROFILE_PATHS} grants")
            if sum(map(len, self._remembered.values())) >= limits.GRANTS:
                raise Refusal("limit", f"a session remembers {limits.GRANTS} grants")
            self._remembered[key] = [*grants, grant]


def _key(environment: Environment) -> tuple[str, str, str]:
    """A session that is switched to `read-only` must not keep what it was granted before."""
    return environment.name, environment.cwd, environment.profile.name


def _with_rules(terms: Terms, environment: Environment) -> Profile:
    profile = environment.profile
    if not profile.confined:
        return profile
    if denied := terms.rules.denied_hosts:
        profile = replace(profile, denied_hosts=(*profile.denied_hosts, *denied))
    if terms.restricted:
        return profile
    hosts = [{"network": {"allow": [host]}} for host in terms.rules.allowed_hosts]
    saved = terms.rules.grants(environment.cwd, profile.name)
    return _with_grants(profile, [*hosts, *saved], terms, environment)


def _with_grants(
    profile: Profile, grants: Iterable[Grant], terms: Terms, environment: Environment
) -> Profile:
    for grant in grants:
        # If its path has gone, or it is no longer allowed, it grants nothing.
        with contextlib.suppress(Refusal):
            profile = widen(profile, grant, terms, environment)
    return profile


def widen(profile: Profile, grant: Grant, terms: Terms, environment: Environment) -> Profile:
    wider = with_grant(profile, grant, environment.place)
    return terms.requirements.cap_profile(wider, environment.place)
