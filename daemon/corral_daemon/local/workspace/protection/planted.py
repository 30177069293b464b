"""Takes back what commands have changed among the files that the host runs.

A mount cannot keep an absent name from being made, and one over every nested `.vscode` or `.git`
would keep `rm -r node_modules` and `git switch` from working. So this remembers each such file as
the user left it. One that a command changed is set aside, and the user's version is put back.

That is not done at once, as an installer or a test would trip over a file that vanishes under it.
Until then the file is a suspect.
"""

import contextlib
import os
import stat
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from corral_daemon.base.text import within, within_any
from corral_daemon.local.workspace.checkpoints.notices import some_of
from corral_daemon.local.workspace.git import history, unguarded
from corral_daemon.local.workspace.protection import entries
from corral_daemon.local.workspace.protection.entries import Contents
from corral_daemon.local.workspace.protection.store import Store
from corral_daemon.local.workspace.protection.tree import Entry, Kind, Tree
from corral_daemon.local.workspace.protection.writers import Writer

_KEPT_BYTES = 16 << 20  # Of the user's settings, to put back.
_REMEMBERED = 10_000  # Files that commands have removed, and may bring back.
PLANTED = "planted"


class Version(NamedTuple):
    mode: int
    digest: bytes
    data: bytes | None
    place: bytes  # It stays the same when the project that holds the file is moved.
    target: bytes  # Of a pointer, with its links resolved.

    def is_like(self, other: "Version | None") -> bool:
        # Only the kind of file and whether it can be run make a difference.
        return other is not None and (
            not (self.mode ^ other.mode) & (0o170000 | stat.S_IXUSR)
            and (self.digest, self.target) == (other.digest, other.target)
        )


class Suspect(NamedTuple):
    part: str
    writers: frozenset[Writer]
    since: float


class Incident(NamedTuple):
    path: str
    part: str
    writers: frozenset[Writer]
    place: str | None  # Where it is now. None if it could not be moved.
    remark: str

    @property
    def to_grant(self) -> str:
        is_workspace = any(self.part == writer.rights.workspace for writer in self.writers)
        return self.path if is_workspace else self.part


def notice_of(incidents: list[Incident]) -> str:
    moved = [each for each in incidents if each.place]
    sentences = []
    if moved:
        places = some_of(list(dict.fromkeys(each.place or "" for each in moved)))
        sentences.append(
            "Set aside, as programs outside the sandbox would run what a command put there: "
            f"{some_of([each.path for each in moved])}. The user can find that in {places}."
        )
        parts = some_of(list(dict.fromkeys(each.to_grant for each in moved)))
        sentences.append(f"A grant to write {parts} would allow it.")
        sentences += [f"{each.remark} ({each.path})." for each in moved if each.remark][:3]
    for each in [each for each in incidents if not each.place][:3]:
        sentences.append(
            f"A command changed {each.path}, which could not be set aside ({each.remark}). "
            "Remove it before you run git, an editor or an agent here."
        )
    return " ".join(sentences)


class Inspector:
    """For one thread at a time."""

    def __init__(self, tree: Tree, store: Store) -> None:
        self.trusted: dict[str, Version] = {}
        self.suspects: dict[str, Suspect] = {}
        self.from_history: set[str] = set()  # Protected names that a switch has brought.
        self.has_changed = False  # Whether `trusted` has, since its user reset this.
        self._tree = tree
        self._store = store
        self._by_place: dict[bytes, Version] = {}
        self._room = _KEPT_BYTES

    def load(self, trusted: dict[bytes, Version]) -> None:
        for path, version in trusted.items():
            self._remember(os.fsdecode(path), version)

    def judge(self, path: str, now: Contents | None, writers: Sequence[Writer]) -> None:
        """`writers` have run since `path` was last looked at."""
        entry, root = self._tree.entries.get(path), self._tree.root
        able = frozenset(writer for writer in writers if writer.can_write(path))
        earlier = self.suspects.pop(path, None)
        if entry is None or now is None:
            if not (able or earlier) or len(self.trusted) > _REMEMBERED:
                self._forget(path)
            return
        version = self._version(path, entry, now)
        is_granted = any(writer.is_granted(path, entry.part, root) for writer in able)
        able |= earlier.writers if earlier else set()
        if is_granted or not able or self._is_acceptable(path, entry, version, able):
            self._trust(path, entry, version)
        else:
            since = earlier.since if earlier else time.monotonic()
            self.suspects[path] = Suspect(entry.part, able, since)

    def enforce(self, is_due: Callable[[Suspect], bool]) -> list[Incident]:
        incidents, place = [], self._store.new_place()
        committed: dict[str, dict[str, tuple[int, bytes]]] = {}
        for path, suspect in sorted(self.suspects.items()):
            if not is_due(suspect):
                continue
            entry, now = self._tree.entries.get(path), self._tree.permissions.read(path)
            if entry and now:
                if entry.part not in committed:
                    committed[entry.part] = self._users_commit(entry, suspect.writers)
                if _is_checked_out(now, committed[entry.part].get(path)):
                    self._trust(path, entry, self._version(path, entry, now))
                    self.from_history.add(entry.part)
                else:
                    incidents.append(self._take_back(path, entry, now, suspect.writers, place))
                    if incidents[-1].place is None:
                        continue
            del self.suspects[path]
        return incidents

    def unlike_trusted(self) -> set[str]:
        """Reads each of the user's files again."""
        paths = self.trusted.keys() & self._tree.entries.keys() - self.suspects.keys()
        found = ((path, self._tree.permissions.read(path)) for path in paths)
        return {path for path, now in found if now and now.digest != self.trusted[path].digest}

    def pointers(self) -> Iterable[str]:
        return (path for path, entry in self._tree.entries.items() if entry.kind is Kind.POINTER)

    # The user's versions

    def _version(self, path: str, entry: Entry, now: Contents) -> Version:
        is_bare = entry.part in self._tree.git_folders and not entry.part.endswith("/.git")
        project = entry.part if is_bare else os.path.dirname(entry.part)
        place = target = ""
        with contextlib.suppress(OSError):
            place = f"{os.lstat(project).st_ino}{path[len(project) :]}"
        named = _named_by(path, now.mode, now.data) if entry.kind is Kind.POINTER else None
        if named and "\0" not in named:
            target = os.path.realpath(os.path.join(os.path.dirname(path), named))
        return Version(now.mode, now.digest, now.data, os.fsencode(place), os.fsencode(target))

    def _earlier(self, path: str, version: Version) -> Version | None:
        return self.trusted.get(path) or self._by_place.get(version.place)

    def _trust(self, path: str, entry: Entry, version: Version) -> None:
        old = self.trusted.get(path)
        if old and version.is_like(old) and version.place == old.place:
            return
        self._forget(path)
        if entry.kind is Kind.SETTINGS and len(version.data or b"") > self._room:
            version = version._replace(data=None)
        self._remember(path, version)
        self._store.unmark(PLANTED, os.path.basename(path), version.digest)

    def _remember(self, path: str, version: Version) -> None:
        self.trusted[path] = version
        if version.place:
            self._by_place[version.place] = version
        self._room -= len(version.data or b"")
        self.has_changed = True

    def _forget(self, path: str) -> None:
        old = self.trusted.pop(path, None)
        if old:
            if self._by_place.get(old.place) is old:
                del self._by_place[old.place]
            self._room += len(old.data or b"")
            self.has_changed = True

    # What commands may leave

    def _is_acceptable(
        self, path: str, entry: Entry, version: Version, writers: frozenset[Writer]
    ) -> bool:
        if version.is_like(self._earlier(path, version)):
            return not self._leads_out_of_sight(version, writers)
        if entry.kind is Kind.CONFIG:
            return not self._cleaned(path, version)[1]
        if entry.kind is Kind.POINTER and version.data is not None:
            named = _named_by(path, version.mode, version.data)
            return named is None or self._is_watched(path, named, version, writers)
        return False

    def _cleaned(self, path: str, version: Version) -> tuple[str, list[str]]:
        old = self._earlier(path, version)
        users = os.fsdecode(old.data or b"") if old and stat.S_ISREG(old.mode) else ""
        if version.data is None or not stat.S_ISREG(version.mode):
            return users, ["all, as it is no plain file"]
        text = os.fsdecode(version.data)
        return unguarded.cleaned(text, users, os.path.dirname(path), self._tree.root)

    def _is_watched(
        self, path: str, named: str, version: Version, writers: frozenset[Writer]
    ) -> bool:
        """Whether a pointer leads, by no link, to where any change of config would be seen."""
        target = os.path.normpath(os.path.join(os.path.dirname(path), named))
        if named.rstrip("/") != os.path.normpath(named) or os.fsencode(target) != version.target:
            return False
        if not within(target, self._tree.root):
            return any(
                within_any(target, rights.roots)
                or (
                    rights.repository
                    and os.path.dirname(target) == f"{rights.repository}/worktrees"
                )
                for rights in (writer.rights for writer in writers)
            )
        return _nearest(target) in self._tree.folders

    def _leads_out_of_sight(self, version: Version, writers: frozenset[Writer]) -> bool:
        """Most of a git folder is not watched, and a pointer's target may be made there later."""
        target = os.fsdecode(version.target)
        if not (target and within(target, self._tree.root)):
            return False
        nearest = _nearest(target)
        is_hidden = nearest not in self._tree.folders and os.path.isdir(nearest)
        return is_hidden and any(writer.can_write(target) for writer in writers)

    def _users_commit(
        self, entry: Entry, writers: frozenset[Writer]
    ) -> dict[str, tuple[int, bytes]]:
        repositories = {writer.rights.repository for writer in writers}
        tree = os.path.dirname(entry.part)
        while tree != "/" and not os.path.lexists(f"{tree}/.git"):
            tree = os.path.dirname(tree)
        if entry.part in self._tree.git_folders or len(repositories) > 1 or "" in repositories:
            return {}
        return history.users_files(tree, repositories.pop(), entry.part)

    # Setting aside

    def _take_back(
        self, path: str, entry: Entry, now: Contents, writers: frozenset[Writer], place: str
    ) -> Incident:
        tree, name = self._tree, os.path.basename(path)
        version = self._version(path, entry, now)
        old, remark = self._earlier(path, version), ""
        mode, data = (old.mode, old.data) if old and old.digest != now.digest else (0, None)
        if old and old.digest == now.digest and old.mode != now.mode:
            mode, data = old.mode, old.data
        if entry.kind is Kind.CONFIG:
            text, lost = self._cleaned(path, version)
            mode, data = stat.S_IFREG | 0o644, os.fsencode(text)
            remark = f"The config now lacks {', '.join(lost[:5]):.300}"
        elif old:
            remark = "The earlier version is back" if data is not None else "It had changed"

        refuge = entry.part if entry.part in tree.git_folders else os.path.dirname(entry.part)
        target = place + path[len(tree.root) :]
        try:
            moved = tree.permissions.attempt(
                path, lambda: self._store.set_aside(path, now, target, refuge)
            )
        except OSError as error:
            return Incident(path, entry.part, writers, None, str(error.strerror))
        if all(now.digest != each.digest for each in self.trusted.values()):
            self._store.mark(PLANTED, name, now.digest)
        if data is None:
            if entry.part not in tree.git_folders:
                entries.remove_empty(os.path.dirname(path), entry.part)
        else:
            try:
                tree.permissions.attempt(path, lambda: entries.write(path, mode, data))
            except OSError as error:
                remark = f"The earlier version could not be put back: {error.strerror}"
        return Incident(path, entry.part, writers, place if moved == target else moved, remark)


def _nearest(path: str) -> str:
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return path


def _named_by(path: str, mode: int, data: bytes | None) -> str | None:
    """The path in a `.git` or `commondir`. None if git would take none from it."""
    text = os.fsdecode(data or b"")
    if not path.lower().endswith("/.git"):
        return "\0" if stat.S_ISLNK(mode) else text.rstrip("\r\n")
    if stat.S_ISLNK(mode):
        return text
    return text.removeprefix("gitdir: ").rstrip("\r\n") if text.startswith("gitdir: ") else None


def _is_checked_out(now: Contents, committed: tuple[int, bytes] | None) -> bool:
    if committed is None or now.data is None or stat.S_IFMT(now.mode) != stat.S_IFMT(committed[0]):
        return False
    spellings = {now.data, now.data.replace(b"\r\n", b"\n")}
    return any(history.object_id(data, len(committed[1])) == committed[1] for data in spellings)
