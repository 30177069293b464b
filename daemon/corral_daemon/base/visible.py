"""Text that a person must be able to trust on a screen."""

from typing import Any


def visible(text: str) -> str:
    """As it is or, if it holds anything unprintable, in the shell's exact $'...' quoting."""
    # Text that is already spelled like that must not pass for what it spells.
    if text.isprintable() and not text.startswith("$'"):
        return text
    return "$'" + "".join(map(_escaped, text)) + "'"


def _escaped(char: str) -> str:
    if char in "\\'":
        return f"\\{char}"
    if "\udc80" <= char <= "\udcff":  # A byte that is not UTF-8.
        return f"\\x{ord(char) & 0xFF:02x}"
    if "\x80" <= char <= "\xff" and not char.isprintable():
        return f"\\u{ord(char):04x}"
    return char if char.isprintable() else ascii(char)[1:-1]


def all_visible(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: all_visible(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [all_visible(item) for item in value]
    return visible(value) if isinstance(value, str) else value
