"""Applies chunks to a file's bytes. Whatever they do not remove is copied as it is."""

import codecs
from collections.abc import Iterator
from typing import NamedTuple

from corral_daemon.handlers.patch.ladder import Ladder, Run
from corral_daemon.handlers.patch.language import INSERT, KEEP, REMOVE, Chunk, PatchError, shown
from corral_daemon.handlers.patch.lines import Lines
from corral_daemon.handlers.patch.nearest import listing, near_anchor, nearest
from corral_daemon.handlers.patch.pacing import Pause, no_pause

_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_PIECE = 256 << 10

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
    if data.startswith(_WIDE_MARKS):
        raise PatchError(f"Failed to read file to update {name}: it is UTF-16 or UTF-32, not UTF-8")
    lines = Lines(data, pause)
    return _assemble(lines, list(_locate(lines, chunks, name)))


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
    runs += ([encoded(chunk.anchor)] for chunk in chunks if chunk.anchor is not None)
    ladder = Ladder(lines, runs)
    cursor = 0
    appended = []
    for chunk, each in zip(chunks, readings, strict=True):
        lines.pause()
        if chunk.anchor is not None:
            anchor = [encoded(chunk.anchor)]
            if (start := ladder.find(anchor, cursor)) is None:
                hint = near_anchor(lines, ladder.rungs[-1], anchor[0], cursor)
                raise PatchError(
                    f"Failed to find context '{shown(chunk.anchor)}' in {name}\n\n{hint}"
                )
            cursor = start + 1
        for signed, old in each:
            if not old and (chunk.anchor is None or chunk.at_end):
                appended += [text for _, text in signed]
                break
            start = ladder.find(old, cursor, at_end=chunk.at_end) if old else cursor
            if start is not None:
                yield from _splices(lines, signed, start, name)
                cursor = start + len(old)
                break
        else:
            hint = nearest(lines, ladder.rungs[-1], each[-1].old, cursor)
            raise PatchError(
                f"Failed to find expected lines in {name}:\n{listing(each[0].old)}\n\n{hint}"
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
                _refuse_lost_bytes(lines, splice := _Splice(start, end, new), name)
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
