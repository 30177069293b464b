"""`corral audit`: reads the log and its rotated files, while daemons write and rotate them."""

import json
import os
import sys
import time
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, BinaryIO

import msgspec

from .. import paths
from .._display import complain, printable, quoted
from ..errors import CorralError

POLL_SECONDS = 0.2
_HEAD = ("time", "session", "call_id", "type")
_decode = msgspec.json.Decoder(dict[str, Any]).decode


def main(options: Namespace) -> int:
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
    if isinstance(value, str):
        return quoted(value)
    return printable(json.dumps(value, ensure_ascii=False, separators=(",", ":")))


@dataclass
class _File:
    stream: BinaryIO
    line: int = 0


class AuditReader:
    """A file is known by its inode and kept open, so its name may change at any time."""

    def __init__(self, path: str, warn: Callable[[str], None]) -> None:
        self._path = path
        self._warn = warn
        self._files: dict[tuple[int, int], _File] = {}  # Oldest first.

    @property
    def has_files(self) -> bool:
        return bool(self._files)

    def read(self, *, final: bool) -> Iterator[dict[str, Any]]:
        """The records since the last call. Unless `final`, half a line waits for its rest."""
        present = self._open_new()
        for identity, file in list(self._files.items()):
            yield from self._records(file, final or identity not in present)
            if identity not in present and not os.fstat(file.stream.fileno()).st_nlink:
                self._files.pop(identity).stream.close()

    def close(self) -> None:
        for file in self._files.values():
            file.stream.close()

    def _open_new(self) -> set[tuple[int, int]]:
        """Looks at the newest first: rotation moves files the same way, so none is missed."""
        found: dict[tuple[int, int], _File] = {}
        for name in self._names():
            with suppress(FileNotFoundError):
                stream = open(name, "rb")  # noqa: SIM115
                status = os.fstat(stream.fileno())
                identity = status.st_dev, status.st_ino
                file = found.setdefault(identity, self._files.get(identity) or _File(stream))
                if file.stream is not stream:
                    stream.close()
        self._files.update(reversed(found.items()))
        return set(found)

    def _names(self) -> list[str]:
        folder, name = os.path.split(self._path)
        numbers = set()
        with suppress(FileNotFoundError):
            for entry in os.listdir(folder):
                stem, _, number = entry.rpartition(".")
                if stem == name and number.isdecimal():
                    numbers |= {int(number), int(number) + 1}
        return [self._path, *(f"{self._path}.{number}" for number in sorted({1, *numbers}))]

    def _records(self, file: _File, final: bool) -> Iterator[dict[str, Any]]:
        stream = file.stream
        if os.fstat(stream.fileno()).st_size < stream.tell():  # Someone has emptied it.
            file.line = stream.seek(0)
        for line in stream:
            if not (final or line.endswith(b"\n")):
                stream.seek(-len(line), os.SEEK_CUR)
                return
            file.line += 1
            try:
                if line.strip():
                    yield _decode(line)
            except (ValueError, RecursionError, msgspec.DecodeError):
                self._warn(f"{stream.name}:{file.line}: skipped, as it is not a whole record")
