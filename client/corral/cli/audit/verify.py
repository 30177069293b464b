"""`corral audit verify`: checks the chain that daemon/corral_daemon/audit/file.py makes."""

import re
from argparse import Namespace
from collections.abc import Sequence
from hashlib import blake2b
from typing import BinaryIO

from ..._display import complain, print_json, printable
from .reader import Record, decode

_CANNOT_CHECK = 2
_SEAL = re.compile(rb',"prev":\[([0-9a-f",]*)\],"hash":("([0-9a-f]{32})"\}\n?)\Z')
_SHOWN = 20
_LIMITS = (
    "This cannot show that the newest records were removed, or that someone who can write the "
    "log made every hash anew. For that, keep the head elsewhere, and give it to --head later."
)


class Chain:
    def __init__(self, older_files: int) -> None:
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.records = 0  # That a hash covers.
        self.hashes: set[str] = set()
        self.head: str | None = None
        self._older_files = older_files

    def check(self, stream: BinaryIO, *, is_oldest: bool) -> None:
        name, number = stream.name, 0
        write: list[bytes] = []  # The lines since the last hash.
        for number, line in enumerate(stream, 1):
            write.append(line)
            seal = _SEAL.match(line, max(line.rfind(b',"prev":['), 0))
            if seal:
                place = _place(name, number - len(write) + 1, number)
                self._check_write(place, write, seal, is_oldest=is_oldest)
                write = []
        if not number:
            self.problems.append(f"{name}: it has been emptied, or could never be written")
        elif any(map(bytes.strip, write)):
            self._check_rest(_place(name, number - len(write) + 1, number), write)

    def _check_write(
        self, place: str, lines: list[bytes], seal: re.Match[bytes], *, is_oldest: bool
    ) -> None:
        claimed = seal[3].decode()
        covered = b"".join(lines)[: -len(seal[2])]
        if blake2b(covered, digest_size=16).hexdigest() != claimed:
            self.problems.append(f"{place}: a record here was altered, added or removed")
        elif claimed in self.hashes:
            self.problems.append(f"{place}: these records are a copy of earlier ones")
        rotation = _parsed(lines[0]) if is_oldest and b'"rotation"' in lines[0] else {}
        if rotation.get("type") == "rotation":
            kept = rotation.get("kept")
            if not isinstance(kept, int) or self._older_files < kept:
                self.problems.append(f"{place}: the older files that came before this are missing")
        elif not self.hashes.issuperset(re.findall(r"\w+", seal[1].decode())):
            self.problems.append(f"{place}: records before this were removed, or moved")
        if b'"type":"lost"' in covered:
            for record in map(_parsed, lines):
                if record.get("type") == "lost":
                    self.notes.append(f"{place}: {record.get('records')} could not be written")
        self.hashes.add(claimed)
        self.head = claimed
        self.records += len(lines)

    def _check_rest(self, place: str, lines: list[bytes]) -> None:
        """The lines after a file's last hash."""
        versions = [_parsed(line).get("v") for line in lines if line.strip()]
        if versions[-1] is None and not lines[-1].endswith(b"\n"):
            self.notes.append(f"{place}: not checked, as the last write is incomplete")
        elif 1 in versions and set(map(str, versions)) <= {"1", "None"}:
            self.notes.append(f"{place}: not checked, as version 1 has no hashes")
        else:
            self.problems.append(f"{place}: the record with their hash was removed or altered")


def _parsed(line: bytes) -> Record:
    try:
        return decode(line)
    except (ValueError, RecursionError):
        return {}


def _place(name: str, first: int, last: int) -> str:
    return f"{name}:{first}" if first == last else f"{name}:{first}-{last}"


def main(options: Namespace, path: str, streams: Sequence[BinaryIO]) -> int:
    if not streams:
        complain(f"{path} does not exist")
        return _CANNOT_CHECK
    chain = Chain(len(streams) - 1)
    for stream in streams:
        chain.check(stream, is_oldest=stream is streams[0])
    if streams[-1].name != path:
        chain.problems.append(f"{path}: it is missing, and only older files are left")
    if options.head and options.head not in chain.hashes:
        why = "the log was cut short or made anew, unless that file has been rotated out"
        chain.problems.append(f"no record has the hash {options.head}: {why}")

    if options.json:
        found = {"records": chain.records, "files": len(streams), "head": chain.head}
        print_json(
            {"ok": not chain.problems, **found, "problems": chain.problems, "notes": chain.notes}
        )
        return int(bool(chain.problems))
    for lines in (chain.problems, chain.notes):
        for line in lines[:_SHOWN]:
            print(printable(line))
        if len(lines) > _SHOWN:
            print(f"and {len(lines) - _SHOWN} more, which --json lists")
    if chain.problems:
        print("FAILED: the log is not as it was written.")
        return 1
    if chain.head:
        print(f"ok: {chain.records} records are as they were written, up to the head {chain.head}")
        print(_LIMITS)
    else:
        print("Nothing is proven, as no record has a hash.")
    return 0
