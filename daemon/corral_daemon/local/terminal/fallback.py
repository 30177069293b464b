"""Answers a program's questions to its terminal, on a host that has no emulator.

Line editors and prompts ask where the cursor is, how large the terminal is and what it can do, and
then hang until they get an answer. Answering takes no grid of characters, only the cursor. So this
follows text and the common cursor movements, and skips every other sequence. After a scrolling
region, or a character such as a joined emoji, its position may differ from a real terminal's.
"""

import codecs
import re
import unicodedata

from corral_daemon.base.errors import Refusal
from corral_daemon.local.terminal.ghostty import CELL_PIXELS

_TOKEN = re.compile(
    r"""
      (?P<text> [^\0-\x1f\x7f]+ )
    | \x1b\[ (?P<marker> [<=>?]? ) (?P<numbers> [0-9;:]* ) (?P<command> [ -/]* [@-~] )
    | \x1b [\]PX^_] (?P<string> [^\a\x1b]* ) (?P<terminator> \a | \x1b\\ )
    | (?P<unfinished> \x1b (?: \[ [0-?]* [ -/]* | [\]PX^_] [^\a\x1b]* \x1b? | [ -/]* ) \Z )
    | \x1b [ -/]* [0-~]
    | .
    """,
    re.VERBOSE | re.DOTALL,
)
_LONGEST_SEQUENCE = 64  # No query is longer. Of a title or an image, only the ends are kept.
_TAB_STOP = 8

# The emulator gives the same answers.
_FIXED_ANSWERS = {
    "\x1b[c": "\x1b[?62;22c",  # Device attributes: a VT220 with colour.
    "\x1b[0c": "\x1b[?62;22c",
    "\x1b[>c": "\x1b[>1;0;0c",
    "\x1b[>0c": "\x1b[>1;0;0c",
    "\x1b[5n": "\x1b[0n",  # Status: in order.
}
_COLOR_ANSWERS = {"10;?": "10;rgb:ffff/ffff/ffff", "11;?": "11;rgb:0000/0000/0000"}
_MODE_UNKNOWN = 0


class CursorTracker:
    """Stands in for `ghostty.Emulator`."""

    alternate = False

    def __init__(self, rows: int, cols: int, no_screen: Refusal) -> None:
        self.size = rows, cols
        self.cursor = 0, 0
        self._saved_cursor = 0, 0
        self._row_is_full = False  # The cursor then rests on the last column until more text comes.
        self._no_screen = no_screen.code, no_screen.message
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""

    def feed(self, data: bytes) -> list[bytes]:
        text = self._unfinished + self._decoder.decode(data)
        self._unfinished = ""
        answers = [self._obey(token) for token in _TOKEN.finditer(text)]
        return [answer.encode() for answer in answers if answer]

    def resize(self, rows: int, cols: int) -> None:
        self.size = rows, cols
        self._move_to(*self.cursor)

    def mode(self, number: int) -> bool:
        return False

    def dump(self, *, styled: bool) -> list[str]:
        raise Refusal(*self._no_screen)

    def _obey(self, token: re.Match[str]) -> str | None:
        """Returns the answer, if the token is a query."""
        whole = token[0]
        if token["text"]:
            self._print(whole)
        elif token["unfinished"]:
            if len(whole) > _LONGEST_SEQUENCE:
                whole = whole[:_LONGEST_SEQUENCE] + whole[-1]
            self._unfinished = whole
        elif whole in _FIXED_ANSWERS:
            return _FIXED_ANSWERS[whole]
        elif token["string"] in _COLOR_ANSWERS:
            return f"\x1b]{_COLOR_ANSWERS[token['string']]}{token['terminator']}"
        elif token["command"] == "$p":
            return f"\x1b[{token['marker']}{token['numbers']};{_MODE_UNKNOWN}$y"
        elif token["command"] and not token["marker"]:
            numbers = [int(digits[:9] or 0) for digits in re.split("[;:]", token["numbers"])]
            return self._control_sequence(token["command"], *numbers[:2])
        else:
            self._control(whole)
        return None

    def _print(self, text: str) -> None:
        row, column = self.cursor
        width = len(text) if text.isascii() else sum(map(_width, text))
        if width:
            cols = self.size[1]
            wraps, last_column = divmod(column + self._row_is_full + width - 1, cols)
            self._move_to(row + wraps, last_column + 1)
            self._row_is_full = last_column == cols - 1

    def _control(self, control: str) -> None:
        row, column = self.cursor
        match control:
            case "\r":
                self._move_to(row, 0)
            case "\n" | "\v" | "\f" | "\x1bD":
                self._move_to(row + 1, column)
            case "\x1bM":
                self._move_to(row - 1, column)
            case "\b":
                self._move_to(row, column - 1)
            case "\t":
                self._move_to(row, column + _TAB_STOP - column % _TAB_STOP)
            case "\x1bc":
                self._move_to(0, 0)
            case "\x1b7" | "\x1b[?1049h":
                self._saved_cursor = self.cursor
            case "\x1b8" | "\x1b[?1049l":
                self._move_to(*self._saved_cursor)

    def _control_sequence(self, command: str, first: int, second: int = 0) -> str | None:
        row, column = self.cursor
        rows, cols = self.size
        count = first or 1
        match command:
            case "A":
                self._move_to(row - count, column)
            case "B":
                self._move_to(row + count, column)
            case "C":
                self._move_to(row, column + count)
            case "D":
                self._move_to(row, column - count)
            case "E":
                self._move_to(row + count, 0)
            case "F":
                self._move_to(row - count, 0)
            case "G":
                self._move_to(row, first - 1)
            case "d":
                self._move_to(first - 1, column)
            case "H" | "f":
                self._move_to(first - 1, second - 1)
            case "s":
                self._saved_cursor = self.cursor
            case "u":
                self._move_to(*self._saved_cursor)
            case "n" if first == 6:
                return f"\x1b[{row + 1};{column + 1}R"
            case "t" if first == 14:
                return f"\x1b[4;{rows * CELL_PIXELS[1]};{cols * CELL_PIXELS[0]}t"
            case "t" if first == 18:
                return f"\x1b[8;{rows};{cols}t"
        return None

    def _move_to(self, row: int, column: int) -> None:
        rows, cols = self.size
        self.cursor = max(0, min(row, rows - 1)), max(0, min(column, cols - 1))
        self._row_is_full = False


def _width(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in ("W", "F") else 1
