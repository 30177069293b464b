"""Reads the log and its rotated files, while daemons write and rotate them."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

import msgspec

Record = dict[str, Any]

decode = msgspec.json.Decoder(Record).decode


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

    def read(self, *, final: bool) -> Iterator[Record]:
        """The records since the last call. Unless `final`, half a line waits for its rest."""
        present = self._open_new()
        for identity, file in list(self._files.items()):
            yield from self._records(file, final or identity not in present)
            if identity not in present and not os.fstat(file.stream.fileno()).st_nlink:
                self._files.pop(identity).stream.close()

    def streams(self) -> list[BinaryIO]:
        """Oldest first."""
        self._open_new()
        return [file.stream for file in self._files.values()]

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

    def _records(self, file: _File, final: bool) -> Iterator[Record]:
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
                    yield decode(line)
            except (ValueError, RecursionError):
                self._warn(f"{stream.name}:{file.line}: skipped, as it is not a whole record")
