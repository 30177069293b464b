"""Recognises a shell command that is nothing but a patch.

Models are trained to run `apply_patch <<'EOF'`, although no such program exists. Every command is
tried here, so both patterns are anchored, and fail at an ordinary command's first character.
"""

import re
import shlex
from typing import NamedTuple

from corral_daemon.handlers.patch.language import BEGIN

# A word that the shell would not expand.
_WORD = r"""(?:'[^'\n]*'|"[^"$`\\\n]*"|\\[^\n]|[^\s'"\\$`;&|<>(){}*?\[\]~#])++"""
_OPENING = re.compile(
    rf"""\s*+(?:cd[ \t]+(?!-)(?P<folder>{_WORD})[ \t]*&&\s*+)?apply_?patch[ \t]*
    <<(?P<indented>-?)[ \t]*(?P<delimiter>{_WORD})[ \t]*\r?\n""",
    re.VERBOSE,
)
_BARE = re.compile(rf"\s*+{re.escape(BEGIN)}\s")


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
