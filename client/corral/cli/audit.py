"""`corral audit`."""

import os
import re
import sys
import time
from argparse import ArgumentTypeError, Namespace
from collections import deque
from collections.abc import Iterable
from contextlib import closing
from datetime import UTC, datetime, timedelta
from typing import Any

from .. import paths
from ..errors import CorralError
from ._flags import filled
from ._report import Commands
from ._text import complain, printable, quoted

POLL_SECONDS = 0.2
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}
_HEAD = ("time", "session", "call_id", "type")


def register(commands: Commands) -> None:
    parser = commands.add_parser("audit", help="read the audit log")
    parser.add_argument("--session", metavar="ID", help="only this session")
    parser.add_argument("--call", metavar="ID", help="only this call")
    parser.add_argument("--type", action="append", help="only records of this type; repeatable")
    parser.add_argument(
        "--since", metavar="WHEN", type=moment, help="30s, 10m, 2h, 7d, or an ISO 8601 date or time"
    )
    parser.add_argument("-n", "--last", metavar="N", type=count, help="only the last N that match")
    parser.add_argument("-f", "--follow", action="store_true", help="go on as the log grows")
    parser.add_argument("--file", metavar="PATH", type=filled, help="a log other than your own")
    parser.add_argument("--json", action="store_true", help="print a JSON object a line")
    parser.set_defaults(main=audit)


def moment(text: str) -> datetime:
    try:
        if ago := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd])", text):
            return datetime.now(UTC) - timedelta(**{_UNITS[ago[2]]: float(ago[1])})
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        message = f"{text!r} is not a span such as 10m, or a time such as 2030-01-31T09:00"
        raise ArgumentTypeError(message) from None


def count(text: str) -> int:
    if not 0 <= (value := int(text)) <= sys.maxsize:
        raise ValueError(text)
    return value


def audit(options: Namespace) -> int:
    import json

    from ._audit_log import AuditReader

    def show(records: Iterable[dict[str, Any]], last: int | None = None) -> None:
        wanted = (record for record in records if _matches(record, options))
        for record in wanted if last is None else deque(wanted, last):
            print(json.dumps(record) if options.json else _line(record))
        sys.stdout.flush()

    path = os.path.abspath(options.file or os.path.join(paths.state_folder(), "audit.jsonl"))
    with closing(AuditReader(path, complain)) as reader:
        show(reader.read(final=not options.follow), options.last)
        if options.file and not reader.has_files:
            raise CorralError("invalid_params", f"{path} does not exist")
        while options.follow:
            time.sleep(POLL_SECONDS)
            show(reader.read(final=False))
    return 0


def _matches(record: dict[str, Any], options: Namespace) -> bool:
    return (
        options.session in (None, record.get("session"))
        and options.call in (None, record.get("call_id"))
        and (not options.type or record.get("type") in options.type)
        and not (options.since and _is_before(record, options.since))
    )


def _is_before(record: dict[str, Any], since: datetime) -> bool:
    try:
        return datetime.fromisoformat(record["time"]) < since
    except (KeyError, TypeError, ValueError):
        return False  # Better shown than hidden.


def _line(record: dict[str, Any]) -> str:
    head = [_value(record.get(name) or "-") for name in _HEAD]
    rest = (
        f"{quoted(name)}={_value(value)}"
        for name, value in record.items()
        if name not in (*_HEAD, "v") and value is not None
    )
    return " ".join([*head, *rest])


def _value(value: object) -> str:
    """Quoted, so that no text can pass for another field or another record."""
    import json

    if isinstance(value, str):
        return quoted(value)
    return printable(json.dumps(value, ensure_ascii=False, separators=(",", ":")))
