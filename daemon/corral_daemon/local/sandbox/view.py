"""A view, which is one profile's confinement within a cell, and its keepers.

A keeper is a process of the view's that runs one command at a time, and adopts all that the command
leaves behind. It lives beside hostile code, so nothing here depends on its good behaviour.
"""

import contextlib
import os
import select
import signal
from typing import NamedTuple

import trio

from corral_daemon.base import limits
from corral_daemon.local.home.watch import HomeWatch
from corral_daemon.local.resources import machine, tree
from corral_daemon.local.resources.cgroups import Cgroup
from corral_daemon.local.sandbox.broker import BrokerChannel, Record, Report
from corral_daemon.local.sandbox.cell import Cell
from corral_daemon.local.sandbox.channel import Channel, SetupError, setup_deadline
from corral_daemon.local.sandbox.host import Host
from corral_daemon.local.sandbox.paths import ResolvedPaths
from corral_daemon.local.workspace.git.repair import Repair
from corral_daemon.policy.denial import Denial
from corral_daemon.policy.profile import Profile
from corral_native import descriptors
from corral_native.cell import Type, pack_strings
from corral_native.watch import Watch


class Keeper:
    """Lent to one command at a time. It comes back through `release` or `destroy`."""

    def __init__(self, view: "View", channel: Channel, pid: int, pidfd: int) -> None:
        self.view = view
        self.channel = channel
        self.pid = pid  # As the cell numbers it.
        self.pidfd = pidfd
        self.cgroup: Cgroup | None = None
        self.record: Record | None = None  # Of its command, where there is a broker.

    def own_cgroup(self) -> Cgroup | None:
        if not self.cgroup and self.view.cgroups:
            self.cgroup = self.view.cgroups.new(self.view.limits, may_swap=not self.view.strict)
        return self.cgroup

    def terminate_tree(self, number: int = signal.SIGTERM) -> None:
        self.view.cell.terminate(self.pid, self.pidfd, number)

    def release(self, *, reusable: bool = True) -> None:
        """Its tree is empty."""
        self.view.take_back(self, reusable=reusable)

    def reports(self) -> list[Report]:
        """What its command has been denied, where there is a broker to say."""
        if not (self.view.reports and self.record):
            return []
        self.view.reports.read(limits.TRACED_DENIALS)
        return list(self.record.reports.values())

    def take_git_denials(self) -> list[Denial]:
        """What git has been refused since this was last asked. It may exit with 0 all the same."""
        view = self.view
        if view.repair:
            return view.repair.check()
        if not (view.paths.guarded and view.reports and self.record):
            return []
        view.reports.read(limits.TRACED_DENIALS)
        denials, self.record.git_denials = self.record.git_denials, []
        return denials

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            descriptors.pidfd_send_signal(self.pidfd, signal.SIGKILL)

    async def destroy(self) -> None:
        """Kill it and its whole tree, whatever a command has done to it."""
        with trio.CancelScope(shield=True):
            self.kill()
            # Its socket closes before its children are handed to the reaper. This is after.
            with trio.move_on_after(limits.SWEEP_SECONDS):
                await trio.lowlevel.wait_readable(self.pidfd)
            await self.view.cell.sweep()
            await self.view.clear_git_locks()
        self.release(reusable=False)

    def close(self) -> None:
        self.channel.close()
        if self.cgroup:
            self.cgroup.close(self.pidfd)
        else:
            os.close(self.pidfd)


class ServerProcess(NamedTuple):
    """A file server, and the keeper that it occupies."""

    keeper: Keeper
    channel: Channel
    umask: int

    def is_waiting(self) -> bool:
        """Neither it nor its keeper has a reason to speak, unless it has gone."""
        both = select.poll()
        both.register(self.channel.fd, select.POLLIN)
        both.register(self.keeper.channel.fd, select.POLLIN)
        return not both.poll(0)

    def end(self) -> None:
        self.channel.close()
        self.keeper.release(reusable=False)


class View:
    def __init__(
        self,
        host: Host,
        profile: Profile,
        cell: Cell,
        channel: Channel,
        watch: Watch,
        paths: ResolvedPaths,
        reports: BrokerChannel | None = None,
        repair: Repair | None = None,
        home: HomeWatch | None = None,
    ) -> None:
        self.cell = cell
        self.paths = paths
        self.has_mounts = profile.confined and not host.shares_tmp
        self.landlock_abi = host.abi
        self.enforced = host.describe(profile)
        self.limits = host.limits(profile)
        self.cgroups = host.cgroups
        # Whether even a brief command could reach the limits. If not, a keeper is spared the slow
        # move to a cgroup until the watchdog first looks at it.
        self.strict = any(limit.name in ("memory", "processes") for limit in profile.limits)
        self.repair = repair
        self._channel = channel
        self._watch = watch
        self._home = home
        self._idle: list[Keeper] = []
        self._lent: set[Keeper] = set()
        self._file_server: ServerProcess | None = None  # An idle one.
        self._forking = 0
        self._backstop = 0
        self.reports = reports
        if reports:
            reports.on_broker_lost = self._kill_keepers
        # The session's own temporary folder. A view with no sandbox leaves the client's.
        tmp = cell.private.tmp if cell.private else "/tmp"
        names = ["TMPDIR", "TMUX_TMPDIR"] if cell.private else ["TMPDIR"]  # tmux ignores the first.
        self.tmp_variable = pack_strings([f"{n}={tmp}" for n in names]) if profile.confined else b""
        self._retired = False

    def is_current(self) -> bool:
        return self._is_whole() and (self._home is None or self._home.is_quiet())

    async def can_stay(self) -> bool:
        """As `is_current`, but it finds out whether a change in the home matters."""
        if self.is_current():
            return True
        return self._is_whole() and self._home is not None and await self._home.finds_the_same()

    def take_notices(self) -> list[str]:
        return self._home.take_notices() if self._home else []

    def _is_whole(self) -> bool:
        return self.cell.alive and not (
            self._watch.changed() or (self.reports and self.reports.stale)
        )

    def idle_keeper(self) -> Keeper | None:
        if not self._idle:
            return None
        return self._lend(self._idle.pop())

    async def new_keeper(self) -> Keeper:
        self._backstop = machine.task_backstop(self.limits.processes, self._backstop)
        channel = Channel()
        self._forking += 1
        try:
            with setup_deadline():
                self._channel.introduce(Type.KEEPER, channel, (self._backstop,))
                hello = await channel.expect_done()
            if hello.fd is None:
                raise SetupError("the daemon has no descriptors left")
        except BaseException:
            channel.close()
            self._forking -= 1
            self._close_if_unused()
            raise
        self._forking -= 1
        keeper = self._lend(Keeper(self, channel, hello.values[0], hello.fd))
        try:
            cgroup = keeper.own_cgroup() if self.strict else None
            pid = tree.pid_of(hello.fd) if cgroup else None
            if cgroup and pid:
                await trio.to_thread.run_sync(cgroup.take_in, pid)
        except BaseException:
            keeper.release(reusable=False)
            raise
        return keeper

    def take_file_server(self, umask: int) -> ServerProcess | None:
        server, self._file_server = self._file_server, None
        if server and not (server.umask == umask and server.is_waiting()):
            server.end()
            return None
        return server

    def keep_file_server(self, server: ServerProcess) -> bool:
        # A repair must see the moments when nothing is lent.
        if self._retired or self._file_server or self.repair or server.channel.closed:
            return False
        self._file_server = server
        return True

    async def clear_git_locks(self) -> None:
        """A keeper has the broker do that, and one that was killed could not. A new one does."""
        has_broker = self.cell.alive and self.reports and not self.reports.channel.closed
        if has_broker and self.paths.guarded:
            with contextlib.suppress(SetupError, OSError):
                keeper = await self.new_keeper()
                keeper.release()

    def _lend(self, keeper: Keeper) -> Keeper:
        if self.repair and not self._lent:
            self.repair.trust()
        self._lent.add(keeper)
        if self.reports:
            keeper.record = self.reports.begin(keeper.pid)
        return keeper

    def _kill_keepers(self) -> None:
        """Without their broker, commands could only fail in strange ways."""
        for keeper in self._lent:
            keeper.kill()

    def take_back(self, keeper: Keeper, *, reusable: bool) -> None:
        self._lent.discard(keeper)
        if self.reports:
            self.reports.end(keeper.pid)
        if reusable and not self._retired and len(self._idle) < limits.IDLE_KEEPERS:
            self._idle.append(keeper)
        else:
            keeper.close()
            self._close_if_unused()

    def retire(self) -> None:
        """Start nothing more here. The commands that are running keep the view alive."""
        self._retired = True
        self._watch.close()
        if self._home:
            self._home.close()
        while self._idle:
            self._idle.pop().close()
        server, self._file_server = self._file_server, None
        if server:
            server.end()
        self._close_if_unused()

    def _close_if_unused(self) -> None:
        if self._retired and not self._lent and not self._forking:
            self._channel.close()
            if self.reports:
                self.reports.close()
