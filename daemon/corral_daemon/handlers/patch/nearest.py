"""After a failed match: what the file really has, where it looks most like what was sought."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from corral_daemon.handlers.patch.ladder import Run, Rung
from corral_daemon.handlers.patch.language import shown
from corral_daemon.handlers.patch.lines import Lines

_CLUES = 16
_PLACES = 32  # For each clue.
_AROUND = 2
_SHOWN = 24
_WORD = re.compile(rb"\w{3,64}")
_WINDOW = 256 << 10
_LINE_NUMBERS = re.compile(rb"-\d+(?:,\d+)? \+\d+")


def listing(run: Run) -> str:
    more = [f"… and {len(run) - _SHOWN} more lines"] if len(run) > _SHOWN else []
    return "\n".join([*map(_shown, run[:_SHOWN]), *more])


def near_anchor(lines: Lines, loosest: Rung, anchor: bytes, cursor: int) -> str:
    """Models often give a unified diff's header, or only the start of a line."""
    is_whole = loosest.spell([anchor]) in loosest.text
    number = None if is_whole else next(_lines_with(lines, anchor.strip(), cursor), None)
    if number is not None:
        excerpt = _excerpt(lines, number, 1)
        return f"After @@ comes a whole line, and that is a part of line {number + 1}:\n{excerpt}"
    hint = nearest(lines, loosest, [anchor], cursor)
    return f"After @@ come no line numbers. {hint}" if _LINE_NUMBERS.match(anchor) else hint


def nearest(lines: Lines, loosest: Rung, run: Run, cursor: int) -> str:
    if not len(lines):
        return "The file is empty."
    word = loosest.spell(run)
    if (start := next(loosest.places(word, cursor), None)) is not None:
        start = max(len(lines) - len(run), 0)
        return f"They are not at the end of the file, which is:\n{_excerpt(lines, start, len(run))}"
    if (start := next(loosest.places(word), None)) is not None:
        return (
            f"There is a match at line {start + 1}, but the search began at line {cursor + 1}. "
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


def _by_lines(rung: Rung, run: Run, word: str, cursor: int) -> dict[int, float]:
    """Each line that the file has votes for where the run would begin. Rare ones count most."""
    clues: dict[str, int] = {}
    for index, line in enumerate(run[:1024]):
        if _WORD.search(line, 0, 1024) or len(run) < 8:
            clues.setdefault(word[index], index)
    votes: dict[int, float] = defaultdict(float)
    for letter, index in islice(clues.items(), _CLUES):
        if run[index].strip():
            places = list(islice(rung.places(letter, cursor), _PLACES))
            places = places or list(islice(rung.places(letter), _PLACES))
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
        if (found := lines.data.find(word, offset, offset + _WINDOW + len(word))) < 0:
            offset += _WINDOW
        else:
            yield (number := lines.number_at(found))
            offset = lines.offset(number + 1)


def _excerpt(lines: Lines, start: int, count: int) -> str:
    end = min(start + min(count, _SHOWN) + _AROUND, len(lines))
    return "\n".join(f"{n + 1}|{_shown(lines[n])}" for n in range(max(start - _AROUND, 0), end))


def _shown(line: bytes) -> str:
    return shown(line[:2048].decode(errors="replace"))
