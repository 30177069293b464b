"""Undoes or finishes an interrupted patch, from its journal alone.

Time has passed since the kill, so playing the journal backwards would be wrong: the user may have
edited a file, and a command may have put a link where a folder was. A file is therefore touched
only if it is just as the patch can have left it, and no link is ever followed. That also keeps the
work within the paths that the patch was allowed to write, although no sandbox is around it: the
patch's own has gone, with its grants, and the next session's may be a narrower one.

This can be killed too. Each step may be repeated, and what to report is read off the files at the
end, so a second run arrives at the same files and the same report.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from corral_daemon.base.errors import shortage
from corral_daemon.executor.files import FileStatus
from corral_daemon.local.workspace.journal.record import Entry, Journal, KeptFolder, Progress

BLOCK = 256 << 10
_SET_ID = stat.S_ISUID | stat.S_ISGID
_CREATES = (Progress.CREATING, Progress.CREATED)
_REWRITES = (Progress.REWRITING, Progress.REWRITTEN)


class LeftAlone(NamedTuple):
    path: str
    original: str | None = None  # Where what it held before the patch is now.


def finish(journal: Journal) -> list[LeftAlone]:
    """All that a committed patch has still to do is to remove the files that it set aside."""
    left = []
    for entry in journal.entries:
        if entry.aside:
            with _if_possible(), _parent(entry.aside) as (folder, name):
                if _is_unchanged(os.lstat(name, dir_fd=folder), entry.status):
                    os.unlink(name, dir_fd=folder)
            if _exists(entry.aside):
                left.append(LeftAlone(entry.aside))
    return left


def roll_back(journal: Journal) -> list[LeftAlone]:
    """Raises OSError if a disk is full, or an original cannot be kept. It can then be run again."""
    progress = journal.progress
    begun = {i: e for i, e in enumerate(journal.entries) if progress[i] is not Progress.UNTOUCHED}
    inodes = {entry.source: entry.status.inode for entry in begun.values() if entry.status}
    # What frees space goes first: new files, and then the files that have grown.
    for index, entry in begun.items():
        if progress[index] in _CREATES:
            with _if_possible():
                _remove_created(entry, progress[index], inodes.get(entry.target))
    for index, entry in sorted(begun.items(), key=lambda item: _shrinkage(item[1])):
        if progress[index] in _REWRITES:
            with _if_possible():
                _restore_contents(journal, index, entry)
    for entry in reversed(begun.values()):
        _restore_names(entry)
    return _account_for(begun, KeptFolder(journal.name))


def _shrinkage(entry: Entry) -> int:
    return len(entry.old or b"") - len(entry.new)


def _remove_created(entry: Entry, progress: Progress, former_inode: int | None) -> None:
    if entry.target is None:
        return
    with _parent(entry.target) as (folder, name), _open(folder, name, os.O_RDONLY) as fd:
        status = os.fstat(fd)
        if status.st_ino == former_inode:  # An earlier run has put back the file that it replaced.
            return
        written = entry.new[: status.st_size] if progress is Progress.CREATING else entry.new
        if holds(fd, written):
            os.unlink(name, dir_fd=folder)


def _restore_contents(journal: Journal, index: int, entry: Entry) -> None:
    """The time of modification stays new, so that what was built meanwhile is built again."""
    if entry.target is None or entry.status is None or entry.old is None:
        return
    with _parent(entry.target) as (folder, name), _open(folder, name, os.O_RDWR) as fd:
        status = os.fstat(fd)
        if status.st_ino != entry.status.inode:
            return
        if journal.progress[index] is Progress.REWRITTEN:
            if not holds(fd, entry.new):
                return
            journal.note(index, Progress.REWRITING)
        else:
            data = os.pread(fd, max(len(entry.old), len(entry.new)) + 1, 0)
            if not is_half_written(data, entry.old, entry.new):
                return
        restore(fd, entry.old)
        # A write clears these bits. Any other change of mode is the user's.
        mode = os.fstat(fd).st_mode
        if mode != entry.status.mode and mode | (entry.status.mode & _SET_ID) == entry.status.mode:
            os.fchmod(fd, stat.S_IMODE(entry.status.mode))


def is_half_written(data: bytes, old: bytes, new: bytes) -> bool:
    """Whether a rewrite from `old` to `new`, or the undoing of one, can have stopped at `data`."""
    if len(data) > len(old):  # It is growing, or has grown and is being overwritten.
        if data[len(old) :] != new[len(old) : len(data)]:
            return False
        head = data[: len(old)]
        if len(data) < len(new):
            return head == old
        return old.endswith(head[_common_length(head, new) :])
    # An undo writes from the start too: some of the old, then some of the new, then the old again.
    restored = _common_length(data, old)
    patched = restored + _common_length(data[restored:], new[restored:])
    if len(data) == len(old):
        return data[patched:] == old[patched:]
    # It has shrunk, and may be growing back.
    return len(data) == len(new) == patched or len(new) < len(data) == restored


def _common_length(a: bytes, b: bytes) -> int:
    length, step, most = 0, BLOCK, min(len(a), len(b))
    while step:
        end = length + step
        if end <= most and a[length:end] == b[length:end]:
            length = end
        else:
            step //= 2
    return length


def _restore_names(entry: Entry) -> None:
    if entry.source and entry.aside and entry.status:
        with _if_possible(), _parent(entry.aside) as (folder, name):
            if _is_unchanged(os.lstat(name, dir_fd=folder), entry.status):
                _rename(folder, name, entry.source)
        if entry.target and _holds_original(entry.target, entry):
            with _if_possible(), _parent(entry.target) as (folder, name):
                if os.lstat(name, dir_fd=folder).st_ino == entry.status.inode:
                    _rename(folder, name, entry.source)
    for made in reversed(entry.folders):
        with _if_possible(), _parent(made) as (folder, name):
            os.rmdir(name, dir_fd=folder)


def _rename(folder: int, name: str, path: str) -> None:
    """Never over another file. Python has no RENAME_NOREPLACE, but a new link replaces nothing."""
    with _parent(path) as (new_folder, new_name):
        ends = {"src_dir_fd": folder, "dst_dir_fd": new_folder}
        try:
            os.link(name, new_name, follow_symlinks=False, **ends)
        except FileExistsError:
            here, there = os.lstat(name, dir_fd=folder), os.lstat(new_name, dir_fd=new_folder)
            if not os.path.samestat(here, there):  # Else an earlier run came this far.
                return
        except OSError:  # The name is free, but this file cannot have two.
            os.rename(name, new_name, **ends)
            return
        os.unlink(name, dir_fd=folder)


def _account_for(begun: dict[int, Entry], kept: KeptFolder) -> list[LeftAlone]:
    """What is not as it was before the patch. The originals of those files are kept."""
    left = []
    for index, entry in begun.items():
        if entry.source is None:
            continue
        place = kept.place_for(index, entry.source)
        if entry.aside and _exists(entry.aside):
            left.append(LeftAlone(entry.source, _keep_aside(entry.aside, kept, place)))
        elif os.path.lexists(place):
            left.append(LeftAlone(entry.source, place))
        elif entry.old is None:
            if not _exists(entry.source):
                left.append(LeftAlone(entry.source))
        elif not _holds_original(entry.source, entry):
            kept.write(place, entry.old)
            left.append(LeftAlone(entry.source, place))
    sources = {entry.source for entry in begun.values()}
    for entry in begun.values():
        if entry.target and entry.target not in sources and _exists(entry.target):
            left.append(LeftAlone(entry.target))
    return left


def _keep_aside(aside: str, kept: KeptFolder, place: str) -> str:
    """Where it is afterwards. It may be huge, so it is not copied to another file system."""
    with contextlib.suppress(OSError), _parent(aside) as (folder, name):
        kept.make()
        if not os.path.lexists(place):
            os.rename(name, place, src_dir_fd=folder)
            return place
    return aside


def _is_unchanged(now: os.stat_result, then: FileStatus | None) -> bool:
    """The device is left out, as its number can change when the machine restarts."""
    if then is None:
        return False
    return (now.st_ino, now.st_size, now.st_mtime_ns) == (then.inode, then.size, then.modified_ns)


def _holds_original(path: str, entry: Entry) -> bool:
    with _if_possible(), _parent(path) as (folder, name), _open(folder, name, os.O_RDONLY) as fd:
        return entry.old is not None and holds(fd, entry.old)
    return False


def _exists(path: str) -> bool:
    with _if_possible(), _parent(path) as (folder, name):
        os.lstat(name, dir_fd=folder)
        return True
    return False


@contextlib.contextmanager
def _if_possible() -> Iterator[None]:
    """What is gone or out of reach is left alone. A shortage will pass, so it stops the run."""
    try:
        yield
    except OSError as error:
        if shortage(error):
            raise


@contextlib.contextmanager
def _parent(path: str) -> Iterator[tuple[int, str]]:
    """The folder of `path`, reached through no link, and its name there."""
    *parts, name = path.split("/")[1:]
    flags = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
    folder = os.open("/", flags)
    try:
        for part in parts:
            outer, folder = folder, os.open(part, flags, dir_fd=folder)
            os.close(outer)
        yield folder, name
    finally:
        os.close(folder)


@contextlib.contextmanager
def _open(folder: int, name: str, flags: int) -> Iterator[int]:
    """Regular files only. Merely opening a device or a FIFO acts on it."""
    found = os.lstat(name, dir_fd=folder)
    if not stat.S_ISREG(found.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file")
    fd = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)
    try:
        if not os.path.samestat(found, os.fstat(fd)):
            raise OSError(errno.ESTALE, "It was replaced")
        yield fd
    finally:
        os.close(fd)


def holds(fd: int, data: bytes) -> bool:
    for start in range(0, len(data) + 1, BLOCK):
        block = os.pread(fd, BLOCK, start)
        if len(block) != min(BLOCK, len(data) - start) or not data.startswith(block, start):
            return False
    return True


def write_all(fd: int, data: bytes, start: int = 0, end: int | None = None) -> None:
    """Write that part of `data` at the same place in the file."""
    rest = memoryview(data)[start:end]
    while rest:
        count = os.pwrite(fd, rest, start)
        rest, start = rest[count:], start + count


def restore(fd: int, old: bytes) -> None:
    """Only the blocks that differ are written, so that little or no new space is needed."""
    if os.fstat(fd).st_size > len(old):
        os.ftruncate(fd, len(old))
    for start in range(0, len(old), BLOCK):
        if os.pread(fd, BLOCK, start) != old[start : start + BLOCK]:
            write_all(fd, old, start, start + BLOCK)
