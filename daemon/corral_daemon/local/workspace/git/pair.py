"""One git folder of the host and its private copy: what each holds, and what was last agreed."""

import hashlib
import os
import re
import stat
import time
from dataclasses import dataclass
from typing import NamedTuple

from corral_daemon.local.workspace.git import index, names, objects, refs
from corral_daemon.local.workspace.git.mounts import HOST_MOUNT
from corral_daemon.local.workspace.git.tree import (
    ABSENT,
    FOLDER,
    Changed,
    Content,
    Locked,
    Stamp,
    Tree,
    Unfit,
)

_WALKED = ("refs", "logs", "hooks", "info", *names.OPERATIONS)
_APART = ("objects", "rr-cache", HOST_MOUNT, *names.NESTS)
# A file can change twice within one tick of the file system's clock, and keep its stamp.
_TICK_NS = 50_000_000
# The index must be whole to be checked, and packing would only duplicate the host's objects.
_OVERRIDES = b"""
[core]
\tsplitIndex = false
[index]
\tsparse = false
[gc]
\tauto = 0
[maintenance]
\tauto = false
"""
_UNKNOWN = Stamp(0)


class Digest(NamedTuple):
    size: int
    hash: bytes


def summary(name: str, content: Content) -> Content | Digest:
    """What is remembered of a file."""
    if not isinstance(content, bytes) or len(content) <= 2048 or name in ("index", refs.PACKED):
        return content
    return Digest(len(content), hashlib.sha256(content).digest())


@dataclass(slots=True)
class Record:
    host: Stamp | None = None
    copy: Stamp | None = None
    agreed: Content | Digest = None


class Pair:
    def __init__(
        self, host: int, copy: int, folder: str, prefix: str, common: "Pair | None"
    ) -> None:
        """`prefix` leads from the outermost git `folder` to this. A worktree's has a `common`."""
        self.host, self.copy = Tree(host, prefix), Tree(copy, prefix)
        self.path = os.path.join(folder, prefix).rstrip("/")
        self.common = common or self
        self.records: dict[str, Record] = {}
        self.in_host: dict[str, Stamp] = {}
        self.in_copy: dict[str, Stamp] = {}
        # Those that commands took out of the host's index, as by switching branches.
        self.former_gitlinks: set[bytes] = set()
        self.was_locked = False
        self._borrowed = os.path.join(folder, HOST_MOUNT, prefix)
        self._began = self._settled = 0

    def algorithm(self) -> str:
        return index.algorithm_of(self.common.host.read("config") or b"")

    def look_at_copy(self) -> None:
        self._began = time.time_ns()
        self.in_copy = _scan(self.copy)

    def read_copy(self, name: str) -> bytes | None:
        """As it is now, which may be later than the look."""
        data, stamp = self.copy.snapshot(name)
        if stamp:
            self.in_copy[name] = stamp
        else:
            self.in_copy.pop(name, None)
        return data

    def is_intact(self) -> bool:
        """If not, a command removed the folder, and what stands there now is another history."""
        if self.common is not self:
            return "commondir" in self.in_copy and self.common.is_intact()
        return self.copy.stamp(objects.ALTERNATES) is not None

    def touched(self) -> list[str]:
        """What may have changed in the copy."""
        return self._differing(self.in_copy, {n: r.copy for n, r in self.records.items()})

    def _differing(self, now: dict[str, Stamp], then: dict[str, Stamp | None]) -> list[str]:
        found = [n for n, s in now.items() if s != then.get(n) or s.ctime >= self._settled]
        return found + [name for name, stamp in then.items() if stamp and name not in now]

    def agreed(self, name: str) -> Content | Digest:
        return record.agreed if (record := self.records.get(name)) else None

    def keep_private(self, name: str) -> bool:
        """Let the copy's version stand until the host changes its own. Whether this is news."""
        record = self.records.setdefault(name, Record())
        before, record.copy = record.copy, self.in_copy.get(name)
        return before != record.copy

    def settle(self, name: str, content: Content) -> None:
        """The copy's `content` has been dealt with. What the host has now is to replace it."""
        self.records[name] = Record(_UNKNOWN, self.in_copy.get(name), summary(name, content))

    def take_back(self, name: str) -> None:
        """The host's version is to replace the copy's, whatever that is."""
        stamp = self.in_copy.get(name)
        if stamp and not stat.S_ISREG(stamp.mode):
            self.copy.remove_all(name)
            stamp = None
        self.records[name] = Record(_UNKNOWN, stamp, Digest(0, b""))

    def fetch(self) -> None:
        """Bring the host's changes into the copy, but for files that have changed there too."""
        if not self.is_intact() or not self.records:
            self._lay_out()
        self.in_host = _scan(self.host)
        stale = self._differing(self.in_host, {n: r.host for n, r in self.records.items()})
        # At each step a running git must find every ref's value: files, the pack, then removals.
        written = [name for name in stale if name in self.in_host and name != refs.PACKED]
        left = [name for name in written if not self._fetch(name)]
        ready = not any(name.startswith("refs/") and not self._is_blocked(name) for name in left)
        removed = set(stale).difference(written, [refs.PACKED])
        if ready and (refs.PACKED in stale or any(name.startswith("refs/") for name in removed)):
            ready = self._fetch(refs.PACKED)
        for name in removed:
            if ready or not name.startswith("refs/"):
                self._fetch(name)
        for name in left:
            self._fetch(name)
        self._settled = self._began - _TICK_NS

    def _is_blocked(self, name: str) -> bool:
        """Whether `a` must go before `a/b` can come, or the other way round."""
        above = (name[: slash.start()] for slash in re.finditer("/", name))
        return self.copy.stamp(name) is FOLDER or any(path in self.in_copy for path in above)

    def _is_untouched(self, name: str) -> bool:
        stamp, record = self.copy.stamp(name), self.records.get(name, Record())
        return _file(stamp) == _file(record.copy)

    def _lay_out(self) -> None:
        self.copy.force_folder("refs")
        if self.common is self:
            self.copy.force_folder("objects/info")
            self.copy.force_folder("objects/pack")
            borrowed = os.fsencode(os.path.join(self._borrowed, "objects"))
            quoted = re.sub(rb'[\\"\n]', lambda match: b"\\%03o" % match[0][0], borrowed)
            self.copy.write(
                objects.ALTERNATES, b'"%b"\n' % quoted if quoted != borrowed else borrowed + b"\n"
            )

    def _fetch(self, name: str) -> bool:
        record, stamp = self.records.setdefault(name, Record()), self.in_host.get(name)
        try:
            content, stamp = self._read_host(name, stamp)
            if name == refs.PACKED and not isinstance(content, str):
                content = refs.repack(content, record.agreed, self.in_host)
            if (agreed := summary(name, content)) != record.agreed:
                with self.copy.lock(name):
                    rivals = (name, refs.PACKED) if name.startswith("refs/") else (name,)
                    if not all(map(self._is_untouched, rivals)):
                        return False
                    self.copy.write(name, content, stamp)
                    record.copy, record.agreed = self.copy.stamp(name), agreed
        except (Changed, Locked, IsADirectoryError, *ABSENT):
            return False  # Some git is at work. The next look finds the file again.
        record.host = stamp
        if stamp is None:
            self.copy.prune(name, keep=0 if names.kind_of(name) is names.Kind.OPERATION else 2)
            if record.copy is None:
                del self.records[name]
        return True

    def _read_host(self, name: str, stamp: Stamp | None) -> tuple[Content, Stamp | None]:
        if stamp is None:
            return None, None
        if stat.S_ISLNK(stamp.mode):
            return self.host.read_link(name), stamp
        try:
            data, now = self.host.snapshot(name)
        except (Unfit, PermissionError):
            # Such as another tool's folder: it is shown as it is, read-only.
            return os.path.join(self._borrowed, name), stamp
        if data is None:
            raise Changed
        return data + _OVERRIDES if name in ("config", "config.worktree") else data, now


def _file(stamp: Stamp | None) -> Stamp | None:
    return None if stamp is FOLDER else stamp


def _scan(tree: Tree) -> dict[str, Stamp]:
    found: dict[str, Stamp] = {}
    for name, stamp in tree.entries("").items():
        if name in _WALKED and stamp is FOLDER:
            found |= tree.walk(name)
        elif name not in _APART and name != refs.PACKED:
            found[name] = stamp
    # Last, as git does: a ref that is being packed is then seen in one place at least.
    if packed := tree.stamp(refs.PACKED):
        found[refs.PACKED] = packed
    return {name: stamp for name, stamp in found.items() if not name.endswith(".lock")}
