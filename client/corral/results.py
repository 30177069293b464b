"""What the daemon answers, as typed values. docs/reference/protocol.md describes the fields."""

import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

Stream = Literal["stdout", "stderr"]
WaitedUntil = Literal["match", "quiet", "exit", "timeout"]
Decision = Literal["approved", "approved_for_session", "approved_always", "denied", "abort"]


class _Record:
    _converters: ClassVar[Mapping[str, Callable[[Any], object]]] = {}
    __match_args__: ClassVar[tuple[str, ...]]

    @classmethod
    def from_wire(cls, fields: Mapping[str, Any]) -> Self:
        """A field that the daemon left out is None, and one that is unknown here is dropped."""
        record = cls(*map(fields.get, cls.__match_args__))
        for name, convert in cls._converters.items():
            if value := fields.get(name):
                setattr(record, name, convert(value))
        return record


def _each(convert: Callable[[Any], object]) -> Callable[[list[Any]], object]:
    return lambda values: [convert(value) for value in values]


@dataclass
class Denial(_Record):
    operation: str
    target: str
    evidence: str
    grant: dict[str, Any] | None


@dataclass
class ApprovalRequest(_Record):
    """What a person is asked. Its text has control characters escaped, and is safe to print.

    `summary` shows all of it. `cancelled` is set once no answer is wanted any more.
    """

    session: str
    call_id: str
    kind: Literal[
        "command",
        "patch",
        "dangerous",
        "rule",
        "escalation",
        "grant",
        "retry",
        "network",
        "input",
        "tool",
    ]
    summary: str
    decisions: list[Decision]
    reason: str
    command: list[str] | None
    cwd: str
    sandboxed: bool
    grant: dict[str, Any] | None
    justification: str | None
    prefix_rule: list[str] | None
    denials: list[Denial] | None
    input: str | None
    paths: list[str] | None
    patch: list[str] | None  # Its lines.
    cancelled: threading.Event | None  # None in `Resumed.approvals`.

    _converters: ClassVar = {"denials": _each(Denial.from_wire)}


@dataclass
class Sandbox(_Record):
    """What was enforced."""

    profile: str
    tier: str | None
    landlock_abi: int | None
    enforced: list[str]


@dataclass
class Limit(_Record):
    """The limit of the profile that a command met. `value` is in bytes, tasks or seconds."""

    name: Literal["memory", "processes", "cpu_seconds", "tmp"]
    value: int
    message: str


@dataclass
class PathChange(_Record):
    """`path` is relative to the workspace."""

    kind: Literal["add", "update", "delete"]
    path: str

    _converters: ClassVar = {"path": os.fsdecode}


@dataclass
class ExecResult(_Record):
    """A command's cleaned output. `process_id` is None once its whole tree has ended."""

    exit_code: int | None
    process_id: int | None
    output: str
    wall_time: float
    omitted_bytes: int
    timed_out: bool
    denials: list[Denial]
    created: list[str]
    sandbox: Sandbox
    accepted_bytes: int | None
    waited_until: WaitedUntil | None
    screen: dict[str, Any] | None  # Its rows, cols and cursor, if `output` is the screen.
    cpu_time: float
    peak_memory: int
    limit: Limit | None
    notices: list[str]  # Sentences from Corral, which the user should see.
    changes: list[PathChange]

    _converters: ClassVar = {
        "changes": _each(PathChange.from_wire),
        "denials": _each(Denial.from_wire),
        "created": _each(os.fsdecode),
        "sandbox": Sandbox.from_wire,
        "limit": Limit.from_wire,
    }


@dataclass
class Change(_Record):
    """One operation of a patch, with its paths as written."""

    kind: Literal["add", "update", "delete"]
    path: str
    move_to: str | None


@dataclass
class PatchResult(_Record):
    """`left` has the paths that could not be restored or cleared away."""

    changes: list[Change]
    denials: list[Denial]
    created: list[str]
    left: list[str]
    sandbox: Sandbox | None
    notices: list[str]

    _converters: ClassVar = {
        "changes": _each(Change.from_wire),
        "denials": _each(Denial.from_wire),
        "created": _each(os.fsdecode),
        "left": _each(os.fsdecode),
        "sandbox": Sandbox.from_wire,
    }


@dataclass
class PatchDiff(_Record):
    """`diff` is for `git apply`. `omitted` says, by path, why a patched file is not in it."""

    diff: bytes
    omitted: dict[str, Literal["outside", "too_large"]]

    @classmethod
    def from_wire(cls, fields: Mapping[str, Any]) -> Self:
        omitted = {os.fsdecode(file["path"]): file["reason"] for file in fields["omitted"]}
        return cls(fields["diff"], omitted)


@dataclass
class Checkpoint(_Record):
    """A labelled moment, or the one just before a call, with what that call changed."""

    checkpoint: str
    kind: Literal["command", "patch", "restore", "label"]
    time: float
    summary: str
    label: str | None
    call_id: str | None
    changes: list[PathChange]  # The first of `change_count`.
    change_count: int
    unrecorded: list[str]  # What the call destroyed, and no restore can bring back.

    _converters: ClassVar = {
        "changes": _each(PathChange.from_wire),
        "unrecorded": _each(os.fsdecode),
    }


@dataclass
class CheckpointDiff(_Record):
    """`diff` is for `git apply`. `omitted` says, by path, why a changed file is not in it."""

    diff: bytes
    changes: list[PathChange]
    omitted: dict[str, Literal["denied", "unrecorded", "too_large"]]

    @classmethod
    def from_wire(cls, fields: Mapping[str, Any]) -> Self:
        omitted = {os.fsdecode(file["path"]): file["reason"] for file in fields["omitted"]}
        return cls(fields["diff"], list(map(PathChange.from_wire, fields["changes"])), omitted)


@dataclass
class Restored(_Record):
    """With `conflicts` and no force, nothing was restored. `checkpoint` takes the restore back."""

    restored: list[str]
    conflicts: list[str]
    unrecorded: list[str]
    notices: list[str]
    checkpoint: str | None

    _converters: ClassVar = dict.fromkeys(
        ("restored", "conflicts", "unrecorded"), _each(os.fsdecode)
    )


@dataclass
class CallResult(_Record):
    """`output` is what the model reads, and `item` the same in its step's format.

    `context` is what hooks add for the model.
    """

    call_id: str
    status: Literal["completed", "failed", "blocked", "rejected", "aborted"]
    output: str | Any  # Text, unless a tool answered with content items.
    item: dict[str, Any]
    context: list[str] | None
    exec: ExecResult | None
    patch: PatchResult | None
    error: dict[str, str] | None  # For a fatal call among those of a `dispatch`.

    _converters: ClassVar = {"exec": ExecResult.from_wire, "patch": PatchResult.from_wire}

    @property
    def content(self) -> list[dict[str, Any]]:
        """`output` as `input_text` and `input_image` items."""
        if isinstance(self.output, str):
            return [{"type": "input_text", "text": self.output}]
        return list(self.output)

    @property
    def text(self) -> str:
        """`output` without its images."""
        return "\n".join(item["text"] for item in self.content if item["type"] == "input_text")


@dataclass
class ToolInfo(_Record):
    """Why a tool is, or is not, in a step."""

    name: str
    namespace: str | None
    origin: str | None
    state: str
    reason: str
    exposure: str | None
    description: str | None


@dataclass
class PlanStep(_Record):
    step: str
    status: Literal["pending", "in_progress", "completed"]


@dataclass
class Option(_Record):
    label: str
    description: str


@dataclass
class Question(_Record):
    """What the model asks the user. `id` is the key of its answer."""

    id: str
    header: str
    question: str
    options: list[Option]

    _converters: ClassVar = {"options": _each(Option.from_wire)}


@dataclass
class Elicitation(_Record):
    """What an MCP server asks the user: to fill in a form, or to visit a page."""

    server: str
    mode: Literal["form", "url"]
    message: str
    schema: dict[str, Any] | None  # Of the form.
    url: str | None


@dataclass
class PluginSuggestion(_Record):
    """One of a step's plugins, which the model would like to have."""

    id: str
    name: str
    description: str
    reason: str


@dataclass
class AgentInfo(_Record):
    agent: str  # Its session.
    path: str
    state: Literal["running", "stopping", "completed", "failed", "interrupted"]
    task: str | None


@dataclass
class AgentMessage(_Record):
    """From another agent: a task, a message, or how a child's turn ended."""

    sender: str
    kind: Literal["task", "message", "completed", "failed", "interrupted", "closed"]
    text: str

    @property
    def item(self) -> dict[str, Any]:
        """The same, as an input item for the model."""
        return {"role": "user", "content": f"From agent {self.sender} ({self.kind}):\n{self.text}"}


@dataclass
class Chunk(_Record):
    """Raw output. `offset` is higher than was asked for if the bytes between were dropped."""

    data: bytes
    offset: int
    next_offset: int
    exit_code: int | None
    eof: bool


@dataclass
class Reply(_Record):
    """What `expect` saw. `offset` is higher than the last read's end if text was left out."""

    waited_until: WaitedUntil
    output: str
    offset: int
    next_offset: int
    accepted_bytes: int
    exit_code: int | None


@dataclass
class Screen(_Record):
    """What a terminal shows. `cursor` is a row and a column, from 0."""

    rows: int
    cols: int
    cursor: tuple[int, int]
    lines: list[str]  # Up to the last that has text.

    _converters: ClassVar = {"cursor": tuple}

    @property
    def text(self) -> str:
        return "\n".join(self.lines)


@dataclass
class Exit(_Record):
    """`exit_code` is None if the command still runs. `background`: it left children."""

    exit_code: int | None
    timed_out: bool
    wall_time: float
    background: bool
    denials: list[Denial]
    cpu_time: float
    peak_memory: int
    limit: Limit | None
    notices: list[str]
    changes: list[PathChange]

    _converters: ClassVar = {
        "denials": _each(Denial.from_wire),
        "limit": Limit.from_wire,
        "changes": _each(PathChange.from_wire),
    }


@dataclass
class RunResult(Exit):
    """`process_id` is None unless it left children, whose later output can be read by that."""

    exit_code: int
    stdout: bytes
    stderr: bytes
    process_id: int | None
    sandbox: Sandbox

    _converters: ClassVar = {**Exit._converters, "sandbox": Sandbox.from_wire}


@dataclass
class FileInfo(_Record):
    """`mode` has only the permission bits. `modified` is in seconds since the epoch."""

    name: str
    kind: Literal["file", "directory", "symlink", "other"]
    size: int
    mode: int
    modified: float
    link: str | None  # Where a symbolic link points.

    _converters: ClassVar = {"name": os.fsdecode, "link": os.fsdecode}


@dataclass
class ProcessInfo(_Record):
    process_id: int
    session: str
    call_id: str
    command: list[str]
    cwd: str
    tty: bool
    state: Literal["running", "background", "exited"]
    exit_code: int | None
    wall_time: float

    _converters: ClassVar = {"command": _each(os.fsdecode), "cwd": os.fsdecode}


@dataclass
class Resumed(_Record):
    """What a session held when it was taken over: `results` were missed, `calls` still run.

    `approvals` were open, and are asked again.
    """

    processes: list[ProcessInfo]
    results: list[CallResult]
    calls: list[str]
    approvals: list[ApprovalRequest]

    _converters: ClassVar = {
        "processes": _each(ProcessInfo.from_wire),
        "results": _each(CallResult.from_wire),
        "approvals": _each(ApprovalRequest.from_wire),
    }


@dataclass
class Event(_Record):
    """The fields that its `type` does not have are None."""

    session: str
    call_id: str
    type: str
    name: str | None
    namespace: str | None
    status: str | None
    result: CallResult | None
    process_id: int | None
    command: list[str] | None
    cwd: str | None
    stream: Stream | None
    offset: int | None
    data: bytes | None
    exit_code: int | None
    wall_time: float | None
    timed_out: bool | None
    background: bool | None
    denials: list[Denial] | None
    created: list[str] | None
    changes: list[Change] | None
    left: list[str] | None
    sandbox: Sandbox | None
    cpu_time: float | None
    peak_memory: int | None
    limit: Limit | None
    error: str | None
    plan: list[PlanStep] | None
    explanation: str | None
    request: int | None
    agent: str | None
    path: str | None
    state: str | None
    task: str | None
    notices: list[str] | None

    _converters: ClassVar = {
        "plan": _each(PlanStep.from_wire),
        "result": CallResult.from_wire,
        "limit": Limit.from_wire,
        "command": _each(os.fsdecode),
        "cwd": os.fsdecode,
        **PatchResult._converters,
    }


@dataclass
class Host(_Record):
    """`tier` is None, and `problem` says why, where nothing can be confined."""

    tier: str | None
    landlock_abi: int
    problem: str | None


@dataclass
class SessionInfo(_Record):
    session: str
    cwd: str
    profile: str
    parent: str | None
    connected: bool
    processes: int

    _converters: ClassVar = {"cwd": os.fsdecode}


@dataclass
class ToolUsage(_Record):
    calls: int
    seconds: float
    outcomes: dict[str, int]


@dataclass
class Status(_Record):
    version: str
    pid: int
    uptime: float
    socket: str | None
    on_demand: bool
    stopping: bool
    host: Host
    sessions: list[SessionInfo]
    tools: dict[str, ToolUsage]

    _converters: ClassVar = {
        "socket": os.fsdecode,
        "host": Host.from_wire,
        "sessions": _each(SessionInfo.from_wire),
        "tools": lambda tools: {name: ToolUsage.from_wire(use) for name, use in tools.items()},
    }
