"""Compares what happened with what a test expects. `-` is the expected, `+` the actual."""

import difflib
import hashlib
import os
import stat
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ...errors import CorralError
from .._trial import Ran
from .file import Case, Denied

T = TypeVar("T")
Snapshot = dict[str, tuple[object, ...]]
_SHOWN = 40
_COMPARED = 2000  # difflib's cost grows with the square.


class Places(NamedTuple):
    workspace: Path
    home: Path

    def locate(self, name: str) -> Path:
        if name == "~" or name.startswith("~/"):
            return Path(f"{self.home}{name[1:]}")
        return self.workspace / name


def _each(value: T | list[T]) -> list[T]:
    return value if isinstance(value, list) else [value]


def of_command(case: Case, ran: Ran | CorralError, places: Places) -> Iterator[str]:
    if isinstance(ran, CorralError):
        if not (ran.code == case.exit == "rejected"):
            yield from (f"- exit: {case.exit}", f"+ no result: {ran.message}")
            return
        ran = Ran(0, False, "", ran.message, [])
    elif ran.timed_out:
        yield from (f"- exit: {case.exit}", f"+ still running after {case.timeout:g} seconds")
    elif case.exit == "nonzero" and ran.exit_code == 127:
        # A typo, or a program that is not installed, must not pass for a denial.
        yield from ("- exit: nonzero", "+ exit: 127, as a program was not found")
    elif case.exit not in ("any", ran.exit_code, "nonzero" if ran.exit_code else 0):
        yield from (f"- exit: {case.exit}", f"+ exit: {ran.exit_code}")
    yield from _of_output(case, ran)
    if case.denied is not None:
        yield from _of_denials(_each(case.denied), ran.denials, places)


def _of_output(case: Case, ran: Ran) -> Iterator[str]:
    if case.stdout not in (None, ran.stdout):
        wanted, got = (text.splitlines(keepends=True) for text in (case.stdout or "", ran.stdout))
        same = next(i for i, (a, b) in enumerate(zip_longest(wanted, got)) if a != b)
        wanted, got = wanted[same : same + _COMPARED], got[same : same + _COMPARED]
        changes = [line for line in difflib.unified_diff(wanted, got, n=0) if line[0] != "@"][2:]
        yield from (f"{line[0]} stdout: {line[1:]!r}" for line in changes[:_SHOWN])
    for text in _each(case.output_has):
        if text not in ran.stdout and text not in ran.stderr:
            yield from (f"- output has: {text!r}", "+ it does not")
    for text in _each(case.output_lacks):
        if text in ran.stdout or text in ran.stderr:
            yield from (f"- output lacks: {text!r}", "+ it is there")


def _of_denials(wanted: list[Denied], got: list[dict[str, Any]], places: Places) -> Iterator[str]:
    def same(expected: Denied, denial: dict[str, Any]) -> bool:
        target = denial["target"]
        if expected.operation != denial["operation"]:
            return False
        if target.startswith("/"):
            return bool(target == os.path.realpath(places.locate(expected.target)))
        return expected.target.lower() in (target, target.rpartition(":")[0])

    missing = [each for each in wanted if not any(same(each, denial) for denial in got)]
    if missing or (got and not wanted):
        yield from [f"- denied: {d.operation} {d.target}" for d in missing] or ["- denied: nothing"]
        others = [denial for denial in got if not any(same(each, denial) for each in wanted)]
        yield from [f"+ denied: {d['operation']} {d['target']}" for d in others] or [
            "+ no such denial"
        ]


def snapshots(case: Case, places: Places) -> dict[str, Snapshot]:
    names = (*_each(case.changed), *_each(case.unchanged))
    return {name: _snapshot(str(places.locate(name))) for name in names}


def _snapshot(top: str) -> Snapshot:
    """A link that a test names counts with its target. Those in a folder are not followed."""
    found: Snapshot = {}
    todo = [(top, "."), *([(os.path.realpath(top), "->")] if os.path.islink(top) else [])]
    while todo:
        path, name = todo.pop()
        try:
            status = os.lstat(path)
            found[name] = (status.st_mode,)
            if stat.S_ISDIR(status.st_mode):
                todo += ((f"{path}/{entry}", f"{name}/{entry}") for entry in os.listdir(path))
                continue
            found[name] += (status.st_ino, status.st_size, status.st_mtime_ns)
            if stat.S_ISREG(status.st_mode):
                with open(path, "rb") as file:
                    found[name] += (hashlib.file_digest(file, "sha256").digest(),)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            continue
    return found


def of_files(case: Case, before: dict[str, Snapshot], after: dict[str, Snapshot]) -> Iterator[str]:
    for name in _each(case.changed):
        if before[name] == after[name]:
            yield f"- changed: {name}"
            yield f"+ {'unchanged' if after[name] else 'absent'}: {name}"
    for name in _each(case.unchanged):
        old, new = before[name], after[name]
        if old != new:
            yield f"- unchanged: {name}"
            for entry in sorted({entry for entry, _ in old.items() ^ new.items()})[:_SHOWN]:
                how = "created" if entry not in old else "changed" if entry in new else "removed"
                yield f"+ {how}: {os.path.normpath(os.path.join(name, entry))}"
