"""Names as people mistype them.

A misspelt permission gives less than was meant, and its author soon finds out. A misspelt
restriction matches nothing, and nobody notices. So what restricts is compared loosely, or refused.
"""

import re
import unicodedata
from collections.abc import Iterable

# Editors and chat programs put these in place of ASCII quotes and hyphens.
_TYPOGRAPHIC = re.compile(r"[\u2018\u2019\u201c\u201d\u2010-\u2015\u2212]")
_NOT_A_PATH = re.compile(r"""\A["'!]|\A\w+://|\A[A-Z]\w+\(.*\)\Z|%\w+%|[,;] |[,;:]~?/|[,;]\Z""")


def folded(name: str) -> str:
    """Its letters and digits in one case, so that `Get-Page ` and `get_page` are equal."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold()))


def named(character: str) -> str:
    name = unicodedata.name(character, "control character").lower()
    return f"the character U+{ord(character):04X} ({name})"


def odd_character(text: str) -> str | None:
    """Names the first that cannot be seen, or that passes for a space, a quote or a hyphen."""
    for character in text:
        if _TYPOGRAPHIC.match(character) or not (character.isprintable() or character in "\t\r\n"):
            return named(character)
    return None


def path_mistake(text: str) -> str | None:
    """Why `text`, if no such file exists, is unlikely to be the path that its author meant."""
    odd = odd_character(text)
    if odd:
        return f"{text!r} holds {odd}"
    if _NOT_A_PATH.search(text):
        return f"{text!r} is not one plain path; give each by itself, with nothing around it"
    return None


def is_slip(written: str, meant: str) -> bool:
    """Whether one letter is wrong, missing, extra or swapped with the next. Digits are meant."""
    one, other = folded(written), folded(meant)
    if one == other or min(len(one), len(other)) < 3:
        return False
    while one and other and one[0] == other[0]:
        one, other = one[1:], other[1:]
    while one and other and one[-1] == other[-1]:
        one, other = one[:-1], other[:-1]
    if {one, other} == {"g", "s"} and "et" in written:  # `get_page` is no slip for `set_page`.
        return False
    swapped = len(one) == 2 and one == other[::-1]
    return (swapped or max(len(one), len(other)) == 1) and (one + other).isalpha()


def closest(written: str, known: Iterable[str], cutoff: float = 0.75) -> str | None:
    import difflib

    by_folded = {folded(name): name for name in sorted(known)}
    found = difflib.get_close_matches(folded(written[:200]), by_folded, 1, cutoff)
    return by_folded[found[0]] if found else None
