"""A learned profile as TOML, with the reason for each line beside it."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from .._wire import os_text
from ..errors import CorralError
from ._session import current_folder
from ._text import printable, quoted

_EXAMPLES = 5
_PATH_KEYS = ("files.read", "files.write", "network.unix_sockets")


def profile_text(
    argv: Sequence[str], status: int, table: dict[str, Any], learned: dict[str, Any]
) -> str:
    causes = {(entry["key"], entry["value"]): entry["denials"] for entry in learned["entries"]}
    lines = [
        f"# Learned from one run, which exited with {status}: {' '.join(map(quoted, argv))}",
        "# The command chose what to try, so review each line."
        if causes
        else "# There is nothing to add.",
    ]

    def why(key: str, value: str) -> str:
        if not (denials := causes.get((key, value))):
            return ""
        more = f", and {len(denials) - 1} more" if denials[1:] else ""
        return f"  # {_named(denials[0])}{more}"

    for key, value in table.items():
        if not isinstance(value, dict):
            lines.append(f"{key} = {_string(value)}{why(key, value)}")
    for section in ("files", "network"):
        lines += ["", f"[{section}]"] if section in table else []
        for name, values in table.get(section, {}).items():
            key = f"{section}.{name}"
            if key == "network.publish":
                lines.append(f"{name} = {values}")
                continue
            spell = _portable if key in _PATH_KEYS else os.fsdecode
            entries = (f"    {_string(spell(value))},{why(key, value)}" for value in values)
            lines += [f"{name} = [", *entries, "]"]
    return "\n".join([*lines, *_left_out(learned["left_out"]), ""])


def _left_out(groups: list[dict[str, Any]]) -> Iterator[str]:
    for group in groups:
        denials = group["denials"]
        yield f"\n# Left out: {printable(group['reason'])}."
        yield from (f"#   {_named(denial)}" for denial in denials[:_EXAMPLES])
        if len(denials) > _EXAMPLES:
            yield f"#   and {len(denials) - _EXAMPLES} more, which --json lists"


def _named(denial: dict[str, Any]) -> str:
    return f"{denial['operation']} {printable(denial['target'])}"


def _portable(written: str | bytes) -> str:
    """So that the profile serves another checkout, and another user."""
    path = os.fsdecode(written)
    for folder, mark in ((current_folder(), "."), (os.path.expanduser("~"), "~")):
        if f"{path}/".startswith(f"{folder}/"):
            return mark + path.removeprefix(folder)
    return path


def _string(value: str | bytes) -> str:
    text = os.fsdecode(value)
    if isinstance(os_text(text), bytes):
        raise CorralError("invalid_params", f"a profile cannot spell {text}: it is not UTF-8")
    escaped = (
        f"\\{char}" if char in '"\\' else char if char.isprintable() else f"\\U{ord(char):08x}"
        for char in text
    )
    return f'"{"".join(escaped)}"'
