"""From a file's bytes and a patch's chunks to its new bytes."""

import difflib
import random

import pytest

from corral_daemon.handlers.patch import matching
from corral_daemon.handlers.patch.edit import edit
from corral_daemon.handlers.patch.language import PatchError, parse
from corral_daemon.handlers.patch.pacing import no_pause
from patch.helpers import patch, update

BOM = b"\xef\xbb\xbf"
FANCY = " “a”\xa0— ‘b’\r\n".encode()


def edited(data, *body, pause=no_pause):
    return edit(data, parse(patch(update("f", *body))).operations[0].chunks, "f", pause)


def failure(data, *body):
    with pytest.raises(PatchError) as caught:
        edited(data, *body)
    return str(caught.value)


CASES = {
    "crlf": (b"p\r\nq\r\n", "-q|+r", b"p\r\nr\r\n"),
    "bom": (BOM + b"p\r\nq\r\n", "-p|+r", BOM + b"r\r\nq\r\n"),
    "bom as the model saw it": (BOM + b"p\n", "-\ufeffp|+\ufeffr", BOM + b"r\n"),
    "bom stays first": (BOM + b"p\n", "+o| p", BOM + b"o\np\n"),
    "cr": (b"p\rq\r", " p|+x", b"p\rx\rq\r"),
    "mixed": (b"a\r\nb\rc\nd\n", " b|-c|+C| d", b"a\r\nb\rC\r\nd\n"),
    "stray cr": (b"a\rb\nc\n", " a\rb|+x", b"a\rb\nx\nc\n"),
    "no final newline": (b"p\nq", "-p|+r", b"r\nq"),
    "blank last line": (b"p\nq\n\n", "-p|+r", b"r\nq\n\n"),
    "unended line changed": (b"p\r\nq", "-q|+r|+s", b"p\r\nr\r\ns"),
    "unended line removed": (b"p\r\nq", "-q", b"p"),
    "unended line followed": (b"p", "+q", b"p\nq"),
    "final newline asked for": (b"p", " p|+", b"p\n"),
    "emptied": (b"p", "-p", b""),
    "empty file": (b"", "+p", b"p\n"),
    "not utf-8": (b"caf\xe9\n\0\xff\nx\n", " caf\ufffd|+y", b"caf\xe9\ny\n\0\xff\nx\n"),
    "only real line ends": ("a\fb\u2028c\n".encode(), "-a\fb\u2028c|+d", b"d\n"),
    "insert after anchor": (b"red\nblue\n", "@@ red|+green", b"red\ngreen\nblue\n"),
    "insert at end": (b"a\nb\n", "+z|@@|-a|+A", b"A\nb\nz\n"),
    "anchors in a row": (b"f\nQ\n f\nf\n", "@@ Q|@@ f|@@|+y", b"f\nQ\n f\ny\nf\n"),
    "anchor chooses": (b"x\nf\nx\n", "@@ f|-x|+y", b"x\nf\ny\n"),
    "end of file": (b"x\ny\nx", "-x|+X|*** End of File", b"x\ny\nX"),
    "first hit": (b"x\nx\n", "-x|+y", b"y\nx\n"),
    "exact first": (b" x\nx \nx\n", "-x|+y", b" x\nx \ny\n"),
    "right-trimmed next": (b" x\nx \n", "-x|+y", b" x\ny\n"),
    "trimmed next": ("a–b\n a-b\n".encode(), "-a-b|+y", "a–b\ny\n".encode()),
    "punctuation": (FANCY + b"c\r\n", " \"a\" - 'b'|-c", FANCY),
    "empty line as context": (b"a\n\nb\n", " a||-b|+c", b"a\n\nc\n"),
    "spare empty line": (b"a\nb\n", "-a|+A|", b"A\nb\n"),
}


@pytest.mark.parametrize(("before", "body", "after"), CASES.values(), ids=CASES)
def test_only_what_the_patch_says_changes(before, body, after):
    assert edited(before, *body.split("|")) == after


def test_text_that_would_be_damaged_is_refused():
    assert "UTF-16" in failure("a\n".encode("utf-16"), "+b")
    assert "not UTF-8" in failure(b"caf\xe9 1\n", "-caf\ufffd 1", "+caf\ufffd 2")


SOURCE = b"".join(b"def f%d():\n    return value_%d\n\n" % (n, n) for n in range(100))


def test_a_miss_shows_the_nearest_lines():
    assert failure(SOURCE, " def f50():", "-    return 50", "+x").splitlines() == [
        "Failed to find expected lines in f:",
        "def f50():",
        "    return 50",
        "",
        "Line 152 is the first that differs. The nearest lines are:",
        "149|    return value_49",
        "150|",
        "151|def f50():",
        "152|    return value_50",
        "153|",
        "154|def f51():",
    ]
    assert "212|    return value_70" in failure(SOURCE, "-    return value_70 + 1")
    message = failure(SOURCE, "@@ def f80(x):", "+x")
    assert message.startswith("Failed to find context 'def f80(x):' in f\n")
    assert "241|def f80():" in message


def test_a_miss_says_why():
    assert "match at line 4" in failure(SOURCE, "-def f9():", "@@", "-def f1():")
    assert "not at the end" in failure(SOURCE, "-def f9():", "*** End of File")
    assert "ends too soon" in failure(b"abc\n", " abc", "-d")
    assert "is empty" in failure(b"", "-d")
    assert "1|a" in failure(b"a\n", "@@ -1,1 +1,1 @@", "-a")
    assert "no line numbers" in failure(b"a\n", "@@ -1 +1 @@", "-a")
    assert "a part of line 22:" in failure(SOURCE, "@@ def f7", "+x")
    assert "match at line 1" in failure(b"a\nb\nab\n", "-b", "@@ a", "+x")


def test_a_miss_is_short_and_safe_to_print():
    message = failure(b"key \x1b[2J" + b"x" * 10**6, *["-key " + "y" * 1000] * 1000)
    assert len(message) < 10_000 and "\x1b" not in message


@pytest.mark.parametrize("seed", range(4))
def test_round_trip(seed, monkeypatch):
    """The patch between two texts turns the one into the other, however the file is saved."""
    monkeypatch.setattr(matching, "_BLOCK", 16)
    choose = random.Random(seed)
    shapes = ["{}", "  {} ", "\t{}", "@@ {}", "*** Add File: {}", "+{}", "-{}", "é “{}”"]
    for _ in range(300):
        made = [choose.choice(shapes).format(n) for n in range(40)]
        old = [line for line in made if choose.random() < 0.7]
        new = [line for line in made if choose.random() < 0.9 - 0.7 * (line not in old)]
        for _ in range(choose.randrange(3)):
            new.insert(choose.randrange(len(new)), "")
        new += ["added"] * (new == old)
        diff = list(difflib.unified_diff(old, new, n=choose.randint(1, 3), lineterm=""))[2:]
        body = ["@@" if line.startswith("@@") else line for line in diff]
        ending, mark = choose.choice(["\n", "\r\n", "\r"]), choose.choice([b"", BOM])
        last = choose.choice([ending, ""])
        before, after = (mark + (ending.join(text) + last).encode() for text in (old, new))
        assert edited(before, *body) == after


@pytest.mark.parametrize("seed", range(4))
def test_the_finder_agrees_with_whole_passes(seed, monkeypatch):
    monkeypatch.setattr(matching, "_MISSES", 1 + seed)
    choose = random.Random(seed)
    words = [b"a", b"a ", b" a", b"b", b" b"]
    for _ in range(200):
        text = choose.choices(words, k=60)
        runs = [choose.choices(words, k=choose.randint(1, 4)) for _ in range(15)]
        finder = matching.Finder(matching.Lines(b"\n".join(text), no_pause), runs)
        cursor = 0
        for run in runs:
            places = (
                at
                for form in (bytes, bytes.rstrip, bytes.strip)
                for at in range(cursor, len(text))
                if list(map(form, text[at : at + len(run)])) == list(map(form, run))
            )
            found = finder.find(run, cursor)
            assert found == next(places, None)
            cursor = cursor if found is None else found + 1


def test_work_grows_linearly_with_loose_chunks(monkeypatch):
    """Counts the pieces of work, of which each is bounded."""
    monkeypatch.setattr(matching, "_WINDOW", 64)

    def pieces(count):
        data = b"".join(b"  k%d\n" % n + b"  x\n" * 20 for n in range(count))
        body = [line for n in range(count) for line in ("@@", f" k{n}", "-x")]
        pauses = []
        assert edited(data, *body, pause=lambda: pauses.append(0)).count(b"x") == 19 * count
        return len(pauses)

    assert pieces(2000) < 4.5 * pieces(500)
