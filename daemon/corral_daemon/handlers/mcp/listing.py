"""A server's tools as it lists them, and the lists that the daemon remembers."""

from collections import OrderedDict
from typing import Any, NamedTuple

_REMEMBERED = 256
_INSTRUCTIONS_LENGTH = 4096


class Listed(NamedTuple):
    name: str
    description: str = ""
    schema: Any = None
    read_only: bool = False
    problem: str | None = None


class Listing(NamedTuple):
    instructions: str
    tools: tuple[Listed, ...]


def read_tool(raw: Any) -> Listed:
    """Judges only the fields that Corral uses."""
    if not isinstance(raw, dict) or not isinstance(name := raw.get("name"), str):
        return Listed("", problem="it has no name")
    description = raw.get("description") or raw.get("title")
    hints = raw.get("annotations")
    return Listed(
        name,
        description if isinstance(description, str) else "",
        raw.get("inputSchema"),
        isinstance(hints, dict) and hints.get("readOnlyHint") is True,
    )


def make_listing(instructions: str | None, tools: list[Listed]) -> Listing:
    """Sorted, so that a new order is no change."""
    ordered = sorted(tools, key=lambda tool: tool.name)
    return Listing((instructions or "")[:_INSTRUCTIONS_LENGTH], tuple(ordered))


_known: OrderedDict[bytes, Listing] = OrderedDict()


def recall(identity: bytes) -> Listing | None:
    return _known.get(identity)


def remember(identity: bytes, listing: Listing) -> None:
    _known[identity] = listing
    _known.move_to_end(identity)
    if len(_known) > _REMEMBERED:
        _known.popitem(last=False)
