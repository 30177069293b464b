"""Finds every simple command in a shell script, in one pass.

A general parser does not serve here. tree-sitter-bash reports no error where it overlooks a
substitution or splits a word differently from bash, and some bad input takes it quadratic time.
This reader builds no tree. It follows the grammar only as far as it must to know where a command
begins, and where it is unsure it says so and reads on.
"""

import re
from typing import NamedTuple

from corral_daemon.policy.rules.words import Dynamic, ScriptState, WordReader, is_harmless


class SimpleCommand(NamedTuple):
    words: list[str]  # Empty for redirects alone, such as those of a loop.
    # Here-documents and here-strings. One list is shared by all the commands of a pipeline.
    feed: list[str]


class _Token(NamedTuple):
    kind: str  # A word, a redirect or an operator. The end is an operator with no text.
    value: str
    source: str  # As it was written, with its quotes.


class _HereDocument(NamedTuple):
    delimiter: str
    expands: bool
    strips_tabs: bool
    feed: list[str]


_OPENERS = {"{": "}", "if": "fi", "while": "done", "until": "done"}
_CLOSERS = ("}", "fi", "done", "esac")
_KEYWORDS = frozenset(
    [*_OPENERS, *_CLOSERS, "then", "elif", "else", "do", "!", "for", "select", "case"]
) | {"function", "coproc", "time", "[["}

_ONLY_WORDS = re.compile(r" *+[\w./+-]++(?: ++(?!=)[\w./=,:+@%-]++)*+ *+", re.A)
_BLANKS = re.compile(r"(?:[ \t]++|\\\n)*+(?:[#][^\n]*+)?")
_TOKEN = re.compile(
    _BLANKS.pattern
    + r"""(?:
        (?P<literal> [\w./,:+@%-]++ (?=[ \t\n;&|)]|\Z) )
      | (?P<redirect> (?:\d{1,9}+|\{\w++\})? (?:<<<|<<-?|<[>&]|>[>&|]|[<>](?!\()) | &>>? )
      | (?P<operator> ;;&? | ;& | && | \|[|&]? | [;&()\n] | \Z )
      | (?P<word>)
    )""",
    re.X | re.A,
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*+)(\[.*\])?\+?=", re.A | re.S)
_BRACE_LIST = re.compile(r"([\w./=-]{0,99})\{([\w./=-]*+,[\w./=,-]{0,99})\}([\w./=-]{0,99})")
_DESCRIPTOR = re.compile(r"\d+-?|-", re.A)
_EMPTY_PARENTHESES = re.compile(r"[ \t]*+\)")
_TIME_OPTIONS = re.compile(r"(?:[ \t]++-[p-](?=[ \t]))*+[ \t]*+")
_COPROCESS_NAME = re.compile(r"[ \t]++\w++(?=[ \t]++(?:[{(]|(?:if|while|until|for|case)\s))")
_CONTINUED_TOKEN = re.compile(r"[^ \t]\\\n")
_LINE = re.compile(r"[^\n]*+")
_CONTINUED_LINE = re.compile(r"(?:[^\n\\]++|\\.?)*+", re.S)


def parse(text: str, state: ScriptState, found: list[SimpleCommand]) -> None:
    """Append the commands to `found`, which keeps those read so far if this raises TooComplex."""
    if _ONLY_WORDS.fullmatch(text):
        state.spend(len(text))
        words = text.split()
        if words[0] not in _KEYWORDS:
            found.append(SimpleCommand(words, []))
            return
    if "\0" in text or ("\\\n" in text and _CONTINUED_TOKEN.search(text)):
        state.mark_uncertain()  # A continuation can join two halves of an operator.
    _Parser(text, state, found).commands()


class _Parser(WordReader):
    def __init__(self, text: str, state: ScriptState, found: list[SimpleCommand]) -> None:
        super().__init__(text, state)
        self._found = found
        self._pending: list[_HereDocument] = []
        self._open: list[str] = []  # What must close each construct that is still open.
        self._in_substitution = False

    def nested(self, text: str) -> None:
        with self.state:
            parse(text, self.state, self._found)

    def substitution(self) -> None:
        outer = self._pending, self._open, self._in_substitution
        self._pending, self._open, self._in_substitution = [], [], True
        with self.state:
            self.commands()
        outer[0].extend(self._pending)
        self._pending, self._open, self._in_substitution = outer

    def _token(self) -> _Token:
        token = _TOKEN.match(self.text, self.at)
        assert token and token.lastgroup
        kind = token.lastgroup
        self.at = start = token.end()
        if kind == "word":
            return _Token(kind, self.word(), self.text[start : self.at])
        value = token[kind]
        if value == "\n" and self._pending:
            self._here_documents()
        return _Token("word" if kind == "literal" else kind, value, value)

    def commands(self) -> None:
        """Read to the end of the text, or of the substitution."""
        feed: list[str] = []
        awaited = False  # An operator still lacks the command on its right.
        operator = ""
        while True:
            after_subshell = operator == ")"
            operator, empty = self._command(feed)
            empty = empty and not after_subshell
            if empty and awaited and operator == "\n":
                continue
            if empty and operator != "(" and (awaited or operator in ("&&", "||", "|", "|&", "&")):
                self.state.mark_uncertain()
            awaited = operator in ("&&", "||", "|", "|&")
            if operator not in ("|", "|&", "(", ")"):
                feed = []
            if operator not in ("&&", "||", "|", ";", "\n", ""):
                self.state.plain = False
            if operator == "(":
                if not self.double_parentheses():
                    self._open.append(")")
            elif operator == ")" and self._open[-1:] == [")"]:
                self._open.pop()
            elif operator == "" or (operator == ")" and self._in_substitution):
                if self._open or self._pending or self._in_substitution != bool(operator):
                    self.state.mark_uncertain()
                return
            elif operator in (";;", ";&", ";;&") and self._open[-1:] == ["esac"]:
                self._case_patterns()
            elif operator in (")", ";;", ";&", ";;&"):
                self.state.mark_uncertain()

    def _command(self, feed: list[str]) -> tuple[str, bool]:
        """Read one command. Returns the operator after it, and whether nothing came before that."""
        words: list[str] = []
        empty = at_start = True
        redirected = both_streams = False
        while True:
            kind, value, source = self._token()
            if kind == "operator":
                break
            empty = False
            if kind == "redirect":
                self._redirect(value, feed)
                redirected, at_start = True, False
                both_streams |= value[0] == "&"
            elif at_start and source in _KEYWORDS and self._keyword(source):
                self.state.plain = False
            elif "=" in source and self._assignment(source, leading=not words):
                at_start = False
            else:
                at_start = False
                if both_streams:
                    self.state.mark_uncertain()  # To dash, `a &>f b` is two commands.
                braces = _BRACE_LIST.fullmatch(source) if isinstance(value, Dynamic) else None
                if braces:
                    items = (braces[1] + item + braces[3] for item in braces[2].split(","))
                    words += [Dynamic(item) for item in items if item]
                else:
                    words.append(value)
        if value == "(" and not at_start:
            self.state.mark_uncertain()
            if len(words) == 1 and self.take(_EMPTY_PARENTHESES):
                return ";", False  # The name of a function. Its body follows.
        if words or redirected:
            self._found.append(SimpleCommand(words, feed))
        return value, empty

    def _assignment(self, source: str, *, leading: bool) -> bool:
        assignment = _ASSIGNMENT.match(source)
        if not assignment:
            return False
        if assignment.end() == len(source) and self.skip("("):
            # The items of an array can hold subscripts, and so arithmetic.
            self.state.mark_uncertain()
            self._skip_to(")")
        if leading:
            self.state.plain = False
            if assignment[2] or not is_harmless(assignment[1]):
                self.state.mark_uncertain()
        return leading

    def _skip_to(self, *ends: str) -> str:
        """Pass over words that are no command, though their substitutions run."""
        while True:
            source = self._token().source
            if not source or source in ends:
                return source

    def _keyword(self, word: str) -> bool:
        if word in _OPENERS:
            self._open.append(_OPENERS[word])
        elif word in _CLOSERS:
            if self._open[-1:] == [word]:
                self._open.pop()
            else:
                self.state.mark_uncertain()
        elif word in ("for", "select"):
            self._loop_head()
        elif word == "case":
            self._token()
            if self._past_newlines().source != "in":
                self.state.mark_uncertain()
            self._open.append("esac")
            self._case_patterns()
        elif word == "time":
            self.take(_TIME_OPTIONS)
            return not self.text.startswith("-", self.at)  # Other options are the program's.
        elif word == "[[":
            self.state.mark_uncertain()  # Its comparisons are arithmetic.
            self._skip_to("]]")
        elif word == "function":
            self.state.mark_uncertain()
            self._token()
        elif word == "coproc":
            self.state.mark_uncertain()
            self.take(_COPROCESS_NAME)
        return True

    def _past_newlines(self) -> _Token:
        token = self._token()
        while token.source == "\n":
            token = self._token()
        return token

    def _loop_head(self) -> None:
        self._open.append("done")
        name = self._token().source
        if name == "(":
            self.state.mark_uncertain()
            self.double_parentheses()
            return
        if not is_harmless(name):
            self.state.mark_uncertain()
        following = self._past_newlines().source
        if following == "in":
            kind, _, following = self._token()
            while kind == "word":
                kind, _, following = self._token()
        if following not in (";", "\n", "do"):
            self.state.mark_uncertain()

    def _case_patterns(self) -> None:
        kind, _, source = self._past_newlines()
        if source == "esac":
            self._open.pop()
            return
        unclosed = 1
        if source == "(":
            kind, _, source = self._token()
        while source:
            unclosed += (source == "(") - (source == ")")
            if not unclosed:
                return
            if kind != "word" and source != "|":
                self.state.mark_uncertain()
            kind, _, source = self._token()

    def _redirect(self, operator: str, feed: list[str]) -> None:
        self.state.plain = False
        if operator[0] == "{":
            self.state.mark_uncertain()  # It assigns a variable.
        self.take(_BLANKS)
        if operator.endswith("&") and self.skip("-"):
            return  # The dash is a whole token, even with no space after it.
        start = self.at
        target = self.word()
        source = self.text[start : self.at].replace("\\\n", "")
        if not source:
            self.state.mark_uncertain()
        elif operator.endswith("<<<"):
            feed.append(target)
        elif operator.endswith(("<<", "<<-")):
            if "$" in source or "`" in source or "\n" in source or isinstance(target, Dynamic):
                self.state.mark_uncertain()
            expands = not any(quote in source for quote in "'\"\\")
            self._pending.append(_HereDocument(target, expands, operator[-1] == "-", feed))
        elif operator.endswith("&") and not _DESCRIPTOR.fullmatch(target):
            self.state.mark_uncertain()  # Bash expands this target twice.

    def _here_documents(self) -> None:
        pending, self._pending = self._pending, []
        for document in pending:
            body = self._body(document)
            if document.expands and ("$" in body or "`" in body or "\\" in body):
                with self.state:
                    body = _Parser(body, self.state, self._found).double_quoted(closer="")
            document.feed.append(body)

    def _body(self, document: _HereDocument) -> str:
        lines = []
        while self.at < len(self.text):
            line = self.take(_CONTINUED_LINE if document.expands else _LINE)
            if "\n" in line:
                self.state.mark_uncertain()  # Shells differ on a delimiter that is continued.
                line = line.replace("\\\n", "")
            if document.strips_tabs:
                line = line.lstrip("\t")
            if self._in_substitution and line.startswith(document.delimiter) and ")" in line:
                self.state.mark_uncertain()  # Bash alone ends the document at `EOF)`.
                self.at -= len(line) - len(document.delimiter)
                break
            self.skip("\n")
            if line == document.delimiter:
                break
            lines.append(line)
        else:
            self.state.mark_uncertain()
        return "\n".join(lines)
