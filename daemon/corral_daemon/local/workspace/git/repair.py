"""The commit grant on a host with no seccomp notification, where no broker can guard git.

Commands get the real git folder writable, with its config, its hooks and all else that the grant
does not cover mounted read-only over it. A mount cannot keep a new file from appearing, so before
each result the guard's checks are made on what has changed, and what fails them is set aside.
"""

import contextlib
import glob
import os
import stat
import tempfile
import time
from collections.abc import Iterator

from corral_daemon.local.sandbox.paths import ResolvedPaths
from corral_daemon.local.workspace.git import folders, names
from corral_daemon.local.workspace.git.config import Refused
from corral_daemon.local.workspace.git.guard import Guard
from corral_daemon.policy.denial import Denial
from corral_native.cell import GitKind
from corral_native.watch import Watch

READ_ONLY_HERE = "on this host, with no seccomp notification, the commit grant does not cover it"

_SETTINGS = ("config", "config.worktree", "commondir", "gitdir", "locked", "info", "worktrees")
_HOLDING_COMMITS = ("objects", "refs", "reftable")
_CHECKED = (GitKind.CHECKED, GitKind.INDEX, GitKind.REF, GitKind.STATE, GitKind.TODO)
_ASIDE = "corral-set-aside-"
_TICK_NS = 20_000_000  # The clock that stamps files lags by up to this.


def _is_covered(name: str) -> bool:
    return name not in _SETTINGS and (name in _HOLDING_COMMITS or names.may_change(name))


def open_git_folders(paths: ResolvedPaths, watch: Watch) -> list[str]:
    """Adds the mounts to `paths`, and gives the git folders, with those of their worktrees."""
    opened = []
    for folder in paths.guarded:
        opened += [folder, *glob.glob(f"{glob.escape(folder)}/worktrees/*")]
    for folder in opened:
        paths.read_only.pop(folder, None)
        paths.write[folder] = 'git = "commit"'
        fixed = [name for name in os.listdir(folder) if not _is_covered(name)]
        for path in (f"{folder}/{name}" for name in (*fixed, "objects/info")):
            if not path.endswith(".lock") and path not in paths.write and os.path.exists(path):
                watch.add(path)
                paths.read_only.setdefault(path, READ_ONLY_HERE)
    return opened


class Repair:
    """For one view."""

    def __init__(self, paths: ResolvedPaths, git_folders: list[str]) -> None:
        self._guard = Guard(paths)
        self._paths = paths
        self._folders = git_folders
        self._since = 0
        self._known: set[str] = set()  # Entries of the git folders that no command made.
        self._good: dict[str, tuple[os.stat_result, bytes]] = {}  # The files that are checked.
        self._subfolders: dict[str, list[str]] = {}

    def trust(self) -> None:
        """No command is running, so all that is there is the user's own."""
        self._since = time.time_ns() - _TICK_NS
        self._known = {f"{f}/{name}" for f in self._folders for name in _names_in(f)}
        self._good = {path: self._read(path) for path in self._checked_files()}

    def check(self) -> list[Denial]:
        began = time.time_ns() - _TICK_NS
        denials = []
        for path, why in (*self._unwanted_entries(), *self._unfit_files()):
            try:
                why += self._set_aside(path)
            except OSError as error:
                why += f". It could not be undone ({error.strerror}), so mend it before using git"
            denials.append(Denial("git", path, why, None))
        self._since = began
        return denials

    def _read(self, path: str) -> tuple[os.stat_result, bytes]:
        status = os.lstat(path)
        known = self._good.get(path)
        if known and known[0].st_ctime_ns == status.st_ctime_ns < self._since:
            return known
        return status, folders.read_bytes(path)

    def _checked_files(self) -> Iterator[str]:
        for folder in self._folders:
            for inner in ("", "reftable/", *(f"{operation}/" for operation in names.OPERATIONS)):
                for name in (inner + name for name in _names_in(f"{folder}/{inner}")):
                    path = f"{folder}/{name}"
                    if name not in _SETTINGS and names.kind_of(name) in _CHECKED and _is_file(path):
                        yield path

    def _changed_refs(self) -> Iterator[str]:
        """One may have been written in place, which leaves no trace in its folder."""
        for folder in self._folders:
            for parent, _, files in os.walk(f"{folder}/refs"):
                for path in (f"{parent}/{name}" for name in files if not name.endswith(".lock")):
                    with contextlib.suppress(FileNotFoundError):
                        if _is_file(path) and os.lstat(path).st_ctime_ns >= self._since:
                            yield path

    def _unwanted_entries(self) -> Iterator[tuple[str, str]]:
        for folder in self._folders:
            for name in _names_in(folder):
                path = f"{folder}/{name}"
                if path in self._paths.read_only or name.startswith(_ASIDE):
                    continue
                if _is_covered(name):
                    for special in self._special_files(path):
                        yield special, "a link or a special file would lead the user's git astray"
                elif path not in self._known and not name.endswith(".lock"):
                    yield path, "the commit grant does not cover it"

    def _special_files(self, top: str) -> Iterator[str]:
        """Those that are new. A folder that has not changed is not listed again."""
        todo = [top]
        for path in todo:
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(path)
                is_new = status.st_ctime_ns >= self._since
                if not stat.S_ISDIR(status.st_mode):
                    if is_new and not stat.S_ISREG(status.st_mode):
                        yield path
                elif is_new or path not in self._subfolders:
                    if ~status.st_mode & stat.S_IRWXU:  # It must not hide what it holds.
                        os.chmod(path, status.st_mode | stat.S_IRWXU)
                    with os.scandir(path) as entries:
                        others = [e.path for e in entries if not e.is_file(follow_symlinks=False)]
                    self._subfolders[path] = others
                    todo += others
                else:
                    todo += self._subfolders[path]

    def _unfit_files(self) -> Iterator[tuple[str, str]]:
        for path in (*self._checked_files(), *self._changed_refs()):
            with contextlib.suppress(FileNotFoundError):
                status, data = self._read(path)
                good = self._good.get(path, (status, b""))[1]
                try:
                    fit = data if data == good else self._guard.fit(path, data, good)
                except Refused as refusal:
                    yield path, str(refusal)
                    continue
                if fit != data and os.path.basename(path) != "index":
                    folders.replace(path, fit)
                self._good[path] = status, fit
        for path in (f"{folder}/HEAD" for folder in self._folders):
            if path in self._good and not _is_file(path):
                yield path, "a repository needs it"

    def _set_aside(self, path: str) -> str:
        """What was done, as the end of a sentence."""
        done = ""
        if os.path.lexists(path):
            folder = self._paths.guarded_folder(path)
            assert folder
            aside = tempfile.mkdtemp(prefix=_ASIDE, dir=folder.path)
            os.rename(path, f"{aside}/{os.path.basename(path)}")
            done = f". It was moved to {aside}"
        if path in self._good:
            folders.replace(path, self._good[path][1])
            done += ". The earlier version is back"
        return done


def _names_in(folder: str) -> list[str]:
    try:
        return [] if os.path.islink(folder.rstrip("/")) else os.listdir(folder)
    except OSError:
        return []


def _is_file(path: str) -> bool:
    return os.path.isfile(path) and not os.path.islink(path)
