"""One workspace's part of the store: its tree as last seen, and the changes that led there.

A checkpoint is only a position among the changes. The tree at that moment is today's, with every
later change taken back, so a checkpoint costs nothing and a call costs what it changed.
"""

import itertools
import json
import os
import secrets
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.executor.checkpoints import CheckpointKind, PathChange
from corral_daemon.local.workspace.checkpoints import contents
from corral_daemon.local.workspace.checkpoints.store import Store, Version, is_folder, pack, unpack

_DAEMON = secrets.token_hex(6)
_numbers = itertools.count()
# Of something in a folder that is left out. It is only ever seen to go, and is not in the tree.
UNKNOWN = Version(0, kept=False)


class Author(NamedTuple):
    """The call that a change belongs to."""

    token: str  # Unlike a call's id, it is never used twice.
    kind: CheckpointKind
    time: float
    summary: str
    call_id: str | None = None
    session: str = ""


def new_author(
    kind: CheckpointKind, summary: str, call_id: str | None, session: str, began: float
) -> Author:
    if len(summary) > limits.LABEL_LENGTH:
        summary = summary[: limits.LABEL_LENGTH - 1] + "…"
    summary = summary.encode(errors="replace").decode()
    return Author(f"{_DAEMON}-{next(_numbers)}", kind, began, summary, call_id, session)


class Mark(NamedTuple):
    """A checkpoint as it is stored."""

    id: int
    start: int
    author: Author


class Entry(Struct, frozen=True, gc=False):
    """A path of the tree, with the status that it had when it was read."""

    version: Version
    inode: int
    modified: int
    changed: int | None  # None if a later write could leave the same time.


Row = tuple[bytes, int, int, int | None]  # An entry whose version is still packed.


class Change(NamedTuple):
    path: bytes
    old: Version | None
    new: Version | None
    by_call: bool = True

    @property
    def is_noise(self) -> bool:
        """A new `__pycache__` must not stand between `corral undo` and the call that mattered."""
        return (
            self.old is None and self.new is not None and is_folder(self.new) and not self.new.kept
        )

    @property
    def destroys_unrecorded(self) -> bool:
        if self.old is None or self.old.kept:
            return False
        return self.new is None or replace(self.new, mode=self.old.mode) != self.old


class Update(Struct, frozen=True, gc=False):
    folder: bytes
    name: bytes
    old: Version | None
    entry: Entry | None
    data: bytes | None = None  # Unless the store has it already.


def split(path: bytes) -> tuple[bytes, bytes]:
    folder, _, name = path.rpartition(b"/")
    return folder, name


def join(folder: bytes, name: bytes) -> bytes:
    return folder + b"/" + name if folder else name


def parents(path: bytes) -> Iterator[bytes]:
    """Innermost first, and without the workspace itself."""
    while b"/" in path:
        path = split(path)[0]
        yield path


def listed(changes: Sequence[Change]) -> list[PathChange]:
    """As people are shown them: a folder that came or went with its files is not named."""
    changes = [change for change in changes if not change.is_noise]
    folders = {split(change.path)[0] for change in changes}
    return [
        PathChange("add" if old is None else "update" if new else "delete", os.fsdecode(path))
        for path, old, new, _ in sorted(changes, key=lambda change: change.path)
        if not (path in folders and (old is None or new is None))
    ]


def net(changes: Iterable[Change]) -> list[Change]:
    """One for each path that ends other than it began."""
    total: dict[bytes, Change] = {}
    for change in changes:
        first = total.get(change.path)
        total[change.path] = first._replace(new=change.new) if first else change
    return [change for change in total.values() if change.old != change.new]


def entry_of(row: Row) -> Entry:
    version = unpack(row[0])
    assert version
    return Entry(version, *row[1:])


class History:
    """Use it only while holding the workspace's lock."""

    def __init__(self, store: Store, db: sqlite3.Connection, root: bytes) -> None:
        self.store, self.db, self.root = store, db, root
        query = "SELECT id, files, bytes, restoring, used, (SELECT max(id) FROM checkpoints "
        query += "WHERE workspace = workspaces.id) FROM workspaces WHERE root = ?"
        row = db.execute(query, (root,)).fetchone()
        if row is None:
            with store.transaction(db):
                db.execute("INSERT INTO workspaces (root, used) VALUES (?, ?)", (root, time.time()))
            row = db.execute(query, (root,)).fetchone()
        self.id: int = row[0]
        self.files: int = row[1]
        self.bytes: int = row[2]
        self.restoring: bytes | None = row[3]
        self.used: float = row[4]
        self.last_mark: int = row[5] or 0

    # The tree

    def entry(self, path: bytes) -> Entry | None:
        row = self.db.execute(
            "SELECT version, inode, modified, changed FROM tree "
            "WHERE workspace = ? AND folder = ? AND name = ?",
            (self.id, *split(path)),
        ).fetchone()
        return entry_of(row) if row else None

    def version(self, path: bytes) -> Version | None:
        entry = self.entry(path)
        return entry.version if entry else None

    def entries(self, folder: bytes) -> dict[bytes, Row]:
        rows = self.db.execute(
            "SELECT name, version, inode, modified, changed FROM tree "
            "WHERE workspace = ? AND folder = ?",
            (self.id, folder),
        )
        return {row[0]: row[1:] for row in rows}

    def beneath(self, folder: bytes) -> Iterator[tuple[bytes, Version]]:
        """Each folder comes before what it holds."""
        todo = [folder]
        while todo:
            folder = todo.pop()
            for name, row in self.entries(folder).items():
                version = entry_of(row).version
                yield join(folder, name), version
                if is_folder(version):
                    todo.append(join(folder, name))

    def names_of(self, inodes: Sequence[int]) -> list[bytes]:
        query = "SELECT folder, name FROM tree INDEXED BY tree_by_inode "
        query += "WHERE workspace = ? AND inode IN (SELECT value FROM json_each(?))"
        return [join(*row) for row in self.db.execute(query, (self.id, json.dumps(inodes)))]

    # Contents

    def has(self, version: Version | None) -> bool:
        """Whether a path could be made so."""
        if version is None or version.digest is None:
            return version is None or version.kept
        return contents.has(self.db, self.id, version.digest)

    def data(self, version: Version) -> bytes:
        return contents.read(self.db, version.digest) if version.digest else version.content

    # Checkpoints

    def marks(self, clause: str = "ORDER BY id", *values: object) -> list[Mark]:
        query = "SELECT id, start, token, kind, time, summary, call_id, session FROM checkpoints "
        rows = self.db.execute(f"{query} WHERE workspace = ? {clause}", (self.id, *values))
        return [Mark(row[0], row[1], Author(*row[2:])) for row in rows]

    def find(self, name: str) -> Mark:
        found = self.marks("AND CAST(id AS TEXT) = ?", name)
        found = found or self.marks("AND kind = 'label' AND summary = ? ORDER BY id DESC", name)
        if not found:
            message = f"this workspace has no checkpoint {name!r}, or no longer keeps it"
            raise Refusal("unknown_checkpoint", message)
        return found[0]

    def add_mark(self, author: Author) -> int:
        """Within a transaction."""
        cursor = self.db.execute(
            "INSERT INTO checkpoints (workspace, start, token, kind, time, summary, call_id, "
            "session) VALUES (?, coalesce((SELECT seq FROM sqlite_sequence "
            "WHERE name = 'changes'), 0), ?, ?, ?, ?, ?, ?)",
            (self.id, *author),
        )
        assert cursor.lastrowid
        self.last_mark = cursor.lastrowid
        return self.last_mark

    def since(self, mark: Mark, until: Mark | None = None, *, alone: bool = False) -> list[Change]:
        """With `alone`, only the changes of `mark`'s own call count as a call's."""
        end = until.start if until else 2**62
        own = (
            {each.id for each in self.marks("AND token = ?", mark.author.token)} if alone else None
        )
        condition = "workspace = ? AND id > ? AND id <= ?"
        return self._changes(condition, self.id, mark.start, end, among=own)

    def last_author(self, path: bytes) -> Author | None:
        """None if no call made its latest change."""
        query = "SELECT checkpoint FROM changes WHERE workspace = ? AND path = ? ORDER BY id DESC"
        found = self.marks(f"AND id = ({query} LIMIT 1)", self.id, path)
        return found[0].author if found else None

    def made_by(self, mark: Mark) -> list[Change]:
        return [each for each in net(self._changes("checkpoint = ?", mark.id)) if not each.is_noise]

    def _changes(
        self, condition: str, *values: object, among: set[int] | None = None
    ) -> list[Change]:
        query = f"SELECT path, old, new, checkpoint FROM changes WHERE {condition} ORDER BY id"
        return [
            Change(
                path, unpack(old), unpack(new), checkpoint in among if among else bool(checkpoint)
            )
            for path, old, new, checkpoint in self.db.execute(query, values)
        ]

    # Writing

    def save(self, updates: Sequence[Update], author: Author | None) -> list[Change]:
        """All of them or none. Gives the changes among them that a checkpoint lies before."""
        changes, new_contents, present, gone = [], {}, [], []
        id, files, size = self.id, self.files, self.bytes
        is_logged = bool(author or self.last_mark)
        for update in updates:
            old, new, entry = update.old, None, update.entry
            if entry:
                new = entry.version
                row = (pack(new), entry.inode, entry.modified, entry.changed)
                present.append((id, update.folder, update.name, *row))
                if update.data is not None:
                    new_contents[new.content] = update.data
                files += 1
                size += new.size * new.kept
            else:
                gone.append((id, update.folder, update.name))
            if old and old is not UNKNOWN:
                files -= 1
                size -= old.size * old.kept
            if is_logged and old != new:
                changes.append(Change(join(update.folder, update.name), old, new))
        db = self.db
        with self.store.transaction(db):
            contents.add(db, self.id, new_contents)
            if gone:
                query = "DELETE FROM tree WHERE workspace = ? AND folder = ? AND name = ?"
                db.executemany(query, gone)
            contents.insert(db, "INSERT OR REPLACE INTO tree", present)
            if changes:
                self._log(changes, author)
            query = "UPDATE workspaces SET files = ?, bytes = ?, used = ? WHERE id = ?"
            db.execute(query, (files, size, time.time(), self.id))
        self.files, self.bytes = files, size
        return changes

    def _log(self, changes: list[Change], author: Author | None) -> None:
        query = "SELECT 1 FROM checkpoints WHERE id = ? AND token = ?"
        checkpoint = None
        if author and self.db.execute(query, (self.last_mark, author.token)).fetchone():
            checkpoint = self.last_mark
            again = self._changed_in(checkpoint, [change.path for change in changes])
            changes = [
                change
                for change in changes
                if not (change.path in again and self._extend(checkpoint, change))
            ]
        elif author:
            checkpoint = self.add_mark(author)
        contents.insert(
            self.db,
            "INSERT INTO changes (workspace, checkpoint, path, old, new)",
            [(self.id, checkpoint, path, pack(old), pack(new)) for path, old, new, _ in changes],
        )

    def _changed_in(self, checkpoint: int, paths: Sequence[bytes]) -> set[bytes]:
        query = "SELECT path FROM changes WHERE checkpoint = ? AND path"
        return {path for (path,) in contents.select(self.db, query, checkpoint, among=paths)}

    def _extend(self, checkpoint: int, change: Change) -> bool:
        """Folds it into the call's last change of that path, if nobody's lies between them."""
        cursor = self.db.execute(
            "UPDATE changes SET new = ?1 WHERE new IS ?2 AND id = "
            "(SELECT max(id) FROM changes WHERE checkpoint = ?3 AND path = ?4)",
            (pack(change.new), pack(change.old), checkpoint, change.path),
        )
        return bool(cursor.rowcount)

    def keep(self, path: bytes, old: Version, data: bytes) -> None:
        """Stores the contents of a file whose version `old` has had no copy."""
        new = Version(old.mode, len(data), True, sha256(data).digest())
        db, values = self.db, (pack(new), pack(old), self.id)
        with self.store.transaction(db):
            contents.add(db, self.id, {new.content: data})
            query = "UPDATE tree SET version = ? WHERE version = ? AND workspace = ? "
            db.execute(query + "AND folder = ? AND name = ?", (*values, *split(path)))
            for side in ("old", "new"):
                query = f"UPDATE changes SET {side} = ? WHERE {side} = ? AND workspace = ? "
                db.execute(query + "AND path = ?", (*values, path))
            db.execute("UPDATE workspaces SET bytes = bytes + ? WHERE id = ?", (new.size, self.id))
        self.bytes += new.size

    def set_restoring(self, plan: bytes | None) -> None:
        with self.store.transaction(self.db):
            self.db.execute("UPDATE workspaces SET restoring = ? WHERE id = ?", (plan, self.id))
        self.restoring = plan
