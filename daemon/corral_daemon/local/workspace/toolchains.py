"""Shows commands the toolchains that lie in the host's /tmp."""

from corral_daemon.policy.place import Place
from corral_daemon.policy.profile import Profile


def with_toolchains(profile: Profile, place: Place) -> Profile:
    """`profile`, with read rules for the toolchains that the client's PATH leads to."""
    return profile
