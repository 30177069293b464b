"""What an extension of the daemon is made of.

Its entry point, in the group `corral.extensions`, is a function that takes the options of its
section in config.toml and returns an `Extension`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from .functions import Content, Tool, ToolCall, tool

__all__ = [
    "CallFinished",
    "CallStarted",
    "Content",
    "Extension",
    "StepInfo",
    "Tool",
    "ToolCall",
    "tool",
]


@dataclass(frozen=True)
class CallStarted:
    """A call to any tool, the extension's own or not."""

    session: str
    call_id: str
    name: str
    namespace: str | None


@dataclass(frozen=True)
class CallFinished:
    session: str
    call_id: str
    name: str
    namespace: str | None
    input: Any  # Its arguments or freeform text, or None if it did not get as far as those.
    status: str
    seconds: float


@dataclass(frozen=True)
class StepInfo:
    """A step that is being opened."""

    session: str
    settings: dict[str, Any]  # A copy of the session's, with every default filled in.
    store: dict[Any, Any]  # Empty. The extension's tools get it as `ToolCall.store` in this step.


@dataclass(frozen=True, kw_only=True)
class Extension:
    """The listeners are plain functions. They are called in order, in a thread."""

    tools: Sequence[Tool[..., Any]] = ()
    # Gives more tools, for one step. It is a plain function too.
    choose_tools: Callable[[StepInfo], Iterable[Tool[..., Any]]] | None = None
    on_start: Callable[[CallStarted], object] | None = None
    on_finish: Callable[[CallFinished], object] | None = None
