"""The patch language, and chunks applied to a file. An input is a patch, a NUL and a file."""

import contextlib
from collections import Counter

from corral_daemon.handlers.patch import heredoc
from corral_daemon.handlers.patch.edit import edit
from corral_daemon.handlers.patch.language import INSERT, KEEP, REMOVE, PatchError, parse, render

_MARK = "\ufeff".encode()


def _lines(data):
    """Without the empty ones, which a chunk may or may not be taken to have at its end."""
    return Counter(filter(None, data.replace(_MARK, b"").splitlines()))


def _check_edit(before, chunks):
    after = edit(before, chunks, "file")
    lines = [line for chunk in chunks for line in chunk.lines]
    if all(sign == KEEP and text for sign, text in lines):
        assert after == before
    added = _lines("\n".join(text for sign, text in lines if sign == INSERT).encode())
    removed = sum(1 + text.count("\r") for sign, text in lines if sign == REMOVE)
    assert not _lines(after) - _lines(before) - added, "a line came from nowhere"
    assert not added - _lines(after), "an added line is missing"
    assert (_lines(before) + added - _lines(after)).total() <= removed, "a line was lost"


def check(data):
    source, _, file = data.partition(b"\0")
    text = source.decode(errors="replace")
    if found := heredoc.read(text):
        assert len(found.patch) < len(text)
        text = found.patch
    try:
        patch = parse(text)
    except PatchError as error:
        assert str(error).replace("\t", " ").isprintable()
        return
    assert parse(render(patch)) == patch
    for operation in patch.operations:
        assert operation.path and bool(operation.chunks) == (operation.kind == "update")
        with contextlib.suppress(PatchError):
            _check_edit(file, operation.chunks)


_PATCH = b"""*** Begin Patch
*** Environment ID: main
*** Add File: new
+one
*** Delete File: old
*** Update File: file
*** Move to: moved
@@ def f():
 a
-b
+c
@@
 z
+end
*** End of File
*** End Patch
"""
_FILE = b"def f():\na\nb\n\nz"
WORDS = [*_PATCH.splitlines(keepends=True), b"\r\n", b"\n \n", _MARK, "—".encode(), b"\xc2\xa0"]
SEEDS = [
    _PATCH + b"\0" + _FILE,
    (_PATCH + b"\0" + _MARK + _FILE).replace(b"\n", b"\r\n"),
    b"cd 'a b' && apply_patch <<-'EOF'\n" + _PATCH + b"EOF\0  def f():\n a \n\tb\nz\n",
    b"<<EOF\n*** Begin Patch\n*** Update File: f\n a\n-x\n\n*** End Patch\nEOF\0" + _FILE,
    b"*** Begin Patch\n*** Update File: f\n a\n b\n*** End Patch\0" + _FILE,
]
