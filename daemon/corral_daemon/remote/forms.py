"""What each method of the executor's interface looks like in a frame.

A table with a row for each method would fall behind the interface. So the form is read from the
method's annotations: a new `async` method of plain values works remotely as soon as it is declared.
Only a method that cannot wait, or that returns a handle, needs code on the near side.
"""

import collections.abc
import dataclasses
import functools
import hashlib
import inspect
import os
import typing
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, Protocol

from corral_daemon.base.errors import Refusal
from corral_daemon.base.settings import Approval
from corral_daemon.executor.checkpoints import ChangeObserver, Checkpoints
from corral_daemon.executor.files import Files, WriteError
from corral_daemon.executor.interface import Executor
from corral_daemon.executor.process import Input, Observer, ProcessStatus, Running, Terminal
from corral_daemon.policy.paths import PathContext
from corral_daemon.policy.profile import Profile
from corral_daemon.policy.requirements import Forbidden


class Opened(NamedTuple):
    path_context: PathContext  # Without its variables, which stay on the far side.
    shells: dict[str, str]  # By the name that is asked for.
    spill_folder: str


class Started(NamedTuple):
    sandbox: dict[str, Any]
    finished: tuple[ProcessStatus, list[bytes]] | None


class Snapshot(NamedTuple):
    """Implements `Picture`."""

    rows: int
    cols: int
    cursor: tuple[int, int]
    lines: list[str]

    @property
    def text(self) -> str:
        return "\n".join(self.lines)


class State(NamedTuple):
    """What the near side must know of a command without asking."""

    status: ProcessStatus
    alternate: bool = False
    screen: Snapshot | None = None


class Far(Protocol):
    """The far side itself. A handle is the id of the call that made the thing."""

    async def open(self, cwd: str, variables: Mapping[str, str], umask: int) -> Opened:
        """`variables` are added to the far side's own."""

    async def check_settings(self, approval: Approval, one_shot: bool) -> None: ...

    async def prepare(self, profiles: Sequence[Profile]) -> None: ...

    async def aclose(self) -> None: ...

    async def leave(self, handle: int) -> None:
        """Ends the block of a context manager."""

    async def receive_stdout(self, handle: int, max_bytes: int | None) -> bytes:
        """Of a service."""

    def save_output(self, handle: int, name: str) -> None:
        """Keeps a command's whole output under that name in the spill folder."""

    def hold_terminal(self, handle: int, held: bool) -> None: ...

    def resize_terminal(self, handle: int, rows: int, cols: int, by_holder: bool) -> None: ...


# What comes back in place of a handle.
_RESULTS = {
    "Executor.start": Started,
    "Executor.spawn": Started,
    "Executor.spawn_service": Started,
    "Executor.files": dict[str, Any],  # Its `enforced`.
}
# The near side answers these by itself, or with one of `Far`'s.
_NOT_SENT = {
    *("Executor.shell", "Executor.check_condition", "Checkpoints.tell_notices"),
    *("Executor.secrets", "Files.take_notices", "Running.require_terminal", "Running.changed"),
    *("Terminal.resize", "Terminal.taken_over", "Terminal.wait_until_free"),
    *("Observer.exited", "Observer.background_ended"),  # Both follow from a command's `State`.
}


class Passing(Enum):
    """How an argument crosses."""

    VALUE = auto()
    PROFILE = auto()  # As a slot, as it is large and seldom changes.
    OBSERVER = auto()  # As whether there is one. Its events carry the call's id.
    DEADLINE = auto()  # As the seconds that are left, as the clocks differ.


class Form(NamedTuple):
    name: str  # Such as `Executor.resolve`.
    signature: inspect.Signature
    passing: dict[str, Passing]  # By parameter, in order.
    arguments: Any  # The type of the tuple of them.
    result: Any
    waits: bool  # If not, it is sent and has no answer.
    is_block: bool  # It returns a context manager.

    @property
    def role(self) -> str:
        return self.name.partition(".")[0]

    @property
    def method(self) -> str:
        return self.name.partition(".")[2]


def _parameter(name: str, hint: Any) -> tuple[Passing, Any]:
    if hint is Profile:
        return Passing.PROFILE, int
    if hint in (Observer, Observer | None, ChangeObserver):
        return Passing.OBSERVER, bool
    if name == "deadline":
        return Passing.DEADLINE, float
    if typing.get_origin(hint) is collections.abc.Iterable:
        return Passing.VALUE, list.__class_getitem__(typing.get_args(hint))
    return Passing.VALUE, hint


def _form(name: str, function: Any) -> Form:
    hints = typing.get_type_hints(function, include_extras=True)
    result = hints.pop("return")
    is_block = typing.get_origin(result) is AbstractAsyncContextManager
    if is_block:
        result = typing.get_args(result)[0]
    parameters = {key: _parameter(key, hint) for key, hint in hints.items()}
    return Form(
        name,
        inspect.signature(function),
        {key: passing for key, (passing, _) in parameters.items()},
        tuple.__class_getitem__(tuple(kind for _, kind in parameters.values())),
        _RESULTS.get(name, result),
        is_block or inspect.iscoroutinefunction(function),
        is_block,
    )


def _forms(*roles: type) -> dict[str, Form]:
    functions = {
        f"{role.__name__}.{name}": function
        for role in roles
        for name, function in inspect.getmembers(role, inspect.isfunction)
        if not name.startswith("_")
    }
    return {name: _form(name, each) for name, each in functions.items() if name not in _NOT_SENT}


CALLS = _forms(Far, Executor, Checkpoints, Files, Running, Input, Terminal)
EVENTS = {form.method: form for form in _forms(Observer).values()}


@functools.cache
def fingerprint() -> str:
    """Of all methods and fields. A build that lacks a field of a profile would not enforce it."""
    names: set[str] = set()

    def add(kind: Any) -> None:
        is_record = hasattr(kind, "_fields") or hasattr(kind, "__struct_fields__")
        if isinstance(kind, type) and (is_record or dataclasses.is_dataclass(kind)):
            fields = typing.get_type_hints(kind)
            name = f"{kind.__name__}{list(fields)}"
            if name not in names:
                names.add(name)
                for each in fields.values():
                    add(each)
        for each in typing.get_args(kind):
            add(each)

    for form in (*CALLS.values(), *EVENTS.values()):
        names.add(f"{form.name}{list(form.passing)}")
        for kind in (form.arguments, form.result):
            add(kind)
    add(Profile)
    add(State)
    return hashlib.sha256(" ".join(sorted(names)).encode()).hexdigest()[:16]


class Failure(NamedTuple):
    """An exception, as it crosses."""

    kind: Literal["cancelled", "refusal", "os", "write"]
    message: str = ""
    code: str = ""
    errno: int = 0
    path: str | None = None
    left: Sequence[str] = ()
    originals: str | None = None

    @classmethod
    def of(cls, error: Refusal | OSError | WriteError) -> "Failure":
        if isinstance(error, Refusal):
            return cls("refusal", error.message, error.code)
        if isinstance(error, WriteError):
            return cls("write", error.why, "", 0, error.path, error.left, error.originals)
        path = os.fsdecode(error.filename) if isinstance(error.filename, str | bytes) else None
        return cls("os", error.strerror or str(error), errno=error.errno or 0, path=path)

    def exception(self) -> Exception:
        if self.kind == "os":
            return OSError(self.errno, self.message, self.path)
        if self.kind == "write":
            error = WriteError(self.path or "", self.message)
            error.left, error.originals = list(self.left), self.originals
            return error
        if self.code == "forbidden":
            return Forbidden(self.message)
        return Refusal(self.code, self.message)
