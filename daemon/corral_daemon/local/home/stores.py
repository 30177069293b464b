"""Links the packages that the host has downloaded into a workspace's own stores.

Each package needs a link of its own, so that a tool can add others beside it. A store with
thousands of them would cost every workspace as many inodes. So a large one is linked only for a
workspace that uses its tool, and then only what the lock files name, where those say.
"""

import contextlib
import fnmatch
import functools
import itertools
import os
import re
import shlex
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from corral_daemon.local.home.lookup import Stamp, stamp_of
from corral_daemon.local.workspace.git.folders import read_text
from corral_daemon.policy.profile import Profile

WRAPPERS = "wrappers"

FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC
_SMALL = 32  # A store with no more packages is linked for every workspace.
_MAX_FOLDERS = 256  # Of a workspace, to look for projects in.
_MAX_LOCK_BYTES = 8 << 20
_RELINK_SECONDS = 600
_NO_PROJECTS = ("node_modules", "target", "vendor", "build", "dist", "venv")


def names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []


def _at_depth(depth: int) -> Callable[[str], Iterator[str]]:
    def packages(store: str, left: int = depth) -> Iterator[str]:
        for name in names_in(store):
            if name.startswith("."):  # Locks, and downloads in progress.
                continue
            if left == 1:
                yield name
            else:
                yield from (f"{name}/{rest}" for rest in packages(f"{store}/{name}", left - 1))

    return packages


def _go_modules(store: str) -> Iterator[str]:
    for name in names_in(store):
        if "@" in name[1:] or name.endswith((".mod", ".zip", ".ziphash", ".info")):
            yield name
        elif name not in ("sumdb", "vcs"):
            yield from (f"{name}/{rest}" for rest in _go_modules(f"{store}/{name}"))


def _maven_versions(store: str) -> Iterator[str]:
    for name in names_in(store):
        if any(inner.endswith(".pom") for inner in names_in(f"{store}/{name}")):
            if not name.endswith("SNAPSHOT"):  # Builds replace those.
                yield name
        else:
            yield from (f"{name}/{rest}" for rest in _maven_versions(f"{store}/{name}"))


def _in_go_sum(text: str, store: str) -> Iterator[str]:
    for module, version in re.findall(r"(?m)^([\w.~/-]+) (v[\w.+-]+)", text):
        module = re.sub("[A-Z]", lambda capital: f"!{capital[0].lower()}", module)
        yield f"{module}@{version}"
        for kind in ("mod", "zip", "ziphash", "info"):
            yield f"cache/download/{module}/@v/{version}.{kind}"


def _in_cargo_lock(text: str, store: str) -> Iterator[str]:
    crates = re.findall(r'(?m)^name = "([\w-]+)"\r?\nversion = "([\w.+-]+)"', text)
    for registry in names_in(f"{store}/cache"):
        yield from (f"index/{registry}/{name}" for name in (".cache", "config.json"))
        for name, version in crates:
            yield f"cache/{registry}/{name}-{version}.crate"
            yield f"src/{registry}/{name}-{version}"


def _crates(store: str) -> Iterator[str]:
    for kind in names_in(store):
        for registry in names_in(f"{store}/{kind}"):
            yield from (
                f"{kind}/{registry}/{name}" for name in names_in(f"{store}/{kind}/{registry}")
            )


class Store(NamedTuple):
    packages: Callable[[str], Iterator[str]] = _at_depth(1)
    project_file: str | None = None  # With none, every workspace gets all of the store.
    lock_file: str | None = None
    locked: Callable[[str, str], Iterator[str]] | None = None


# By their names in the home.
STORES = {
    **dict.fromkeys((".local/bin", ".cargo/bin", "go/bin"), Store()),
    **dict.fromkeys((".local/share/uv/python", ".local/share/uv/tools", ".conda/envs"), Store()),
    **dict.fromkeys((".cache/ms-playwright", ".cache/Cypress", ".cache/whisper"), Store()),
    **dict.fromkeys((".cache/huggingface/hub", ".cache/torch/hub/checkpoints"), Store()),
    **dict.fromkeys((".gradle/wrapper/dists", ".gradle/jdks", ".m2/wrapper/dists"), Store()),
    **dict.fromkeys((".cache/node-gyp", ".cache/pypoetry/virtualenvs"), Store()),
    ".cache/puppeteer": Store(_at_depth(2)),
    ".cache/node/corepack": Store(_at_depth(3)),
    ".yarn/berry/cache": Store(project_file="yarn.lock"),
    ".cargo/registry": Store(_crates, "Cargo.toml", "Cargo.lock", _in_cargo_lock),
    ".cargo/git": Store(_at_depth(2), "Cargo.toml"),
    "go/pkg/mod": Store(_go_modules, "go.mod", "go.sum", _in_go_sum),
    ".m2/repository": Store(_maven_versions, "pom.xml"),
    ".nuget/packages": Store(_at_depth(2), "*.csproj"),
}


_last_linked: dict[tuple[str, int], int] = {}


class Stores:
    def __init__(self, profile: Profile) -> None:
        self.stamps: dict[str, Stamp] = {}  # What the links depend on.
        self._workspace = profile.workspace
        self._files: list[str] | None = None

    def link(self, name: str, host: str, folder: int) -> None:
        store = STORES[name]
        packages = list(itertools.islice(store.packages(host), _SMALL + 1))
        if len(packages) > _SMALL:
            packages = self._wanted(store, host, folder)
        by_parent = itertools.groupby(sorted(set(packages)), os.path.dirname)
        for parent, paths in by_parent:
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                at = folder
                for part in filter(None, parent.split("/")):
                    at = stack.enter_context(own_folder(at, part))
                present = set(os.listdir(at))
                for path in paths:
                    if os.path.basename(path) not in present:
                        os.symlink(f"{host}/{path}", os.path.basename(path), dir_fd=at)

    def _wanted(self, store: Store, host: str, folder: int) -> list[str]:
        if store.project_file and not self._find(store.project_file):
            return []
        locks = self._find(store.lock_file) if store.lock_file else []
        if store.locked and (locks or store.lock_file == "go.sum"):  # Go needs none for no modules.
            self.stamps |= {lock: stamp_of(lock) for lock in locks}
            texts = (read_text(lock, _MAX_LOCK_BYTES) for lock in locks)
            named = {path for text in texts for path in store.locked(text, host)}
            # A command may have written the lock file.
            inside = (path for path in named if os.path.normpath(f"/{path}") == f"/{path}")
            return [path for path in inside if os.path.lexists(f"{host}/{path}")]
        # That takes too long to do for each of many sessions.
        key, period = (host, os.fstat(folder).st_ino), int(time.monotonic() // _RELINK_SECONDS)
        was_linked = _last_linked.get(key) == period and bool(os.listdir(folder))
        if len(_last_linked) > _MAX_FOLDERS:
            _last_linked.clear()
        _last_linked[key] = period
        return [] if was_linked and store.project_file else list(store.packages(host))

    def _find(self, pattern: str) -> list[str]:
        """In the workspace's first folders, the nearest its top first."""
        if self._files is None:
            self.stamps[self._workspace] = stamp_of(self._workspace)
            self._files, folders = [], [self._workspace]
            for folder in itertools.islice(folders, _MAX_FOLDERS):  # It grows.
                with contextlib.suppress(OSError), os.scandir(folder) as entries:
                    for entry in entries:
                        if not entry.is_dir(follow_symlinks=False):
                            self._files.append(entry.path)
                        elif entry.name not in _NO_PROJECTS and not entry.name.startswith("."):
                            folders.append(entry.path)
        return fnmatch.filter(self._files, f"*/{pattern}")


@contextlib.contextmanager
def own_folder(parent: int, path: str, host: str | None = None) -> Iterator[int]:
    """Makes and opens the last part of `path`. A link to `host` that is in its place goes."""
    name = os.path.basename(path)
    try:
        os.mkdir(name, 0o700, dir_fd=parent)
    except FileExistsError:
        with contextlib.suppress(OSError):
            if host and os.readlink(name, dir_fd=parent) == host:
                os.unlink(name, dir_fd=parent)
                os.mkdir(name, 0o700, dir_fd=parent)
    folder = os.open(name, FOLDER, dir_fd=parent)
    try:
        yield folder
    finally:
        os.close(folder)


def write_file(folder: int, name: str, text: str) -> None:
    """Unless it is so already. Replacing it would undo its protection in open views."""
    contents = os.fsencode(text)
    opener = functools.partial(os.open, mode=0o700, dir_fd=folder)
    with (
        contextlib.suppress(OSError),
        open(opener(name, os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as old,
    ):
        if old.read(len(contents) + 1) == contents:
            return
    draft = f".{name}.{os.urandom(3).hex()}"
    with open(draft, "xb", opener=opener) as file:
        file.write(contents)
    os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)


def folder_of_pnpm(path: str) -> str | None:
    folders = filter(os.path.isabs, path.split(":"))
    return next((folder for folder in folders if os.access(f"{folder}/pnpm", os.X_OK)), None)


def add_wrappers(profile: Profile, cache: int) -> None:
    assert profile.home
    variables = dict(profile.home.variables)
    with own_folder(cache, WRAPPERS) as folder:
        if folder_of_pnpm(variables.get("PATH", "")):
            data = variables.get("XDG_DATA_HOME") or f"{profile.home.folders[0]}/.local/share"
            store = shlex.quote(f"{variables.get('PNPM_HOME') or f'{data}/pnpm'}/store")
            write_file(folder, "pnpm", f"#!/bin/sh\nhosts={store}\n{_PNPM}")


_PNPM = r"""
# pnpm notes its store's path in node_modules, and rejects one that names another store. Commands
# in Corral have a store of their own, so this puts its path there only while pnpm installs.
while case :$PATH in *:"${0%/*}":*) ;; *) false ;; esac; do
    PATH=${PATH%%"${0%/*}":*}${PATH#*"${0%/*}":}
done
case " $* " in
*" install "* | *" i "* | *" add "* | *" remove "* | *" rm "* | *" uninstall "* | *" update "* | \
*" up "* | *" dedupe "* | *" prune "* | *" rebuild "* | *" link "* | *" unlink "* | *" fetch "*) ;;
*) exec pnpm "$@" ;;
esac
find_record() {
    at=$PWD
    until record=$at/node_modules/.modules.yaml; [ -f "$record" ] || [ -z "$at" ]; do
        at=${at%/*}
    done
    [ -f "$record" ] &&
        recorded=$(sed -n 's|^ *"\?storeDir"\?: *"\?\(.*\)/v[0-9]*"\?,\?$|\1|p' "$record")
}
record_store() {
    [ "$recorded" = "$1" ] ||
        sed -i "/^ *\"\?storeDir/s|/.*\(/v[0-9]*\)|$(printf %s "$1" | sed 's/[\\&|]/\\&/g')\1|" "$record"
}
own=$(pnpm store path 2>/dev/null) || exec pnpm "$@"
own=${own%/*}
case $own in "$HOME"* | */.pnpm-store) ;; *) exec pnpm "$@" ;; esac
if find_record && [ "$recorded" != "$own" ]; then
    hosts=$recorded
    record_store "$own"
fi
trap 'find_record && record_store "$hosts"' EXIT
trap 'exit 130' INT
trap 'exit 143' TERM HUP
pnpm "$@"
"""  # noqa: E501
