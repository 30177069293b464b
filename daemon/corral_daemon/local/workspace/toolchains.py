"""Shows commands the toolchains that lie in the host's /tmp or /dev/shm, read-only.

A session has a /tmp of its own, so a virtual environment in the host's would vanish, although the
client's PATH names it. Showing just the folders on PATH is too little: a program needs the
installation around it, and whatever its links, its `#!` line and its Python settings refer to.
Following every such reference is too much: anyone can write in /tmp, and a command that leaves a
link in a `bin` folder would choose what the next session reads.

So the search starts at PATH, which is the client's word, and judges each step by who could have
written it:

- What another user owns or can change ends the step.
- So does what a session on the brokered tier has made in the /tmp that it shares with the host.
- A link or a file is not followed if it lies where commands can write, or could in an earlier
  session. `record_writable` keeps track of those places.
- A link outside /tmp is never followed, as nothing records who could have made it.
"""

import contextlib
import glob
import grp
import hashlib
import itertools
import json
import os
import pwd
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from urllib.parse import unquote

from corral import paths
from corral_daemon.base import links
from corral_daemon.base.links import Entry
from corral_daemon.base.text import within, within_any
from corral_daemon.local.workspace.git.folders import read_text
from corral_daemon.policy.defaults import PRIVATE_FOLDERS
from corral_daemon.policy.paths import PathContext
from corral_daemon.policy.profile import Profile, Rule

ORIGIN = "a toolchain on the client's PATH"

# The folder above one of these may be an installation.
PROGRAM_FOLDERS = ("bin", "sbin", "shims")
# It is one if it also holds any of these. Otherwise it may be a folder for anything.
_INSTALLED = ("lib", "lib64", "libexec", "share", "pkg", "pyvenv.cfg", "package.json")

_MAX_REFERENCES = 10_000
_MAX_RULES = 64
_MAX_SETTINGS_BYTES = 65_536
_SHEBANG_BYTES = 256


def with_toolchains(profile: Profile, where: PathContext) -> Profile:
    """`profile`, with read rules for the toolchains that the client's PATH leads to."""
    read = tuple(rule for rule in profile.read if rule.origin != ORIGIN)
    on_path = list(filter(_in_tmp, where.variables.get("PATH", "").split(":")))
    # A `files.read` list without `/` names all that can be read.
    if on_path and any(rule.path == "/" for rule in read):
        read += tuple(Rule(path, ORIGIN) for path in _Search(profile, where).run(on_path))
    return profile if read == profile.read else replace(profile, read=read)


def shows_toolchains(profile: Profile) -> bool:
    """In the session's /tmp. So does a home that lies there."""
    in_home = profile.home is not None and any(map(_in_tmp, profile.home.private))
    return in_home or any(rule.origin == ORIGIN for rule in profile.read)


def record_writable(roots: Iterable[str], homes: Iterable[str]) -> None:
    """Notes, for later sessions, the paths that commands are about to be let into."""
    for root in roots:
        if root in PRIVATE_FOLDERS or (not _in_tmp(root) and any(within(h, root) for h in homes)):
            continue  # Those commands could read all that a link can lead to, and could copy it.
        with contextlib.suppress(OSError):  # Confined commands run even if that disk is full.
            record = _record_of(root, os.lstat(root))
            os.makedirs(os.path.dirname(record), 0o700, exist_ok=True)
            with open(record, "xb") as file:
                file.write(os.fsencode(root))


def forget_deleted() -> None:
    for record in glob.glob(f"{glob.escape(paths.state_folder())}/writable/*"):
        root = read_text(record)
        if root and not os.path.lexists(root):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(record)


def was_writable(path: str, status: os.stat_result) -> bool:
    return os.path.exists(_record_of(path, status))


def is_anyones(link: str, status: os.stat_result) -> bool:
    """Whether another user, or a session that shares the host's /tmp, could have made it."""
    top = next(
        (f"{f}/{link[len(f) + 1 :].split('/')[0]}" for f in PRIVATE_FOLDERS if within(link, f)), ""
    )
    return status.st_uid not in (os.geteuid(), 0) or bool(top and _is_corrals(top))


def _record_of(path: str, status: os.stat_result) -> str:
    digest = hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
    return os.path.join(paths.state_folder(), "writable", f"{digest}-{status.st_ino}")


class _Search:
    def __init__(self, profile: Profile, where: PathContext) -> None:
        self._writable = {profile.workspace, *(rule.path for rule in profile.write)}
        named = [rule.path for rule in profile.read if rule.origin != ORIGIN]
        self._visible = list(filter(_in_tmp, [*self._writable, *named]))
        own = [paths.cache_folder(), *(rule.path for rule in profile.own)]
        denied = [rule.path for rule in (*profile.deny, *profile.credentials)]
        self._closed = list(map(os.path.realpath, own + denied))
        # A folder that holds one of these is more than a toolchain.
        self._personal = list(map(os.path.realpath, own + where.homes))
        self._seen: dict[str, os.stat_result | None] = {}
        self._ever_writable: set[str] = set()
        self._searched: set[str] = set()
        self._references: list[str] = []
        self._shown: set[str] = set()

    def run(self, on_path: list[str]) -> list[str]:
        for folder in on_path:
            target = self._follow(folder)
            if target and stat.S_ISDIR(target.status.st_mode):
                self._add_folder_on_path(target)
        for reference in itertools.islice(self._references, _MAX_REFERENCES):  # It grows.
            if target := self._follow(reference):
                self._add_referenced(target)
        if any(map(self._was_replaced, filter(_is_top_entry, self._seen))):
            return []
        outermost: list[str] = []
        for path in sorted(self._shown):
            if not within_any(path, outermost + self._visible):
                outermost.append(path)
        return outermost[:_MAX_RULES]

    # What belongs to a toolchain

    def _add_folder_on_path(self, folder: Entry) -> None:
        if self._add_installation(folder.path) or self._show(folder.path):
            self._shown.update(folder.links)
            self._search_programs(folder.path)

    def _add_referenced(self, target: Entry) -> None:
        """A folder of modules, or a program. A lone program comes without its neighbours."""
        if stat.S_ISDIR(target.status.st_mode):
            if self._show(target.path):
                self._shown.update(target.links)
        elif self._add_installation(os.path.dirname(target.path)) or self._show(target.path):
            self._shown.update(target.links)
            if target.status.st_mode & stat.S_IXUSR:
                self._search_file(target, interpreter, _SHEBANG_BYTES)

    def _add_installation(self, folder: str) -> bool:
        """Shows the installation that a folder of programs is part of, if there is one."""
        before, modules, _ = f"{folder}/".partition("/node_modules/")
        if modules:  # Packages find each other there.
            return self._show(f"{before}/node_modules")
        prefix, name = os.path.split(folder)
        if name not in PROGRAM_FOLDERS:
            prefix = folder
        if prefix in PRIVATE_FOLDERS:
            return False
        if not any(os.path.lexists(f"{prefix}/{part}") for part in _INSTALLED):
            return False
        if not self._show(prefix):
            # Such as ~/.local, where `pip install --user` puts modules beside personal files.
            self._show(f"{prefix}/lib")
            return False
        if self._is_first_visit(f"{prefix}/"):
            self._search_programs(f"{prefix}/bin")
            self._search_python_settings(prefix)
        return True

    def _show(self, path: str) -> bool:
        status = self._look(path)
        if not status or stat.S_ISLNK(status.st_mode) or _others_can_write(status):
            return False
        if any(within(personal, path) for personal in self._personal):
            return False
        self._shown.add(path)
        return True

    # What a toolchain refers to

    def _search_programs(self, folder: str) -> None:
        if self._is_first_visit(folder):
            with contextlib.suppress(OSError):
                entries = (f"{folder}/{name}" for name in sorted(os.listdir(folder)))
                self._references += filter(os.path.isfile, entries)

    def _search_python_settings(self, prefix: str) -> None:
        for pattern, paths_in in _PYTHON_SETTINGS.items():
            for name in glob.iglob(pattern, root_dir=prefix):
                if settings := self._follow(f"{prefix}/{name}"):
                    self._search_file(settings, paths_in, _MAX_SETTINGS_BYTES)

    def _search_file(self, file: Entry, paths_in: Callable[[str], list[str]], size: int) -> None:
        if self._is_first_visit(file.path) and not within_any(file.path, self._ever_writable):
            self._references += filter(_in_tmp, paths_in(_start_of(file, size)))

    def _is_first_visit(self, path: str) -> bool:
        is_first = path not in self._searched
        self._searched.add(path)
        return is_first

    # Who could have written it

    def _follow(self, path: str) -> Entry | None:
        """Resolves a path as the kernel would, unless it leaves /tmp or cannot be trusted."""

        def look(step: str) -> os.stat_result | None:
            is_on_the_way = any(within(private, step) for private in PRIVATE_FOLDERS)
            return os.stat("/") if is_on_the_way else self._look(step)  # Any folder will do.

        found = links.follow(path, look, lambda link, _: within_any(link, self._ever_writable))
        return found if found and self._look(found.path) else None

    def _look(self, path: str) -> os.stat_result | None:
        """Its status, if it may be used. The folders above it have been looked at."""
        if path not in self._seen:
            self._seen[path] = status = self._trusted_status(path)
            if status and (path in self._writable or was_writable(path, status)):
                self._ever_writable.add(path)
        return self._seen[path]

    def _trusted_status(self, path: str) -> os.stat_result | None:
        if not _in_tmp(path) or path in PRIVATE_FOLDERS or within_any(path, self._closed):
            return None
        try:
            status = os.lstat(path)
        except (OSError, ValueError):
            return None
        if status.st_uid not in (os.geteuid(), 0):
            return None
        # In a sticky folder, others can add entries but not replace the user's.
        is_sticky = stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX
        if _others_can_write(status) and not is_sticky:
            return None
        if _is_top_entry(path) and _is_corrals(path):
            return None
        return status

    def _was_replaced(self, top: str) -> bool:
        """A session could make an entry and give up its claim just as the search came by."""
        then = self._seen[top]
        if not then:
            return False
        now = self._trusted_status(top)
        return not now or not os.path.samestat(then, now)


def _in_tmp(path: str) -> bool:
    return within_any(path, PRIVATE_FOLDERS)


def _is_top_entry(path: str) -> bool:
    return os.path.dirname(path) in PRIVATE_FOLDERS


def _is_corrals(top: str) -> bool:
    """Whether it is the folder of any daemon of the user's, or one of their sessions made it.

    native/src/cell/broker/registry.c describes the claims.
    """
    daemons = f"{paths.fallback_socket_folder()}-"
    folder, name = os.path.split(top)
    kind = "tmp-file" if folder == "/tmp" else "shm-file"
    return top.startswith(daemons) or bool(
        glob.glob(f"{daemons}*/*/claims/{kind}/{glob.escape(name)}")
    )


def _others_can_write(status: os.stat_result) -> bool:
    if stat.S_ISLNK(status.st_mode):
        return False
    if status.st_mode & stat.S_IWOTH:
        return True
    return bool(status.st_mode & stat.S_IWGRP) and not _is_users_own_group(status.st_gid)


def _is_users_own_group(gid: int) -> bool:
    """Many systems give each user a group, and a umask that lets the group write."""
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(gid)
    except KeyError:
        return False
    return group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}


def _start_of(file: Entry, size: int) -> str:
    """Empty unless it is still the regular file that was judged."""
    if not stat.S_ISREG(file.status.st_mode):
        return ""
    try:
        with open(os.open(file.path, os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as opened:
            is_same = os.path.samestat(os.fstat(opened.fileno()), file.status)
            return os.fsdecode(opened.read(size)) if is_same else ""
    except OSError:
        return ""


def interpreter(script: str) -> list[str]:
    line = script.partition("\n")[0]
    return line[2:].split()[:1] if line.startswith("#!") else []


def base_interpreter(config: str) -> list[str]:
    homes = re.findall(r"^home *= *(.*\S)", config, re.MULTILINE)
    return [f"{home}/{name}" for home in homes for name in ("python3", "python")]


def _module_folders(pth: str) -> list[str]:
    return [line.rstrip() for line in pth.splitlines()]


def _editable_project(direct_url: str) -> list[str]:
    """Every installer writes this file (PEP 610), however it makes the project importable."""
    try:
        origin = json.loads(direct_url)
        if origin["dir_info"]["editable"]:
            return [unquote(origin["url"].removeprefix("file://"))]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    return []


_IN_SITE_PACKAGES = {"*.pth": _module_folders, "*.dist-info/direct_url.json": _editable_project}
_PYTHON_SETTINGS: dict[str, Callable[[str], list[str]]] = {
    "pyvenv.cfg": base_interpreter,
    **{f"lib/*/site-packages/{name}": paths_in for name, paths_in in _IN_SITE_PACKAGES.items()},
}


def module_folders_of(site_packages: str) -> Iterator[str]:
    for pattern, paths_in in _IN_SITE_PACKAGES.items():
        for name in glob.iglob(pattern, root_dir=site_packages):
            yield from paths_in(read_text(f"{site_packages}/{name}", _MAX_SETTINGS_BYTES))
