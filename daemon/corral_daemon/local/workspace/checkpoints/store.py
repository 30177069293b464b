"""The database that holds every workspace's tree, history and contents.

It must stay whole through a kill, a full disk and several daemons at once, which is what SQLite's
transactions give. A file for each content would also take longer to create than to read. All
workspaces share the write lock, so a transaction is kept short, and reads no workspace's files.
"""

import contextlib
import fcntl
import hashlib
import os
import sqlite3
import stat
import struct
import threading
from collections.abc import Iterator

from msgspec import Struct

from corral_daemon.base.errors import Refusal

VERSION = 1
_IDLE_CONNECTIONS = 2
_BUSY_SECONDS = 20
# The audit log is on the same disk, and no command runs unless that has room.
_SPARED_BYTES = 512 << 10
_HEAD = struct.Struct("<IQ?")

# Paths are bytes, relative to the workspace. `old`, `new` and `version` are packed `Version`s.
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS workspaces (
    id INTEGER PRIMARY KEY AUTOINCREMENT, root BLOB UNIQUE NOT NULL, used REAL NOT NULL,
    files INTEGER NOT NULL DEFAULT 0, bytes INTEGER NOT NULL DEFAULT 0, -- Of its tree.
    restoring BLOB -- The plan of a restore that has begun.
);
CREATE TABLE IF NOT EXISTS packs (id INTEGER PRIMARY KEY, data BLOB NOT NULL);
-- A row for each workspace that holds the content. All of them name the same place in a pack.
CREATE TABLE IF NOT EXISTS contents (
    digest BLOB, workspace INTEGER,
    size INTEGER NOT NULL, pack INTEGER NOT NULL, start INTEGER NOT NULL,
    PRIMARY KEY (digest, workspace)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS contents_by_pack ON contents (pack);
CREATE TABLE IF NOT EXISTS tree (
    workspace INTEGER, folder BLOB, name BLOB,
    version BLOB NOT NULL, inode INTEGER NOT NULL, modified INTEGER NOT NULL, changed INTEGER,
    PRIMARY KEY (workspace, folder, name)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS tree_by_inode ON tree (workspace, inode);
-- `start` is the last change that came before it.
CREATE TABLE IF NOT EXISTS checkpoints (
    id INTEGER PRIMARY KEY AUTOINCREMENT, workspace INTEGER NOT NULL, start INTEGER NOT NULL,
    token TEXT NOT NULL, kind TEXT NOT NULL, time REAL NOT NULL, summary TEXT NOT NULL,
    call_id TEXT, session TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS checkpoints_by_workspace ON checkpoints (workspace);
-- A change with no checkpoint was made by no call.
CREATE TABLE IF NOT EXISTS changes (
    id INTEGER PRIMARY KEY AUTOINCREMENT, workspace INTEGER NOT NULL, checkpoint INTEGER,
    path BLOB NOT NULL, old BLOB, new BLOB
);
CREATE INDEX IF NOT EXISTS changes_by_workspace ON changes (workspace);
CREATE INDEX IF NOT EXISTS changes_by_checkpoint ON changes (checkpoint, path);
PRAGMA user_version = {VERSION};
COMMIT;
"""


class Version(Struct, frozen=True, gc=False, array_like=True):
    """What is at a path. None stands for nothing."""

    mode: int
    size: int = 0
    kept: bool = True  # Whether it can be made again. If not, `content` only tells versions apart.
    content: bytes = b""  # A file's SHA-256, or a link's target.

    @property
    def digest(self) -> bytes | None:
        """Its key among the contents, if it has one."""
        return self.content if self.kept and stat.S_ISREG(self.mode) else None


def is_folder(version: Version | None) -> bool:
    return version is not None and stat.S_ISDIR(version.mode)


def pack(version: Version | None) -> bytes | None:
    if version is None:
        return None
    return _HEAD.pack(version.mode, version.size, version.kept) + version.content


def unpack(packed: bytes | None) -> Version | None:
    if packed is None:
        return None
    mode, size, kept = _HEAD.unpack_from(packed)
    return Version(mode, size, kept, packed[_HEAD.size :])


class Store:
    """Opens nothing until it is first used. Any thread may use it."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._path = os.path.join(folder, "store.db")
        self._idle: list[sqlite3.Connection] = []
        # SQLite waits for its lock by sleeping, and would starve a small write beside a large one.
        self._writing = threading.Lock()

    def knows(self, root: bytes) -> bool:
        if not os.path.exists(self._path):
            return False
        with self.connection() as db:
            return bool(db.execute("SELECT 1 FROM workspaces WHERE root = ?", (root,)).fetchone())

    @contextlib.contextmanager
    def connection(self) -> Iterator[sqlite3.Connection]:
        db = None
        try:
            with contextlib.suppress(IndexError):
                db = self._idle.pop()
            db = db or self._connect()
            yield db
        except (sqlite3.Error, OSError) as error:
            if db:
                db.close()
            db = None
            self.close()
            code = getattr(error, "sqlite_errorcode", None)
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                self._set_aside()
            raise
        finally:
            if db and len(self._idle) < _IDLE_CONNECTIONS:
                self._idle.append(db)
            elif db:
                db.close()

    def _connect(self) -> sqlite3.Connection:
        os.makedirs(os.path.join(self.folder, "running"), 0o700, exist_ok=True)
        os.chmod(self.folder, 0o700)
        db = sqlite3.connect(
            self._path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            # Two connections that both turn to a write-ahead log do not wait for each other.
            with self.locked(b""):
                self._prepare(db)
        except BaseException:
            db.close()
            raise
        return db

    def _prepare(self, db: sqlite3.Connection) -> None:
        [version] = db.execute("PRAGMA user_version").fetchone()
        if version not in (0, VERSION):
            message = f"{self._path} has the format version {version}, which is a later Corral's"
            raise Refusal("no_checkpoints", message)
        if not version:
            self.free_bytes()
            db.executescript(
                "PRAGMA page_size = 8192; PRAGMA auto_vacuum = INCREMENTAL;"
                "PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL;" + _SCHEMA
            )
        # No command waits for the disk: `tidy` moves the log into the database.
        db.executescript(
            "PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0; PRAGMA secure_delete = 0;"
            "PRAGMA journal_size_limit = 4194304; PRAGMA temp_store = MEMORY;"
        )

    def _set_aside(self) -> None:
        """A damaged store must not end undo for good. The last one stays, for a person to mend."""
        for suffix in ("", "-wal", "-shm"):
            with contextlib.suppress(OSError):
                os.replace(self._path + suffix, f"{self.folder}/damaged.db{suffix}")

    @contextlib.contextmanager
    def transaction(self, db: sqlite3.Connection) -> Iterator[None]:
        with self._writing, db:
            db.execute("BEGIN IMMEDIATE")
            yield

    def key(self, root: bytes) -> str:
        """A workspace's name among the store's files."""
        return hashlib.sha256(root).hexdigest()[:32]

    @contextlib.contextmanager
    def locked(self, root: bytes, *, wait: bool = True) -> Iterator[None]:
        """Keeps every other thread and daemon from that workspace's part of the store."""
        path = f"{self.folder}/{self.key(root)}.lock"
        while True:
            fd = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                if os.fstat(fd).st_nlink:  # Or its last holder has removed it.
                    yield
                    return
            finally:
                os.close(fd)

    def free_bytes(self) -> int:
        """On its disk. Refuses if even a small commit could take the last of it."""
        disk = os.statvfs(self.folder)
        free = disk.f_bavail * disk.f_frsize
        if free < _SPARED_BYTES:
            raise Refusal("no_checkpoints", f"the disk of {self.folder} is too full")
        return free

    def used_bytes(self, db: sqlite3.Connection) -> int:
        query = "SELECT (page_count - freelist_count) * page_size FROM "
        query += "pragma_page_count, pragma_freelist_count, pragma_page_size"
        return int(db.execute(query).fetchone()[0])

    def close(self) -> None:
        """Closes the connections that are not in use. It can be used again."""
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()
