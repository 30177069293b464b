"""Takes credentials out of what a server sends back.

Debugging endpoints and error messages quote a request's headers. Replacing text in each chunk would
miss a value that is split between two chunks, encoded or compressed. So each value is sought in its
usual encodings, the end of a chunk is held back while it may begin one, and compressed bodies are
opened. A stand-in is as long as its value, so no length in a message changes.
"""

import base64
import json
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from urllib.parse import quote_from_bytes

from corral_daemon.local.proxy.errors import unreachable
from corral_daemon.local.proxy.relay import CHUNK_BYTES

# A command can see whether bytes are held back. If that depended on more of a value than its first
# few bytes, a command could guess the whole of it, one byte at a time.
_COMPARED_BYTES = 3
_IN_ANY_VALUE = rb"0-9A-Za-z+/=%_.\-"
_GZIP, _ZLIB = 16 + zlib.MAX_WBITS, zlib.MAX_WBITS
_FORMATS = {b"gzip": _GZIP, b"x-gzip": _GZIP, b"deflate": _ZLIB}
_ARCHIVE = re.compile(rb"zip|tar|octet-stream")


def _spellings(value: bytes) -> Iterator[bytes]:
    yield value
    yield quote_from_bytes(value, safe="").encode()
    yield quote_from_bytes(value).encode()
    in_json = json.dumps(value.decode("latin-1"))[1:-1].encode()
    yield in_json
    yield in_json.replace(b"/", b"\\/")
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        yield encode(value)
        # In a longer text it starts at one of three offsets, and its ends mix with its neighbours.
        for offset in range(3):
            start, end = (offset * 4 + 2) // 3, (offset + len(value)) * 4 // 3
            yield encode(bytes(offset) + value)[start:end]


class Echoes:
    """The ways in which some values can come back, and what replaces each."""

    def __init__(self, stand_ins: Mapping[bytes, bytes]) -> None:
        pairs = {
            real: harmless[: len(real)].ljust(len(real), b"x")
            for value, stand_in in stand_ins.items()
            for real, harmless in zip(_spellings(value), _spellings(stand_in), strict=True)
        }
        self._pairs = sorted(pairs.items(), key=lambda pair: -len(pair[0]))
        self._longest = max(map(len, pairs))
        inner = b"[%b%b]*" % (_IN_ANY_VALUE, re.escape(bytes(set(b"".join(pairs)))))
        starts = {re.escape(real[:size]) for real in pairs for size in range(1, _COMPARED_BYTES)}
        starts |= {re.escape(real[:_COMPARED_BYTES]) + inner for real in pairs}
        self._beginning = re.compile(b"(?:%b)\\Z" % b"|".join(starts))

    def hide(self, data: bytes) -> bytes:
        for real, harmless in self._pairs:
            data = data.replace(real, harmless)
        return data

    def safe_length(self, data: bytes) -> int:
        """How much of `data` cannot be the beginning of a value."""
        found = self._beginning.search(data, max(len(data) - self._longest + 1, 0))
        return found.start() if found else len(data)


class Scrubber:
    """Cleans a stream of bytes."""

    def __init__(self, echoes: Echoes) -> None:
        self._echoes = echoes
        self._held = b""
        self.found = False

    def feed(self, data: bytes, *, last: bool = False) -> bytes:
        given = self._held + data
        clean = self._echoes.hide(given)
        self.found |= clean != given
        safe = len(clean) if last else self._echoes.safe_length(clean)
        self._held = clean[safe:]
        return clean[:safe]

    @property
    def holds(self) -> bool:
        return bool(self._held)


# Takes the next part of a body, or nothing at its end, and yields what may be sent on.
BodyFilter = Callable[[bytes], Iterator[bytes]]


class _Compressed:
    """The proxy asks for no compression, and some servers compress all the same."""

    def __init__(self, echoes: Echoes, format: int) -> None:
        self._format = format
        self._scrubber = Scrubber(echoes)
        self._reader = zlib.decompressobj(format)
        self._writer = zlib.compressobj(1, wbits=format)
        self._unsent = b""

    def _opened(self, data: bytes) -> Iterator[bytes]:
        """In pieces, as a little may expand to gigabytes."""
        piece = b""
        while data or (piece and not self._reader.eof):
            if self._reader.eof:  # One gzip member may follow another.
                self._reader = zlib.decompressobj(self._format)
            try:
                piece = self._reader.decompress(data, CHUNK_BYTES)
            except zlib.error:
                raise unreachable("the server's answer is not compressed as it says") from None
            data = self._reader.unused_data if self._reader.eof else self._reader.unconsumed_tail
            yield self._scrubber.feed(piece)

    def rewrite(self, data: bytes) -> Iterator[bytes]:
        for piece in self._opened(data):
            yield self._writer.compress(piece)
        if data:
            yield self._writer.flush(zlib.Z_SYNC_FLUSH)
        elif self._reader.eof:
            yield self._writer.compress(self._scrubber.feed(b"", last=True)) + self._writer.flush()

    def check(self, data: bytes) -> Iterator[bytes]:
        for _ in self._opened(data):
            if self._scrubber.found:
                raise unreachable("the server sent a credential back, inside an archive")
            yield b""
        self._unsent += data
        if not data or not self._scrubber.holds or len(self._unsent) > 64 * CHUNK_BYTES:
            yield self._unsent
            self._unsent = b""


def body_filter(echoes: Echoes, headers: list[tuple[bytes, bytes]]) -> tuple[BodyFilter, bool]:
    """For a response with these headers, and whether the body keeps its length."""
    named = b",".join(value for name, value in headers if name == b"content-encoding")
    codings = [word for word in re.findall(rb"[^\s,]+", named.lower()) if word != b"identity"]
    scrubber = Scrubber(echoes)

    def plain(data: bytes) -> Iterator[bytes]:
        yield scrubber.feed(data, last=not data)

    if not codings:
        return plain, True
    if len(codings) > 1 or codings[0] not in _FORMATS:
        shown = echoes.hide(named).decode("latin-1")
        raise unreachable(f"cannot check an answer in the encoding {shown:.40} for credentials")
    compressed = _Compressed(echoes, _FORMATS[codings[0]])
    # Clients save an archive as it comes, and compare its checksum, so no byte of it may change.
    if _ARCHIVE.search(dict(headers).get(b"content-type", b"")):
        return compressed.check, True
    return compressed.rewrite, False
