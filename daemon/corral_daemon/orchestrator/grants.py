"""What a session has been granted, and so the profile that its commands really get."""

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.orchestrator.terms import Terms
from corral_daemon.process.environment import Environment
from corral_daemon.sandbox.hosts import HostRule
from corral_daemon.sandbox.profile import Profile
from corral_daemon.sandbox.resolve import pin_grant, with_grant

Grant = dict[str, Any]


class Grants:
    def __init__(self) -> None:
        self._remembered: dict[tuple[str, str], list[Grant]] = {}
        self._profiles: WeakKeyDictionary[Environment, Profile] = WeakKeyDictionary()

    def profile(self, terms: Terms, environment: Environment) -> Profile:
        if (profile := self._profiles.get(environment)) is None:
            self._profiles[environment] = profile = self._build(terms, environment)
        return profile

    def check(self, terms: Terms, environment: Environment, wanted: Any) -> Grant:
        """The grant with its paths resolved, as a person is shown it and as it is applied."""
        if terms.restricted:
            raise Refusal("forbidden", "a restricted session takes no grants")
        grant = pin_grant(wanted, environment.place)
        self.widened(terms, environment, grant)
        return grant

    def widened(self, terms: Terms, environment: Environment, grant: Grant) -> Profile:
        return _widen(self.profile(terms, environment), grant, terms, environment)

    def remember(self, environment: Environment, grant: Grant) -> None:
        grants = self._remembered.setdefault((environment.name, environment.cwd), [])
        if grant not in grants:
            if len(grants) >= limits.PROFILE_PATHS:
                raise Refusal("limit", f"a session remembers {limits.PROFILE_PATHS} grants")
            grants.append(grant)
            self._profiles.clear()

    def _build(self, terms: Terms, environment: Environment) -> Profile:
        profile = environment.profile
        if not profile.confined:
            return profile
        if denied := terms.rules.denied_hosts:
            rules = (HostRule.parse(host, "a network_rule") for host in denied)
            profile = replace(profile, denied_hosts=(*profile.denied_hosts, *rules))
        if terms.restricted:
            return profile
        for grant in (
            *({"network": {"allow": [host]}} for host in terms.rules.allowed_hosts),
            *terms.rules.grants(environment.cwd, profile.name),
            *self._remembered.get((environment.name, environment.cwd), ()),
        ):
            try:
                profile = _widen(profile, grant, terms, environment)
            except Refusal:
                continue  # Its path has gone, or it is no longer allowed: it grants nothing.
        return profile


def _widen(profile: Profile, grant: Grant, terms: Terms, environment: Environment) -> Profile:
    wider = with_grant(profile, grant, environment.place)
    return terms.requirements.cap_profile(wider, environment.place)
