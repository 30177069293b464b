"""`corral audit`, with `summary` and `verify`. None of them needs a daemon."""

import json
import os
import sys
import time
from argparse import Namespace
from collections import deque
from collections.abc import Iterable
from contextlib import closing

from ... import paths
from ..._display import complain, printable, quoted
from ...errors import CorralError
from . import summary, verify
from .filters import Filter, check_types
from .reader import AuditReader, Record

POLL_SECONDS = 0.2
_MISUSE = 2
_HEAD = ("time", "session", "call_id", "type")
_UNSHOWN = (*_HEAD, "v", "prev", "hash")


def main(options: Namespace) -> int:
    path = os.path.abspath(options.file or os.path.join(paths.state_folder(), "audit.jsonl"))
    mistake = check_types(options.type or (), path)
    if mistake:
        complain(mistake)
        return _MISUSE
    with closing(AuditReader(path, complain)) as reader:
        if options.action == "verify":
            return verify.main(options, path, reader.streams())
        if options.file and not reader.streams():
            raise CorralError("invalid_params", f"{path} does not exist")
        wanted = Filter(options)
        if options.action == "summary":
            summary.main(options, reader.read(final=True), wanted)
        else:
            _list(options, reader, wanted)
        for missing in wanted.never_seen():
            complain(f"the log has no {missing}")
    return 0


def _list(options: Namespace, reader: AuditReader, wanted: Filter) -> None:
    def show(records: Iterable[Record], last: int | None = None) -> None:
        matching = map(wanted.marked, filter(wanted.matches, records))
        for record in matching if last is None else deque(matching, last):
            print(json.dumps(record) if options.json else _line(record))
        sys.stdout.flush()

    show(reader.read(final=not options.follow), options.last)
    while options.follow:
        time.sleep(POLL_SECONDS)
        show(reader.read(final=False))


def _line(record: Record) -> str:
    head = [_value(record.get(name) or "-") for name in _HEAD]
    rest = (
        f"{quoted(name)}={_value(value)}"
        for name, value in record.items()
        if name not in _UNSHOWN and value is not None
    )
    return " ".join([*head, *rest])


def _value(value: object) -> str:
    """Quoted, so that no text can pass for another field or another record."""
    if isinstance(value, str):
        return quoted(value)
    return printable(json.dumps(value, ensure_ascii=False, separators=(",", ":")))
