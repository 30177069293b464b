"""One output stream of one process: its raw bytes, and the cleaned text that a model reads."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from corral_native._core import ffi, lib

RING_BYTES = 1 << 20
SPILL_BYTES = 64 << 20
KEEP_BYTES = 512 << 10
LINE_BYTES = 4096
ESCAPE_LENGTH = 4096
PEEK_BYTES = 16 << 10

_UNLIMITED = 2**64 - 1
_EXCERPT = ffi.typeof("struct output_excerpt *")
_OFFSET = ffi.typeof("uint64_t *")
_BYTES = ffi.typeof("uint8_t[]")
_allocate = ffi.new_allocator(should_clear_after_alloc=False)


class Excerpt(NamedTuple):
    text: str
    """With the truncation notice, if anything was cut."""
    tokens: int
    """The size of the text before it was cut."""
    omitted_bytes: int
    """Cleaned bytes that `text` does not show."""


_NOTHING = Excerpt("", 0, 0)


class Output:
    """Keeps the last `ring_bytes` in memory and the first `spill_bytes` in a file.

    `open_spill` is called at most once, when the ring is full or `take` truncates. It returns an
    empty read-write file, which the Output then owns, and its path. None or an OSError means that
    there is no file.

    With `clean`, the first and last `keep_bytes` of the cleaned text are kept for `take`. Redraws
    edit lines of up to `line_bytes`, and an escape sequence ends after `escape_length` characters.

    Not for use from two threads at once.
    """

    __slots__ = ("_clean", "_frame_bytes", "_open_spill", "_pointer", "_read_bytes", "spill_path")

    def __init__(
        self,
        *,
        clean: bool,
        open_spill: Callable[[], tuple[int, str] | None],
        ring_bytes: int = RING_BYTES,
        spill_bytes: int = SPILL_BYTES,
        keep_bytes: int = KEEP_BYTES,
        line_bytes: int = LINE_BYTES,
        escape_length: int = ESCAPE_LENGTH,
    ) -> None:
        if ring_bytes < 2:
            raise ValueError(f"ring_bytes must be at least 2, not {ring_bytes}")
        pointer = lib.output_new(
            clean, ring_bytes, spill_bytes, keep_bytes, line_bytes, escape_length
        )
        if not pointer:
            raise MemoryError
        self._pointer: Any = pointer
        self.spill_path = ""  # Until there is a file.
        self._clean = clean
        self._open_spill = open_spill
        self._frame_bytes = ring_bytes // 2
        self._read_bytes = ring_bytes + spill_bytes

    @property
    def size(self) -> int:
        """Raw bytes so far."""
        size: int = lib.output_size(self._live())
        return size

    def pump(self, fd: int) -> bool:
        """Read a non-blocking pipe or PTY until it is empty, or for half the ring.

        Returns False at end of file.
        """
        while (status := lib.output_pump(self._live(), fd)) not in (lib.OUTPUT_OK, lib.OUTPUT_END):
            self._resolve(status)
        return bool(status == lib.OUTPUT_OK)

    def feed(self, data: bytes) -> None:
        start = self.size
        while status := lib.output_feed(self._live(), data, len(data)):
            self._resolve(status)
            data = data[self.size - start :]

    def finish(self) -> None:
        """The stream has ended: an incomplete character becomes U+FFFD."""
        if status := lib.output_finish(self._live()):
            self._resolve(status)

    def read(self, offset: int, max_bytes: int) -> tuple[int, bytes]:
        """Raw bytes and their offset, which is higher than asked if bytes were dropped.

        An offset past the end is served as the end.
        """
        if max_bytes < 0:
            raise ValueError(f"max_bytes must not be negative, not {max_bytes}")
        served, room = self._span(offset, min(max_bytes, self._read_bytes))
        into = _allocate(_BYTES, room)
        count = lib.output_read(self._live(), served, into, room)
        return served[0], ffi.buffer(into, count)[:]

    def frame(self, prefix: bytes, offset: int) -> tuple[memoryview, int]:
        """A MessagePack frame with up to half a ring of raw bytes, and the next offset.

        `prefix` is the frame up to its last two map entries, "offset" and "data".
        """
        served, room = self._span(offset, self._frame_bytes)
        header = len(prefix) + lib.OUTPUT_FRAME_OVERHEAD
        into = _allocate(_BYTES, header + room)
        ffi.memmove(into, prefix, len(prefix))
        count = lib.output_frame(self._live(), served, into + len(prefix), room)
        return memoryview(ffi.buffer(into, header + count)), served[0] + count

    def take(self, max_tokens: int | None) -> Excerpt:
        """The cleaned text not yet taken, with its middle cut if it is too long."""
        if not self._clean:
            raise ValueError("an output keeps no text to take unless it is made with clean=True")
        if max_tokens is None or max_tokens > _UNLIMITED:
            max_tokens = _UNLIMITED
        elif max_tokens < 0:
            raise ValueError(f"max_tokens must not be negative, not {max_tokens}")
        excerpt = ffi.new(_EXCERPT)
        while status := lib.output_take(self._live(), max_tokens, excerpt):
            self._resolve(status)
        if not excerpt.length:
            return _NOTHING
        text = ffi.unpack(excerpt.text, excerpt.length).decode()
        return Excerpt(text, excerpt.tokens, excerpt.omitted_bytes)

    def peek(self) -> str:
        """The end of the text not yet taken; without `clean`, the end of the raw bytes."""
        if not self._clean:
            _, data = self.read(max(0, self.size - PEEK_BYTES), PEEK_BYTES)
            return data.decode(errors="replace")
        excerpt = ffi.new(_EXCERPT)
        lib.output_peek(self._live(), PEEK_BYTES, excerpt)
        text: bytes = ffi.unpack(excerpt.text, excerpt.length)
        return text.decode()

    def close(self) -> None:
        """Free the memory and close the spill file, which stays on disk. Idempotent."""
        pointer, self._pointer = getattr(self, "_pointer", None), None
        if pointer is not None:
            lib.output_free(pointer)

    __del__ = close

    def _live(self) -> Any:
        if self._pointer is None:
            raise ValueError("the output is closed")
        return self._pointer

    def _span(self, offset: int, max_bytes: int) -> tuple[Any, int]:
        """The offset for C to update, and the most bytes that a read from there can give."""
        if offset < 0:
            raise ValueError(f"offset must not be negative, not {offset}")
        size = self.size
        offset = min(offset, size)
        return ffi.new(_OFFSET, offset), min(max_bytes, size - offset)

    def _resolve(self, status: int) -> None:
        """Give C the spill file that it stopped for, or raise its error."""
        if status != lib.OUTPUT_NEEDS_SPILL:
            raise OSError(-status, os.strerror(-status))
        try:
            spill = self._open_spill()
        except OSError:
            spill = None
        fd, self.spill_path = spill or (-1, "")
        lib.output_set_spill(self._live(), fd, self.spill_path.encode(errors="replace"))
