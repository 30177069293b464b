"""The params of every method. A request is checked against these before its method runs."""

import os
from signal import NSIG
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from corral_daemon.base import limits
from corral_daemon.base.settings import Plugin, Table
from corral_daemon.base.text import OsText
from corral_daemon.executor.interface import Explainable

Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Rows = Annotated[int, Meta(ge=1, le=limits.SCREEN_ROWS)]
Cols = Annotated[int, Meta(ge=1, le=limits.SCREEN_COLS)]


def as_bytes(value: object, name: str) -> bytes:
    """For a field that is typed `Any`: declared as bytes, a string would be read as base64."""
    if isinstance(value, str):
        return value.encode()
    if not isinstance(value, bytes):
        raise TypeError(f"`{name}` must be bytes or a string")
    return value


def given_settings(value: Any) -> Any:
    """Nil means absent at any depth, except among the client's own variables and schemas."""
    if isinstance(value, list):
        return [given_settings(item) if isinstance(item, dict) else item for item in value]
    if not isinstance(value, dict):
        return value
    return {
        name: item if name in ("env", "dynamic_tools") else given_settings(item)
        for name, item in value.items()
        if item is not None
    }


class Params(Struct, forbid_unknown_fields=True):
    pass


class InSession(Params):
    session: str


# daemon.*


class Stop(Params):
    if_idle: bool = False
    drain: bool = False


# step.* and tool.*


class OpenStep(InSession):
    format: str = "responses"
    plugins: Annotated[list[Plugin], Meta(max_length=limits.TOOLS)] = []


class OfServer(InSession):
    server: str


class InStep(InSession):
    step: int


class Dispatch(InStep):
    items: list[dict[str, Any]]
    stream: bool = False
    cancelled: bool = False


class InCall(InSession):
    call_id: str


class ToolCall(InCall):
    name: str
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    step: int | None = None
    stream: bool = False
    extra: dict[str, Any] | None = None


class ExplainTools(InSession):
    name: str | None = None


# process.* and terminal.*


class Join(Params):
    name: Annotated[str, Meta(pattern=r"\A[\w][\w.@:-]{0,99}\Z")]
    settings: dict[str, Any] | None = None


class Start(InSession):
    argv: Annotated[list[OsText], Meta(min_length=1)]
    cwd: OsText = OsText()
    env: dict[OsText, OsText] | None = None
    session_env: dict[OsText, OsText] | None = None
    stdin: bool = False
    tty: bool = False
    rows: Rows = 24
    cols: Cols = 80
    relayed: bool = False
    timeout: Seconds | None = None
    stream: bool = False
    call_id: str | None = None
    environment_id: str | None = None


class Run(Start):
    input: Any = None

    def __post_init__(self) -> None:
        if self.input is not None or self.stdin:
            self.input = as_bytes(b"" if self.input is None else self.input, "input")
            self.stdin = True


class InProcess(InSession):
    process_id: int


class WithInput(InProcess):
    data: Any = b""
    timeout: Seconds | None = None

    def __post_init__(self) -> None:
        self.data = as_bytes(self.data, "data")


class Write(WithInput):
    close_stdin: bool = False


class Expect(WithInput):
    pattern: str | None = None
    quiet: Seconds | None = None
    screen: bool = False
    stream: Literal["stdout", "stderr"] = "stdout"
    offset: Annotated[int, Meta(ge=0)] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.pattern and self.quiet is None:
            raise ValueError("give `pattern`, `quiet` or both")


class Read(InProcess):
    stream: Literal["stdout", "stderr"] = "stdout"
    offset: Annotated[int, Meta(ge=0)] = 0
    max_bytes: Annotated[int, Meta(ge=1)] = limits.READ_BYTES
    wait: Seconds = 0


class Wait(InProcess):
    timeout: Seconds | None = None


class Resize(InProcess):
    rows: Rows
    cols: Cols


class Signal(InProcess):
    signal: Annotated[int, Meta(ge=1, lt=NSIG)]


class Kill(Params):
    process_id: int
    session: str | None = None


class ListProcesses(Params):
    session: str | None = None


class InTerminal(Params):
    process_id: int


class WatchTerminal(InTerminal):
    seen: int | None = None


class TypeInTerminal(InTerminal):
    data: bytes


class ResizeHeld(InTerminal):
    rows: Rows
    cols: Cols


# Grants, profiles and rules


class InEnvironment(InSession, kw_only=True):
    environment_id: str | None = None


class AddGrant(InEnvironment):
    grant: dict[str, Any]
    save: bool = False


class ExplainPolicy(InEnvironment):
    operation: Explainable
    target: OsText


class DiffPolicy(InSession):
    old: str | dict[str, Any]
    new: str | dict[str, Any]


class TracedDenial(Table, frozen=True):
    operation: str
    target: OsText
    evidence: OsText = OsText()
    grant: dict[str, Any] | None = None


class Learn(InEnvironment):
    denials: Annotated[list[TracedDenial], Meta(max_length=2 * limits.TRACED_DENIALS)]


class CheckRules(Params):
    argv: Annotated[list[OsText], Meta(min_length=1)] | None = None
    script: OsText | None = None
    files: list[OsText] | None = None

    def __post_init__(self) -> None:
        if (self.argv is None) == (self.script is None):
            raise ValueError("give either `argv` or `script`")
        if not all(map(os.path.isabs, self.files or ())):
            raise ValueError("`files` must be absolute paths")


# agent.*


AgentMessage = Annotated[str, Meta(max_length=limits.AGENT_MESSAGE_CHARACTERS)]


class FinishTurn(InSession):
    message: AgentMessage | None = None
    error: AgentMessage | None = None


# Diffs


class SinceMark(InSession):
    mark: int = 0
    environment_id: str | None = None
