"""What all sessions have in common."""

from dataclasses import dataclass, field

import trio

from corral_daemon.audit.log import AuditLog
from corral_daemon.base.poller import Poller
from corral_daemon.handlers.extensions.loading import Extensions
from corral_daemon.local.process.spill import Scratch
from corral_daemon.local.process.watchdog import Watchdog
from corral_daemon.local.sandbox.host import Host
from corral_daemon.tools.stats import Stats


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
    stats: Stats = field(default_factory=Stats)
    extensions: Extensions = field(default_factory=Extensions)
    process_owners: dict[int, str] = field(default_factory=dict)
