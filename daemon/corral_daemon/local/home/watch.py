"""Keeps a view's private home in step with the host.

Programs add and replace entries of the home all day, and few of those matter. So a change only
leads to a new search. If that finds the same, the view stays, and its outline gets the new names.
"""

import contextlib
import os
import stat
import time

import trio

from corral_daemon.local.home import links, mirror
from corral_daemon.local.home.lookup import Opened
from corral_daemon.local.home.search import search
from corral_daemon.local.sandbox.paths import ResolvedPaths
from corral_daemon.policy.profile import Profile
from corral_native.watch import Watch

_RECHECK_SECONDS = 1


class HomeWatch:
    def __init__(self, profile: Profile, paths: ResolvedPaths) -> None:
        self.outlines: int | None = None  # Their folder, where the view has mounts.
        self._closed = False
        self._profile = profile
        self._paths = paths
        self._found = paths.in_home
        self._watch = _watch_for(self._found)
        self._next_check = 0.0
        self._own = mirror.mirrors_of(profile).get("HOME")
        self._own_watch = Watch()
        self._own_entries = self._look_at_own()
        self._needs_links = False

    def _look_at_own(self) -> dict[str, bool]:
        if not self._own:
            return {}
        self._own_watch.close()
        self._own_watch = Watch()
        self._own_watch.add(self._own.path, entries=True)
        return links.entries_of(self._own)

    def take_notices(self) -> list[str]:
        """About what commands have done to the top of the workspace's own home."""
        if not self._own or not self._own_watch.changed():
            return []
        before = self._own_entries
        with contextlib.suppress(OSError):
            self._own_entries = links.entries_of(self._own) if self._closed else self._look_at_own()
        if any(is_link > self._own_entries.get(name, False) for name, is_link in before.items()):
            self._needs_links = True
        return links.notices(self._own, before, self._own_entries)

    def is_quiet(self) -> bool:
        """The places of settings are checked for each command, and all others once a second."""
        now = time.monotonic()
        if now > self._next_check:
            if not self._found.is_current():
                return False
            self._next_check = now + _RECHECK_SECONDS
        return not (self._needs_links or self._watch.changed())

    async def finds_the_same(self) -> bool:
        found = await trio.to_thread.run_sync(search, self._profile)
        if found != self._found or self._closed:
            return False
        self._watch.close()
        self._watch, self._found, self._next_check = _watch_for(found), found, 0.0
        self._needs_links = False
        await trio.to_thread.run_sync(links.update, self._profile, self._paths)
        if self._own:
            restored = links.entries_of(self._own)
            self._own_entries |= {name: True for name, is_link in restored.items() if is_link}
        if self.outlines is not None:
            # The view may be retired while the thread works.
            await trio.to_thread.run_sync(_extend, self._paths.outline, os.dup(self.outlines))
        return not self._closed

    def close(self) -> None:
        self._closed = True
        self._own_watch.close()
        self._watch.close()
        if self.outlines is not None:
            os.close(self.outlines)
            self.outlines = None


def _watch_for(found: Opened) -> Watch:
    watch = Watch()
    for folder in sorted(found.watched):
        watch.add(folder, entries=True)
    return watch


def _extend(folders: list[str], outlines: int) -> None:
    """Closes `outlines`."""
    for folder in folders:
        with contextlib.suppress(OSError):  # What is left out only seems absent.
            _add_placeholders(folder, outlines)
    os.close(outlines)


def _add_placeholders(folder: str, outlines: int) -> None:
    """As native/src/cell/outline.c makes them."""
    outline = os.open(folder.lstrip("/"), os.O_RDONLY | os.O_DIRECTORY, dir_fd=outlines)
    try:
        known = {entry.name: entry.is_symlink() for entry in os.scandir(outline)}
        for entry in list(os.scandir(folder)):
            name = entry.name
            if known.get(name):
                if entry.is_symlink() and os.readlink(entry) == os.readlink(name, dir_fd=outline):
                    continue
                os.unlink(name, dir_fd=outline)
            elif name in known:
                continue
            if entry.is_symlink():
                os.symlink(os.readlink(entry), name, dir_fd=outline)
            elif entry.is_dir():
                os.mkdir(name, 0, dir_fd=outline)
            else:
                os.mknod(name, stat.S_IFREG, dir_fd=outline)
    finally:
        os.close(outline)
