"""What a session has been granted, and so the profile that its commands really get."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.executor.interface import Environment
from corral_daemon.policy.approval import SessionPolicy
from corral_daemon.policy.profile import Grant, Profile
from corral_daemon.policy.requirements import Forbidden


class Grants:
    def __init__(self) -> None:
        self._remembered: dict[tuple[str, str, str], list[Grant]] = {}
        # Each with the number of remembered grants that are in it.
        self._profiles: WeakKeyDictionary[Environment, tuple[Profile, int]] = WeakKeyDictionary()

    async def profile(
        self, policy: SessionPolicy, environment: Environment, grant: Grant | None = None
    ) -> Profile:
        """The environment's, with all that is saved or remembered, and with `grant`."""
        known = self._profiles.get(environment)
        profile, count = known or (await _with_rules(policy, environment), 0)
        remembered: Sequence[Grant] = ()
        if self._remembered and not policy.restricted:
            remembered = self._remembered.get(_key(environment), ())
        if not known or count < len(remembered):
            profile = await _with_grants(profile, remembered[count:], policy, environment)
            self._profiles[environment] = profile, len(remembered)
        if grant:
            return await environment.executor.widen(profile, grant, policy.requirements)
        return profile

    async def pin(self, policy: SessionPolicy, environment: Environment, wanted: Any) -> Grant:
        """The grant as a person is shown it. Refused if the session could not be given it."""
        if policy.restricted:
            raise Forbidden("a restricted session takes no grants")
        grant = await environment.executor.pin_grant(wanted)
        await self.profile(policy, environment, grant)
        return grant

    def remember(self, environment: Environment, grant: Grant) -> None:
        key = _key(environment)
        grants = self._remembered.get(key, [])
        if grant in grants:
            return
        if len(grants) >= limits.PROFILE_PATHS:
            raise Refusal("limit", f"an environment remembers {limits.PROFILE_PATHS} grants")
        if sum(map(len, self._remembered.values())) >= limits.GRANTS:
            raise Refusal("limit", f"a session remembers {limits.GRANTS} grants")
        self._remembered[key] = [*grants, grant]


def _key(environment: Environment) -> tuple[str, str, str]:
    """A session that is switched to `read-only` must not keep what it was granted before."""
    return environment.name, environment.host + environment.cwd, environment.profile.name


async def _with_rules(policy: SessionPolicy, environment: Environment) -> Profile:
    """With the hosts and grants of the user's rules files."""
    profile, rules = environment.profile, policy.rules
    if not profile.confined:
        return profile
    if rules.denied_hosts:
        profile = replace(profile, denied_hosts=(*profile.denied_hosts, *rules.denied_hosts))
    if policy.restricted:
        return profile
    hosts = [{"network": {"allow": [host]}} for host in rules.allowed_hosts]
    saved = rules.grants(environment.host + environment.cwd, profile.name)
    return await _with_grants(profile, [*hosts, *saved], policy, environment)


async def _with_grants(
    profile: Profile, grants: Iterable[Grant], policy: SessionPolicy, environment: Environment
) -> Profile:
    for grant in grants:
        # If its path has gone, or it is no longer allowed, it grants nothing.
        with contextlib.suppress(Refusal):
            profile = await environment.executor.widen(profile, grant, policy.requirements)
    return profile
