"""A file's bytes as numbered lines, with no object kept for each."""

import codecs
import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

from corral_daemon.handlers.patch.pacing import Pause

_BLOCK = 32 << 10
_BREAK = re.compile(rb"[\r\n]")


class Lines:
    """LF, CRLF and CR each end a line. A byte order mark is no part of the first."""

    def __init__(self, data: bytes, pause: Pause) -> None:
        self.data = data
        self.pause = pause
        # Where each block of whole lines begins, and the number of its first line.
        self._starts = [len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0]
        self._numbers = [0]
        self._cached = -1
        self._offsets: list[int] = []
        while (start := self._starts[-1]) < len(data):
            pause()
            self._starts.append(end := self._end_of_line(start + _BLOCK))
            self._numbers.append(self._numbers[-1] + len(data[start:end].splitlines()))

    def __len__(self) -> int:
        return self._numbers[-1]

    def __getitem__(self, number: int) -> bytes:
        return self.data[self.offset(number) : self.offset(number + 1)].rstrip(b"\r\n")

    @property
    def ending(self) -> bytes:
        """For new lines. A stray CR does not count in a file that has LF."""
        if (first := self.data.find(b"\n")) < 0:
            return b"\r" if b"\r" in self.data else b"\n"
        return b"\r\n" if self.data.endswith(b"\r", 0, first) else b"\n"

    def blocks(self) -> Iterator[list[bytes]]:
        for start, end in zip(self._starts, self._starts[1:], strict=False):
            self.pause()
            yield self.data[start:end].splitlines()

    def offset(self, number: int) -> int:
        """Where a line begins. It is quick near the last one that was asked for."""
        if number >= len(self):
            return len(self.data)
        block = bisect_right(self._numbers, number) - 1
        if block != self._cached:
            start, end = self._starts[block : block + 2]
            lengths = map(len, self.data[start:end].splitlines(keepends=True))
            self._cached, self._offsets = block, list(accumulate(lengths, initial=start))
        return self._offsets[number - self._numbers[block]]

    def number_at(self, offset: int) -> int:
        block = max(bisect_right(self._starts, offset) - 1, 0)
        self.offset(self._numbers[block])
        return self._numbers[block] + max(bisect_right(self._offsets, offset) - 1, 0)

    def _end_of_line(self, offset: int) -> int:
        for start in range(offset, len(self.data), _BLOCK):
            if found := _BREAK.search(self.data, start, start + _BLOCK):
                return found.end() + self.data.startswith(b"\r\n", found.start())
            self.pause()
        return len(self.data)
