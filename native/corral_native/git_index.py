"""Reads git's index (native/src/common/git_index.h)."""

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any, NamedTuple

from corral_native._core import ffi, lib


class Verdict(IntEnum):
    SOUND = lib.INDEX_SOUND
    MALFORMED = lib.INDEX_MALFORMED
    INCOMPLETE = lib.INDEX_INCOMPLETE
    BAD_ENTRY = lib.INDEX_BAD_ENTRY


class Entry(NamedTuple):
    name: bytes
    start: int
    end: int


class Selection(NamedTuple):
    entries: list[Entry]
    end: int  # Of all the entries, which is where the extensions begin.


def check(data: bytes, hash_size: int) -> Verdict:
    return Verdict(lib.check_index(data, len(data), hash_size))


def gitlinks(data: bytes, hash_size: int) -> set[bytes]:
    return {entry.name for entry in _select(data, hash_size, lib.next_gitlink).entries}


def entries_within(data: bytes, hash_size: int, paths: Iterable[bytes]) -> Selection:
    """Those at or beneath `paths`, which are relative to the working tree."""
    packed = b"".join(path + b"\0" for path in paths)
    return _select(data, hash_size, lambda cursor: lib.next_entry_within(cursor, packed))


def _select(data: bytes, hash_size: int, advance: Callable[[Any], bool]) -> Selection:
    """A malformed index has no entries."""
    cursor, buffer = ffi.new("struct git_index *"), ffi.from_buffer(data)
    lib.open_index(cursor, buffer, len(data), hash_size)
    entries = []
    while advance(cursor):
        entries.append(Entry(ffi.string(cursor.name), cursor.start, cursor.end))
    return Selection([] if cursor.malformed else entries, cursor.end)
