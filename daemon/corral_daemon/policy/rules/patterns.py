"""Makes the pattern of a `forbidden` or `prompt` rule match what its author meant.

A pattern is compared word for word, so `["git push"]` matches no command. Such a word cannot just
be refused or split, as `["psql", "-c", "DROP TABLE users"]` is right as it stands. So the rule gets
both readings. An `allow` rule is never read loosely, since that would allow more than it says.
"""

import itertools
import math
import os
import re
import unicodedata
from collections.abc import Sequence

from corral_daemon.base import spelling
from corral_daemon.policy.rules.wrappers import SHELLS

Pattern = tuple[str | tuple[str, ...], ...]

_MOST_READINGS = 256
_OPERATORS = ("|", "||", "&&", "&", ">", ">>", "<")
# Their operands are files, so a `*` in a rule for one is the `*` that the command would have.
_TAKE_FILES = ("rm", "rmdir", "shred", "mv", "cp", "chmod", "chown", "chgrp", "add", "--")
_WILDCARD = re.compile(r"[^/]*\*|\.\.\.|<\w+>")
_PERMISSION_RULE = re.compile(r"(?:Bash|Shell)\(.*|.*:\*")


def choices(pattern: Pattern) -> list[Sequence[str]]:
    """The words that fit at each position."""
    return [(item,) if isinstance(item, str) else item for item in pattern]


def readings(pattern: Pattern) -> list[Pattern]:
    """The first covers the pattern as written. Raises ValueError."""
    script = _script_in(pattern)
    return _word_readings(pattern) + (_word_readings((script,)) if script else [])


def _script_in(pattern: Pattern) -> str | None:
    """Codex shows a command as `["bash", "-lc", "git push"]`. Rules see only its script."""
    match pattern:
        case (str(shell), "-c" | "-lc", str(script)) if os.path.basename(shell) in SHELLS:
            return script
    return None


def _word_readings(pattern: Pattern) -> list[Pattern]:
    positions = [_readings_at(at, words) for at, words in enumerate(choices(pattern))]
    if math.prod(map(len, positions)) > _MOST_READINGS:
        raise ValueError("`pattern` has too many items that hold several words")
    found = (tuple(itertools.chain(*parts)) for parts in itertools.product(*positions))
    return [reading for reading in found if reading]


def _readings_at(position: int, written: Sequence[str]) -> list[Pattern]:
    single, several = list(written), []
    for item in written:
        words = _words(item)
        if position == 0 and words and os.path.basename(words[0]):
            # A rule for /usr/bin/git would miss `git`, which is how that is nearly always run.
            words[0] = os.path.basename(words[0])
            single += words if len(words) == 1 else []
        if position < 2:  # Programs and subcommands are in lower case. Options need not be.
            words = [word if word.startswith("-") else word.lower() for word in words]
            single += _words(item) if len(words) == 1 else []
        if len(words) == 1:
            single += words
        else:
            several += [tuple(_words(item)), tuple(words)]
    alternatives = tuple(dict.fromkeys(single))
    first = alternatives[0] if len(alternatives) == 1 else alternatives
    return [(first,), *dict.fromkeys(several)]


def _words(item: str) -> list[str]:
    plain = unicodedata.normalize("NFKC", item)
    seen = "".join(c for c in plain if c.isprintable() or c.isspace())
    return list(filter(None, (word.strip("'\",") for word in seen.split())))


def check(pattern: Pattern) -> None:
    """Raises ValueError for what looks like more than words, and would match only as text."""
    positions = choices(pattern)
    on_files = any(word in _TAKE_FILES for items in positions for i in items for word in _words(i))
    previous: Sequence[str] = ()
    for at, items in enumerate(positions):
        for item in items:
            # An option's value may be a script or a query, and hold anything.
            is_text = len(_words(item)) > 1 and any(word.startswith("-") for word in previous)
            problem = None if is_text else _mistake(item, is_first=at == 0, on_files=on_files)
            if problem:
                raise ValueError(f"`pattern` has {item!r}, {problem}")
        previous = items


def _mistake(item: str, *, is_first: bool, on_files: bool) -> str | None:
    words = _words(item)
    if is_first and not words:
        return "which names no program"
    if is_first and re.match(r"\w+=", words[0]):
        return "but a command's assignments are not among its words; leave it out"
    for word in words:
        odd = spelling.odd_character(word)
        if odd:
            return f"with {odd}; type it in ASCII"
        if word in _OPERATORS:
            return "but each command of a script is matched by itself; write a rule for each"
        if _PERMISSION_RULE.fullmatch(word) or (_WILDCARD.fullmatch(word) and not on_files):
            return 'but there are no wildcards: ["git", "push"] matches whatever follows it'
        if re.fullmatch(r"\^\w.*|\(?[\w-]+(?:\|[\w-]+)+\)?|\{[\w-]+(?:,[\w-]+)+\}", word):
            return 'but it is no regular expression; list alternatives, as in ["push", "pull"]'
    return None
