"""A lasting cache for each workspace, so that tools can write theirs and the host's never changes.

What tools only read there (browsers, models, crates) is linked in from the host's cache.
"""

import contextlib
import hashlib
import os
import time
from collections.abc import Mapping
from typing import NamedTuple

import trio

from corral import paths


class Store(NamedTuple):
    variable: str
    default: str  # Relative to the home folder.
    # What to link from the host's copy. `*` stands for each entry, so that more can be added
    # beside them, and `@` for each versioned module at any depth.
    shared: tuple[str, ...] = ()
    large: bool = False


STORES = {
    "xdg": Store(
        "XDG_CACHE_HOME",
        ".cache",
        (
            "ms-playwright/*",
            "Cypress/*",
            "huggingface/hub/*",
            "torch/hub/checkpoints/*",
            "whisper/*",
            "node/corepack/*",
        ),
    ),
    "npm": Store("npm_config_cache", ".npm"),
    "yarn": Store("YARN_GLOBAL_FOLDER", ".yarn/berry", ("cache/*",), large=True),
    # Not npm_config_store_dir, which npm warns about on every run.
    "pnpm": Store("PNPM_HOME", ".local/share/pnpm"),
    "bun": Store("BUN_INSTALL_CACHE_DIR", ".bun/install/cache"),
    "cargo": Store(
        "CARGO_HOME",
        ".cargo",
        ("bin/*", "config.toml", "config", "registry/*/*/*", "git/db/*", "git/checkouts/*"),
        large=True,
    ),
    "go": Store("GOMODCACHE", "go/pkg/mod", ("@",), large=True),
    "gradle": Store("GRADLE_USER_HOME", ".gradle", ("wrapper/dists/*", "jdks/*")),
}
# These override the place under $XDG_CACHE_HOME, so a client's own value must give way.
_OVERRIDES = ("PIP_CACHE_DIR", "UV_CACHE_DIR", "GOCACHE", "CCACHE_DIR", "YARN_CACHE_FOLDER")
_RELINK_SECONDS = 60
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC

_recently_linked: dict[tuple[str, str], float] = {}


def folder_for(workspace: str) -> str | None:
    """None if there is no place for one, as under a read-only home."""
    digest = hashlib.sha256(os.fsencode(workspace)).hexdigest()[:16]
    folder = os.path.join(os.path.realpath(paths.cache_folder()), digest)
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
    except OSError:
        return None
    # A command that could write here may have left a link, to make its target writable.
    return None if os.path.islink(folder) else folder


def redirect(variables: Mapping[str, str], cache: str) -> dict[str, str]:
    """The variables that point tools at `cache`."""
    moved = {store.variable: f"{cache}/{name}" for name, store in STORES.items()}
    moved |= {name: f"{cache}/{name.lower()}" for name in _OVERRIDES if name in variables}
    if "NPM_CONFIG_CACHE" in variables:
        moved["NPM_CONFIG_CACHE"] = moved["npm_config_cache"]
    return moved


async def share_host_stores(variables: Mapping[str, str], home: str, cache: str) -> None:
    for name, store in STORES.items():
        host = variables.get(store.variable) or f"{home}/{store.default}"
        if not (store.shared and host.startswith("/") and os.access(host, os.R_OK)):
            continue
        if not store.large:
            _link_store(host, cache, name)
        elif _is_due(host, cache):
            await trio.to_thread.run_sync(_link_store, host, cache, name)


def _is_due(host: str, cache: str) -> bool:
    """A large store takes too long to link again for each of many sessions."""
    now = time.monotonic()
    for key, linked_at in list(_recently_linked.items()):
        if now - linked_at > _RELINK_SECONDS:
            del _recently_linked[key]
    if (host, cache) in _recently_linked:
        return False
    _recently_linked[host, cache] = now
    return True


def _link_store(host: str, cache: str, name: str) -> None:
    """Commands write in `cache` too, so no link in it is ever followed."""
    with contextlib.suppress(OSError):
        top = os.open(cache, _FOLDER)
        for pattern in STORES[name].shared:
            _link(host, top, name, pattern.split("/"))
        os.close(top)


def _link(host: str, parent: int, name: str, pattern: list[str]) -> None:
    # A store that cannot be linked is only a colder cache.
    with contextlib.suppress(OSError):
        first, *rest = pattern
        if first == "@":
            names = os.listdir(host)
            leaves = [n for n in names if "@" in n[1:] or n.endswith((".mod", ".zip", ".ziphash"))]
            branches, rest = list(set(names).difference(leaves)), pattern
        else:
            names = [n for n in os.listdir(host) if n != ".locks"] if first == "*" else [first]
            names = [n for n in names if first == "*" or os.access(f"{host}/{n}", os.F_OK)]
            leaves, branches = ([], names) if rest else (names, [])
        if not names:
            return
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, dir_fd=parent)
        folder = os.open(name, _FOLDER, dir_fd=parent)
        try:
            for entry in branches:
                _link(f"{host}/{entry}", folder, entry, rest)
            for entry in set(leaves).difference(os.listdir(folder)):
                os.symlink(f"{host}/{entry}", entry, dir_fd=folder)
        finally:
            os.close(folder)
