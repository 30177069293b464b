"""Each workspace's lasting cache, and the daemon's part in keeping all of them within bounds.

local/home/mirror.py fills a cache, and client/corral/_caches.py lists and removes them.
"""

import contextlib
import hashlib
import logging
import os

import trio

from corral import _caches, paths
from corral_daemon.base.errors import Refusal
from corral_daemon.local.workspace import toolchains

log = logging.getLogger(__name__)

# Measuring reads every folder of a cache, which should not compete with the first commands.
_FIRST_SECONDS = 30
_EVERY_SECONDS = 3600


def folder_for(workspace: str) -> str | None:
    """None if there is no place for one, as under a read-only home."""
    digest = hashlib.sha256(os.fsencode(workspace)).hexdigest()[:16]
    top = os.path.realpath(paths.cache_folder())
    try:
        os.makedirs(top, 0o700, exist_ok=True)
    except OSError:
        return None
    # A command that could write here may have left a link, to make its target writable.
    folder = os.path.join(top, digest)
    return folder if os.access(top, os.W_OK) and not os.path.islink(folder) else None


def hold(cache: str, workspace: str) -> int | None:
    """Makes it, and keeps it from being removed until the descriptor is closed."""
    try:
        return _caches.hold(cache, workspace)
    except OSError as error:  # Commands run even if the state folder cannot be written.
        log.warning("cannot note that %s is in use: %s", cache, error)
    with contextlib.suppress(OSError):
        os.makedirs(cache, 0o700, exist_ok=True)
    return None


def limit() -> int:
    try:
        return _caches.limit()
    except ValueError as error:
        raise Refusal("invalid_params", str(error)) from None


async def keep_within(most_bytes: int) -> None:
    sizes: dict[_caches.Cache, int] = {}
    pause = _FIRST_SECONDS
    while True:
        await trio.to_thread.run_sync(_remove_orphans, abandon_on_cancel=True)
        await trio.sleep(pause)
        sizes = await trio.to_thread.run_sync(_trim, most_bytes, sizes, abandon_on_cancel=True)
        pause = _EVERY_SECONDS


def _remove_orphans() -> None:
    try:
        for cache in _caches.remove_orphans():
            log.info("removed the cache of %r, which is gone", cache.workspace)
        toolchains.forget_deleted()
    except OSError as error:
        log.warning("cannot remove old caches: %s", error)


def _trim(most_bytes: int, known: dict[_caches.Cache, int]) -> dict[_caches.Cache, int]:
    """Gives the sizes that hold until a cache is next used, which changes its key."""
    try:
        found = _caches.find()
        idle = [cache for cache in found if not _caches.is_in_use(cache)]
        sizes = {cache: known.get(cache) or _caches.size_of(cache) for cache in found}
        for cache in _caches.remove_beyond(most_bytes, sizes):
            log.info("removed the cache of %r, to make room", cache.workspace)
        return {cache: sizes[cache] for cache in idle}
    except OSError as error:
        log.warning("cannot trim the caches: %s", error)
        return {}
