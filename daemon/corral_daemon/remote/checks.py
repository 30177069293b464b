"""What the near side demands of the far side's values, besides their types.

A value of the right type can still do harm. `usage` is merged into results and audit records, so
an extra key would overwrite one of theirs. A picture is written to a person's terminal as it is.
A NaN or a deep map would fail much later, in whoever encodes it next.

Every check raises ValueError, which ends the link.
"""

import dataclasses
import os
import re
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from corral_daemon.base import limits
from corral_daemon.base.settings import Table
from corral_daemon.base.text import convert
from corral_daemon.executor.checkpoints import FileDifference, PathChange
from corral_daemon.executor.interface import Explanation
from corral_daemon.executor.process import SHARED_MODES, ProcessStatus
from corral_daemon.policy.denial import Denial
from corral_daemon.policy.hosts import address_text, normal_host
from corral_daemon.policy.paths import PathContext
from corral_daemon.policy.profile import GrantTable
from corral_daemon.remote.forms import Failure, Form, Snapshot, Started

T = TypeVar("T")

_DEPTH = 32
_LARGEST_FLOAT = 1e11  # Every one is a time.
_TEXT_CHARACTERS = 16 * limits.KIB  # Of a sentence or a path.
_CONTROL = re.compile(r"[\0-\x1f\x7f-\x9f]")
_STYLE = re.compile(r"\x1b\[[0-9;:]*m")
# An executor's own. With another, such as `stopping`, a client would act on this daemon.
_CODES = {
    *("command_not_found", "exhausted", "forbidden", "invalid_config", "invalid_params"),
    *("invalid_profile", "launch_failed", "limit", "no_checkpoints", "no_screen"),
    *("not_a_terminal", "not_executable", "port_unavailable", "restore_failed", "stdin_closed"),
    *("taken_over", "unknown_checkpoint", "unsupported_host"),
}

Word = Annotated[str, Meta(pattern=r"\A[a-z_]{1,32}\Z")]
Line = Annotated[str, Meta(pattern=r"\A[^\x00-\x1f\x7f-\x9f]{0,300}\Z")]
ExitCode = Annotated[int, Meta(ge=0, le=255)]


class _Limit(Table, frozen=True):
    name: Word
    value: int
    message: Line


class _Usage(Table, frozen=True):
    cpu_time: float
    peak_memory: int
    limit: _Limit | None


class _Sandbox(msgspec.Struct):
    profile: str
    tier: Word
    landlock_abi: int | None
    enforced: Annotated[list[Word], Meta(max_length=32)]


class _Picture(Table, frozen=True):
    rows: int
    cols: int
    cursor: tuple[int, int]
    lines: list[str]
    version: int
    modes: list[int]
    exit_code: ExitCode | None


def readable(text: str) -> str:
    """For a message that quotes the far side: short, and unable to act on a terminal."""
    if len(text) > _TEXT_CHARACTERS:
        text = f"{text[:_TEXT_CHARACTERS]}..."
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def checked(value: Any, kind: type[T]) -> T:
    converted = convert(value, kind)
    _walk(converted, 0)
    return converted


def result(form: Form, value: Any) -> Any:
    value = checked(value, form.result)
    if form.name in _OF_RESULTS:
        _OF_RESULTS[form.name](value)
    return value


def event(form: Form, arguments: Any) -> tuple[Any, ...]:
    converted: tuple[Any, ...] = checked(arguments, form.arguments)
    _short(*(each for each in converted if isinstance(each, str)))
    if form.method == "may_connect":
        host, port, entry = converted
        _require(normal_host(host) == host and 0 < port < 65_536, "a host or a port is not one")
        is_set = re.fullmatch(r"@[a-z]{1,32}", entry)
        _require(bool(is_set) or entry == address_text(host, port), "it asks for another host")
    return converted


def failure(form: Form, value: Any) -> Failure:
    told = checked(value, Failure)
    told = told._replace(message=readable(told.message))
    if told.kind == "cancelled" or (told.kind != "refusal" and form.role == "Files"):
        return told
    code = told.code if told.code in _CODES else "remote_failed"
    return Failure("refusal", told.message, code)


def _walk(value: Any, depth: int) -> None:
    kind = type(value)
    if value is None or kind in (str, int, bool, bytes):
        return
    if kind is float:
        _require(abs(value) < _LARGEST_FLOAT, "a number is out of range")
        return
    _require(depth < _DEPTH, "a value is nested too deeply")
    if kind is dict:
        keys_are_plain = all(type(key) is str or hasattr(key, "_fields") for key in value)
        _require(keys_are_plain, "a map has a key that is not a string")
        parts = value.values()
    elif dataclasses.is_dataclass(kind):
        parts = vars(value).values()
    else:
        _require(isinstance(value, list | tuple | frozenset), "a value is not a plain one")
        parts = value
    for part in parts:
        _walk(part, depth + 1)
    if kind in _OF_TYPES:
        _OF_TYPES[kind](value)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _short(*texts: str) -> None:
    _require(all(len(text) <= _TEXT_CHARACTERS for text in texts), "a text is too long")


def _grant(grant: dict[str, Any] | None) -> None:
    if grant is not None:
        convert(grant, GrantTable)
        _require(len(repr(grant)) <= limits.MIB, "a grant is too long")


def _status(status: ProcessStatus) -> None:
    convert(status.usage, _Usage)
    code = status.exit_code
    _require(not status.gone if code is None else 0 <= code <= 255, "an exit code is not one")
    _require(status.wall_time >= 0 and len(status.created) <= limits.LISTED_CHANGES, "a bad status")
    _short(*status.created)


def _denial(denial: Denial) -> None:
    convert(denial.operation, Word)
    _short(denial.target, denial.evidence)
    _grant(denial.grant)


def _sandbox(sandbox: dict[str, Any]) -> None:
    convert(sandbox, _Sandbox)
    _short(repr(sandbox))


def _relative(change: PathChange | FileDifference) -> None:
    """A diff of these is applied on this side."""
    parts = change.path.split("/")
    _require("" not in parts and ".." not in parts, "a changed path leaves the workspace")
    _short(change.path)


def _path_context(where: PathContext) -> None:
    """Saved grants are filed under the workspace, so `..` could reach another's."""
    workspace = where.workspace
    is_normal = os.path.isabs(workspace) and os.path.normpath(workspace) == workspace
    _require(is_normal and bool(where.account_homes), "the workspace is not a plain path")
    _short(workspace)


def _screen(screen: Snapshot | _Picture) -> None:
    fits = 0 < screen.rows <= limits.SCREEN_ROWS and 0 < screen.cols <= limits.SCREEN_COLS
    _require(fits and len(screen.lines) <= screen.rows, "a screen is too large")
    for line in screen.lines:
        bare = _STYLE.sub("", line) if isinstance(screen, _Picture) else line
        _require(not _CONTROL.search(bare), "a screen holds control characters")


def _picture(fields: dict[str, Any]) -> None:
    picture = convert(fields, _Picture)
    _screen(picture)
    _require(set(picture.modes) <= set(SHARED_MODES), "a screen asks for an unknown mode")


def _explanation(explanation: Explanation) -> None:
    _grant(explanation.grant)


def _started(started: Started) -> None:
    _sandbox(started.sandbox)
    _require(not started.finished or started.finished[0].gone, "a finished command is not gone")


_OF_TYPES: dict[type, Callable[[Any], None]] = {
    ProcessStatus: _status,
    Denial: _denial,
    PathChange: _relative,
    FileDifference: _relative,
    PathContext: _path_context,
    Snapshot: _screen,
    Explanation: _explanation,
    Started: _started,
}
# For results that are plain maps.
_OF_RESULTS: dict[str, Callable[[Any], None]] = {
    "Executor.pin_grant": _grant,
    "Executor.files": _sandbox,
    "Running.next_picture": _picture,
}
