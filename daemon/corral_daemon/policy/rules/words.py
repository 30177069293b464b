"""Shell words: quoting, escapes, variables, and the expansions in which commands can hide.

Rules match words, and `shlex.split` would give words. But `echo "$(rm x)"` runs `rm`, and the value
of `$X` or `*` is known only at run time. So this reads each expansion for the commands in it, and
marks a word that holds one as `Dynamic`.
"""

import re
from abc import ABC, abstractmethod

from corral_daemon.base import limits

# Nested scripts are read again. This many passes over the text keep the total linear.
_PASSES = 16


class Dynamic(str):
    """A word whose value is known only at run time. Its expansions stand as they were written."""

    __slots__ = ()


class TooComplex(Exception):
    """The script is too big or too deeply nested to read."""


class ScriptState:
    """What holds for a script as a whole, and the effort that is left for reading it."""

    def __init__(self, size: int) -> None:
        self.certain = True  # Nothing can run but the commands found.
        self.plain = True  # Only literal commands, in lists and pipelines.
        self._depth = 0
        self._budget = min(_PASSES * size + 1024, 2 * limits.JUDGED_SCRIPT_CHARACTERS)

    def mark_uncertain(self) -> None:
        """Something may run that reading cannot find, so no `allow` rule covers the script."""
        self.certain = self.plain = False

    def spend(self, characters: int) -> None:
        self._budget -= characters
        if self._budget < 0 or characters > limits.JUDGED_SCRIPT_CHARACTERS:
            raise TooComplex

    def __enter__(self) -> None:
        """Go one level deeper."""
        if self._depth == limits.JUDGED_SCRIPT_DEPTH:
            raise TooComplex
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1


_BARE = re.compile(r"""[^ \t\n;&|()<>'"\\$`]+""")
_PATTERN = re.compile(r"[*?]|\[.|\{(?!\})|(?:^|[=:])~|^=\w")
_IN_QUOTES = re.compile(r'[^"\\$`]+')
_IN_BRACES = re.compile(r"""[^}<>'"\\$`]+""")
_IN_ARITHMETIC = re.compile(r"[^()\[\]\\$`]+")
_IN_BACKTICKS = re.compile(r"(?:[^`\\]|\\.)*+", re.S)
_IN_ANSI_QUOTES = re.compile(r"(?:[^'\\]|\\.)*+", re.S)
_CONTINUATIONS = re.compile(r"(?:\\\n)*+")
# The forms that only fetch a value. Others can assign, or evaluate the value as code.
_PARAMETER = re.compile(
    r"[A-Za-z_]\w*|[\d@*#?$!-]|\{(?:\w++|[@*#?])(?:(?::?[-+]|[#%])[\w./*#%,: -]*+)?\}", re.A
)
_ANSI_ESCAPE = re.compile(
    r"\\(?:([0-7]{1,3})|(x[\da-f]{1,2}|(?-i:u)[\da-f]{1,4}|u[\da-f]{1,8})|(.))", re.S | re.I | re.A
)
_ANSI_LETTERS = dict(zip("abeEfnrtv\\'\"?", "\a\b\x1b\x1b\f\n\r\t\v\\'\"?", strict=True))


def _ansi_character(escape: re.Match[str]) -> str:
    octal, hexadecimal, letter = escape.groups()
    if letter:
        return _ANSI_LETTERS.get(letter, escape[0])
    code = int(octal, 8) & 0xFF if octal else int(hexadecimal[1:], 16)
    return chr(code) if code < 0xD800 else "\ufffd"


class WordReader(ABC):
    """A cursor in shell text. Each method starts on its construct and stops just after it."""

    def __init__(self, text: str, state: ScriptState) -> None:
        state.spend(len(text))
        self.text = text
        self.at = 0
        self.state = state
        self._expansions = 0

    @abstractmethod
    def substitution(self) -> None:
        """Read commands up to and including the parenthesis that closes them."""

    @abstractmethod
    def nested(self, text: str) -> None:
        """Read the commands of a separate text."""

    def take(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self.text, self.at)
        if not found:
            return ""
        self.at = found.end()
        return found[0]

    def skip(self, expected: str) -> bool:
        found = self.text.startswith(expected, self.at)
        if found:
            self.at += len(expected)
        return found

    def _next(self) -> str:
        character = self.text[self.at : self.at + 1]
        self.at += len(character)
        return character

    def _close(self, closer: str) -> None:
        if not self.skip(closer):
            self.state.mark_uncertain()

    def word(self) -> str:
        """The word without its quotes."""
        before = self._expansions
        parts = []
        while True:
            bare = self.take(_BARE)
            if bare:
                parts.append(bare)
                # A bracket opens a pattern only if more of the word follows it.
                following = self.text[self.at : self.at + 1].strip()
                if _PATTERN.search(bare + following):
                    self._expansions += 1
            start = self.at
            character = self._next()
            if character == "'":
                parts.append(self._single_quoted())
            elif character == '"':
                parts.append(self.double_quoted())
            elif character == "\\":
                parts.append((self._next() or "\\").strip("\n"))
            elif character in ("$", "`"):
                parts.append(self._expansion(character, quoted=False))
            elif character in ("<", ">") and self.skip("("):
                self._expansions += 1
                self.substitution()
                parts.append(self.text[start : self.at])
            else:
                self.at = start
                break
        if self._expansions == before:
            return "".join(parts)
        self.state.plain = False
        return Dynamic("".join(parts))

    def _single_quoted(self) -> str:
        start, end = self.at, self.text.find("'", self.at)
        self.at = end = len(self.text) if end < 0 else end
        self._close("'")
        return self.text[start:end]

    def double_quoted(self, closer: str = '"') -> str:
        """With no `closer` this reads to the end, as for the body of a here-document."""
        parts = []
        while True:
            parts.append(self.take(_IN_QUOTES))
            character = self._next()
            if character == closer:
                return "".join(parts)
            if not character:
                self.state.mark_uncertain()
                return "".join(parts)
            if character == "\\":
                escaped = self._next()
                special = escaped in ("$", "`", "\\", "\n", closer)
                parts.append(escaped.strip("\n") if special else "\\" + escaped)
            elif character == '"':
                parts.append(character)
            else:
                parts.append(self._expansion(character, quoted=True))

    def _expansion(self, opener: str, *, quoted: bool) -> str:
        start = self.at - 1
        if opener == "`":
            self._backticks(quoted)
        else:
            self.take(_CONTINUATIONS)
            if not quoted and self.skip("'"):
                return self._ansi_quoted()
            if not quoted and self.skip('"'):
                self.state.mark_uncertain()  # The locale may translate it.
                return self.double_quoted()
            if not self._dollar(quoted):
                return "$"
        self._expansions += 1
        return self.text[start : self.at]

    def _dollar(self, quoted: bool) -> bool:
        if self.take(_PARAMETER):
            if self.text.startswith("[", self.at):
                self.state.mark_uncertain()  # A subscript, in zsh.
        elif self.skip("("):
            if not self.double_parentheses():
                self.substitution()
        elif self.skip("["):
            self._arithmetic("[", "]")
        elif self.skip("{"):
            self._braces(quoted)
        else:
            if self.text.startswith(("=", "~", "^", "+"), self.at):
                self.state.mark_uncertain()  # An expansion, in zsh.
            return False
        return True

    def _ansi_quoted(self) -> str:
        self.state.mark_uncertain()  # To dash it is a dollar sign and an ordinary quote.
        body = self.take(_IN_ANSI_QUOTES)
        self._close("'")
        return _ANSI_ESCAPE.sub(_ansi_character, body).partition("\0")[0]

    def _backticks(self, quoted: bool) -> None:
        body = self.take(_IN_BACKTICKS)
        self._close("`")
        if "\\" in body:
            self.state.mark_uncertain()  # Which escapes are removed depends on shell and context.
            body = re.sub(r'\\([$`\\"])' if quoted else r"\\([$`\\])", r"\1", body)
        self.nested(body)

    def _braces(self, quoted: bool) -> None:
        self.state.mark_uncertain()
        with self.state:
            while True:
                self.take(_IN_BRACES)
                character = self._next()
                if character in ("}", ""):
                    return
                if character == "\\":
                    self._next()
                elif character == '"':
                    self.double_quoted()
                elif character == "'" and not quoted:
                    self._single_quoted()
                elif character in "$`":
                    self._expansion(character, quoted=quoted)
                elif character in "<>" and not quoted and self.skip("("):
                    self.substitution()

    def double_parentheses(self) -> bool:
        """After one parenthesis, read arithmetic if that is what follows, and not a subshell."""
        start = self.at
        if not self.skip("("):
            return False
        self._arithmetic("(", ")")
        if self.skip(")"):
            return True
        self.state.spend(self.at - start)
        self.at = start
        return False

    def _arithmetic(self, opener: str, closer: str) -> None:
        self.state.mark_uncertain()  # Bash evaluates the value of each variable in it as code.
        unclosed = 1
        with self.state:
            while unclosed:
                self.take(_IN_ARITHMETIC)
                character = self._next()
                if not character:
                    return
                if character == "\\":
                    self._next()
                elif character in "$`":
                    self._expansion(character, quoted=True)
                else:
                    unclosed += (character == opener) - (character == closer)


_NAME = re.compile(r"[A-Za-z_]\w*", re.A)
_STEERING = re.compile(
    r"""
    # The shell's own. Assigning to the numeric ones evaluates arithmetic.
      BASH.* | ENV | IFS | PS\d | SHELLOPTS | GLOBIGNORE | EXECIGNORE | POSIXLY_CORRECT | ZDOTDIR
    | (READ)?NULLCMD | S?RANDOM | SECONDS | OPTIND | HISTCMD | LINENO | MAILCHECK | TEXTDOMAIN.*
    # Where programs, libraries and settings are found.
    | .*PATH | .*HOME | .*CONFIG.* | XDG_.* | LD_.* | GLIBC_.* | GOROOT | GOENV | VIRTUAL_ENV
    | .*_RC | (WGET|INPUT|CONDA)RC | .*_CONF
    # Programs that other programs start.
    | .*(SHELL|EDITOR|PAGER|ASKPASS|BROWSER|COMMAND|CMD|WRAPPER|RUNNER|LINKER|LAUNCHER|PRELOAD)
    | VISUAL | LESS.* | CC | CXX | CPP | LD | AR | AS | FC | RUSTC | RUSTDOC | RUSTUP_.* | .*_RSH
    | GIT_(?!AUTHOR_|COMMITTER_|TERMINAL_PROMPT$).* | MAKE.* | GOTOOLCHAIN
    # Options and code for interpreters and compilers.
    | .*(OPTS?|OPTIONS|FLAGS|PLUGINS|STARTUP) | PERL.* | RUBY.* | LUA_.* | BUNDLE_GEMFILE
    | PYTHON(?!UNBUFFERED$|DONTWRITEBYTECODE$|HASHSEED$|UTF8$|IOENCODING$).*
    """,
    re.X | re.I,  # zsh ties `path` to PATH, and npm reads its settings in either case.
)


def is_harmless(name: str) -> bool:
    """Whether assigning to that variable cannot change what a command runs."""
    return len(name) < 256 and bool(_NAME.fullmatch(name)) and not _STEERING.fullmatch(name)
