"""A session's sandbox: its cells, and a warm view for each profile in use.

Confining a process costs several times what starting one does, but children inherit it all. So a
view is confined once, and lends out keepers until the host changes a path that it relies on.
"""

import errno
import os
import socket
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.poller import Poller
from corral_daemon.base.text import visible, within
from corral_daemon.local.home import links
from corral_daemon.local.home.watch import HomeWatch
from corral_daemon.local.sandbox import brokered, namespaces, seccomp_filter
from corral_daemon.local.sandbox.broker import BrokerChannel
from corral_daemon.local.sandbox.cell import Cell
from corral_daemon.local.sandbox.channel import SetupError
from corral_daemon.local.sandbox.host import Host
from corral_daemon.local.sandbox.paths import ResolvedPaths
from corral_daemon.local.sandbox.resolution import resolve_paths
from corral_daemon.local.sandbox.view import Keeper, View
from corral_daemon.local.workspace import caches, toolchains
from corral_daemon.local.workspace.git import locks
from corral_daemon.local.workspace.git.repair import Repair, open_git_folders
from corral_daemon.local.workspace.journal.recovery import Recovery
from corral_daemon.policy.profile import Profile
from corral_native.cell import Broker, Message
from corral_native.watch import Watch

# What building a view meets when the host changes a path under it.
_RACES = (0, errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.EINVAL)
_ATTEMPTS = 3


class Sandbox:
    def __init__(self, host: Host, poller: Poller, output_folder: str | None) -> None:
        self._host = host
        self.poller = poller
        self.on_handover: Callable[[Message], None] | None = None  # The session's network sets it.
        self._output_folder = output_folder
        self._cells: dict[bool, Cell] = {}  # By whether it confines.
        self._views: dict[Profile, View] = {}
        self._caches: dict[str, int | None] = {}  # What keeps each from being removed.
        self._building = trio.Lock()
        self._closed = False
        self._tmp_bytes = 0  # The first profile's, until `resize_tmp`.
        self.notices: list[str] = []  # Sentences about the workspace, for the next result.
        self._recovery = Recovery()

    def take_notices(self) -> list[str]:
        self._recovery.mark_shown()
        notices = self.notices.copy()
        self.notices.clear()
        return notices

    def current_view(self, profile: Profile) -> View | None:
        """None unless `keeper` would lend from it with nothing done first."""
        view = self._views.get(profile)
        return view if view and view.is_current() and not self._recovery.is_due(profile) else None

    async def keeper(self, profile: Profile) -> Keeper:
        """A keeper confined by `profile` as its paths stand on the host now."""
        if self._recovery.is_due(profile):
            await self._recovery.run(profile, self.notices)
        view = self._views.get(profile)
        keeper = view.idle_keeper() if view and view.is_current() else None
        if keeper:
            return keeper
        attempts = 0
        while True:
            try:
                async with self._building:
                    view = await self._current_view(profile)
                return view.idle_keeper() or await view.new_keeper()
            except SetupError as error:
                self.retire(profile)
                attempts += 1
                if attempts == _ATTEMPTS or error.errno not in _RACES:
                    raise
            except OSError as error:
                raise SetupError(str(error), error.errno or 0) from None

    def copied_files(self, profile: Profile) -> set[str]:
        """Those that commands read as a copy, once a keeper has been made for `profile`."""
        view = self._views.get(profile)
        return set(view.paths.copies) if view else set()

    @property
    def has_own_loopback(self) -> bool:
        return self._host.tier is not None and self._host.tier.has_network

    async def borrow_socket(
        self, family: int, type: int, on_end: Callable[[], None], name_server: bytes
    ) -> socket.socket:
        """A socket of the commands' network.

        One for datagrams is on port 53 of `name_server`, and a raw one hears refused connections.
        `on_end` is called when that network has gone.
        """
        async with self._building:
            cell = await self._cell(confined=True)
            cell.on_end = on_end
            return await cell.borrow_socket(family, type, name_server)

    async def resize_tmp(self, profiles: Iterable[Profile]) -> None:
        """These share one /tmp, so the smallest of their limits holds."""
        sizes = [self._host.limits(profile).tmp for profile in profiles if profile.confined]
        if sizes:
            async with self._building:
                cell = await self._cell(confined=True)
                await cell.resize_tmp(min(sizes))
                self._tmp_bytes = min(sizes)

    async def _current_view(self, profile: Profile) -> View:
        view = self._views.get(profile)
        if view and await view.can_stay():
            return view
        self.retire(profile)
        if len(self._views) >= limits.VIEWS:
            self.retire(next(iter(self._views)))
        watch = Watch()
        try:
            self._views[profile] = view = await self._build(profile, watch)
        except BaseException:
            watch.close()
            raise
        return view

    async def _build(self, profile: Profile, watch: Watch) -> View:
        host = self._host
        if not profile.confined:
            cell = await self._cell(confined=False)
            return View(host, profile, cell, await cell.build_view([], []), watch, ResolvedPaths())
        host.require(profile)
        self._tmp_bytes = self._tmp_bytes or host.limits(profile).tmp
        async with self._opening_cell(confined=True) as cell:
            # With thousands of rules or submodules, this is too slow for the daemon's loop.
            paths = await trio.to_thread.run_sync(self._resolve, profile, watch)
        broker = host.broker_for(profile)
        _check(profile, paths)
        written = [rule.path for rule in profile.write if rule.path in paths.write]
        toolchains.record_writable(written, profile.home.folders if profile.home else ())
        for folder in paths.git_folders:
            for lock in locks.remove_abandoned(folder):
                self.notices.append(f"Removed {visible(lock)}, which a killed command had left.")
        # The git guard needs a broker. With none, git folders are checked afterwards.
        repair = None
        if paths.guarded and host.notifies:
            broker |= Broker.GUARDS_GIT
        elif paths.committable:
            repair = Repair(paths, open_git_folders(paths, watch))
        else:
            paths.guarded.clear()
        if cell.private:
            for folder in brokered.folders_to_watch(paths):
                watch.add(folder, entries=True)
            private = cell.private.path
            steps = brokered.view_steps(profile, paths, host.abi, broker, private)
        else:
            steps = namespaces.view_steps(paths, host.abi, broker)

        fds, reports = seccomp_filter.programs(host.abi, broker), None
        home = HomeWatch(profile, paths)
        try:
            if not broker:
                channel = await cell.build_view(steps, fds, home)
            else:
                reports = BrokerChannel(self.poller, paths, self.on_handover, tracing=profile.trace)
                with reports.channel.far as far:
                    channel = await cell.build_view(steps, [*fds, far.fileno()], home)
        except BaseException:
            home.close()
            if reports:
                reports.close()
            raise
        return View(host, profile, cell, channel, watch, paths, reports, repair, home)

    def _resolve(self, profile: Profile, watch: Watch) -> ResolvedPaths:
        if profile.cache:
            held = self._caches.get(profile.cache)
            self._caches[profile.cache] = caches.hold(profile.cache, profile.workspace)
            if held is not None:
                os.close(held)
        paths = resolve_paths(profile, self._output_folder, watch)
        links.prepare(profile, paths)
        return paths

    async def _cell(self, *, confined: bool) -> Cell:
        async with self._opening_cell(confined=confined) as cell:
            return cell

    @asynccontextmanager
    async def _opening_cell(self, *, confined: bool) -> AsyncIterator[Cell]:
        """The cell is ready once the block has ended, so the block's work overlaps its start."""
        if self._closed:
            raise Refusal("unknown_session", "the session has closed")
        cell = self._cells.get(confined)
        if cell:
            if cell.is_whole():
                yield cell
                return
            await cell.aclose()
        self._cells[confined] = cell = Cell(self.poller, self._tmp_bytes)
        try:
            async with cell.opening(self._host if confined else None):
                yield cell
        except BaseException:
            await cell.aclose()
            raise

    def retire(self, profile: Profile) -> None:
        view = self._views.pop(profile, None)
        if view:
            view.retire()

    async def aclose(self) -> None:
        self._closed = True
        with trio.CancelScope(shield=True):
            async with self._building:
                for profile in list(self._views):
                    self.retire(profile)
                for cell in self._cells.values():
                    await cell.aclose()
                for held in filter(None, self._caches.values()):
                    os.close(held)
                self._caches.clear()


def _check(profile: Profile, paths: ResolvedPaths) -> None:
    if profile.workspace not in paths.read:
        raise Refusal("launch_failed", f"the workspace {profile.workspace} no longer exists")
    for root in (profile.workspace, *paths.write):
        for path in paths.masks:
            if within(root, path):
                why = paths.deny.get(path, "a denied folder")
                raise Refusal("invalid_profile", f"{root} lies in {path}, which is denied: {why}")
