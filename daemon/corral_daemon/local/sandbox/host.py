"""What this host can enforce."""

from dataclasses import dataclass
from typing import Literal

from corral_daemon.base.errors import Refusal
from corral_daemon.local.resources.cgroups import Cgroups
from corral_daemon.local.workspace.toolchains import shows_toolchains
from corral_daemon.policy.profile import Profile
from corral_daemon.policy.resource_limits import Limits, in_force
from corral_native.cell import Broker

Tier = Literal["namespaces", "brokered"]


@dataclass(frozen=True)
class Host:
    tier: Tier | None
    abi: int
    scratch: str  # A folder of the daemon's under the host's /tmp.
    problem: str | None = None  # Why it is not `namespaces`, with the remedy.
    notifies: bool = True  # Whether seccomp can send calls to a broker.
    cgroups: Cgroups | None = None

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
        broker = Broker.TRACES if profile.trace else Broker.NONE
        if self.tier == "brokered":
            return broker | Broker.ENFORCES | Broker.CONNECTS
        # Landlock cannot tell the session's sockets in /tmp from one in a toolchain mounted there.
        if self.notifies and (self.abi < 9 or shows_toolchains(profile)):
            return broker | Broker.CONNECTS
        return broker

    def limits(self, profile: Profile) -> Limits:
        return in_force(profile.limits, brokered=self.tier == "brokered")

    def describe(self, profile: Profile) -> dict[str, object]:
        """The `sandbox` field of a result."""
        if not profile.confined:
            return {"profile": profile.name, "tier": "none", "landlock_abi": None, "enforced": []}
        private = ["private_tmp", "private_ports"] if self.tier == "namespaces" else []
        return {
            "profile": profile.name,
            "tier": self.tier,
            "landlock_abi": self.abi,
            "enforced": ["files", "network", "unix_sockets", "processes", "syscalls", *private],
        }


def _unsupported(what: str) -> Refusal:
    return Refusal("unsupported_host", f"this host cannot {what}")
