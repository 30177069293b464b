"""What the commands that report have in common."""

import argparse
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from .. import _dial
from .._link import Link
from ..version import PROTOCOL
from ._text import printable

Commands: TypeAlias = "argparse._SubParsersAction[Any]"


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def running_daemon() -> Link | None:
    """Another version will do, as long as it speaks this protocol."""
    if (found := _dial.find()) is None:
        return None
    link, hello = found
    if hello.get("protocol") != PROTOCOL:
        with link:
            raise _dial.other_version(hello)
    return link


def print_json(value: object) -> None:
    import json

    print(json.dumps(value, indent=2, default=os.fsdecode))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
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
