"""Text and tables for a person's terminal. What a command chose must never act on that terminal.

Every `corral run` imports this, so each function imports its own libraries.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence


def printable(value: object) -> str:
    """Makes control characters and undecodable bytes visible, so that text stays text."""
    if isinstance(value, str):
        value = value.encode(errors="surrogateescape")
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def complain(message: str) -> None:
    lines = "\n".join(printable(line) for line in message.split("\n"))
    try:
        os.write(2, f"corral: {lines}\n".encode())
    except OSError:
        return  # The exit status is all that is left to say it with.


def quoted(word: str) -> str:
    """One word for a shell, exactly, and with nothing in it that a terminal would act on."""
    import shlex

    if word.isprintable():
        return shlex.quote(word)
    escaped = ""
    for char in word:
        if char.isprintable() and char not in "\\'":
            escaped += char
        else:
            escaped += "".join(f"\\x{byte:02x}" for byte in char.encode(errors="surrogateescape"))
    return f"$'{escaped}'"


def print_json(value: object) -> None:
    import json

    print(json.dumps(value, indent=2, default=os.fsdecode))


def print_table(headings: "Sequence[str]", rows: "Iterable[Sequence[object]]") -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    # Only the last column wraps: an id that is cut short is no use.
    columns = [Column(heading, no_wrap=True) for heading in headings[:-1]]
    table = Table(*columns, Column(headings[-1], overflow="fold"), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text("-" if cell is None else printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 1 << 24).print(table)


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, seconds = divmod(int(seconds), 60)
    return f"{minutes}m{seconds:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"
