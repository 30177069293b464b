"""Reads git's index, and makes one that a command wrote fit for the host. No I/O."""

import hashlib
import re
import struct
from collections.abc import Collection
from typing import NamedTuple

from corral_daemon.base import limits
from corral_daemon.local.workspace.git.tree import Unfit

_GITLINK = 0o16
_KINDS = (0o10, 0o12, _GITLINK)
_STAT_BYTES = 40
_EXTENDED = 0x4000
_LONG_NAME = 0xFFF
_MAX_NAME = 4096
# Git checks a path when it adds one, and trusts those that it reads from the index.
_ESCAPING = re.compile(rb"(?i)/(\.{0,2}|\.git[. ]*|git~1)/")


class Entry(NamedTuple):
    name: bytes
    fields: bytes  # All that comes before the name.

    @property
    def kind(self) -> int:
        return self.fields[26] >> 4


class Index(NamedTuple):
    entries: list[Entry]
    end: int  # Of the entries.
    extensions: dict[bytes, bytes]

    def gitlinks(self) -> set[bytes]:
        return {entry.name for entry in self.entries if entry.kind == _GITLINK}

    def staged(self) -> object:
        """Equal for two that differ only in what `git status` refreshes."""
        entries = [(name, fields[24:28], fields[_STAT_BYTES:]) for name, fields in self.entries]
        return entries, self.extensions.get(b"link")


def algorithm_of(config: bytes) -> str:
    return "sha256" if re.search(rb"(?mi)^\s*objectformat\s*=\s*sha256", config) else "sha1"


def parse(data: bytes, algorithm: str) -> Index:
    try:
        return _parse(data, hashlib.new(algorithm).digest_size)
    except (ValueError, IndexError, struct.error):
        raise Unfit("it is not a valid index") from None


def _parse(data: bytes, hash_size: int) -> Index:
    magic, version, count = struct.unpack_from(">4sII", data)
    if magic != b"DIRC" or version not in (2, 3, 4):
        raise ValueError
    entries, at, name, flags_at, total = [], 12, b"", _STAT_BYTES + hash_size, 0
    for _ in range(count):
        flags = data[at + flags_at] << 8 | data[at + flags_at + 1]
        start = at + flags_at + (4 if flags & _EXTENDED else 2)
        fields = data[at:start]
        if version == 4:
            dropped, start = _varint(data, start)
            end = data.index(0, start)
            if dropped > len(name):
                raise ValueError
            name, at = name[: len(name) - dropped] + data[start:end], end + 1
        else:
            end = data.index(0, start)
            name, at = data[start:end], at + ((end - at + 8) & ~7)
        total += len(name)
        # Git goes by the stated length, so it must not see another name than this one.
        if flags & _LONG_NAME != min(len(name), _LONG_NAME) or len(name) > _MAX_NAME:
            raise ValueError
        if total > limits.GIT_FILE_BYTES:
            raise ValueError
        entries.append(Entry(name, fields))
    end = at
    extensions: dict[bytes, bytes] = {}
    while at < len(data) - hash_size:
        signature, size = struct.unpack_from(">4sI", data, at)
        if signature in extensions or len(extensions) > 32:
            raise ValueError
        extensions[signature] = data[at : at + 8 + size]
        at += 8 + size
    if at != len(data) - hash_size:
        raise ValueError
    return Index(entries, end, extensions)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = data[at] & 0x7F
    while data[at] & 0x80 and value <= _MAX_NAME:
        at += 1
        value = (value + 1) << 7 | data[at] & 0x7F
    return value, at + 1


def for_host(data: bytes, index: Index, algorithm: str, left_out: Collection[bytes]) -> bytes:
    """Without the gitlinks in `left_out`, and with no extension but the cache of trees.

    The others are caches too, or lead git to entries that were not seen here.
    """
    if not all(signature[:1].isupper() for signature in index.extensions):
        raise Unfit("it is a split or sparse index")
    for entry in index.entries:
        if entry.kind not in _KINDS or _ESCAPING.search(b"/%b/" % entry.name):
            raise Unfit("it has an entry that git would not have added")
    if left_out:
        kept = [e for e in index.entries if e.kind != _GITLINK or e.name not in left_out]
        rows = [entry.fields + entry.name for entry in kept]
        padded = (row.ljust((len(row) + 8) & ~7, b"\0") for row in rows)
        body = struct.pack(">4sII", b"DIRC", 3, len(kept)) + b"".join(padded)
    else:
        body = data[: index.end] + index.extensions.get(b"TREE", b"")
    checksum = hashlib.new(algorithm, body).digest()
    # Git looks for this extension from the end, and it leads to a table of where entries begin.
    if any(body[-size - 12 :].startswith(b"EOIE") for size in (20, len(checksum))):
        raise Unfit("it is not a valid index")
    return body + checksum
