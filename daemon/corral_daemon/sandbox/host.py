"""What this host can enforce."""

from dataclasses import dataclass

from corral_daemon.base.errors import Refusal
from corral_daemon.sandbox.profile import Profile


@dataclass(frozen=True)
class Host:
    tier: str | None
    abi: int
    problem: str | None = None  # Why there is no tier, with the remedy.

    def require(self) -> None:
        if self.tier is None:
            raise Refusal("unsupported_host", f"this host cannot confine commands: {self.problem}")

    def describe(self, profile: Profile) -> dict[str, object]:
        """The `sandbox` field of a result."""
        if not profile.confined:
            return {"profile": profile.name, "tier": "none", "landlock_abi": None, "enforced": []}
        return {
            "profile": profile.name,
            "tier": self.tier,
            "landlock_abi": self.abi,
            "enforced": ["files", "network", "unix_sockets", "processes", "syscalls"],
        }
