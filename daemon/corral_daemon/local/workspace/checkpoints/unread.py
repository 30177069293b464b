"""Before a restore, records what calls have left where a scan could not read it.

A scan passes over a folder that a command has closed with `chmod`, and keeps no copy of a file that
is closed or too large. A restore would then miss what changed in the folder, and could not replace
the file without losing it. But a restore may lend itself permissions, and is rare enough to afford
a large copy.
"""

import contextlib
import os
import stat
from collections.abc import Iterator

from corral_daemon.base import limits
from corral_daemon.local.workspace.checkpoints.history import Change, History, Mark, net, split
from corral_daemon.local.workspace.checkpoints.opening import opened
from corral_daemon.local.workspace.checkpoints.recorder import Recorder
from corral_daemon.local.workspace.checkpoints.restore import Selection, lent
from corral_daemon.local.workspace.checkpoints.store import is_folder
from corral_daemon.local.workspace.checkpoints.watcher import Look
from corral_native.folder import read_files

_TO_LIST = stat.S_IRUSR | stat.S_IXUSR
_COPIED_BYTES = 128 << 20  # For one restore. They pass through memory.


def record_unread(recorder: Recorder, history: History, mark: Mark, selected: Selection) -> None:
    """For the calls since `mark`."""
    changes = _by_calls(history, mark)
    # A write through a mapping that is still open has caused no event, and must not be lost.
    recorder.scan(history, {change.path: Look.READ for change in changes}, None)
    with opened(history.root) as root, contextlib.ExitStack() as stack:
        seen: set[bytes] = set()
        while closed := {change.path for change in changes if _closes_folder(change)} - seen:
            seen |= closed
            for folder in sorted(closed):
                with contextlib.suppress(OSError):
                    stack.enter_context(_looked_into(recorder, history, root, folder))
            changes = _by_calls(history, mark)  # They may hold closed folders themselves.

        disk = os.statvfs(history.store.folder)
        room = min(_COPIED_BYTES, disk.f_bavail * disk.f_frsize // 4)
        for change in net(changes):
            if selected(change.path) and _needs_copy(history, change):
                with contextlib.suppress(OSError):
                    size = _copy(history, root, change.path, room)
                    recorder.stored_bytes += size
                    room -= size


def _by_calls(history: History, mark: Mark) -> list[Change]:
    return [change for change in history.since(mark) if change.by_call]


def _closes_folder(change: Change) -> bool:
    new = change.new
    return bool(new and new.kept and is_folder(new) and new.mode & _TO_LIST != _TO_LIST)


@contextlib.contextmanager
def _looked_into(recorder: Recorder, history: History, root: int, folder: bytes) -> Iterator[None]:
    """What differs inside is the work of the call that closed it: nobody has got in since."""
    author = history.last_author(folder)
    if author is None:
        yield
        return
    try:
        with opened(folder, root) as fd, lent(fd, _TO_LIST):
            recorder.scan(history, {folder: Look.TREE}, author)
            yield
    finally:
        recorder.scan(history, {folder: Look.STATUS}, author)


def _needs_copy(history: History, change: Change) -> bool:
    """A new file that is too large stays, as it may be all that is left of one that was moved."""
    new = change.new
    if not new or new.kept or not stat.S_ISREG(new.mode) or split(change.path)[1] == b".git":
        return False
    return history.has(change.old) if change.old else new.size <= limits.RECORDED_FILE_BYTES


def _copy(history: History, root: int, path: bytes, room: int) -> int:
    """Gives the bytes that it stored."""
    entry = history.entry(path)
    if entry is None or entry.version.kept:
        return 0
    folder, name = split(path)
    with opened(folder, root) as parent:
        fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
        try:
            # Another name may be outside the workspace, where nothing is to be opened up.
            with lent(fd, stat.S_IRUSR if os.fstat(fd).st_nlink == 1 else 0):
                [(status, data)] = read_files(parent, [name], room, room)
        finally:
            os.close(fd)
    recorded = entry.inode, entry.modified, entry.version.size
    if data is None or (status.inode, status.modified, len(data)) != recorded:
        return 0
    history.keep(path, entry.version, data)
    return len(data)
