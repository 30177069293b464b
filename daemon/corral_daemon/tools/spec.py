"""A tool, a call to it, and what came back."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

Json = dict[str, Any]


class Key(NamedTuple):
    namespace: str | None
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}.{self.name}" if self.namespace else self.name

    @property
    def flat(self) -> str:
        """The name where there are no namespaces: in hooks, scripts and some providers."""
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


def key_of(namespace: str | None, name: str) -> Key:
    return Key(None if namespace in ("", "functions") else namespace, name)


class Kind(StrEnum):
    FUNCTION = "function"
    FREEFORM = "custom"
    SEARCH = "tool_search"
    HOSTED = "hosted"  # The provider runs it. Its `parameters` are its whole menu entry.


class Source(StrEnum):
    """Who makes a call."""

    MODEL = "model"
    SCRIPT = "script"
    PROGRAM = "program"  # By `process.start`, which is no tool.


class Exposure(StrEnum):
    DIRECT = "direct"
    DIRECT_MODEL_ONLY = "direct_model_only"
    DEFERRED = "deferred"
    DEFERRED_MODEL_ONLY = "deferred_model_only"
    CODE_MODE_ONLY = "code_mode_only"
    HIDDEN = "hidden"


class Surfaces(NamedTuple):
    """Where a tool shows: in the model's menu, in `tool_search`, and to scripts in code mode."""

    menu: bool
    search: bool
    script: bool

    def admit(self, source: Source) -> bool:
        return self.script if source is Source.SCRIPT else self.menu or self.search


SURFACES = {
    Exposure.DIRECT: Surfaces(menu=True, search=False, script=True),
    Exposure.DIRECT_MODEL_ONLY: Surfaces(menu=True, search=False, script=False),
    Exposure.DEFERRED: Surfaces(menu=False, search=True, script=True),
    Exposure.DEFERRED_MODEL_ONLY: Surfaces(menu=False, search=True, script=False),
    Exposure.CODE_MODE_ONLY: Surfaces(menu=False, search=False, script=True),
    Exposure.HIDDEN: Surfaces(menu=False, search=False, script=False),
}


class Status(StrEnum):
    COMPLETED = "completed"
    FAILED = "failed"
    BLOCKED = "blocked"
    REJECTED = "rejected"
    ABORTED = "aborted"


@dataclass(slots=True)
class Call:
    """What the model asked for."""

    call_id: str
    key: Key
    kind: Kind
    payload: Any  # A map or JSON text, or freeform text.
    extra: Json | None = None  # The provider's own fields, untouched.
    problem: str | None = None  # Why its payload could not be read, if that is known already.


class HookSubject(NamedTuple):
    """A call as hooks see it."""

    names: tuple[str, ...]  # The first is its name, and the rest also match.
    call_id: str
    input: Any


@dataclass(slots=True)
class Outcome:
    # Text, or Responses content items (`input_text`, `input_image`).
    output: str | list[Json]
    status: Status = Status.COMPLETED
    # For the client, beside what the model reads.
    details: Json = field(default_factory=dict)
    # For PostToolUse hooks, where that is not simply this call and its output.
    hook_subject: HookSubject | None = None
    hook_response: Any = None
    finished: bool = True  # False while a command still runs: its hooks come with its exit.


class HookView(NamedTuple):
    """For a tool that hooks know under another name, and by one `command`."""

    names: tuple[str, ...]
    argument: str | None  # Where the command is, or None if it is the whole freeform input.
    # For a call that only amounts to a command: what hooks get, with `command` in it.
    shown: Callable[[Any], Json] | None = None


# An `invocation.Invocation`. That holds a step, which holds tools, so it cannot be named here.
_Invocation = Any
Handler = Callable[[_Invocation], Awaitable[Outcome]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Tool:
    key: Key
    description: str
    # A JSON schema. For a freeform tool, its `format`.
    parameters: Json
    run: Handler
    # Checks the arguments, and gives them the form that `run` wants. Raises ValueError.
    parse: Callable[[Any], Any]
    # If `parse` can be slow: the same, but it raises TimeoutError to have `parse` run in a thread.
    parse_briefly: Callable[[Any], Any] | None = None
    kind: Kind = Kind.FUNCTION
    exposure: Exposure = Exposure.DIRECT
    origin: str = "core"
    namespace_description: str = ""
    formats: tuple[str, ...] | None = None  # If given, the steps of other formats lack it.
    gives_way: bool = False  # A later tool of its name takes its place, and that is no collision.
    parallel: bool = False
    # For a parallel tool: whether this one call must run alone after all.
    alone: Callable[[_Invocation], bool] | None = None
    # False for a tool that only watches other calls. `wait` could not otherwise stop a script
    # whose call holds the gate.
    gated: bool = True
    read_only: bool = False
    searches_web: bool = False  # It takes the place of the provider's own search.
    for_reviewers: bool = False  # Whether a restricted session has it.
    hook_view: HookView | None = None
    pre_hooks: bool = True
    # Awaited before the gate, so that a tool that is not ready holds up no other.
    ready: Callable[[], Awaitable[None]] | None = None
    # For a tool that leaves something running: called once the call has been cancelled, which is
    # answered only when this returns. Without one, the `aborted` result is made up.
    teardown: Callable[[_Invocation], Awaitable[Outcome | None]] | None = None

    @property
    def surfaces(self) -> Surfaces:
        return SURFACES[self.exposure]


class Skipped(NamedTuple):
    """A tool that a source has, and that is not registered."""

    key: Key
    origin: str
    state: str
    reason: str


def object_schema(required: list[str], **properties: Json) -> Json:
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def typed(type: str, description: str) -> Json:
    return {"type": type, "description": description}
