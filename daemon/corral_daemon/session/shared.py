"""What all sessions have in common. This is where they are tied to the executors."""

from dataclasses import dataclass, field

import trio

from corral_daemon.audit.log import AuditLog
from corral_daemon.base import limits
from corral_daemon.base.peer import Peer
from corral_daemon.base.poller import Poller
from corral_daemon.base.spill import Scratch, Spills
from corral_daemon.executor.interface import Layers, ProfileSource, Runtime
from corral_daemon.executor.process import WaitCondition
from corral_daemon.handlers.extensions.loading import Extensions
from corral_daemon.local.executor import LocalRuntime
from corral_daemon.local.process.watchdog import Watchdog
from corral_daemon.local.profiles import sources
from corral_daemon.local.sandbox.host import Host
from corral_daemon.local.terminal.waiting import Condition
from corral_daemon.local.workspace.checkpoints.trackers import Trackers
from corral_daemon.local.workspace.protection.service import Guards
from corral_daemon.session.remotes import RemoteRuntime, Via
from corral_daemon.tools.lifecycle import Stats


@dataclass(frozen=True)
class Shared:
    nursery: trio.Nursery
    poller: Poller
    host: Host
    scratch: Scratch
    own_paths: tuple[str, ...]
    umask: int
    audit: AuditLog
    watchdog: Watchdog
    trackers: Trackers
    guards: Guards
    silence_seconds: float = limits.REMOTE_SILENCE_SECONDS
    stats: Stats = field(default_factory=Stats)
    extensions: Extensions = field(default_factory=Extensions)
    process_owners: dict[int, str] = field(default_factory=dict)

    def open_runtime(self, peer: Peer, spills: Spills | None = None) -> Runtime:
        """It starts no process until it is first used."""
        return LocalRuntime(
            self.host,
            self.poller,
            self.nursery,
            self.watchdog,
            self.trackers,
            self.guards,
            self.own_paths,
            peer,
            spills,
        )

    def open_remote(self, peer: Peer, spills: Spills, via: Via) -> RemoteRuntime:
        from corral_daemon.remote import executor  # Few sessions need it.

        services = executor.NearServices(
            peer,
            self.poller,
            self.nursery,
            spills.open,
            read_profile,
            check_pattern,
            self.silence_seconds,
        )
        return executor.RemoteRuntime(via, services)


def read_profile(source: ProfileSource) -> Layers:
    return sources.layers(source)


def check_pattern(condition: WaitCondition) -> None:
    """Whether there is an emulator for the screen is the far host's matter."""
    Condition(condition.pattern, condition.quiet_seconds)
