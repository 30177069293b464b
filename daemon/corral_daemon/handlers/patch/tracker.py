"""Remembers what a session's patches did, to give their net diff since a mark."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.text import within
from corral_daemon.executor.files import Change
from corral_daemon.executor.interface import VIA
from corral_daemon.handlers.patch.pacing import Pause
from corral_daemon.handlers.patch.unified import ABSENT, Version, unified

Versions = dict[str, Version]  # By absolute path, after `Environment.host`.


class NetChange(NamedTuple):
    path: str
    before: Version
    after: Version


class Tracker:
    def __init__(self) -> None:
        # For each mark, what files held before the first patch between it and the next mark.
        self._before: dict[int, Versions] = {0: {}}
        self._latest: Versions = {}
        self._mark = 0
        self._bytes = 0
        self._overflowed = -1  # Nothing is known since this mark, or an earlier one.

    def mark(self) -> int:
        self._mark += 1
        self._before[self._mark] = {}
        if len(self._before) > limits.MARKS + 1:
            start = self._before[0]
            for path, version in self._before.pop(self._mark - limits.MARKS).items():
                if path in start:
                    self._bytes -= len(version.data or b"")
                start.setdefault(path, version)
        return self._mark

    def add(
        self, changes: list[Change], modes: dict[str, int], workspace: str, host: str = ""
    ) -> None:
        """`modes` are those of the files that the changes made."""
        for path, before, after in _steps(changes, modes):
            wanted, path = within(path, workspace), host + path
            if path not in self._before[self._mark]:
                self._keep(self._before[self._mark], path, before, wanted)
            self._keep(self._latest, path, after, wanted)
        if sum(map(len, self._before.values())) > limits.TRACKED_VERSIONS:
            self._before = {mark: {} for mark in self._before}
            self._latest, self._bytes, self._overflowed = {}, 0, self._mark
        for versions in self._oldest_first():
            for path, version in versions.items():
                if self._bytes <= limits.TRACKED_BYTES:
                    return
                self._keep(versions, path, version, wanted=False)

    def since(self, mark: int, host: str = "") -> list[NetChange]:
        if mark not in self._before:
            message = f"mark {mark} was never set, or is not among the latest {limits.MARKS}"
            raise Refusal("unknown_mark", message)
        if mark <= self._overflowed:
            raise Refusal("limit", f"too many files were patched since mark {mark}; set a new one")
        first: Versions = {}
        for each in reversed(self._before):
            if each >= mark:
                first |= self._before[each]
        return [
            NetChange(path.removeprefix(host), first[path], self._latest[path])
            for path in sorted(first)
            if (path.startswith(f"{host}/") if host else not path.startswith(VIA))
        ]

    def _keep(self, versions: Versions, path: str, version: Version, wanted: bool) -> None:
        if version.data and not (wanted and len(version.data) <= limits.TRACKED_FILE_BYTES):
            version = version._replace(data=None)
        self._bytes += len(version.data or b"") - len(versions.get(path, ABSENT).data or b"")
        versions[path] = version

    def _oldest_first(self) -> Iterator[Versions]:
        """What the latest mark needs is the last to go."""
        current = self._before[self._mark]
        yield from (versions for versions in self._before.values() if versions is not current)
        for path in self._latest.keys() - current.keys():
            if self._bytes > limits.TRACKED_BYTES:
                self._keep(self._latest, path, self._latest[path], wanted=False)
        yield from (current, self._latest)


def _steps(changes: list[Change], modes: dict[str, int]) -> Iterator[NetChange]:
    for change in changes:
        source, target = change.source, change.target
        mode = change.status.mode if change.status else modes[target or ""]
        if source:
            yield NetChange(source, Version(mode, change.old), ABSENT)
        if target:
            yield NetChange(target, ABSENT, Version(mode, change.new))


def diff(nets: list[NetChange], workspace: str, pause: Pause) -> tuple[bytes, dict[str, str]]:
    """The diff, and the paths that it leaves out, each with the reason."""
    parts, omitted = [], {}
    room = limits.DIFF_BYTES
    for path, before, after in nets:
        name = os.path.relpath(path, workspace)
        if before == after and before.data is not None:
            continue
        if not within(path, workspace) or ".git" in name.split("/"):
            omitted[path] = "outside"
            continue
        is_kept = before.data is not None and after.data is not None
        part = unified(name, before, after, pause) if is_kept else b""
        if not is_kept or len(part) > room:
            omitted[path] = "too_large"
        else:
            parts.append(part)
            room -= len(part)
    return b"".join(parts), omitted
