"""The patch language: text in, operations out."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from corral_daemon.base import limits
from corral_daemon.base.text import visible
from corral_daemon.handlers.patch.pacing import Pause, no_pause

BEGIN, END = "*** Begin Patch", "*** End Patch"
KEEP, REMOVE, INSERT = " ", "-", "+"
_ENVIRONMENT, _MOVE, _END_OF_FILE = "*** Environment ID:", "*** Move to:", "*** End of File"
_HEADERS = {"add": "*** Add File:", "delete": "*** Delete File:", "update": "*** Update File:"}
_WRAPPER = re.compile(r"""(?:apply_?patch\s*)?<<\s*(['"]?)(\w+)\1""")
_LETTERS = {"add": "A", "update": "M", "delete": "D"}
_PATH_LENGTH = 4096


class PatchError(Exception):
    """The patch is malformed, or does not fit the files. Worded for the model."""


class Line(NamedTuple):
    sign: str
    text: str


@dataclass(slots=True)
class Chunk:
    anchor: str | None = None
    lines: list[Line] = field(default_factory=list)
    at_end: bool = False
    # The anchors of the `@@` lines right before its own: a class, where `anchor` is a method.
    outer: list[str] = field(default_factory=list)

    @property
    def anchors(self) -> list[str]:
        return [] if self.anchor is None else [*self.outer, self.anchor]


@dataclass(slots=True)
class Operation:
    kind: Literal["add", "delete", "update"]
    path: str
    content: str = ""  # Of an added file.
    move_to: str | None = None
    chunks: list[Chunk] = field(default_factory=list)
    # For Write and Edit: the new bytes of a file that exists, from its old ones and its name. Then
    # `chunks` are only for show, and an "add" that finds a file becomes an "update".
    rewrite: Callable[[bytes, str, Pause], bytes] | None = None


class Patch(NamedTuple):
    operations: list[Operation]
    environment_id: str | None = None


def parse(text: str, pause: Pause = no_pause) -> Patch:
    """Raises PatchError, and nothing else."""
    if text.count("\n") > limits.PATCH_LINES:
        raise PatchError(f"invalid patch: a patch may have {limits.PATCH_LINES} lines")
    lines = text.removeprefix("\ufeff").strip().split("\n")
    wrapper = _WRAPPER.fullmatch(lines[0].strip())  # Some models send the heredoc around it too.
    if wrapper and lines[-1].strip() == wrapper[2]:
        lines = "\n".join(lines[1:-1]).strip().split("\n")
    if lines[0].strip() != BEGIN:
        raise PatchError(f"invalid patch: The first line of the patch must be '{BEGIN}'")
    if lines[-1].strip() != END:
        raise PatchError(f"invalid patch: The last line of the patch must be '{END}'")
    return _Parser(lines, pause).run()


def render(patch: Patch) -> str:
    lines = [BEGIN]
    if patch.environment_id:
        lines.append(f"{_ENVIRONMENT} {patch.environment_id}")
    for operation in patch.operations:
        kind = operation.kind
        if kind == "update" and not operation.chunks:  # A Write over an existing file.
            lines.append(f"{_HEADERS['delete']} {operation.path}")
            kind = "add"
        lines.append(f"{_HEADERS[kind]} {operation.path}")
        if operation.content:
            lines += (INSERT + line for line in operation.content.removesuffix("\n").split("\n"))
        if operation.move_to:
            lines.append(f"{_MOVE} {operation.move_to}")
        for chunk in operation.chunks:
            written = [f"@@ {anchor}" for anchor in chunk.anchors] or ["@@"]
            written += (sign + text for sign, text in chunk.lines)
            # Parsing takes one CR from the end of each.
            lines += (line + "\r" * line.endswith("\r") for line in written)
            if chunk.at_end:
                lines.append(_END_OF_FILE)
    return "\n".join([*lines, END, ""])


def summary(operations: list[Operation]) -> list[str]:
    """Of a patch that has been applied."""
    return [
        "Success. Updated the following files:",
        *(
            f"{letter} {visible(operation.move_to or operation.path)}"
            for kind, letter in _LETTERS.items()
            for operation in operations
            if operation.kind == kind
        ),
    ]


def beneath(folder: str, patch: Patch) -> Patch:
    """The same patch, for use from the folder that `folder` is relative to."""
    operations = [
        replace(
            operation,
            path=os.path.join(folder, operation.path),
            move_to=os.path.join(folder, operation.move_to) if operation.move_to else None,
        )
        for operation in patch.operations
    ]
    return patch._replace(operations=operations)


def shown(line: str) -> str:
    """A line for a message: short, and safe to print. Tabs stay, as a repair needs them."""
    line = line if len(line) <= 300 else f"{line[:300]}…"
    return line if line.replace("\t", " ").isprintable() else visible(line)


class _Parser:
    def __init__(self, lines: list[str], pause: Pause) -> None:
        self._lines = lines
        self._pause = pause
        self._at = 1
        # In a patch that is not CRLF throughout, a CR in an added file is meant.
        self._crlf = lines[0].endswith("\r")

    def run(self) -> Patch:
        environment_id = self._value(_ENVIRONMENT)
        operations = []
        while (line := self._peek()) is not None:
            if line.strip():
                operations.append(self._operation(line))
            else:
                self._at += 1
            if len(operations) > limits.PATCH_FILES:
                raise PatchError(f"invalid patch: a patch may name {limits.PATCH_FILES} files")
        return Patch(operations, environment_id)

    def _peek(self) -> str | None:
        self._pause()
        return self._lines[self._at].removesuffix("\r") if self._at < len(self._lines) - 1 else None

    def _invalid(self, problem: str, at: int | None = None) -> PatchError:
        return PatchError(f"invalid hunk at line {(at or self._at) + 1}, {problem}")

    def _value(self, marker: str) -> str | None:
        """Takes the next line, if it has this marker."""
        line = (self._peek() or "").strip()
        if not line.startswith(marker):
            return None
        value = line[len(marker) :].strip()
        if not 0 < len(value) <= _PATH_LENGTH or "\0" in value:
            raise self._invalid(f"'{marker}' needs 1 to {_PATH_LENGTH} characters, with no NUL")
        self._at += 1
        return value

    def _operation(self, line: str) -> Operation:
        if path := self._value(_HEADERS["add"]):
            return Operation("add", path, self._content())
        if path := self._value(_HEADERS["delete"]):
            return Operation("delete", path)
        if path := self._value(_HEADERS["update"]):
            return self._update(path)
        valid = ", ".join(f"'{header} {{path}}'" for header in _HEADERS.values())
        if not line.lstrip().startswith("***"):
            valid += ". Each line of an added file begins with '+', an empty one too"
        raise self._invalid(
            f"'{shown(line.strip())}' is not a valid hunk header. Valid hunk headers: {valid}"
        )

    def _content(self) -> str:
        lines = []
        while (line := self._peek()) and line[0] == INSERT:
            lines.append((line if self._crlf else self._lines[self._at])[1:])
            self._at += 1
        return "\n".join([*lines, ""])

    def _update(self, path: str) -> Operation:
        header = self._at - 1
        operation = Operation("update", path, move_to=self._value(_MOVE))
        while (line := self._peek()) is not None and not _is_header(line):
            if not line.strip() and (operation.chunks or self._marker_follows()):
                self._at += 1
            elif operation.chunks and _is_header(line.lstrip()):
                break
            else:
                operation.chunks.append(self._chunk(line, first=not operation.chunks))
        if not operation.chunks:
            raise self._invalid(f"Update file hunk for path '{shown(path)}' is empty", header)
        return operation

    def _marker_follows(self) -> bool:
        following = self._lines[self._at + 1]
        return not following.strip() or following.startswith(("@@", "***"))

    def _chunk(self, line: str, *, first: bool) -> Chunk:
        chunk = Chunk()
        if not first and not _is_marker(line):
            raise self._invalid(
                f"Expected update hunk to start with a @@ context marker, got: '{shown(line)}'"
            )
        while (marker := self._peek()) and _is_marker(marker):
            if marker[3:].strip():
                chunk.outer.append(marker[3:])
            self._at += 1
        chunk.anchor = chunk.outer.pop() if chunk.outer else None
        while (body := self._peek()) is not None and body[:1] in ("", KEEP, REMOVE, INSERT):
            chunk.lines.append(Line(body[:1] or KEEP, body[1:]))
            self._at += 1
        chunk.at_end = body is not None and body.rstrip() == _END_OF_FILE
        if not chunk.lines:
            if body is None or chunk.at_end:
                raise self._invalid("Update hunk does not contain any lines")
            raise self._invalid(
                f"Unexpected line found in update hunk: '{shown(body)}'. Each line must begin "
                "with ' ' (unchanged), '+' (added) or '-' (removed)"
            )
        self._at += chunk.at_end
        return chunk


def _is_marker(line: str) -> bool:
    return line.rstrip() == "@@" or line.startswith("@@ ")


def _is_header(line: str) -> bool:
    return line.startswith(tuple(_HEADERS.values()))
