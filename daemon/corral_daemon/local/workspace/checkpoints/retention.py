"""Keeps the store within its bounds, with nothing to clean by hand.

Dropping the oldest first would let one runaway command push out the very state that the user wants
back. So each workspace has its own allowance, and within it the versions in the middle go first:
the state at the start stays, and then those at labels and at the start of each session.
"""

import contextlib
import glob
import os
import sqlite3
import time
from bisect import bisect_left

from corral_daemon.base import limits
from corral_daemon.local.workspace.checkpoints import contents
from corral_daemon.local.workspace.checkpoints.history import History
from corral_daemon.local.workspace.checkpoints.store import Store, unpack

_DAY = 86_400
_BATCH = 500


def tidy(store: Store, root: bytes | None) -> None:
    """Moves the log into the database. With `root`, first trims that workspace and idle ones."""
    with store.connection() as db:
        if root is not None:
            with store.locked(root):
                _trim(History(store, db, root))
            _drop_idle_workspaces(store, db, root)
            while db.execute("PRAGMA freelist_count").fetchone()[0] > _BATCH:
                with store.transaction(db):
                    for _ in range(_BATCH):  # Python takes only the statement's first step.
                        db.execute("PRAGMA incremental_vacuum(1)").fetchall()
        db.execute("PRAGMA busy_timeout = 0")  # Writers would wait for as long as this did.
        try:
            db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        finally:
            db.executescript("PRAGMA busy_timeout = 20000; PRAGMA shrink_memory;")


def _trim(history: History) -> None:
    db, workspace = history.db, history.id
    marks = history.marks()
    oldest = time.time() - limits.HISTORY_DAYS * _DAY
    query = "SELECT id FROM changes WHERE workspace = ? ORDER BY id DESC LIMIT 1 OFFSET ?"
    [excess] = db.execute(query, (workspace, limits.HISTORY_CHANGES)).fetchone() or [0]
    kept = [mark for mark in marks if mark.author.time >= oldest and mark.start >= excess]
    kept = marks[marks.index(kept[0]) :] if kept else []
    # Past their number, checkpoints are folded into the first, calls before labels.
    middle = sorted(kept[1:-1], key=lambda mark: (mark.author.kind == "label", mark.id))
    folded = middle[: max(len(kept) - limits.HISTORY_CHECKPOINTS, 0)]
    with history.store.transaction(db):
        id, start = kept[0][:2] if kept else (2**62, 2**62)
        db.execute("DELETE FROM checkpoints WHERE workspace = ? AND id < ?", (workspace, id))
        db.execute("DELETE FROM changes WHERE workspace = ? AND id <= ?", (workspace, start))
        for mark in folded:
            db.execute("UPDATE changes SET checkpoint = ? WHERE checkpoint = ?", (id, mark.id))
            db.execute("DELETE FROM checkpoints WHERE id = ?", (mark.id,))
    query = "SELECT coalesce(sum(size), 0) FROM contents WHERE workspace = ?"
    spare = db.execute(query, (workspace,)).fetchone()[0] - history.bytes
    # Finding what is needed takes a walk of the stored tree, which changing commands wait for.
    if len(kept) < len(marks) or spare > (limits.HISTORY_BYTES if marks else 0):
        _release(history, _worth_keeping(history))


def _worth_keeping(history: History) -> set[bytes | None]:
    marks = history.marks()
    firsts = {mark.author.session: mark for mark in reversed(marks)}.values()
    labels = (mark for mark in marks if mark.author.kind == "label")
    anchors = sorted(mark.start for mark in (*firsts, *labels))
    previous: dict[bytes, int] = {}
    candidates = []
    query = "SELECT id, path, old FROM changes WHERE workspace = ? ORDER BY id"
    for id, path, packed in history.db.execute(query, (history.id,)):
        old = unpack(packed)
        if old and old.digest:
            before = previous.get(path)
            is_anchored = bisect_left(anchors, before or 0) < bisect_left(anchors, id)
            rank = 0 if before is None else 1 if is_anchored else 2
            candidates.append((rank, -id, old.size, old.digest))
        previous[path] = id

    wanted = {version.digest for _, version in history.beneath(b"")}
    room = limits.HISTORY_BYTES
    for rank, _, size, digest in sorted(candidates):
        if digest not in wanted and (rank == 0 or size <= room):
            wanted.add(digest)
            room -= size if rank else 0
    return wanted


def _release(history: History, wanted: set[bytes | None]) -> None:
    db = history.db
    query = "SELECT digest, size FROM contents WHERE workspace = ? ORDER BY pack"
    unwanted = [row for row in db.execute(query, (history.id,)) if row[0] not in wanted]
    while unwanted:
        batch, room = [], 8 << 20
        while unwanted and room > 0:
            digest, size = unwanted.pop()
            batch.append(digest)
            room -= size + (32 << 10)
        with history.store.transaction(db):
            contents.release(db, history.id, batch)


def _drop_idle_workspaces(store: Store, db: sqlite3.Connection, current: bytes) -> None:
    """Those whose history has expired. In a full store, also those that no longer exist."""
    for root, used in db.execute("SELECT root, used FROM workspaces ORDER BY used").fetchall():
        has_expired = used < time.time() - limits.HISTORY_DAYS * _DAY
        is_tight = store.used_bytes(db) > limits.STORE_BYTES - limits.RECORDED_BYTES
        if root == current or not (has_expired or (is_tight and not os.path.isdir(root))):
            continue
        with contextlib.suppress(BlockingIOError), store.locked(root, wait=False):
            history = History(store, db, root)
            if history.used != used:
                continue
            # A kill between these steps leaves a workspace with no tree, which is simply read anew.
            with store.transaction(db):
                for table in ("tree", "changes", "checkpoints"):
                    db.execute(f"DELETE FROM {table} WHERE workspace = ?", (history.id,))
                query = "UPDATE workspaces SET files = 0, bytes = 0, restoring = NULL WHERE id = ?"
                db.execute(query, (history.id,))
            _release(history, set())
            with store.transaction(db):
                db.execute("DELETE FROM workspaces WHERE id = ?", (history.id,))
            for pattern in (f"running/{store.key(root)}.*", f"{store.key(root)}.lock"):
                for name in glob.glob(pattern, root_dir=store.folder):
                    os.unlink(os.path.join(store.folder, name))
