"""Finds what is open in the private home: toolchains, settings, and what lies above the workspace.

The lists in policy/home.py cannot know every toolchain, so the search also starts at the client's
variables, and follows links, `#!` lines and Python's settings. Following everything would let a
command choose what the next session reads, by leaving a link in `.venv/bin`. So nothing is followed
that lies where commands can write or once could, unless it leads to a Python installation.

Opening the folder above each `bin` would not do either: that may be the home, or another project
with its `.env`. So only the usual parts of an installation are opened.

A search takes milliseconds. Its result is kept until something that it looked at changes.
"""

import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator

from corral import paths as own_paths
from corral_daemon.base.links import Entry
from corral_daemon.base.text import within, within_any
from corral_daemon.local.home.lookup import Lookup, Opened, Stamp
from corral_daemon.local.sandbox.copies import MAX_BYTES
from corral_daemon.local.sandbox.paths import with_parents
from corral_daemon.local.workspace import toolchains
from corral_daemon.local.workspace.git import config
from corral_daemon.local.workspace.git.folders import read_text
from corral_daemon.local.workspace.git.programs import NAMING_FILES
from corral_daemon.policy import defaults, home
from corral_daemon.policy.profile import Home, Profile
from corral_daemon.policy.protected import Found
from corral_daemon.policy.secrets.files import without_secrets

TOOLCHAIN = "a toolchain in the home"
_ABOVE = "tools look for it above the workspace"
_REPOSITORY = "the workspace's repository"
_FOR_GIT = "git's settings name it"

# A package manager fills these, with nothing that leads into a home.
_SYSTEM_FOLDERS = ("/usr/bin", "/usr/sbin", "/bin", "/sbin")
_USUAL_VENVS = (".venv", "venv", "env")
_PROJECT_FILES = ("package.json", "pyproject.toml", "requirements.txt")
_GIT_CONFIGS = (".gitconfig", ".config/git/config")
_GIT_INCLUDES = ("include.path", "includeif.*.path")
_GIT_AS_THEY_ARE = ("core.hookspath", "init.templatedir", "http.sslcainfo", "http.*.sslcainfo")
GITDIR_IN_HOME = re.compile(rb'("gitdir(?:/i)?:)~(?=/)')
_EXEC = re.compile(r"""\bexec +["']?((?:/|\$HOME/|\$\{HOME\}/|~/)[^\s"';$]+)""")
# These hold thousands of packages, and no settings.
_PACKAGE_STORE = re.compile(r"/(\.cache|\.m2|\.nuget|\.yarn|\.cargo|pkgs?)(/|$)")
_SCRIPT_BYTES = 4096
_MAX_OPEN = 1024
_MAX_KEPT = 64


_kept: dict[object, "_Search"] = {}


def search(profile: Profile) -> Opened:
    assert profile.home
    writable = [profile.workspace, *(rule.path for rule in profile.write)]
    # Commands that can write a whole home have no need to plant a link in it.
    writable = [root for root in writable if not any(within(h, root) for h in profile.home.folders)]
    # Most of the work is the same for every workspace, unless PATH leads into it.
    shared = _kept_search(profile, [], _Search.add_shared, None)
    if shared.files.has_looked_in(writable):
        shared = _kept_search(profile, writable, _Search.add_shared, None)
    place = (profile.workspace, profile.repository, (profile.found or Found()).named_by_git)
    own = _kept_search(profile, writable, _Search.add_for_workspace, place)
    one, other = shared.found, own.found
    settings = one.settings | other.settings
    opened = other.open | one.open
    return Opened(
        {path: opened[path] for path in _outermost(opened.keys() - settings)},
        settings,
        one.names_home_to_git,
        one.links | other.links,
        one.linked_credentials,
        one.watched,
        shared.files.stamps | own.files.stamps,
    )


def _kept_search(
    profile: Profile, writable: list[str], add: Callable[["_Search"], None], place: object
) -> "_Search":
    assert profile.home
    key = (profile.home, tuple(writable), place)
    made = _kept.get(key)
    if not (made and made.files.still_holds()):
        if len(_kept) >= _MAX_KEPT:
            _kept.clear()
        made = _Search(profile, profile.home, writable)
        add(made)
        _kept[key] = made
    return made


def _outermost(paths: Iterable[str]) -> list[str]:
    kept: list[str] = []
    for path in sorted(paths, key=lambda path: path.split("/")):
        if not (kept and within(path, kept[-1])):
            kept.append(path)
    return kept[:_MAX_OPEN]


def places(where: Home, names: list[str], folders: tuple[str, ...]) -> Iterator[str]:
    """Each name in each of the home `folders`, and wherever a variable has moved it."""
    for folder in folders:
        yield from (f"{folder}/{name}" for name in names)
    for variable, value in where.variables:
        usual = home.MOVED_BY.get(variable) or defaults.MOVED_BY.get(variable)
        for moved in filter(os.path.isabs, value.split(":") if usual else ()):
            inside = (name for name in names if within(name, usual or ""))
            yield from (moved + name.removeprefix(usual or "") for name in inside)


class _Search:
    def __init__(self, profile: Profile, where: Home, writable: list[str]) -> None:
        self._profile = profile
        self._where = where
        self.found = Opened()
        self.files = Lookup(list(where.private), [*writable, own_paths.cache_folder()])
        self._closed = [rule.path for rule in (*profile.credentials, *profile.own)]
        # A folder that holds one of these is more than a toolchain.
        self._personal = with_parents([*where.private, *self._closed, own_paths.cache_folder()])
        self._searched: set[tuple[str, str]] = set()

    def add_shared(self) -> None:
        where, files, found = self._where, self.files, self.found
        for folder in where.private:
            files.depend_on(folder, whole=False)
        self._add_settings()
        for path, stamp in files.stamps.items():
            if path in where.private or (files.is_private(path) and os.path.isdir(path)):
                found.watched[path] = stamp[0] if stamp else None
        for path in self._closed:
            entry = files.follow(path, any_link=True) if files.is_private(path) else None
            if entry and entry.links:
                found.linked_credentials.add(path)
        for path in places(where, home.TOOLCHAINS, where.folders):
            self._add_known_toolchain(files.follow(path))
        for path in places(where, list(home.PROGRAM_FOLDERS), where.folders[:1]):
            self._add_folder_on_path(path)
        for variable, value in where.variables:
            for path in filter(os.path.isabs, map(self._expanded, value.split(":"))):
                self._add_named_by(variable, path)
        self._add_program(sys.executable)

    def add_for_workspace(self) -> None:
        for name in _USUAL_VENVS:
            self._add_base_python(f"{self._profile.workspace}/{name}")
        self._add_above_workspace()
        self._add_named_by_repository()

    def _expanded(self, path: str) -> str:
        return re.sub(r"^(~|\$HOME|\$\{HOME\})(?=/|$)", lambda _: self._where.folders[0], path)

    def _is_first(self, kind: str, path: str) -> bool:
        is_first = (kind, path) not in self._searched
        self._searched.add((kind, path))
        return is_first

    def _open(self, entry: Entry | None, origin: str = TOOLCHAIN) -> bool:
        """Whether it is open now. Outside the private folders, all is."""
        if not entry or entry.path in self._personal or within_any(entry.path, self._closed):
            return False
        self.found.links.update(entry.links)
        if self.files.is_private(entry.path) and (entry.is_file or entry.is_folder):
            self.found.open.setdefault(entry.path, (origin, entry.status.st_ino))
        return True

    def _open_entries(self, folder: Entry, wanted: list[str]) -> None:
        self.found.links.update(folder.links)
        if len(wanted) < len(self.files.names_in(folder.path)) or not self._open(folder):
            for name in wanted:
                entry = self.files.follow(f"{folder.path}/{name}")
                if entry and (not entry.links or within(entry.path, folder.path)):
                    self._open(entry)

    # Settings

    def _add_settings(self) -> None:
        where = self._where
        for pattern in places(where, home.SETTINGS, where.folders[:1]):
            for entry in self.files.matching(pattern):
                self._copy(entry)
        for path in ("/etc/gitconfig", *places(where, list(_GIT_CONFIGS), where.folders[:1])):
            self._add_named_by_git(path)

    def _copy(self, entry: Entry) -> None:
        if entry.is_file:
            self.found.settings.add(entry.path)
            self.found.links.update(entry.links)

    def _copy_if_secret(self, entry: Entry) -> bool:
        """Each copy costs a look before every command, so a file with no secret gets none."""
        text = self.files.read(entry, MAX_BYTES) if entry.is_file else b""
        if without_secrets(os.path.basename(entry.path), text) == text:
            return False
        self._copy(entry)
        return True

    def _add_named_by_git(self, path: str) -> None:
        file = self.files.follow(path)
        if not (file and self._is_first("git", file.path)):
            return
        if self.files.could_be_planted(file.path):
            return
        text = self.files.read(file, MAX_BYTES)
        if GITDIR_IN_HOME.search(text):
            self.found.names_home_to_git.add(file.path)
        for setting in config.read(os.fsdecode(text)):
            named = self._expanded(setting.value)
            if setting.key in _GIT_INCLUDES:
                named = os.path.join(os.path.dirname(path), named)
                self._add_named_by_git(named)
            elif setting.key not in NAMING_FILES + _GIT_AS_THEY_ARE or not os.path.isabs(named):
                continue
            entry = self.files.follow(named)
            if setting.key in _GIT_AS_THEY_ARE:
                self._open(entry, _FOR_GIT)
            elif entry and not within_any(entry.path, self._closed):
                self._copy(entry)

    def _add_named_by_repository(self) -> None:
        """Git stops at a file that it cannot read, and may pass over such a hook."""
        named, repository = (self._profile.found or Found()).named_by_git, self._profile.repository
        if not (repository and any(named)):
            return
        # The config of a repository inside another workspace is only watched, and not read-only.
        if self.files.could_be_planted(os.path.dirname(os.path.dirname(repository.folder))):
            return
        for entry in filter(None, map(self.files.follow, named.includes + named.files)):
            if not within_any(entry.path, self._closed):
                self._copy(entry)
        for path in named.programs:
            self._open(self.files.follow(path), _FOR_GIT)

    def _add_above_workspace(self) -> None:
        files, repository = self.files, self._profile.repository
        for path in repository or ():
            self._open(files.follow(path), _REPOSITORY)
        for folder in filter(files.is_private, with_parents([self._profile.workspace])):
            if folder == self._profile.workspace:
                continue
            for name in files.names_in(folder, home.IN_PARENT_FOLDERS.fullmatch):
                entry = files.follow(f"{folder}/{name}")
                if entry and not self._copy_if_secret(entry):
                    self._open(entry, _ABOVE)
            for entry in files.matching(f"{folder}/.cargo/config*"):
                self._copy(entry)

    # Toolchains

    def _add_known_toolchain(self, entry: Entry | None) -> None:
        if not (entry and self._open(entry) and self.files.is_private(entry.path)):
            return
        if not _PACKAGE_STORE.search(entry.path):
            for pattern in home.INSTALLATIONS_IN_TOOLCHAIN:
                for prefix in self.files.matching(f"{entry.path}/{pattern}"):
                    self._copy_secrets_in(prefix)

    def _copy_secrets_in(self, prefix: Entry) -> None:
        if prefix.is_folder and self._is_first("secrets", prefix.path):
            for pattern in home.SETTINGS_IN_INSTALLATION:
                for entry in self.files.matching(f"{prefix.path}/{pattern}"):
                    if within(entry.path, prefix.path):
                        self._copy_if_secret(entry)

    def _add_named_by(self, variable: str, path: str) -> None:
        if variable == "PATH":
            self._add_folder_on_path(path)
        elif variable == home.SCRIPTS_VARIABLE:
            self._add_script(path)
        elif home.NAMES_MODULES.fullmatch(variable):
            self._add_modules(path)
        elif home.NAMES_PROGRAM.fullmatch(variable):
            self._add_program(path)
        elif home.NAMES_CERTIFICATES.fullmatch(variable):
            entry = self.files.follow(path) if self.files.is_private(path) else None
            if entry and entry.is_file and b"PRIVATE KEY" not in self.files.read(entry, MAX_BYTES):
                self._open(entry)
        elif self.files.is_private(path) and self.files.follow(f"{path}/bin"):
            self._add_installation(self.files.follow(path))

    def _add_folder_on_path(self, path: str) -> None:
        files = self.files
        folder = None if path in _SYSTEM_FOLDERS else files.follow(path)
        if not (folder and folder.is_folder):
            return
        self.found.links.update(folder.links)
        if not self._is_first("programs", folder.path):
            return
        self._add_around(folder.path)
        if files.is_private(folder.path):
            names = [name for name in files.names_in(folder.path) if not name.startswith(".")]
            if os.path.basename(folder.path) not in (*toolchains.PROGRAM_FOLDERS, ".bin"):
                names = [name for name in names if self._is_program(f"{folder.path}/{name}")]
            self._open_entries(folder, names)
        if not files.could_be_planted(folder.path):
            files.depend_on(folder.path)
            for reference in _references_in(folder.path, files.stamps[folder.path]):
                self._add_program(self._expanded(reference))

    def _is_program(self, path: str) -> bool:
        entry = self.files.follow(path)
        return entry is not None and entry.is_program

    def _add_program(self, path: str) -> None:
        if not self._is_first("program", path):
            return
        # A virtual environment's `python` is a link, and needs what lies around the link.
        folder = self.files.follow(os.path.dirname(path))
        if folder and self.files.look(f"{os.path.dirname(folder.path)}/pyvenv.cfg"):
            self._add_around(folder.path)
        program = self.files.follow(path)
        if program and program.is_program and self._open(program):
            self._add_around(os.path.dirname(program.path))
            if not self.files.could_be_planted(program.path):
                for reference in _references_of(program.path):
                    self._add_program(self._expanded(reference))

    def _add_around(self, folder: str) -> None:
        """The installation that a folder of programs is part of, if there is one."""
        before, modules, _ = f"{folder}/".partition("/node_modules/")
        above, name = os.path.split(folder)
        if modules:  # Packages find each other there.
            self._open(self.files.follow(f"{before}/node_modules"))
        else:
            prefix = above if name in toolchains.PROGRAM_FOLDERS else folder
            self._add_installation(self.files.follow(prefix))

    def _add_installation(self, prefix: Entry | None) -> None:
        files = self.files
        if not prefix or prefix.path in self._personal or not self._is_first("top", prefix.path):
            return
        if files.look(f"{prefix.path}/pyvenv.cfg"):
            self._add_named_by_venv(prefix.path)
        if not files.is_private(prefix.path):
            return
        names = files.names_in(prefix.path)
        parts = [name for name in names if home.INSTALLATION_PARTS.fullmatch(name)]
        if set(parts) <= set(toolchains.PROGRAM_FOLDERS):
            return  # It may be a folder for anything.
        if ".git" not in names:
            parts += filter(home.UNPACKED_PARTS.fullmatch, names)
        others = (name for name in names if name not in parts and not name.startswith("."))
        parts += [name for name in others if self._is_program(f"{prefix.path}/{name}")]
        self._open_entries(prefix, parts)
        self._copy_secrets_in(prefix)

    def _add_modules(self, path: str) -> None:
        """Often a project, whose hidden files are no part of its code."""
        entry = self.files.follow(path)
        if not entry or entry.path in self._personal or not self.files.is_private(entry.path):
            return
        if entry.is_folder:
            names = self.files.names_in(entry.path)
            self._open_entries(entry, [name for name in names if not name.startswith(".")])
        else:
            self._open(entry)

    def _add_script(self, path: str) -> None:
        """With the project that it belongs to, whose top may be the folder above its own."""
        script = self.files.follow(path)
        if script and script.is_file and self._open(script):
            folder = os.path.dirname(script.path)
            self._add_around(folder)
            for top in (folder, os.path.dirname(folder)):
                if any(self.files.look(f"{top}/{name}") for name in _PROJECT_FILES):
                    self._add_modules(top)
                    self._add_around(f"{top}/.venv/bin")

    def _add_named_by_venv(self, venv: str) -> None:
        self._add_base_python(venv)
        if not self.files.could_be_planted(venv):
            for packages in self.files.matching(f"{venv}/lib/*/site-packages"):
                self.files.depend_on(packages.path)
                for path in _modules_named_in(packages.path, self.files.stamps[packages.path]):
                    self._add_modules(path)

    def _add_base_python(self, venv: str) -> None:
        """Whoever wrote the venv, an installation of Python is safe to open."""
        files = self.files
        files.depend_on(f"{venv}/pyvenv.cfg")
        named = toolchains.base_interpreter(read_text(f"{venv}/pyvenv.cfg"))
        for path in [f"{venv}/bin/python", *named] if named else ():
            python = files.follow(path, any_link=True)
            prefix = os.path.dirname(os.path.dirname(python.path)) if python else ""
            if python and any(files.matching(f"{prefix}/lib/python*/os.py")):
                self.found.links.update(python.links)
                self._add_installation(files.follow(prefix))


@functools.lru_cache(maxsize=256)
def _references_in(folder: str, _stamp: Stamp) -> list[str]:
    """What a folder's programs lead to elsewhere. Some folders have hundreds of them."""
    found: dict[str, None] = {}
    try:
        entries = list(os.scandir(folder))
    except OSError:
        return []
    for entry in entries:
        if not entry.is_symlink():
            found |= dict.fromkeys(_references_of(entry.path))
        elif os.path.dirname(os.path.realpath(entry.path)) != folder:
            found[entry.path] = None
    return list(found)


def _references_of(program: str) -> list[str]:
    """A script's interpreter, and the program that a wrapper hands over to."""
    script = read_text(program, _SCRIPT_BYTES)
    interpreter = toolchains.interpreter(script)
    return [*filter(os.path.isabs, interpreter), *_EXEC.findall(script)] if interpreter else []


@functools.lru_cache(maxsize=64)
def _modules_named_in(packages: str, _stamp: Stamp) -> list[str]:
    return list(filter(os.path.isabs, toolchains.module_folders_of(packages)))
