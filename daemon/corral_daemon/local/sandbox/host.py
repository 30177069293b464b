"""What this host can enforce, and how the two tiers differ.

The probe chooses the tier. All other code asks for what a tier has, and never for its name.
"""

from dataclasses import dataclass

from corral_daemon.base.errors import Refusal
from corral_daemon.local.profiles.limits import in_force
from corral_daemon.local.resources.cgroups import Cgroups
from corral_daemon.local.workspace.toolchains import shows_toolchains
from corral_daemon.policy.limits import Limits
from corral_daemon.policy.profile import Profile
from corral_native.cell import Broker


@dataclass(frozen=True)
class Tier:
    name: str
    # Whether it has a /tmp and terminals of its own, and masks over denied paths.
    has_mounts: bool
    has_network: bool  # With its own loopback and port numbers.
    broker: Broker  # What every confined view needs one for.
    also_enforces: tuple[str, ...] = ()


NAMESPACES = Tier("namespaces", True, True, Broker.NONE, ("private_tmp", "private_ports"))
BROKERED = Tier("brokered", False, False, Broker.ENFORCES | Broker.CONNECTS)


@dataclass(frozen=True)
class Host:
    tier: Tier | None
    abi: int
    scratch: str  # A folder of the daemon's under the host's /tmp.
    problem: str | None = None  # Why it is not `namespaces`, with the remedy.
    notifies: bool = True  # Whether seccomp can send calls to a broker.
    cgroups: Cgroups | None = None

    @property
    def tier_name(self) -> str | None:
        return self.tier.name if self.tier else None

    @property
    def shares_tmp(self) -> bool:
        return self.tier is not None and not self.tier.has_mounts

    def require(self, profile: Profile) -> None:
        if self.tier is None:
            raise _unsupported(f"confine commands: {self.problem}")
        if not self.notifies and (profile.trace or (profile.unix_sockets and self.abi < 9)):
            what = "trace a command" if profile.trace else "open one Unix socket and no other"
            raise _unsupported(
                f"{what}: seccomp notification is taken, as under WSL2 or another sandbox"
            )

    def broker_for(self, profile: Profile) -> Broker:
        """Notification stays off the calls that namespaces and Landlock already judge."""
        if not profile.confined:
            return Broker.NONE
        broker = self.tier.broker if self.tier else Broker.NONE
        if profile.trace:
            broker |= Broker.TRACES
        # Landlock cannot tell the session's sockets in /tmp from one in a toolchain mounted there.
        if self.notifies and (self.abi < 9 or shows_toolchains(profile)):
            broker |= Broker.CONNECTS
        # Where no host can be reached, the session's name server alone says what was wanted.
        routes = self.notifies and (profile.hosts or profile.asks_about_hosts)
        if routes and not broker & (Broker.CONNECTS | Broker.TRACES):
            broker |= Broker.ROUTES
        return broker

    def limits(self, profile: Profile) -> Limits:
        return in_force(profile.limits, tmp_on_disk=self.shares_tmp)

    def describe(self, profile: Profile) -> dict[str, object]:
        """The `sandbox` field of a result."""
        if not profile.confined:
            return {"profile": profile.name, "tier": "none", "landlock_abi": None, "enforced": []}
        private = self.tier.also_enforces if self.tier else ()
        return {
            "profile": profile.name,
            "tier": self.tier_name,
            "landlock_abi": self.abi,
            "enforced": ["files", "network", "unix_sockets", "processes", "syscalls", *private],
        }


def _unsupported(what: str) -> Refusal:
    return Refusal("unsupported_host", f"this host cannot {what}")
