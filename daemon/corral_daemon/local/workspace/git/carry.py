"""Takes what commands changed in the copy of one git folder to the host, if it may go there."""

import os
import time
from collections.abc import Callable

from corral_daemon.base import limits
from corral_daemon.local.workspace.git import index, names, refs
from corral_daemon.local.workspace.git.names import Kind
from corral_daemon.local.workspace.git.pair import Digest, Pair, summary
from corral_daemon.local.workspace.git.tree import FOLDER, Locked, Stamp, Tree, Unfit, as_data

PRIVATE = (
    "the grant does not cover it, so the change lasts only for this session's granted commands"
)
_CONFLICT = "the host changed it meanwhile, and the host's version stands"
_LOCKED = (
    "the host's git holds its lock. It is tried again with the next command that has the grant"
)
_IN_PROGRESS = (
    "the host's git cannot continue this operation. Finish or abort it in this session, with "
    "the grant"
)
_REMOVED = "a command removed the git folder. The host's is untouched, and is shown again"

# Takes a path, and why it did not reach the host.
Tell = Callable[[str, str], None]


class Carry:
    """One pass. It reads when it is made, and `send` writes once the objects are on the host."""

    def __init__(self, pair: Pair, tell: Tell) -> None:
        self._pair = pair
        self._tell_path = tell
        self._host = pair.host
        self._deadline = 0.0
        self._changes: dict[str, bytes | None] = {}
        pair.look_at_copy()
        self._touched = pair.touched()
        self._intact = pair.is_intact()
        if self._intact:
            self._read([name for name in self._touched if names.kind_of(name) in names.CARRIED])

    def send(self) -> None:
        pair = self._pair
        # A lock that was left behind must not delay every command.
        self._deadline = 0 if pair.was_locked else time.monotonic() + limits.GIT_LOCK_SECONDS
        pair.was_locked = False
        if not self._intact:
            self._start_afresh(self._touched)
            return
        self._send_refs()
        # Removals first: the log of `a` may be making way for that of `a/b`.
        for name, data in sorted(self._changes.items(), key=lambda item: item[1] is not None):
            if names.kind_of(name) is not Kind.REF:
                self._send_file(name, data)
        self._keep([name for name in self._touched if names.kind_of(name) not in names.CARRIED])

    def _tell(self, name: str, why: str) -> None:
        self._tell_path(os.path.join(self._pair.path, name).rstrip("/"), why)

    def _read(self, touched: list[str]) -> None:
        pair, unfit = self._pair, {}
        if any(name.startswith("refs/") for name in touched):
            # Last, as git does: a ref that is being packed is then seen in one place at least.
            touched = [*(name for name in touched if name != refs.PACKED), refs.PACKED]
        for name in touched:
            stamp, record = pair.in_copy.get(name), pair.records.get(name)
            if record and isinstance(record.agreed, str) and record.copy == stamp:
                continue  # The host's own link.
            try:
                data = pair.read_copy(name) if stamp or name == refs.PACKED else None
                if summary(name, data) == pair.agreed(name):
                    pair.keep_private(name)
                    continue
                check(name, data)
                self._changes[name] = data
            except Unfit as error:
                unfit[name] = str(error)
        for name, why in unfit.items():
            self._tell(name, why)
            pair.take_back(name)
        if unfit:  # No git did this, and what seems removed may only be hidden by it.
            for name in [name for name, data in self._changes.items() if data is None]:
                del self._changes[name]
                self._tell(name, "it was removed along with a change that was refused")
                pair.take_back(name)

    def _start_afresh(self, touched: list[str]) -> None:
        pair = self._pair
        if pair.records and touched:
            self._tell("", _REMOVED)
        for name in touched:
            if names.kind_of(name) is Kind.REF and name in pair.in_copy:
                try:
                    data = pair.copy.read(name)
                except Unfit:
                    data = None
                if data != pair.agreed(name) and (saved := self._rescue(refs.value_of(data))):
                    self._tell(name, _REMOVED + saved)
            pair.take_back(name)

    def _rescue(self, value: bytes | None) -> str:
        if not (value and refs.is_object(value)):
            return ""
        return f". The commit is kept as {refs.rescue(self._pair.common.host, value)}"

    def _send_refs(self) -> None:
        pair = self._pair
        files = {n: data for n, data in self._changes.items() if names.kind_of(n) is Kind.REF}
        if not files:
            return
        before = refs.unpack(pair.agreed(refs.PACKED))
        after = refs.unpack(files[refs.PACKED]) if refs.PACKED in files else before
        repacked = (
            {name for name, _ in before.items() ^ after.items()} if after is not before else set()
        )
        moves = {}
        for name in (files.keys() | repacked) - {refs.PACKED}:
            old = refs.value_of(pair.agreed(name))
            new = refs.value_of(files[name]) if name in files else old
            move = refs.Move(old or before.get(name), new or after.get(name))
            if move.old != move.new:
                moves[name] = move
        like = as_data(self._host.stamp("HEAD") or Stamp(0o644))._replace(mtime=0)
        for name, failure in refs.move(self._host, moves, like, self._deadline).items():
            locked = failure is refs.Failure.LOCKED
            self._tell(name, (_LOCKED if locked else _CONFLICT) + self._rescue(moves[name].new))
            if locked:
                pair.was_locked = True
                files.pop(name, None)
                files.pop(refs.PACKED, None)
        for name, data in files.items():
            pair.settle(name, data)

    def _send_file(self, name: str, data: bytes | None) -> None:
        pair, kind = self._pair, names.kind_of(name)
        guard = name.removeprefix("logs/")  # A log is under its ref's lock.
        if kind is Kind.LOG and self._host.stamp(os.path.dirname(guard) or "refs") is not FOLDER:
            guard = name
        stamp = pair.in_copy.get(name)
        try:
            with self._host.lock(guard, self._deadline):
                theirs = None if self._host.stamp(name) is FOLDER else self._host.read(name)
                merge = {Kind.INDEX: self._merge_index, Kind.LOG: self._merge_log}.get(kind)
                merged = (merge or self._merge_state)(name, data, theirs)
                if merged != theirs:
                    self._host.write(name, merged, stamp and as_data(stamp))
        except Locked:
            pair.was_locked = True
            self._tell(name, _LOCKED)
            return
        except Unfit as error:
            self._tell(name, str(error))
        except (NotADirectoryError, IsADirectoryError):
            self._tell(name, _CONFLICT)
        if data is None:
            self._host.prune(name, keep=3)
        pair.settle(name, data)

    def _merge_state(self, name: str, ours: bytes | None, theirs: bytes | None) -> bytes | None:
        if theirs != ours and summary(name, theirs) != self._pair.agreed(name):
            raise Unfit(_CONFLICT)
        return ours

    def _merge_log(self, name: str, ours: bytes | None, theirs: bytes | None) -> bytes | None:
        agreed = self._pair.agreed(name) or b""
        size = agreed.size if isinstance(agreed, Digest) else len(agreed)
        if ours and theirs and theirs != ours and summary(name, ours[:size]) == agreed:
            return theirs + ours[size:]
        return self._merge_state(name, ours, theirs)

    def _merge_index(self, name: str, ours: bytes | None, theirs: bytes | None) -> bytes | None:
        pair, algorithm = self._pair, self._pair.algorithm()
        old = pair.agreed(name)
        new = None if ours is None else index.parse(ours, algorithm)
        host = None if theirs is None else index.parse(theirs, algorithm)
        if theirs != old:
            base = index.parse(old, algorithm).staged() if isinstance(old, bytes) else None
            if (new and new.staged()) in (base, host and host.staged()):
                return theirs
            if (host and host.staged()) != base:
                raise Unfit(_CONFLICT)
        known = self._gitlinks(host, algorithm) if host else set()
        linked = new.gitlinks() if new else set()
        pair.former_gitlinks |= known - linked
        added = linked - known - pair.former_gitlinks
        merged = index.for_host(ours, new, algorithm, added) if ours and new else None
        if added:
            self._tell(name, without_gitlinks(added))
        return merged

    def _gitlinks(self, host: index.Index, algorithm: str) -> set[bytes]:
        found = host.gitlinks()
        if link := host.extensions.get(b"link"):  # Most entries of a split index lie elsewhere.
            shared = link[8 : 28 if algorithm == "sha1" else 40].hex()
            if data := self._host.read(f"sharedindex.{shared}"):
                found |= index.parse(data, algorithm).gitlinks()
        return found

    def _keep(self, touched: list[str]) -> None:
        pair = self._pair
        news = [name for name in touched if pair.keep_private(name)]
        for name in news:
            if names.kind_of(name) is Kind.SETTING and not self._is_as_agreed(name):
                self._tell(name, PRIVATE)
        for folder in {name.partition("/")[0] for name in news}.intersection(names.OPERATIONS):
            if pair.copy.stamp(folder):
                self._tell(folder, in_progress(pair.copy, folder))
            else:
                self._end_operation(folder)

    def _is_as_agreed(self, name: str) -> bool:
        """Deleting a branch rewrites the config, for one, even if that changes nothing."""
        try:
            return summary(name, self._pair.copy.read(name)) == self._pair.agreed(name)
        except Unfit:
            return False

    def _end_operation(self, folder: str) -> None:
        """A command has finished what the host began, unless the host has gone on with it."""
        files, records = self._host.walk(folder), self._pair.records
        if files and all(n in records and records[n].host == stamp for n, stamp in files.items()):
            self._host.remove_all(folder)


def in_progress(tree: Tree, operation: str) -> str:
    try:
        value = refs.value_of(tree.read(f"{operation}/autostash"))
    except Unfit:
        value = None
    if not (value and refs.is_object(value)):
        return _IN_PROGRESS
    return f"{_IN_PROGRESS}. Your uncommitted changes are in the stash commit {value.decode()}"


def without_gitlinks(added: set[bytes]) -> str:
    paths = ", ".join(map(os.fsdecode, sorted(added)[:8]))
    why = "the host's git would run that repository's config. All else was carried over"
    return f"its new gitlink ({paths}) was left out, as {why}"


def check(name: str, data: bytes | None) -> None:
    if name in ("refs", "logs"):
        raise Unfit("it is not a folder")
    if names.kind_of(name) is Kind.REF:
        refs.check(name, data)
    elif (
        name in names.PSEUDO_REFS
        and data
        and not refs.is_object(data[:65].split(b"\n")[0].split(b"\t")[0])
    ):
        raise Unfit("it does not name an object")
    elif name.startswith("logs/") and name != "logs/HEAD" and not refs.is_name(name[5:]):
        raise Unfit("it is not the log of a ref")
