"""Finds runs of lines in a file: exactly, or else by ever looser comparisons.

Files can have millions of lines, and comparing them in Python for each chunk would be quadratic.
So for each way of comparing, the file is spelled with one character a line, and a search is a
substring search. A hit costs the distance to it, and the next search starts there. But a miss costs
the rest of the file, and every chunk of a loosely written patch misses in the strict comparisons.
So a matcher that keeps missing learns, in one pass, where each run last occurs, and then knows a
miss without looking.
"""

import codecs
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate, repeat

from corral_daemon.handlers.patch.pacing import Pause

_BLOCK = 32 << 10
_BREAK = re.compile(rb"[\r\n]")


class Lines:
    """A file's bytes as numbered lines, with no object kept for each.

    LF, CRLF and CR each end a line. A byte order mark is no part of the first.
    """

    def __init__(self, data: bytes, pause: Pause) -> None:
        self.data = data
        self.pause = pause
        # Where each block of whole lines begins, and the number of its first line.
        self._starts = [len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0]
        self._numbers = [0]
        self._cached = -1
        self._offsets: list[int] = []
        while self._starts[-1] < len(data):
            pause()
            start = self._starts[-1]
            end = self._end_of_line(start + _BLOCK)
            self._starts.append(end)
            self._numbers.append(self._numbers[-1] + len(data[start:end].splitlines()))

    def __len__(self) -> int:
        return self._numbers[-1]

    def __getitem__(self, number: int) -> bytes:
        return self.data[self.offset(number) : self.offset(number + 1)].rstrip(b"\r\n")

    @property
    def ending(self) -> bytes:
        """For new lines. A stray CR does not count in a file that has LF."""
        first = self.data.find(b"\n")
        if first < 0:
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
            found = _BREAK.search(self.data, start, start + _BLOCK)
            if found:
                return found.end() + self.data.startswith(b"\r\n", found.start())
            self.pause()
        return len(self.data)


Run = Sequence[bytes]

_PLAIN = str.maketrans(
    dict.fromkeys([*range(0x2010, 0x2016), 0x2212], "-")
    | dict.fromkeys(range(0x2018, 0x201C), "'")
    | dict.fromkeys(range(0x201C, 0x2020), '"')
    | dict.fromkeys([0xA0, *range(0x2002, 0x200B), 0x202F, 0x205F, 0x3000], " ")
    | dict.fromkeys([0xFEFF], "")
)
_UNWANTED = "\0"  # The letter of a line that no run has.
_WINDOW = 64 << 10
_MISSES = 8


def _plain(longest: int, line: bytes) -> bytes:
    """Bytes that are not UTF-8 become U+FFFD, which is how the model has seen them."""
    line = line.strip()
    if len(line) > longest or line.isascii():
        return line
    return line.decode(errors="replace").translate(_PLAIN).strip().encode()


class Finder:
    def __init__(self, lines: Lines, runs: list[Run]) -> None:
        """`runs` are all that will be sought."""
        # A much longer line cannot match, and may be the whole of a minified file.
        longest = 1024 + 3 * max((len(line) for run in runs for line in run), default=0)
        forms = (bytes, bytes.rstrip, bytes.strip, partial(_plain, longest))
        self.matchers = [Matcher(lines, runs, form) for form in forms]

    def find(self, run: Run, start: int, *, at_end: bool = False) -> int | None:
        """The first place from `start` on, by the strictest matcher. `start` never goes back."""
        for matcher in self.matchers:
            found = matcher.find(run, start, at_end)
            if found is not None:
                return found
        return None


class Matcher:
    """One way of comparing: two lines are equal if `form` makes the same of them."""

    def __init__(self, lines: Lines, runs: list[Run], form: Callable[[bytes], bytes]) -> None:
        self._lines = lines
        self._runs = runs
        self._form = form
        self._misses = 0
        self._last: dict[str, int] | None = None

    @cached_property
    def _letters(self) -> dict[bytes, str]:
        letters: dict[bytes, str] = {}
        for run in self._runs:
            for line in run:
                self._lines.pause()
                letters.setdefault(self._form(line), chr(len(letters) + 1))
        return letters

    @cached_property
    def text(self) -> str:
        letter = self._letters.get
        return "".join(
            "".join(map(letter, self._formed(block), repeat(_UNWANTED)))
            for block in self._lines.blocks()
        )

    def spell(self, run: Run) -> str:
        return "".join(map(self._letters.__getitem__, self._formed(run)))

    def find(self, run: Run, start: int, at_end: bool) -> int | None:
        word = self.spell(run)
        if at_end:
            return len(self.text) - len(word) if self.text.endswith(word, start) else None
        if self._last is not None and self._last[word] < start:
            return None
        found = next(self.places(word, start), None)
        if found is None:
            self._misses += 1
            if self._misses == _MISSES:
                words = set(map(self.spell, self._runs))
                self._last = _last_places(words, self.text, self._lines.pause)
        return found

    def places(self, word: str, start: int = 0) -> Iterator[int]:
        # The window grows, so that a near hit costs no more than its distance.
        step = len(word)
        while start < len(self.text):
            self._lines.pause()
            found = self.text.find(word, start, start + step + len(word))
            if found >= 0:
                yield found
                start = found + 1
            else:
                start += step + 1
                step = max(min(4 * step, _WINDOW), len(word))

    def _formed(self, lines: Run) -> Iterator[bytes]:
        return iter(lines) if self._form is bytes else map(self._form, lines)


def _last_places(words: set[str], text: str, pause: Pause) -> dict[str, int]:
    """Where each word last begins, or a negative number (Aho and Corasick's automaton)."""
    children: list[dict[str, int]] = [{}]
    states = {}
    for word in words:
        state = 0
        for letter in word:
            pause()
            state = children[state].setdefault(letter, len(children))
            if state == len(children):
                children.append({})
        states[word] = state

    fallback = [0] * len(children)
    by_depth = list(children[0].values())
    for parent in by_depth:
        pause()
        for letter, child in children[parent].items():
            state = fallback[parent]
            while state and letter not in children[state]:
                state = fallback[state]
            fallback[child] = children[state].get(letter, 0)
            by_depth.append(child)

    ends = [0] * len(children)
    state = 0
    for start in range(0, len(text), 2048):
        pause()
        for end, letter in enumerate(text[start : start + 2048], start + 1):
            while state and letter not in children[state]:
                state = fallback[state]
            state = children[state].get(letter, 0)
            ends[state] = end
    for state in reversed(by_depth):
        ends[fallback[state]] = max(ends[fallback[state]], ends[state])
    return {word: ends[state] - len(word) for word, state in states.items()}
