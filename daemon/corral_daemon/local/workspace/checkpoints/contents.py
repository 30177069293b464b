"""Files' contents, stored once each by their SHA-256, whichever workspaces hold them.

Most files are about the size of a page of the database, and a row for each would leave every page
half empty. So those that are stored together are joined in packs, which are small enough to be read
whole, and to be written again when one of their contents is let go.
"""

import hashlib
import sqlite3
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain, repeat
from operator import itemgetter
from typing import Any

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
    digests = list(contents)
    query = "SELECT DISTINCT digest, ?, size, pack, start FROM contents WHERE digest"
    rows = select(db, query, workspace, among=digests)
    stored = {row[0] for row in rows}
    new = [digest for digest in digests if digest not in stored]
    datas = list(map(contents.__getitem__, new))
    sizes = list(map(len, datas))
    starts = list(accumulate(sizes, initial=0))  # As if all were in one pack.
    first = 0
    while first < len(new):
        end = max(bisect_right(starts, starts[first] + _PACK_BYTES) - 1, first + 1)
        data = b"".join(datas[first:end])
        pack = db.execute("INSERT INTO packs (data) VALUES (?)", (data,)).lastrowid
        places = accumulate(sizes[first:end], initial=0)
        rows += zip(new[first:end], repeat(workspace), sizes[first:end], repeat(pack), places)
        first = end
    insert(db, "INSERT OR IGNORE INTO contents", sorted(rows, key=itemgetter(0)))


def select(
    db: sqlite3.Connection, query: str, *values: object, among: Sequence[bytes]
) -> list[tuple[Any, ...]]:
    """`query` ends with a column, which has to be one of `among`."""
    rows: list[tuple[Any, ...]] = []
    for at in range(0, len(among), _AT_ONCE):
        some = among[at : at + _AT_ONCE]
        rows += db.execute(f"{query} IN (?{',?' * (len(some) - 1)})", [*values, *some])
    return rows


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
