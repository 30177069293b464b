"""Tools as plain functions, for providers that have nothing else.

Corral's tools have namespaces, freeform input and deferred loading, as the Responses API does. For
other providers a namespace becomes part of the name, freeform text becomes one argument, and a tool
that a search has found joins the next menu.
"""

import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Collection, Container
from dataclasses import replace

import msgspec

from corral_daemon.tools import arguments
from corral_daemon.tools.formats import rewriting
from corral_daemon.tools.spec import Call, Key, Kind, Tool, object_schema, typed
from corral_daemon.tools.spellings import renamed

# Every tool of a namespace repeats its description.
_NAMESPACE_TEXT = 200

# Some endpoints refuse a digit or a dash in front.
_VALID = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")

# The most that Chat Completions takes.
_MENU_LENGTH = 128
_LEAST_ROOM = 16


class _Wrapped(msgspec.Struct):
    input: str


_unwrap = arguments.parser(_Wrapped)


def as_function(tool: Tool) -> Tool:
    """A freeform tool, with its text as the one argument."""
    description = (
        f"{tool.description}\n\nHere the text goes in the argument `input`. "
        "All that is said of its form holds for that string."
    )
    if tool.parameters.get("type") == "grammar":
        syntax, definition = tool.parameters["syntax"], tool.parameters["definition"]
        description += f" It follows this {syntax} grammar:\n{definition}"
    schema = object_schema(["input"], input=typed("string", "The whole text."))
    return replace(tool, kind=Kind.FUNCTION, description=description, parameters=schema)


def as_freeform(call: Call) -> Call:
    """A call to what `as_function` made, as the tool itself takes it."""
    try:
        text = _unwrap(arguments.decode(call.payload)).input
    except ValueError as error:
        return replace(call, problem=str(error))
    return replace(call, kind=Kind.FREEFORM, payload=text)


def with_original_names(call: Call, tool: Tool) -> Call:
    """A call to a tool whose menu entry may have other names for its properties."""
    originals = rewriting.original_names(tool)
    if not originals:
        return call
    try:
        given = arguments.decode(call.payload)
    except ValueError as error:
        return replace(call, problem=call.problem or str(error))
    return replace(call, payload=renamed(given, tool.parameters, originals))


def flattened(tool: Tool, name: str) -> Tool:
    """Under `name`, outside any namespace."""
    if tool.kind is Kind.HOSTED:
        return tool
    parts = [tool.description]
    about = tool.namespace_description.strip()[:_NAMESPACE_TEXT]
    if about:
        parts.append(f"About {tool.key.namespace}: {about}")
    return replace(
        tool,
        key=Key(None, name),
        kind=Kind.FUNCTION if tool.kind is Kind.SEARCH else tool.kind,
        description="\n\n".join(filter(None, parts)),
    )


def flat_names(keys: Collection[Key], length: int) -> dict[Key, str]:
    """One name for each tool, where there are no namespaces. None depends on the tools' order.

    Of those that would have the same name, only a tool with no namespace keeps it.
    """
    uses = Counter(key.flat for key in keys)
    names = {
        key: key.flat
        for key in keys
        if len(key.flat) <= length
        and _VALID.fullmatch(key.flat)
        and (uses[key.flat] == 1 or key.namespace is None)
    }
    taken = set(names.values())
    for key in sorted((key for key in keys if key not in names), key=str):
        marked = (_marked(key, length, attempt) for attempt in itertools.count())
        names[key] = next(name for name in marked if name not in taken)
        taken.add(names[key])
    return names


def _marked(key: Key, length: int, attempt: int) -> str:
    """The namespace gives way first, as the tool's own name tells the model more."""
    mark = "_" + hashlib.sha256(f"{key} {attempt}".encode()).hexdigest()[:8]
    room = length - len(mark)
    namespace = (key.namespace or "")[: max(room - len(key.name) - 2, room // 3)]
    stem = Key(namespace, key.name).flat
    return (stem if _VALID.fullmatch(stem) else f"_{stem}")[:room] + mark


class Found:
    """The tools that a session's searches have found, for providers that cannot load them."""

    def __init__(self) -> None:
        self.searches = 0
        # In the order that they were first found. Each has its latest search, and its rank there.
        self._ranks: dict[Key, tuple[int, int]] = {}

    def add(self, keys: list[Key]) -> None:
        self.searches += 1
        self._ranks |= {key: (self.searches, -rank) for rank, key in enumerate(keys)}
        self._ranks = {key: self._ranks[key] for key in self._best(self._ranks, _MENU_LENGTH)}

    def beside(self, listed: int, deferred: Container[Key]) -> list[Key]:
        """Those that join a menu of `listed` tools. Their order holds, so that prompt caches do."""
        return self._best(deferred, _MENU_LENGTH - listed if listed < _MENU_LENGTH else _LEAST_ROOM)

    def _best(self, among: Container[Key], count: int) -> list[Key]:
        keys = [key for key in self._ranks if key in among]
        best = set(sorted(keys, key=self._ranks.__getitem__, reverse=True)[:count])
        return [key for key in keys if key in best]
