"""Text on its way to the kernel: paths, arguments and variables."""

import os
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")


class OsText(str):
    """A string with no NUL. On the wire it may be bytes, for what is not UTF-8."""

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


def within(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies beneath it. Both are absolute and normal."""
    return path.startswith(folder) and (
        len(path) == len(folder) or path[len(folder)] == "/" or folder == "/"
    )


def within_any(path: str, folders: Iterable[str]) -> bool:
    # Few get past the first test, which runs in C.
    return any(within(path, folder) for folder in filter(path.startswith, folders))
