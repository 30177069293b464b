"""Says which paths of a workspace may have changed, so that nothing has to walk it.

Inotify watches one folder at a time, and misses things: its queue overflows, watches run out, a
network file system says nothing of other machines, and a write through a hard link is reported only
under the name that was used. Each of those turns into more paths to look at, never into silence.
"""

import contextlib
import functools
import os
import select
import struct
from collections import Counter
from enum import IntFlag
from typing import ClassVar
from weakref import WeakSet

from corral_native.descriptors import inotify_add_watch, inotify_init, inotify_rm_watch
from corral_native.folder import Status

_MODIFY, _ATTRIB, _CLOSE_WRITE = 0x2, 0x4, 0x8
_CAME, _WENT = 0x80 | 0x100, 0x40 | 0x200  # Moved here or created, and moved away or deleted.
_NAMES = _CAME | _WENT
_SELF = 0x400 | 0x800  # Deleted, moved.
_UNMOUNT, _OVERFLOW, _IGNORED, _EXCL_UNLINK = 0x2000, 0x4000, 0x8000, 0x4000000
_MASK = _MODIFY | _ATTRIB | _CLOSE_WRITE | _NAMES | _SELF | _EXCL_UNLINK
_EVENT = struct.Struct("iIII")
_READS = 32  # For one drain, so that a busy command cannot keep it going.
_POLLED_LINKS = 32
_REMOTE = ("nfs", "cifs", "smb", "9p", "virtiofs", "fuse.", "ceph", "vboxsf", "lustre", "afs")


class Look(IntFlag):
    """How closely to look at a path. Its status is always compared."""

    STATUS = 0
    READ = 1  # A write through a mapping need not change the status.
    WRITTEN = 2  # By a system call, which the kernel counts against the writer.
    ENTRIES = 4
    TREE = 8
    GONE = 16  # From a folder that is left out, so the stored tree does not know it.


Dirty = dict[bytes, int]  # Sums of `Look`, by path. The workspace itself is b"".
_LOOKS = ((_MODIFY, int(Look.READ | Look.WRITTEN)), (_CLOSE_WRITE, 1), (_NAMES, int(Look.TREE)))


def merge(dirty: Dirty, more: Dirty) -> None:
    for path, look in more.items():
        dirty[path] = dirty.get(path, 0) | look


def allowance(name: str) -> int:
    """Most of the user's is left to their editor."""
    try:
        with open(f"/proc/sys/fs/inotify/max_user_{name}") as file:
            return int(file.read()) // 4
    except OSError:
        return 32 if name == "instances" else 2048


@functools.lru_cache(maxsize=64)
def is_remote(device: int) -> bool:
    number = f"{os.major(device)}:{os.minor(device)}"
    with open("/proc/self/mountinfo", errors="replace") as mounts:
        kinds = (line.partition(" - ")[2] for line in mounts if line.split()[2] == number)
        return next(kinds, "").startswith(_REMOTE)


def _times(path: bytes) -> tuple[int, int] | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_ctime_ns, status.st_size


class Watcher:
    _open: ClassVar[WeakSet["Watcher"]] = WeakSet()

    def __init__(self, root: bytes) -> None:
        self.fd: int | None = None
        self.unwatched: set[bytes] = set()  # Folders that are listed again each time.
        # In the last drain, how often each entry of a left-out folder came, less how often it went.
        self.turnover: Counter[bytes] = Counter()
        self._root = root
        self._folders: dict[int, bytes] = {}
        self._watches: dict[bytes, int] = {}
        self._left_out: set[bytes] = set()  # Watched only for what is taken out of them.
        self._linked: dict[bytes, tuple[int, int] | None] = {}
        self._queue = select.poll()
        self._most = allowance("watches")
        self._others = 0
        if len(self._open) < allowance("instances"):
            with contextlib.suppress(OSError):
                self.fd = inotify_init()
                self._queue.register(self.fd, select.POLLIN)
                self._open.add(self)

    def is_quiet(self) -> bool:
        """Whether nothing can have changed since the last drain. This is all that most calls do."""
        if self._queue.poll(0) or self.unwatched:
            return False
        return not (self._linked and self._changed_links())

    def _changed_links(self) -> list[bytes]:
        return [p for p, seen in self._linked.items() if _times(self._root + b"/" + p) != seen]

    def watch(self, folder: bytes, fd: int, *, left_out: bool = False) -> None:
        """Call this before listing the folder, which `fd` has open."""
        if not folder:
            others = self._open.copy() - {self}
            self._others = sum(len(other._folders) for other in others)
        has_room = folder in self._watches or self._others + len(self._folders) < self._most
        if not left_out:
            self.unwatched.add(folder)
        if self.fd is None or not has_room or is_remote(os.fstat(fd).st_dev):
            return
        try:
            watch = inotify_add_watch(
                self.fd, b"/proc/self/fd/%d" % fd, _NAMES if left_out else _MASK
            )
        except OSError:
            return
        if self._watches.get(folder) != watch:
            self.forget(folder)
        # A folder that has moved keeps its watch.
        self._watches.pop(self._folders.get(watch, folder), None)
        self._folders[watch], self._watches[folder] = folder, watch
        self.unwatched.discard(folder)
        if left_out:
            self._left_out.add(folder)
        else:
            self._left_out.discard(folder)

    def watch_link(self, path: bytes, status: Status) -> None:
        """For a file with other names, which may lie where nothing is watched."""
        if path in self._linked or len(self._linked) < _POLLED_LINKS:
            self._linked[path] = status.changed, status.size

    def forget(self, folder: bytes) -> None:
        self.unwatched.discard(folder)
        self._left_out.discard(folder)
        watch = self._watches.pop(folder, None)
        if watch is not None and self.fd is not None:
            del self._folders[watch]
            with contextlib.suppress(OSError):  # It went with its folder.
                inotify_rm_watch(self.fd, watch)

    def drain(self) -> Dirty:
        dirty: Dirty = {}
        self.turnover.clear()
        for path in self._changed_links():
            del self._linked[path]
            dirty[path] = Look.READ
        for _ in range(_READS):
            if self.fd is None or not self._queue.poll(0):
                break
            self._parse(os.read(self.fd, 1 << 16), dirty)
        return dirty

    def _parse(self, events: bytes, dirty: Dirty) -> None:
        at = 0
        while at < len(events):
            watch, mask, _, length = _EVENT.unpack_from(events, at)
            at += _EVENT.size + length
            name = events[at - length : at].rstrip(b"\0")
            folder = self._folders.get(watch)
            if mask & (_OVERFLOW | _UNMOUNT) or (folder == b"" and not name):
                dirty[b""] = Look.TREE
            elif folder is not None and name:
                path = folder + b"/" + name if folder else name
                if folder in self._left_out:
                    self.turnover[path] += -1 if mask & _WENT else 1
                    dirty.setdefault(path, Look.STATUS)
                else:
                    looks = sum(look for bits, look in _LOOKS if mask & bits)
                    dirty[path] = dirty.get(path, 0) | looks
            if mask & _IGNORED and folder is not None:
                del self._folders[watch], self._watches[folder]

    def close(self) -> None:
        """It can take the kernel some milliseconds."""
        self._open.discard(self)
        if self.fd is not None:
            fd, self.fd = self.fd, None
            os.close(fd)
