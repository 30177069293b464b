"""Parsing, the heredoc form, and the grammar that the model is given."""

import contextlib

import lark
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral_daemon.base import limits
from corral_daemon.handlers.patch import heredoc, tools
from corral_daemon.handlers.patch.edit import edit
from corral_daemon.handlers.patch.language import PatchError, parse, render
from patch.helpers import add, delete, move, patch, update

FULL = patch(
    add("new file", "x", ""),
    add("empty"),
    delete("old"),
    move("a", "b", "@@ def f():", " k", "-o", "+n", "@@", "-z", "*** End of File"),
)


def test_a_patch_reads_back_as_it_was_written():
    assert render(parse(FULL)) == FULL
    returns = patch(add("new", "x\r"), update("a", "@@ f\r\r", "-o\r\r", "+n\r\r\r"))
    assert render(parse(returns)) == returns


@pytest.mark.parametrize(
    "text",
    [
        FULL.replace("\n", "\r\n"),
        f"\ufeff\n  {FULL}\n\n",
        f"<<'EOF'\n{FULL}EOF\n",
        FULL.replace("*** Delete File: old", "\n  *** Delete File:  old  \n"),
        FULL.replace("*** End of File", "*** End of File  \n").replace("*** End P", " *** End P"),
    ],
)
def test_what_is_tolerated(text):
    assert parse(text) == parse(FULL)


def test_a_context_line_that_looks_like_a_header_is_context():
    (operation,) = parse(patch(update("a", " *** Delete File: b", "+x"))).operations
    assert operation.chunks[0].lines[0] == (" ", "*** Delete File: b")


def test_an_added_file_can_be_crlf():
    assert parse(patch(add("a", "x\r"))).operations[0].content == "x\r\n"


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("", "invalid patch: The first line of the patch must be '*** Begin Patch'"),
        (
            "*** Begin Patch\n+x",
            "invalid patch: The last line of the patch must be '*** End Patch'",
        ),
        (patch("*** Copy File: a"), "line 2, '*** Copy File: a' is not a valid hunk header. Valid"),
        (patch(add("a", "x"), "", "+y"), "line 5, '+y' is not a valid hunk header"),
        (patch(add("a", "x"), "y"), "an empty one too"),
        (patch(update("a")), "invalid hunk at line 2, Update file hunk for path 'a' is empty"),
        (patch(move("a", "b")), "Update file hunk for path 'a' is empty"),
        (patch(update("a", "@@")), "line 4, Update hunk does not contain any lines"),
        (patch(update("a", "@@ x", "y", "+z")), "Unexpected line found in update hunk: 'y'."),
        (patch(update("a", "-x", "y")), "to start with a @@ context marker, got: 'y'"),
        (patch(add("")), "'*** Add File:' needs 1 to 4096 characters"),
        (patch(add("a\0b")), "with no NUL"),
        (patch("\x1b[2J"), "\\x1b[2J"),
        (patch(add("a", *[""] * limits.PATCH_LINES)), "a patch may have"),
        (patch(*[delete("a")] * (limits.PATCH_FILES + 1)), "a patch may name"),
    ],
    ids=lambda value: value[-30:].encode().hex()[:8],
)
def test_what_is_refused(text, error):
    with pytest.raises(PatchError) as caught:
        parse(text)
    assert error in str(caught.value)


PIECES = ["@@", "@@ a", " a", "-a", "+b", "-", "", " ", "+\r", " a\rb", "*** End of File", "x", "é"]


@settings(derandomize=True, deadline=None, max_examples=500)
@given(
    st.lists(st.sampled_from([*PIECES, update("f"), add("f"), "*** Move to: g"]), max_size=8),
    st.lists(st.sampled_from([b"a", b"b", b"\n", b"\r", b"\xff", b"\xef\xbb\xbf"]), max_size=8),
)
def test_nonsense_raises_nothing_but_patch_errors(lines, data):
    with contextlib.suppress(PatchError):
        for operation in parse(patch(update("f"), *lines)).operations:
            assert isinstance(edit(b"".join(data), operation.chunks, "f"), bytes)


@pytest.mark.parametrize("parser", ["earley", "lalr"])
def test_the_grammar_takes_what_the_parser_does(parser):
    def grammar(*environments):
        return lark.Lark(tools.grammar(list(environments))["definition"], parser=parser)

    text = tools.description(["a"], freeform=True)
    example = text[text.index("*** Begin") : text.index("\n\nPaths")]
    for good in (FULL, example, patch(update("a", "-x"))):
        assert grammar("a").parse(good) and parse(good).operations
    named = patch("*** Environment ID: b", delete("a"))
    assert grammar("a", "b").parse(named)
    for bad in (named, patch(), patch(update("a")), patch(update("a", "@@", "@@"))):
        with pytest.raises(lark.UnexpectedInput):
            grammar("a").parse(bad)


@pytest.mark.parametrize(
    ("command", "found"),
    [
        ("apply_patch <<'EOF'\n$x\n EOF\nEOF", ("", "$x\n EOF\n")),
        ('\n applypatch<<"P"\nx\nP\n\n', ("", "x\n")),
        ("cd 'a b'/c && apply_patch <<EOF\r\nx\r\nEOF\r\n", ("a b/c", "x\r\n")),
        ("apply_patch <<-EOF\n\tx\n\tEOF", ("", "x\n")),
        ("apply_patch <<EOF\nx\nEOF\nls", None),
        ("apply_patch <<EOF\nx\nEOF\nls\nEOF", None),
        ("apply_patch <<EOF && ls\nx\nEOF", None),
        ("ls; apply_patch <<EOF\nx\nEOF", None),
        ("cd a; apply_patch <<EOF\nx\nEOF", None),
        ("cd $HOME && apply_patch <<EOF\nx\nEOF", None),
        ("cd ~ && apply_patch <<EOF\nx\nEOF", None),
        ("apply_patch <<EOF\nx\n", None),
        ("apply_patch 'x'", None),
    ],
)
def test_only_a_whole_command_is_a_heredoc_patch(command, found):
    assert heredoc.read(command) == found
