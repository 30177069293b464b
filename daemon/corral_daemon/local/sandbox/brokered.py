"""The tier for hosts with no user namespaces: Landlock, and a broker for what that cannot express.

Landlock cannot take a right away beneath a folder, so it could not keep `.git` read-only inside a
writable workspace. Two domains are therefore nested. The outer one is the broker's, and may write
wherever the profile does. The inner one is the commands', and may write only where nothing beneath
needs protecting. The broker writes elsewhere for them.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import replace

import trio

from corral_daemon.base.text import within, within_any
from corral_daemon.local.resources.shared_tmp import SharedTmp
from corral_daemon.local.sandbox import copies, landlock_rules, seccomp_filter, zones
from corral_daemon.local.sandbox.paths import ResolvedPaths, with_parents
from corral_daemon.policy import defaults
from corral_daemon.policy.profile import Profile
from corral_native import cell, landlock
from corral_native.cell import Broker, Do, Step, Zone

_EVERYTHING = landlock.READ | landlock.WRITE
# What is there is the host's too, so only the broker can tell what is the session's.
_MIXED = ("/proc", "/dev", *defaults.PRIVATE_FOLDERS)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def view_steps(
    profile: Profile, paths: ResolvedPaths, abi: int, broker: Broker, private: str
) -> list[Step]:
    """`private` is the cell's folder, which holds its TMPDIR."""
    own = [f"{private}/tmp"]
    paths = replace(paths, exceptions={*paths.exceptions, *own})
    closed = zones.closed(copies.with_closed(paths, copies.secret_originals(paths)))
    paths = copies.with_closed(paths, paths.copies)
    written = list(paths.write)

    roots = {root: None for root in (*paths.read, *written) if root not in _MIXED[:2]}
    mixed = [path for path in _MIXED if path not in roots or path in _MIXED[:2]]
    exceptions = {*paths.exceptions, *_shown(roots)}
    reading = list(
        landlock_rules.reading_around(paths.private, roots, [*closed, *mixed], exceptions)
    )
    split = [step.path for step in reading if step.do is Do.ALLOW_CHILDREN]
    sockets = landlock_rules.reading(paths.unix_sockets, closed, paths.exceptions)
    for_commands = [
        *reading,
        *_allow(_EVERYTHING, own),
        *_allow(landlock.USE_DEVICE | landlock.READ, (*defaults.DEVICES, *paths.devices)),
        *(step._replace(number=landlock.CONNECT) for step in sockets),
    ]
    for_broker = [
        *for_commands,
        *_allow(_EVERYTHING, (*written, *defaults.PRIVATE_FOLDERS)),
        *_allow(landlock_rules.IN_GIT, paths.git_folders if paths.guarded else ()),
        *_allow(landlock.READ_FOLDER, ["/"]),
        *_allow(landlock.READ | landlock.WRITE_FILE, ["/proc"]),
        *_allow(landlock.USE_DEVICE, ["/dev/ptmx", "/dev/pts"]),
    ]
    fixed = {
        "/proc": Zone.READABLE,
        "/dev": Zone.CLOSED,
        **dict.fromkeys(defaults.DEVICES, Zone.DEVICE),
        **dict.fromkeys(defaults.PRIVATE_FOLDERS, Zone.SHARED),
        **dict.fromkeys(own, Zone.OWN),
        **({"/sys": Zone.READABLE} if "/" in written else {}),
    }
    ports = [rule.port for rule in profile.hosts if rule.host in _LOOPBACK and rule.port]
    # Landlock has no rule for a program that is made in these, so it runs as a stand-in.
    unruled = ["/tmp", *(root for root in written if root in split)]
    return [
        Step(Do.DROP),
        *landlock_rules.ruleset(for_broker, abi),
        Step(Do.ENFORCE),
        *landlock_rules.ruleset(for_commands, abi),
        *(Step(Do.STAND_INS, 0, folder) for folder in unruled),
        *copies.copy_steps(paths),
        *zones.zone_steps(paths, fixed, [*split, *paths.outline, "/dev", "/dev/pts"], ports),
        Step(Do.BROKER, broker, private),
        Step(Do.ENFORCE),
        *(Step(Do.FILTER, program) for program in seccomp_filter.loaded_by_view(broker)),
    ]


def _shown(roots: Iterable[str]) -> list[str]:
    """What a profile names in the host's /tmp is readable, though /tmp is not."""
    return [root for root in roots if within_any(root, defaults.PRIVATE_FOLDERS)]


def _allow(allowed: int, places: Iterable[str]) -> list[Step]:
    return [Step(Do.ALLOW, allowed, path) for path in places]


def folders_to_watch(paths: ResolvedPaths) -> list[str]:
    """Folders whose entries have rules one by one, and so go stale as entries come.

    The walk has watched those that lie above a denied path, unless they are writable.
    """
    private = [path for path in paths.private if not within_any(path, defaults.PRIVATE_FOLDERS)]
    denied = [p for p in (*zones.closed(paths), *paths.copies) if within_any(p, paths.write)]
    return sorted(with_parents(map(os.path.dirname, private))) + [
        folder
        for folder in with_parents(denied).difference(denied)
        if any(within(folder, root) for root in paths.write)
    ]


_KINDS = (
    "tmp-file",
    "shm-file",
    "socket",
    "terminal",
    "listener",
    "shm",
    "sem",
    "msg",
    "allocation",
)


class PrivateFolder:
    """A cell's TMPDIR, and its claims on what it has made on the host. Its reaper removes both.

    native/src/cell/broker/registry.c describes the claims.
    """

    def __init__(self, scratch: str) -> None:
        os.makedirs(scratch, 0o700, exist_ok=True)
        self.path = tempfile.mkdtemp(prefix="", dir=scratch)
        self.tmp = f"{self.path}/tmp"
        self.kept = SharedTmp(self.path)
        try:
            os.mkdir(self.tmp, 0o700)
            for kind in ("", *_KINDS):  # A broker would make them under its caller's umask.
                os.mkdir(f"{self.path}/claims/{kind}", 0o700)
        except OSError:
            shutil.rmtree(self.path, ignore_errors=True)
            raise

    async def remove(self) -> None:
        """Does the reaper's work, if that was killed or never began."""
        if os.path.exists(self.path):
            with contextlib.suppress(OSError):
                await trio.to_thread.run_sync(os.waitpid, cell.start_remover(self.path), 0)

    def open_terminal(self) -> tuple[int, int]:
        """A master and its slave, which the broker lets the session open by name."""
        master, slave = os.openpty()
        self._claim("terminal", os.path.basename(os.ttyname(slave)), os.fstat(slave).st_ctime_ns)
        return master, slave

    def claim_listener(self, fd: int) -> None:
        """Let the session connect to a socket of the daemon's."""
        self._claim("listener", str(os.fstat(fd).st_ino), "-")

    def _claim(self, kind: str, name: str, identity: object) -> None:
        path = f"{self.path}/claims/{kind}/{name}"
        # A claim that cannot be written only leaves the thing closed to the session.
        with contextlib.suppress(OSError):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            os.symlink(str(identity), path)
