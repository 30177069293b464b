"""Two versions of a file as a diff that `git apply` takes."""

import io
import os
import re
import stat
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from corral_daemon.handlers.patch.pacing import Pause, no_pause

_CONTEXT = 3
_SMALL = 64  # Lines a side. difflib's time grows with the square, or worse.
_DEPTH = 3
_SPECIAL = re.compile(rb'[^ -~]|["\\]')


class Version(NamedTuple):
    mode: int  # 0: there is no file.
    data: bytes | None  # None: it was not kept.


ABSENT = Version(0, b"")


class _Gap(NamedTuple):
    """Lines of the old version, and those of the new one that stand in their place."""

    old: range
    new: range


def unified(path: str, before: Version, after: Version, pause: Pause = no_pause) -> bytes:
    assert before.data is not None and after.data is not None
    was, now = _git_mode(before.mode), _git_mode(after.mode)
    if (was, before.data) == (now, after.data):
        return b""
    if was and now and stat.S_ISLNK(before.mode) != stat.S_ISLNK(after.mode):
        return unified(path, before, ABSENT, pause) + unified(path, ABSENT, after, pause)
    a, b = _quoted(f"a/{path}"), _quoted(f"b/{path}")
    parts = [b"diff --git %s %s\n" % (a, b)]
    if not was:
        parts.append(b"new file mode %o\n" % now)
    elif not now:
        parts.append(b"deleted file mode %o\n" % was)
    elif was != now:
        parts.append(b"old mode %o\nnew mode %o\n" % (was, now))
    if before.data != after.data:
        tab = b"\t" if " " in path else b""
        parts.append(b"--- %s\n" % (a + tab if was else b"/dev/null"))
        parts.append(b"+++ %s\n" % (b + tab if now else b"/dev/null"))
        parts += _hunks(_split(before.data, pause), _split(after.data, pause), pause)
    return b"".join(parts)


def _git_mode(mode: int) -> int:
    if stat.S_ISLNK(mode):
        return 0o120000
    if not mode:
        return 0
    return 0o100755 if mode & stat.S_IXUSR else 0o100644


def _quoted(path: str) -> bytes:
    raw = os.fsencode(path)
    escaped = _SPECIAL.sub(lambda match: b"\\%03o" % match[0][0], raw)
    return raw if escaped == raw else b'"%s"' % escaped


def _split(data: bytes, pause: Pause) -> list[bytes]:
    """To git, only LF ends a line."""
    lines: list[bytes] = []
    reader = io.BytesIO(data)
    while block := reader.readlines(32 << 10):
        pause()
        lines += block
    return lines


def _hunks(old: list[bytes], new: list[bytes], pause: Pause) -> Iterator[bytes]:
    groups: list[list[_Gap]] = []
    for gap in _gaps(old, new, _Gap(range(len(old)), range(len(new))), _DEPTH, pause):
        if not groups or gap.old.start - groups[-1][-1].old.stop > 2 * _CONTEXT:
            groups.append([])
        groups[-1].append(gap)

    def signed(sign: bytes, lines: list[bytes]) -> Iterator[bytes]:
        for line in lines:
            pause()
            yield sign + (
                line if line[-1:] == b"\n" else line + b"\n\\ No newline at end of file\n"
            )

    for group in groups:
        first, last = group[0], group[-1]
        lead, trail = min(_CONTEXT, first.old.start), min(_CONTEXT, len(old) - last.old.stop)
        spans = (_span(a.start - lead, b.stop + trail) for a, b in zip(first, last, strict=True))
        yield b"@@ -%s +%s @@\n" % tuple(spans)
        at = first.old.start - lead
        for removed, added in group:
            yield from signed(b" ", old[at : removed.start])
            yield from signed(b"-", old[removed.start : removed.stop])
            yield from signed(b"+", new[added.start : added.stop])
            at = removed.stop
        yield from signed(b" ", old[at : at + trail])


def _span(start: int, stop: int) -> bytes:
    return b"%d,%d" % (start + (stop > start), stop - start)


def _gaps(
    old: list[bytes], new: list[bytes], gap: _Gap, depth: int, pause: Pause
) -> Iterator[_Gap]:
    """The parts of `gap` that differ. Not always the fewest, but found in near-linear time."""
    (i, i_end), (j, j_end) = ((side.start, side.stop) for side in gap)
    while i < i_end and j < j_end and old[i] == new[j]:
        pause()
        i, j = i + 1, j + 1
    while i < i_end and j < j_end and old[i_end - 1] == new[j_end - 1]:
        pause()
        i_end, j_end = i_end - 1, j_end - 1
    if i == i_end and j == j_end:
        return
    pairs = _pairs(old[i:i_end], new[j:j_end], depth, pause) if depth else []
    if not pairs:
        yield _Gap(range(i, i_end), range(j, j_end))
        return
    a, b = i, j
    for x, y in (*pairs, (i_end - i, j_end - j)):
        pause()
        if (a, b) != (i + x, j + y):
            yield from _gaps(old, new, _Gap(range(a, i + x), range(b, j + y)), depth - 1, pause)
        a, b = i + x + 1, j + y + 1


def _pairs(old: list[bytes], new: list[bytes], depth: int, pause: Pause) -> list[tuple[int, int]]:
    """Equal lines, in the order of both sides."""
    if max(len(old), len(new)) <= _SMALL:
        import difflib  # Slow to load, and few sessions ask for a diff.

        blocks = difflib.SequenceMatcher(None, old, new).get_matching_blocks()
        return [(a + k, b + k) for a, b, size in blocks for k in range(size)]
    counts: Counter[bytes] = Counter()
    for start in range(0, len(old), 4096):
        pause()
        counts.update(old[start : start + 4096])
    places = defaultdict(list)
    for index in reversed(range(len(new))):
        pause()
        places[new[index]].append(index)
    # Lines that both sides have equally often are the surest. Failing those, any will do.
    sure = {line for line, count in counts.items() if len(places.get(line, ())) == count}
    usable = sure if sure and depth > 1 else counts
    pairs = []
    for index, line in enumerate(old):
        pause()
        if line in usable and places.get(line):
            pairs.append((index, places[line].pop()))
    return _longest_rising(pairs, pause)


def _longest_rising(pairs: list[tuple[int, int]], pause: Pause) -> list[tuple[int, int]]:
    tops: list[int] = []
    lengths = []
    for _, value in pairs:
        pause()
        length = bisect_left(tops, value)
        lengths.append(length)
        tops[length : length + 1] = [value]
    chosen: list[tuple[int, int]] = []
    for pair, length in zip(reversed(pairs), reversed(lengths), strict=True):
        if length == len(tops) - 1 - len(chosen):
            chosen.append(pair)
    return chosen[::-1]
