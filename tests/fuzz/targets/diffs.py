"""A diff leads from one version to the other. An input is the two, with a NUL between them."""

import io
import re

from corral_daemon.handlers.patch.unified import Version, unified

_HUNK = re.compile(rb"(?m)^@@ -(\d+),(\d+) \+(\d+),(\d+) @@\n((?:[-+ \\][^\n]*\n)*)")
_LINE = re.compile(rb"([-+ ])([^\n]*\n)(\\ No newline at end of file\n)?")


def _apply(diff, before):
    old, new, copied = io.BytesIO(before).readlines(), [], 0
    for *numbers, body in _HUNK.findall(diff):
        old_start, old_count, new_start, new_count = map(int, numbers)
        lines = [(sign, text[:-1] if bare else text) for sign, text, bare in _LINE.findall(body)]
        start = old_start - bool(old_count)
        assert start >= copied
        new += old[copied:start]
        assert len(new) == new_start - bool(new_count)
        copied = start + old_count
        assert old[start:copied] == [text for sign, text in lines if sign != b"+"]
        new += (added := [text for sign, text in lines if sign != b"-"])
        assert len(added) == new_count
    return b"".join(new + old[copied:])


def check(data):
    before, _, after = data.partition(b"\0")
    diff = unified("file", Version(0o100644, before), Version(0o100644, after))
    assert _apply(diff, before) == after


_MANY = b"".join(b"%d\n" % (number % 50) for number in range(90))
WORDS = [b"\n", b"a\n" * 10, b"\r\n", b"\\ No newline at end of file\n"]
SEEDS = [b"a\nb\nc\0a\nB\nc\n", b"\0new", _MANY + b"\0" + _MANY.replace(b"7\n", b"x\n\n")]
