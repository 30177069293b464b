"""Finds the patches in a shell command.

Models are trained to run `apply_patch <<'EOF'`. A command that is nothing else needs no shell, and
is given to the tool, which can ask for a grant beforehand and survives a crash.
"""

import os
import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from corral_daemon.handlers.patch.language import BEGIN, END

# A word that the shell would not expand.
_WORD = r"""(?:'[^'\n]*'|"[^"$`\\\n]*"|\\[^\n]|[^\s'"\\$`;&|<>(){}*?\[\]~#])++"""
_OPENING = re.compile(
    rf"""\s*+(?:cd[ \t]+(?!-)(?P<folder>{_WORD})[ \t]*&&\s*+)?apply_?patch[ \t]*
    <<(?P<indented>-?)[ \t]*(?P<delimiter>{_WORD})[ \t]*\r?\n""",
    re.VERBOSE,
)
_BARE = re.compile(rf"\s*+{re.escape(BEGIN)}\s")
_END = re.compile(rf"(?:\n|\\n)\t*+{re.escape(END)}")
_CD = re.compile(rf"(?:^|[;&|({{])[ \t]*+cd[ \t]+(?!-)({_WORD})", re.MULTILINE)


class Heredoc(NamedTuple):
    folder: str
    patch: str


def read(command: str) -> Heredoc | None:
    """The body is taken as it stands, even if the delimiter has no quotes."""
    opening = _OPENING.match(command, 0, 8192)
    if not opening:
        return None
    body = command[opening.end() - 1 :].rstrip()
    if opening["indented"]:
        body = re.sub(r"\n\t+", "\n", body)
    delimiter = re.escape(shlex.split(opening["delimiter"])[0])
    closing = re.search(rf"\n{delimiter}(?:\r?\n|\Z)", body)
    if not closing or closing.end() < len(body):
        return None
    folder = shlex.split(opening["folder"])[0] if opening["folder"] else ""
    return Heredoc(folder, body[1 : closing.start() + 1])


def is_bare(command: str) -> bool:
    """A patch with no command around it. A shell would run its lines."""
    return bool(_BARE.match(command))


def written_in(script: str) -> Iterator[Heredoc]:
    """Each patch that a longer script spells out, with where the `cd`s before it would lead."""
    folder, start = "", 0
    while (begin := script.find(BEGIN, start)) >= 0 and (end := _END.search(script, begin)):
        for word in _CD.findall(script, start, begin):
            folder = os.path.join(folder, shlex.split(word)[0])
        start = end.end()
        yield Heredoc(folder, script[begin:start])
