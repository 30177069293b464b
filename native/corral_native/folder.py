"""Lists and reads many files of one open folder at a time, following no link."""

import os
import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate, starmap
from typing import Any

from msgspec import Struct

from corral_native._core import ffi, lib

_STATUS = struct.Struct("6q")
_STATUSES = ffi.typeof("struct file_status[]")
_LENGTHS = ffi.typeof("int64_t[]")
_CONTENTS = ffi.typeof("struct file_contents *")
_NAMES = ffi.typeof("char[]")
_SIZE = ffi.typeof("size_t *")
_63_BITS = 2**63 - 1
_ENOUGH_BYTES = 1 << 20
_allocate = ffi.new_allocator(should_clear_after_alloc=False)


class Status(Struct, frozen=True, gc=False):
    """Each number fits a signed 64 bits. The times are in nanoseconds."""

    mode: int  # 0 if nothing is there.
    size: int = 0
    inode: int = 0
    modified: int = 0
    changed: int = 0
    links: int = 0


ABSENT = Status(0)


def status_of(folder: int, name: bytes) -> Status:
    try:
        found = os.lstat(name, dir_fd=folder)
    except FileNotFoundError:
        return ABSENT
    inode, modified = found.st_ino & _63_BITS, found.st_mtime_ns & _63_BITS
    return Status(found.st_mode, found.st_size, inode, modified, found.st_ctime_ns, found.st_nlink)


def _checked(count: int) -> int:
    if count < 0:
        raise OSError(-count, os.strerror(-count))
    return count


def _unpacked(statuses: Any, count: int) -> Iterator[Status]:
    return starmap(Status, _STATUS.iter_unpack(ffi.buffer(statuses, count * _STATUS.size)))


class Lister:
    """Holds the buffers for listing, so it is for one thread."""

    def __init__(self) -> None:
        self._names = _allocate(_NAMES, lib.LISTING_BYTES)
        self._names_size = ffi.new(_SIZE)
        self._statuses = _allocate(_STATUSES, lib.LISTING_ENTRIES)

    def entries(self, folder: int) -> dict[bytes, Status]:
        """`folder` is newly open for reading."""
        found: dict[bytes, Status] = {}
        while True:
            count = _checked(lib.list_folder(folder, self._names, self._names_size, self._statuses))
            if not count:
                return found
            names = ffi.unpack(self._names, self._names_size[0] - 1).split(b"\0")
            found.update(zip(names, _unpacked(self._statuses, count), strict=True))


def read_files(
    folder: int, names: Sequence[bytes], most: int, budget: int
) -> list[tuple[Status, bytes | None]]:
    """The first of these, as many as make up about a megabyte, each with its earlier status.

    There is no data for what is not a readable file of at most `most` bytes, or for one that would
    take the total past `budget`.
    """
    contents = ffi.new(_CONTENTS)
    statuses, lengths = ffi.new(_STATUSES, len(names)), ffi.new(_LENGTHS, len(names))
    joined = b"\0".join(names)
    try:
        limits = most, budget, _ENOUGH_BYTES
        count = lib.read_files(folder, joined, len(names), *limits, contents, statuses, lengths)
        sizes = ffi.unpack(lengths, _checked(count))
        data = ffi.buffer(contents.data, contents.size)
        ends = accumulate(size * (size > 0) for size in sizes)
        return [
            (status, data[end - size : end] if size >= 0 else None)
            for status, size, end in zip(_unpacked(statuses, count), sizes, ends, strict=True)
        ]
    finally:
        lib.release_contents(contents)
