"""A tool, a call to it, and what came back."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from corral_daemon.tools.invocation import Invocation

Json = dict[str, Any]


class Key(NamedTuple):
    namespace: str | None
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}.{self.name}" if self.namespace else self.name


def key_of(namespace: str | None, name: str) -> Key:
    return Key(None if namespace in ("", "functions") else namespace, name)


class Kind(StrEnum):
    FUNCTION = "function"
    FREEFORM = "custom"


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


@dataclass(slots=True)
class Outcome:
    output: str | list[Json]
    status: Status = Status.COMPLETED
    details: Json = field(default_factory=dict)  # For the client, beside what the model reads.


@dataclass(frozen=True, eq=False, kw_only=True)
class Tool:
    key: Key
    description: str
    parameters: Json
    run: "Callable[[Invocation], Awaitable[Outcome]]"
    # Checks the arguments, and gives them the form that `run` wants. Raises ValueError.
    parse: Callable[[Any], Any]
    kind: Kind = Kind.FUNCTION
    parallel: bool = False
    # For a tool that leaves something running: called once `run` has been cancelled, and
    # answered for only when it returns. Without one, the `aborted` result is made up.
    teardown: "Callable[[Invocation], Awaitable[Outcome | None]] | None" = None


def object_schema(required: list[str], **properties: Json) -> Json:
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def typed(type: str, description: str) -> Json:
    return {"type": type, "description": description}
