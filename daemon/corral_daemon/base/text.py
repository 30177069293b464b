"""Text on its way to the kernel, and text that a person must be able to trust on a screen."""

import os
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")


class OsText(str):
    """A path, an argument or a variable: a string with no NUL.

    On the wire it may be bytes, for what is not UTF-8.
    """

    __slots__ = ()


def _decode(kind: type, value: object) -> OsText:
    if isinstance(value, bytes):
        value = os.fsdecode(value)
    if not isinstance(value, str):
        raise TypeError(f"Expected `str`, got `{type(value).__name__}`")
    if "\0" in value:
        raise ValueError("A NUL character cannot be passed to a command")
    return OsText(value)


def convert(value: Any, kind: type[T]) -> T:
    """Check `value` against `kind`. Raises msgspec.ValidationError, which names the field."""
    return msgspec.convert(value, kind, dec_hook=_decode)


def on_wire(text: str) -> str | bytes:
    """A path for a result: bytes, if it is not UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return os.fsencode(text)
    return text


def within(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies beneath it. Both are absolute and normal."""
    return path.startswith(folder) and (
        len(path) == len(folder) or path[len(folder)] == "/" or folder == "/"
    )


def within_any(path: str, folders: Iterable[str]) -> bool:
    # Few get past the first test, which runs in C.
    return any(within(path, folder) for folder in filter(path.startswith, folders))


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
