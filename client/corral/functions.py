"""A typed function as a tool. The SDK's dynamic tools and the daemon's extensions both use it."""

import functools
import inspect
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, overload

__all__ = ["Content", "Tool", "ToolCall", "tool"]

P = ParamSpec("P")
T = TypeVar("T")
Exposure = Literal[
    "direct", "direct_model_only", "deferred", "deferred_model_only", "code_mode_only", "hidden"
]


@dataclass(frozen=True)
class ToolCall:
    """What a parameter of this type receives. The model does not see that parameter."""

    session: str
    call_id: str
    extra: Mapping[str, Any]  # The provider's own fields on the call.
    cwd: str | None = field(default=None, kw_only=True)  # The workspace, for an extension.
    # For an extension: what it keeps for as long as the call's step lasts.
    store: dict[Any, Any] = field(default_factory=dict, kw_only=True)
    # A thread cannot be stopped from outside, so a long plain function should watch this.
    cancelled: threading.Event = field(default_factory=threading.Event)


@dataclass(frozen=True)
class Content:
    """A result that is a list of `input_text` and `input_image` items, and not JSON text."""

    items: list[dict[str, Any]]


class Options(TypedDict, total=False):
    name: str
    description: str
    namespace: str
    namespace_description: str
    exposure: Exposure
    parallel: bool


class Tool(Generic[P, T]):
    """A function, which can still be called, and its `declaration` as a dynamic tool."""

    def __init__(self, function: Callable[P, T], **options: Unpack[Options]) -> None:
        from ._signature import Signature, check_options  # Its libraries are slow to import.

        check_options(options, Options)
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.is_async = inspect.iscoroutinefunction(function)
        self._signature = Signature(function, hidden=ToolCall)
        self.declaration: dict[str, Any] = {
            "name": function.__name__,
            "description": self._signature.description,
            "parameters": self._signature.schema,
            **options,
        }

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.function(*args, **kwargs)

    def bind(self, arguments: Mapping[str, Any], call: ToolCall) -> Callable[[], Any]:
        """The function with a model's arguments, converted. Raises ValueError if they are bad."""
        return functools.partial(self.function, **self._signature.convert(arguments, call))


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, T], /) -> Tool[P, T]: ...


@overload
def tool(function: Callable[P, T], /, **options: Unpack[Options]) -> Tool[P, T]: ...
@overload
def tool(**options: Unpack[Options]) -> _Decorator: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[Options]) -> object:
    """Makes a tool of a function. Its signature and docstring give the schema."""
    return functools.partial(Tool, **options) if function is None else Tool(function, **options)


def output_of(value: object) -> str | list[dict[str, Any]]:
    """What the model reads of a return value."""
    from ._signature import to_json

    if isinstance(value, Content):
        return value.items
    return value if isinstance(value, str) else to_json(value)


def describe_error(error: BaseException) -> str:
    """What the model reads of an exception."""
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    return text.encode(errors="backslashreplace").decode()
