"""Fills a workspace's mirror of the home with links, and says when a command has undone one.

Commands write in the mirror, so no link in it is ever followed here.
"""

import contextlib
import os
import shlex
import time
from collections.abc import Iterator

from corral_daemon.base.text import visible, within_any
from corral_daemon.local.home import stores
from corral_daemon.local.home.lookup import stamp_of
from corral_daemon.local.home.mirror import (
    HOLDERS,
    RUNTIME,
    Mirror,
    is_a_tools,
    mirrors_of,
    named_paths,
)
from corral_daemon.local.sandbox.paths import ResolvedPaths, with_parents
from corral_daemon.policy.profile import Profile

# Git, ssh and shells run what these hold, also for a command that has been granted more. So they
# are links even if the real home has none, and commands cannot replace them.
_FIXED = ("/.gitconfig", "/.config/git", "/.ssh", "/.profile", "/.zshenv", "/.zprofile")
_NAMED_IN_RUNTIME = ("corral", "containers", "podman", "gnupg", "keyring", "bus", "docker.sock")
# A login shell complains of a start-up file that it cannot read, so it finds these first.
_FOR_LOGIN = {
    ".bash_profile": """# Corral made this file, as your own start-up files may be private.
for _file in {home}/.bash_profile {home}/.bash_login {home}/.profile; do
    if {{ true <"$_file"; }} 2>/dev/null; then . "$_file"; break; fi
    _file=
done
# /etc/profile may have reset PATH, and the file that would add your tools again was not read.
if [ -z "$_file" ] && shopt -q login_shell 2>/dev/null; then
    while IFS= read -r -d '' _entry; do
        case $_entry in PATH=*) PATH=${{_entry#PATH=}}:$PATH ;; esac
    done 2>/dev/null </proc/$$/environ
fi
unset _file _entry
""",
    ".bash_logout": "# Corral made this file, as your own may be private.\n",
}
_MAX_KEPT = 64
_RELINK_SECONDS = 60  # What the host has downloaded since shows in no stamp.
_MAX_NOTICES = 4

_made: dict[object, "_Update"] = {}


def update(profile: Profile, paths: ResolvedPaths) -> "_Update | None":
    """Makes the mirrors, or brings them up to date. A cache that cannot be written stays empty."""
    if not (profile.cache and profile.home and profile.cache in paths.write):
        return None
    key = (profile.cache, profile.home, profile.read, profile.write, profile.unix_sockets)
    made = _made.get(key)
    if not (made and made.is_current()):
        if len(_made) >= _MAX_KEPT:
            _made.clear()
        made = _Update(profile, paths)
        with contextlib.suppress(OSError):
            made.run(profile.cache)
            _made[key] = made
    return made


def prepare(profile: Profile, paths: ResolvedPaths) -> None:
    """Updates the mirrors for a new view, which is to protect what others run from them."""
    made = update(profile, paths)
    if made:
        paths.links.update(made.fixed_links)
        paths.read_only |= dict.fromkeys(made.files, "Corral made it, and other commands run it")


class _Update:
    def __init__(self, profile: Profile, paths: ResolvedPaths) -> None:
        self._profile = profile
        self._written = {rule.path for rule in profile.write}
        self._sockets = [rule.path for rule in profile.unix_sockets]
        found = paths.in_home
        self._open = with_parents(
            [*found.open, *found.settings, *found.links, *named_paths(profile)]
        )
        self._worth_a_link = self._open | with_parents(rule.path for rule in profile.credentials)
        self._stores = stores.Stores(profile)
        self._stamps = self._stores.stamps
        self._began = time.monotonic()
        self.fixed_links: list[str] = []
        self.files: list[str] = []

    def is_current(self) -> bool:
        is_recent = time.monotonic() - self._began < _RELINK_SECONDS
        return is_recent and all(stamp_of(path) == then for path, then in self._stamps.items())

    def run(self, cache: str) -> None:
        mirrors = mirrors_of(self._profile)
        top = os.open(cache, stores.FOLDER)
        try:
            for mirror in mirrors.values():
                if os.path.dirname(mirror.path) == cache:
                    self._mirror(mirror, top)
            if "HOME" in mirrors:
                self._add_files(mirrors, top)
        finally:
            os.close(top)
        self._stamps[cache] = stamp_of(cache)

    def _add_files(self, mirrors: dict[str, Mirror], cache: int) -> None:
        own = mirrors["HOME"]
        folder = os.open(os.path.basename(own.path), stores.FOLDER, dir_fd=cache)
        try:
            for name, text in _FOR_LOGIN.items():
                stores.write_file(folder, name, text.format(home=shlex.quote(own.host)))
                self.files.append(f"{own.path}/{name}")
        finally:
            os.close(folder)
        self._stamps[own.path] = stamp_of(own.path)
        stores.add_wrappers(self._profile, cache)
        self.files.append(f"{self._profile.cache}/{stores.WRAPPERS}")

    def _mirror(self, mirror: Mirror, parent: int) -> None:
        host, usual, path = mirror
        self._stamps[host] = stamp_of(host)
        with contextlib.suppress(OSError), stores.own_folder(parent, path, host) as folder:
            if usual[1:] in stores.STORES:
                self._stores.link(usual[1:], host, folder)
            self._mirror_entries(mirror, folder)
        if not is_a_tools(usual):  # Those change with every build.
            self._stamps[path] = stamp_of(path)

    def _mirror_entries(self, mirror: Mirror, folder: int) -> None:
        present = {entry.name: entry.is_symlink() for entry in os.scandir(folder)}
        names = set(stores.names_in(mirror.host))
        names.update(
            os.path.basename(n) for n in _FIXED if os.path.dirname(n) == (mirror.usual or "/")
        )
        names.update([".config"] if not mirror.usual else [])
        is_store = mirror.usual[1:] in stores.STORES
        for name in names:
            entry = Mirror(*(f"{part.rstrip('/')}/{name}" for part in mirror))
            if self._is_own_folder(entry):
                self._mirror(entry._replace(host=os.path.realpath(entry.host)), folder)
            elif not is_store and self._is_worth_a_link(entry):
                target = os.readlink(name, dir_fd=folder) if present.get(name) else None
                if target != entry.host:
                    self._link(entry, folder, target, is_taken=name in present)
                if entry.usual in _FIXED:
                    self.fixed_links.append(entry.path)
        for name, is_link in present.items():
            is_stale = is_link and name not in names
            if is_stale and os.readlink(name, dir_fd=folder) == f"{mirror.host}/{name}":
                os.unlink(name, dir_fd=folder)

    def _is_own_folder(self, entry: Mirror) -> bool:
        if entry.host in self._written:
            return False
        return entry.usual == "/.config" or (entry.usual in HOLDERS and os.path.isdir(entry.host))

    def _is_worth_a_link(self, entry: Mirror) -> bool:
        if not is_a_tools(entry.usual):
            return entry.usual[1:] not in _FOR_LOGIN
        is_named = entry.usual.removeprefix(f"/{RUNTIME}/") in _NAMED_IN_RUNTIME
        return is_named or entry.host in self._worth_a_link or within_any(entry.host, self._sockets)

    def _link(self, entry: Mirror, folder: int, target: str | None, *, is_taken: bool) -> None:
        name = os.path.basename(entry.path)
        if target:
            os.unlink(name, dir_fd=folder)
        elif is_taken:
            # What a tool made before the host had one stays, unless it would hide what is open.
            is_needed = entry.host in self._open or entry.usual in _FIXED
            if name.startswith(".") and not is_needed:
                return
            os.rename(name, f".{name}.{os.urandom(3).hex()}", src_dir_fd=folder, dst_dir_fd=folder)
        with contextlib.suppress(FileExistsError):  # Another session may be doing the same.
            os.symlink(entry.host, name, dir_fd=folder)


def entries_of(home: Mirror) -> dict[str, bool]:
    """Whether each is a link."""
    with contextlib.suppress(OSError), os.scandir(home.path) as entries:
        return {entry.name: entry.is_symlink() for entry in entries}
    return {}


def notices(home: Mirror, before: dict[str, bool], after: dict[str, bool]) -> list[str]:
    """What a command seems to have done to the real home, and has not. Tools' own files aside."""

    def each() -> Iterator[str]:
        for name in sorted(before.keys() | after.keys()):
            real, own = visible(f"{home.host}/{name}"), visible(f"{home.path}/{name}")
            is_personal = not (name in before or name.startswith(".") or is_a_tools(f"/{name}"))
            if after.get(name) is False and (before.get(name) or is_personal):
                yield (
                    f"{real} was not written. ~ is this workspace's own home, so it went to {own}, "
                    "which is part of a cache. Move it to the workspace to keep it."
                )
            elif before.get(name) and name not in after and os.path.lexists(f"{home.host}/{name}"):
                yield f"{real} was not removed, only the link to it in this workspace's own home."

    return list(each())[:_MAX_NOTICES]
