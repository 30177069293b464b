"""Files' contents, stored once each by their SHA-256, whichever workspaces hold them.

Most files are about the size of a page of the database, and a row for each would leave every page
half empty. So those that are stored together are joined in packs, which are small enough to be read
whole, and to be written again when one of their contents is let go.
"""

import hashlib
import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

_PACK_BYTES = 128 << 10
_AT_ONCE = 500  # Values in one query.


def has(db: sqlite3.Connection, workspace: int, digest: bytes) -> bool:
    query = "SELECT 1 FROM contents WHERE digest = ? AND workspace = ?"
    return bool(db.execute(query, (digest, workspace)).fetchone())


def read(db: sqlite3.Connection, digest: bytes) -> bytes:
    row = db.execute(
        "SELECT data, start, size FROM contents JOIN packs ON packs.id = pack WHERE digest = ?",
        (digest,),
    ).fetchone()
    data: bytes = row[0][row[1] : row[1] + row[2]] if row else b""
    if hashlib.sha256(data).digest() != digest:
        raise OSError(0, "its copy in the store is damaged")
    return data


def add(db: sqlite3.Connection, workspace: int, contents: Mapping[bytes, bytes]) -> None:
    """Within a transaction."""
    digests, places = list(contents), {}
    for at in range(0, len(digests), _AT_ONCE):
        some = digests[at : at + _AT_ONCE]
        query = (
            f"SELECT digest, pack, start FROM contents WHERE digest IN (?{',?' * (len(some) - 1)})"
        )
        places.update({digest: (pack, start) for digest, pack, start in db.execute(query, some)})
    new = [digest for digest in digests if digest not in places]
    while new:
        starts: dict[bytes, int] = {}
        size = 0
        while new and (not starts or size + len(contents[new[-1]]) <= _PACK_BYTES):
            digest = new.pop()
            starts[digest] = size
            size += len(contents[digest])
        data = b"".join(map(contents.__getitem__, starts))
        pack = db.execute("INSERT INTO packs (data) VALUES (?)", (data,)).lastrowid
        places.update({digest: (pack, start) for digest, start in starts.items()})
    rows = [(digest, workspace, len(data), *places[digest]) for digest, data in contents.items()]
    insert(db, "INSERT OR IGNORE INTO contents", sorted(rows))


def insert(db: sqlite3.Connection, verb: str, rows: Sequence[tuple[object, ...]]) -> None:
    """Like `executemany`, which would wait for the interpreter again after every row."""
    for at in range(0, len(rows), _AT_ONCE // 4):
        some = rows[at : at + _AT_ONCE // 4]
        row = f"(?{',?' * (len(some[0]) - 1)})"
        db.execute(f"{verb} VALUES {','.join([row] * len(some))}", [*chain.from_iterable(some)])


def release(db: sqlite3.Connection, workspace: int, digests: Iterable[bytes]) -> None:
    """Within a transaction. What no other workspace holds is gone afterwards."""
    packs = set()
    for digest in digests:
        where = "FROM contents WHERE digest = ? AND workspace = ?"
        packs.update(db.execute(f"SELECT pack {where}", (digest, workspace)).fetchall())
        db.execute(f"DELETE {where}", (digest, workspace))
    for (pack,) in packs:
        query = "SELECT DISTINCT start, size FROM contents WHERE pack = ? ORDER BY start, size"
        held = db.execute(query, (pack,)).fetchall()
        if not held:
            db.execute("DELETE FROM packs WHERE id = ?", (pack,))
            continue
        [old] = db.execute("SELECT data FROM packs WHERE id = ?", (pack,)).fetchone()
        if sum(size for _, size in held) == len(old):
            continue
        new = bytearray()
        for start, size in held:
            query = "UPDATE contents SET start = ? WHERE pack = ? AND start = ? AND size = ?"
            db.execute(query, (len(new), pack, start, size))
            new += old[start : start + size]
        db.execute("UPDATE packs SET data = ? WHERE id = ?", (new, pack))
