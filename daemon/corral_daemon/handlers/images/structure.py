"""Walks an image file's blocks to its end marker. No pixel is decoded, so this is safe anywhere."""

import contextlib
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_SCAN = 0xDA


class Shape(NamedTuple):
    width: int
    height: int
    animated: bool = False


def shape_of(kind: str, data: bytes) -> Shape | None:
    """None if the file is cut short or damaged. `kind` is what its signature says."""
    try:
        shape = _READERS[kind](data)
    except (IndexError, struct.error):
        return None
    return shape if shape and shape.width and shape.height else None


def repaired(kind: str, data: bytes) -> bytes:
    """A PNG without its damaged optional chunks, which some decoders skip and others refuse."""
    with contextlib.suppress(struct.error):
        if kind == "png" and not all(is_sound for _, _, is_sound in _chunks(data)):
            kept = (
                chunk for name, chunk, is_sound in _chunks(data) if is_sound or name[:1].isupper()
            )
            return b"".join([data[:8], *kept])
    return data


def _chunks(png: bytes) -> Iterator[tuple[bytes, memoryview, bool]]:
    """Each one's name, all its bytes, and whether its checksum holds."""
    view, at, name = memoryview(png), 8, b""
    while name != b"IEND":
        length, name = struct.unpack_from(">I4s", png, at)
        end = at + 8 + length
        (checksum,) = struct.unpack_from(">I", png, end)
        yield name, view[at : end + 4], checksum == zlib.crc32(view[at + 4 : end])
        at = end + 4


def _png(data: bytes) -> Shape | None:
    names = {name if is_sound else None for name, _, is_sound in _chunks(data)}
    if None in names or data[12:16] != b"IHDR" or b"IDAT" not in names:
        return None
    return Shape(*struct.unpack_from(">II", data, 16))


def _jpeg(data: bytes) -> Shape | None:
    at, shape = 2, None
    while True:
        at = data.find(b"\xff", at)  # Decoders pass over stray bytes between segments.
        if at < 0:
            return None
        marker = data[at + 1]
        if marker == 0xFF:
            at += 1
            continue
        if marker == _JPEG_SCAN:  # Within a scan, these two bytes can only be the end marker.
            return shape if data.find(b"\xff\xd9", at) >= 0 else None
        if marker in _JPEG_FRAMES:
            height, width = struct.unpack_from(">HH", data, at + 5)
            shape = Shape(width, height)
        at += 2 + struct.unpack_from(">H", data, at + 2)[0]


def _gif(data: bytes) -> Shape | None:
    def palette(flags: int) -> int:
        return 3 << (flags & 7) + 1 if flags & 0x80 else 0

    width, height, flags = struct.unpack_from("<HHB", data, 6)
    at, frames = 13 + palette(flags), 0
    while data[at] != ord(";"):
        if data[at] == ord(","):
            frames += 1
            at += 11 + palette(data[at + 9])
        elif data[at] == ord("!"):
            at += 2
        else:
            return None
        while data[at]:
            at += data[at] + 1
        at += 1
    return Shape(width, height, frames > 1) if frames else None


def _webp(data: bytes) -> Shape | None:
    if len(data) < max(struct.unpack_from("<I", data, 4)[0] + 8, 26):
        return None
    if data[12:16] == b"VP8X":
        width, height = (int.from_bytes(data[at : at + 3], "little") + 1 for at in (24, 27))
        return Shape(width, height, bool(data[20] & 2))
    if data[12:16] == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        return Shape((bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1)
    if data[12:16] == b"VP8 ":
        width, height = struct.unpack_from("<HH", data, 26)
        return Shape(width & 0x3FFF, height & 0x3FFF)
    return None


_READERS: dict[str, Callable[[bytes], Shape | None]] = {
    "png": _png,
    "jpeg": _jpeg,
    "gif": _gif,
    "webp": _webp,
}
