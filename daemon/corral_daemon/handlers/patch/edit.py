"""Applies chunks to a file's bytes. Whatever they do not remove is copied as it is.

When a chunk does not fit, the error shows what the file really has where it looks most like the
chunk, so that the model can mend its patch without reading the file again.
"""

import codecs
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from corral_daemon.handlers.patch.language import INSERT, KEEP, REMOVE, Chunk, PatchError, shown
from corral_daemon.handlers.patch.matching import Finder, Lines, Matcher, Run
from corral_daemon.handlers.patch.pacing import Pause, no_pause

_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_PIECE = 256 << 10
# For the search for the nearest lines.
_CLUES = 16
_PLACES = 32  # For each clue.
_AROUND = 2
_SHOWN = 24
_WORD = re.compile(rb"\w{3,64}")
_WINDOW = 256 << 10
_LINE_NUMBERS = re.compile(rb"-\d+(?:,\d+)? \+\d+")

_Signed = list[tuple[str, bytes]]


class _Reading(NamedTuple):
    """One way to take a chunk."""

    lines: _Signed
    old: Run


class _Splice(NamedTuple):
    start: int
    end: int
    new: list[bytes]


def edit(data: bytes, chunks: list[Chunk], name: str, pause: Pause = no_pause) -> bytes:
    """`name` is for messages. Raises PatchError, and nothing else."""
    refuse_wide(data, name)
    lines = Lines(data, pause)
    return _assemble(lines, list(_locate(lines, chunks, name)))


def refuse_wide(data: bytes, name: str) -> None:
    if data.startswith(_WIDE_MARKS):
        raise PatchError(f"Failed to read file to update {name}: it is UTF-16 or UTF-32, not UTF-8")


def where_nearest(data: bytes, run: Run, pause: Pause) -> str:
    """For the model: the part of a file that is most like some lines which it does not have."""
    lines = Lines(data, pause)
    finder = Finder(lines, [run])
    start = finder.find(run, 0)
    if start is None:
        return _nearest(lines, finder.matchers[-1], run, 0)
    return f"These lines differ only in spaces or typography:\n{_excerpt(lines, start, len(run))}"


def encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _readings(chunk: Chunk, pause: Pause) -> list[_Reading]:
    """As written and, if the old lines end with an empty one, without that."""
    lines: _Signed = []
    for sign, text in chunk.lines:
        pause()
        # To the file, a CR ends a line.
        parts = [text] if sign == INSERT else text.split("\r")
        lines += ((sign, encoded(part)) for part in parts)
    old = [text for sign, text in lines if sign != INSERT]
    if not old or old[-1]:
        return [_Reading(lines, old)]
    shorter = _without_last(_without_last(lines, REMOVE, INSERT), INSERT, REMOVE)
    return [_Reading(lines, old), _Reading(shorter, old[:-1])]


def _without_last(lines: _Signed, side: str, other: str) -> _Signed:
    """Take the last line from one side, if it is empty. A shared one stays on the other."""
    last = next((i for i in reversed(range(len(lines))) if lines[i][0] != other), None)
    if last is None or lines[last][1]:
        return lines
    return [*lines[:last], *([(other, b"")] if lines[last][0] == KEEP else []), *lines[last + 1 :]]


def _locate(lines: Lines, chunks: list[Chunk], name: str) -> Iterator[_Splice]:
    readings = [_readings(chunk, lines.pause) for chunk in chunks]
    runs = [reading.old for each in readings for reading in each if reading.old]
    runs += ([encoded(anchor)] for chunk in chunks for anchor in chunk.anchors)
    finder = Finder(lines, runs)
    cursor = 0
    appended = []
    for chunk, each in zip(chunks, readings, strict=True):
        lines.pause()
        for depth, written in enumerate(chunk.anchors):
            anchor = [encoded(written)]
            # Within a class the nearest method is meant, even if a later function matches exactly.
            loosest = finder.matchers[-1]
            start = loosest.find(anchor, cursor, False) if depth else finder.find(anchor, cursor)
            if start is None:
                hint = _near_anchor(lines, loosest, anchor[0], cursor)
                raise PatchError(f"Failed to find context '{shown(written)}' in {name}\n\n{hint}")
            cursor = start + 1
        for signed, old in each:
            if not old and (chunk.anchor is None or chunk.at_end):
                appended += [text for _, text in signed]
                break
            start = finder.find(old, cursor, at_end=chunk.at_end) if old else cursor
            if start is not None:
                yield from _splices(lines, signed, start, name)
                cursor = start + len(old)
                break
        else:
            hint = _nearest(lines, finder.matchers[-1], each[-1].old, cursor)
            raise PatchError(
                f"Failed to find expected lines in {name}:\n{_listing(each[0].old)}\n\n{hint}"
            )
    yield _Splice(len(lines), len(lines), appended)


def _splices(lines: Lines, signed: _Signed, start: int, name: str) -> Iterator[_Splice]:
    end, new = start, list[bytes]()
    for sign, text in (*signed, (KEEP, b"")):
        lines.pause()
        if sign == INSERT:
            new.append(text)
        elif sign == REMOVE:
            end += 1
        else:
            if new or end > start:
                splice = _Splice(start, end, new)
                _refuse_lost_bytes(lines, splice, name)
                yield splice
            start, end, new = end + 1, end + 1, []


def _refuse_lost_bytes(lines: Lines, splice: _Splice, name: str) -> None:
    if any("\ufffd".encode() in line for line in splice.new):
        try:
            lines.data[lines.offset(splice.start) : lines.offset(splice.end)].decode()
        except UnicodeDecodeError:
            raise PatchError(
                f"The lines to replace at line {splice.start + 1} of {name} have bytes that are "
                "not UTF-8, which the patch would turn into U+FFFD. Change them with a command"
            ) from None


def _assemble(lines: Lines, splices: list[_Splice]) -> bytes:
    data, ending, mark = lines.data, lines.ending, lines.data[: lines.offset(0)]
    # A last line with no ending borrows one, and whichever line is then last gives its own up.
    borrows = len(lines) > 0 and not data.endswith((b"\n", b"\r"))
    pieces: list[bytes] = []
    copied = 0
    for start, end, new in splices:
        if start > copied:
            first, last = lines.offset(copied), lines.offset(start)
            for at in range(first, last, _PIECE):
                lines.pause()
                pieces.append(data[at : min(at + _PIECE, last)])
            if borrows and start == len(lines):
                pieces.append(ending)
        if new:
            text = ending.join(new)
            pieces += (text if pieces else text.removeprefix(mark), ending)
        copied = end
    if borrows:
        tail = b"".join(pieces[-2:])
        pieces[-2:] = [tail[: -2 if tail.endswith(b"\r\n") else -1]]
    return b"".join([mark, *pieces])


def _listing(run: Run) -> str:
    more = [f"… and {len(run) - _SHOWN} more lines"] if len(run) > _SHOWN else []
    return "\n".join([*map(_shown, run[:_SHOWN]), *more])


def _near_anchor(lines: Lines, loosest: Matcher, anchor: bytes, cursor: int) -> str:
    """Models often give a unified diff's header, or only the start of a line."""
    is_whole = loosest.spell([anchor]) in loosest.text
    number = None if is_whole else next(_lines_with(lines, anchor.strip(), cursor), None)
    if number is not None:
        excerpt = _excerpt(lines, number, 1)
        return f"After @@ comes a whole line, and that is a part of line {number + 1}:\n{excerpt}"
    hint = _nearest(lines, loosest, [anchor], cursor)
    return f"After @@ come no line numbers. {hint}" if _LINE_NUMBERS.match(anchor) else hint


def _nearest(lines: Lines, loosest: Matcher, run: Run, cursor: int) -> str:
    if not len(lines):
        return "The file is empty."
    word = loosest.spell(run)
    if next(loosest.places(word, cursor), None) is not None:
        start = max(len(lines) - len(run), 0)
        return f"They are not at the end of the file, which is:\n{_excerpt(lines, start, len(run))}"
    earlier = next(loosest.places(word), None)
    if earlier is not None:
        return (
            f"There is a match at line {earlier + 1}, but the search began at line {cursor + 1}. "
            "Chunks must be in the file's order, must not overlap, and begin after their @@ line."
        )
    votes = _by_lines(loosest, run, word, cursor) or _by_words(lines, run, cursor)
    if not votes:
        excerpt = _excerpt(lines, min(cursor, len(lines) - 1), len(run))
        return f"Nothing in the file is like that. The search began here:\n{excerpt}"
    start = max(votes, key=lambda start: (round(votes[start], 6), start >= cursor, -start))
    start = max(start, 0)
    pairs = zip(word, loosest.text[start : start + len(word)], strict=False)
    same = next((index for index, (a, b) in enumerate(pairs) if a != b), len(lines) - start)
    skipped = max(same - _SHOWN // 2, 0)
    excerpt = _excerpt(lines, start + skipped, len(run) - skipped)
    where = (
        f"Line {start + same + 1} is the first that differs"
        if start + same < len(lines)
        else "The file ends too soon"
    )
    return f"{where}. The nearest lines are:\n{excerpt}"


def _by_lines(matcher: Matcher, run: Run, word: str, cursor: int) -> dict[int, float]:
    """Each line that the file has votes for where the run would begin. Rare ones count most."""
    clues: dict[str, int] = {}
    for index, line in enumerate(run[:1024]):
        if _WORD.search(line, 0, 1024) or len(run) < 8:
            clues.setdefault(word[index], index)
    votes: dict[int, float] = defaultdict(float)
    for letter, index in islice(clues.items(), _CLUES):
        if run[index].strip():
            places = list(islice(matcher.places(letter, cursor), _PLACES))
            places = places or list(islice(matcher.places(letter), _PLACES))
            for place in places:
                votes[place - index] += 1 / len(places)
    return votes


def _by_words(lines: Lines, run: Run, cursor: int) -> dict[int, float]:
    clues = {word: i for i, line in enumerate(run[:_CLUES]) for word in _WORD.findall(line[:1024])}
    votes: dict[int, float] = defaultdict(float)
    for word in sorted(clues, key=len, reverse=True)[:_CLUES]:
        places = list(islice(_lines_with(lines, word, cursor), _PLACES))
        places = places or list(islice(_lines_with(lines, word, 0), _PLACES))
        for place in places:
            votes[place - clues[word]] += len(word) / len(places)
    return votes


def _lines_with(lines: Lines, word: bytes, number: int) -> Iterator[int]:
    offset = lines.offset(number)
    while offset < len(lines.data):
        lines.pause()
        found = lines.data.find(word, offset, offset + _WINDOW + len(word))
        if found < 0:
            offset += _WINDOW
        else:
            number = lines.number_at(found)
            yield number
            offset = lines.offset(number + 1)


def _excerpt(lines: Lines, start: int, count: int) -> str:
    end = min(start + min(count, _SHOWN) + _AROUND, len(lines))
    return "\n".join(f"{n + 1}|{_shown(lines[n])}" for n in range(max(start - _AROUND, 0), end))


def _shown(line: bytes) -> str:
    return shown(line[:2048].decode(errors="replace"))
