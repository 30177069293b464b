"""Works out what taking back some calls means, and writes it.

Putting the whole tree back as it was would also undo the user's own work. So only paths that calls
changed are touched, and each goes back to what the first of those calls found there.

Like a scan, this has no sandbox and follows no link. A file is replaced by a rename, never written
in place, where a hard link could carry the write elsewhere. Every step can be repeated, which is
how a restore that was killed is finished.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from corral_daemon.local.workspace.checkpoints.history import Change, History, Mark, parents, split
from corral_daemon.local.workspace.checkpoints.opening import opened
from corral_daemon.local.workspace.checkpoints.store import Version, is_folder

Targets = dict[bytes, Version | None]
Selection = Callable[[bytes], bool]

_NEW_FOLDER = Version(stat.S_IFDIR | 0o755)
_SQLITE_HEADER = b"SQLite format 3\0"
_SQLITE_SUFFIXES = (b"-wal", b"-shm", b"-journal")


def everything(path: bytes) -> bool:
    return True


@dataclass
class Plan:
    targets: Targets = field(default_factory=dict)
    conflicts: set[bytes] = field(default_factory=set)
    unrecorded: set[bytes] = field(default_factory=set)
    only_copies: set[bytes] = field(default_factory=set)  # Those of them that force would restore.


def plan_undo(history: History, changes: list[Change], selected: Selection, *, force: bool) -> Plan:
    """Of the calls' among `changes`. The tree must be up to date. Conflicts have targets too."""
    databases = _databases(history, changes)
    chosen = {database for path, database in databases.items() if selected(path)}
    touched: set[bytes | None] = set()  # The databases that a call has changed so far.
    first: Targets = {}  # What the first call found at each path.
    last: Targets = {}  # What the last one left.
    edited: set[bytes] = set()
    folders: dict[bytes, Version] = {}  # As they last were, for those that must be made again.
    for path, old, new, by_call in changes:
        if old and is_folder(old):
            folders[path] = old
        if by_call:
            first.setdefault(path, old)
            if last.get(path, old) != old:
                edited.add(path)
            last[path] = new
            touched.add(databases.get(path))
        elif path in databases and databases[path] in touched:
            first.setdefault(path, old)
            edited.add(path)

    plan = Plan()
    for path in first:
        if not (selected(path) or databases.get(path) in chosen):
            continue
        target, now = first[path], history.version(path)
        if now == target:
            continue
        # Removing what has no copy could not be undone, and it may be all that is left of a file.
        is_only_copy = now is not None and not now.kept
        is_off_limits = is_folder(now) or split(path)[1] == b".git"
        if not history.has(target) or (is_only_copy and is_off_limits):
            plan.unrecorded.add(path)
            continue
        if is_only_copy and not force:
            plan.unrecorded.add(path)
            plan.only_copies.add(path)
            continue
        plan.targets[path] = target
        if path in edited or now != last[path]:
            plan.conflicts.add(path)

    for path in [path for path, target in plan.targets.items() if target]:
        for folder in parents(path):
            now = history.version(folder)
            if is_folder(plan.targets.get(folder, now)):
                break
            plan.targets[folder] = folders.get(folder, _NEW_FOLDER)
            if now and now != last.get(folder):
                plan.conflicts.add(folder)
    for path in sorted(plan.targets, reverse=True):
        if is_folder(history.version(path)) and not is_folder(plan.targets[path]):
            _plan_removal(history, plan, path)
    return plan


def _databases(history: History, changes: list[Change]) -> dict[bytes, bytes]:
    """The SQLite database that each of some files is part of.

    SQLite applies a log to whatever database it finds beside it. So the two go back together, or
    the result is corrupt.
    """
    logs = (change.path for change in changes if change.path.endswith(_SQLITE_SUFFIXES))
    versions = {name: history.version(name) for name in {log.rpartition(b"-")[0] for log in logs}}
    for path, old, _, _ in changes:
        if old and old.size and path in versions:
            versions[path] = old
    return {
        name + suffix: name
        for name, version in versions.items()
        if version and history.has(version) and history.data(version).startswith(_SQLITE_HEADER)
        for suffix in (b"", *_SQLITE_SUFFIXES)
    }


def _plan_removal(history: History, plan: Plan, folder: bytes) -> None:
    """For a folder that is to go, and may hold things that are not."""
    inside = (folder + b"/" + name for name in history.entries(folder))
    if all(plan.targets.get(path, True) is None for path in inside):
        return
    staying = {p: v for p, v in history.beneath(folder) if plan.targets.get(p, True) is not None}
    if plan.targets[folder] is None:
        del plan.targets[folder]
        plan.conflicts.discard(folder)
    elif all(version.kept for version in staying.values()):
        plan.targets |= dict.fromkeys(staying)
        plan.conflicts.update(staying)
    else:
        del plan.targets[folder]
        plan.unrecorded.add(folder)


def plan_copy(history: History, mark: Mark, selected: Selection) -> Plan:
    """The whole tree as it was at `mark`, for an empty folder."""
    tree: Targets = dict(history.beneath(b""))
    for change in reversed(history.since(mark)):
        tree[change.path] = change.old
    plan = Plan()
    for path, version in tree.items():
        if version and selected(path) and history.has(version):
            plan.targets[path] = version
            plan.targets |= {folder: tree.get(folder) or _NEW_FOLDER for folder in parents(path)}
        elif version and selected(path):
            plan.unrecorded.add(path)
    return plan


def temporary_name(token: str) -> bytes:
    """Each restore has its own, so that no file of the workspace can be in its way."""
    return b".corral-restoring-" + token.encode()


def write(history: History, root: int, targets: Targets, temporary: bytes) -> dict[bytes, str]:
    """Does all that it can, and gives the paths that failed, each with the reason."""
    failed: dict[bytes, str] = {}

    def attempt(step: Callable[[int, bytes, Version | None], None], path: bytes) -> None:
        folder, name = split(path)
        try:
            with _writable(folder, root) as fd:
                step(fd, name, targets[path])
        except OSError as error:
            is_clear = step is _clear and error.errno in (errno.ENOENT, errno.ENOTDIR)
            if not is_clear:
                failed.setdefault(path, error.strerror or str(error))

    def make(fd: int, name: bytes, target: Version | None) -> None:
        if is_folder(target):
            with contextlib.suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=fd)
        elif target:
            _replace(fd, name, temporary, target.mode, history.data(target))

    order = sorted(targets)
    for path in reversed(order):
        attempt(_clear, path)
    for path in order:
        if targets[path]:
            attempt(make, path)
    for path in reversed(order):
        if is_folder(targets[path]):
            attempt(_set_folder_mode, path)
    return failed


def remove_temporaries(root: int, targets: Iterable[bytes], temporary: bytes) -> None:
    """Those of a restore that was killed."""
    for folder in {split(path)[0] for path in targets}:
        with contextlib.suppress(OSError), _writable(folder, root) as fd:
            os.unlink(temporary, dir_fd=fd)


def set_mode(fd: int, mode: int) -> None:
    os.chmod(f"/proc/self/fd/{fd}", stat.S_IMODE(mode))  # `fchmod` takes no O_PATH descriptor.


@contextlib.contextmanager
def lent(fd: int, permissions: int) -> Iterator[None]:
    """A command may have taken the user's own permissions away. They are lent back."""
    mode = os.fstat(fd).st_mode
    if mode & permissions == permissions:
        yield
        return
    set_mode(fd, mode | permissions)
    try:
        yield
    finally:
        set_mode(fd, mode)


@contextlib.contextmanager
def _writable(folder: bytes, root: int) -> Iterator[int]:
    with contextlib.ExitStack() as stack:
        fd, names = root, [b"", *filter(None, folder.split(b"/"))]
        for depth, name in enumerate(names, 1):
            fd = stack.enter_context(opened(name, fd))
            needed = stat.S_IXUSR | (stat.S_IWUSR if depth == len(names) else 0)
            stack.enter_context(lent(fd, needed))
        yield fd


def _clear(fd: int, name: bytes, target: Version | None) -> None:
    """Removes what is there, unless it can stay or be replaced in one step."""
    with contextlib.suppress(FileNotFoundError):
        if stat.S_ISDIR(os.lstat(name, dir_fd=fd).st_mode):
            if not is_folder(target):
                _remove_folder(fd, name)
        elif target is None or is_folder(target):
            os.unlink(name, dir_fd=fd)


def _remove_folder(fd: int, name: bytes) -> None:
    """Pipes and sockets are not recorded, so the plan does not know of them. They hold no data."""
    try:
        os.rmdir(name, dir_fd=fd)
    except OSError as error:
        if error.errno != errno.ENOTEMPTY:
            raise
        with opened(name, fd) as folder, lent(folder, stat.S_IRWXU):
            for inner in os.listdir(f"/proc/self/fd/{folder}"):
                mode = os.lstat(inner, dir_fd=folder).st_mode
                if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
                    os.unlink(inner, dir_fd=folder)
        os.rmdir(name, dir_fd=fd)


def _replace(fd: int, name: bytes, temporary: bytes, mode: int, data: bytes) -> None:
    try:
        if stat.S_ISLNK(mode):
            os.symlink(data, temporary, dir_fd=fd)
        else:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with open(os.open(temporary, flags, 0o600, dir_fd=fd), "wb") as file:
                file.write(data)
                file.flush()
                os.fchmod(file.fileno(), stat.S_IMODE(mode))
        os.rename(temporary, name, src_dir_fd=fd, dst_dir_fd=fd)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(temporary, dir_fd=fd)
        raise


def _set_folder_mode(fd: int, name: bytes, target: Version | None) -> None:
    assert target
    with opened(name, fd) as folder:
        set_mode(folder, target.mode)
