"""A server's tools: as it lists them, as the daemon remembers them, and under the model's names.

Providers accept only short names of a few characters, so two tools can end up with one name. A hash
then tells them apart. No name depends on which servers are up, or on the order of a list.
"""

import hashlib
import re
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from corral_daemon.tools.arguments import SchemaParser
from corral_daemon.tools.outside import compiled

_REMEMBERED = 256
_INSTRUCTIONS_LENGTH = 4096
_FLAT_LENGTH = 128
_NAMESPACE_LENGTH = 96
_NOT_ALLOWED = re.compile(r"[^A-Za-z0-9_]")


class Listed(NamedTuple):
    name: str
    description: str = ""
    schema: Any = None
    read_only: bool = False
    problem: str | None = None
    harmless: bool = False  # By its hints, it destroys nothing and reaches nothing outside.


@dataclass(frozen=True)
class Listing:
    instructions: str
    tools: tuple[Listed, ...]
    parsers: tuple[SchemaParser | ValueError, ...] = field(compare=False)  # One for each tool.


def read_tool(raw: Any) -> Listed:
    """Judges only the fields that Corral uses."""
    if not isinstance(raw, dict) or not isinstance(raw.get("name"), str):
        return Listed("", problem="it has no name")
    description = raw.get("description") or raw.get("title")
    hints = raw["annotations"] if isinstance(raw.get("annotations"), dict) else {}
    read_only = hints.get("readOnlyHint") is True
    destroys, reaches_out = hints.get("destructiveHint"), hints.get("openWorldHint")
    return Listed(
        raw["name"],
        description if isinstance(description, str) else "",
        raw.get("inputSchema"),
        read_only,
        harmless=destroys is not True and (read_only or (destroys, reaches_out) == (False, False)),
    )


def make_listing(instructions: str | None, tools: list[Listed]) -> Listing:
    """Sorted, so that a new order is no change. It compiles each schema, so use a thread."""
    ordered = sorted(tools, key=lambda tool: tool.name)
    parsers = tuple(compiled(tool.schema) for tool in ordered)
    return Listing((instructions or "")[:_INSTRUCTIONS_LENGTH], tuple(ordered), parsers)


_known: OrderedDict[bytes, Listing] = OrderedDict()


def recall(identity: bytes) -> Listing | None:
    return _known.get(identity)


def remember(identity: bytes, listing: Listing) -> None:
    _known[identity] = listing
    _known.move_to_end(identity)
    if len(_known) > _REMEMBERED:
        _known.popitem(last=False)


def _with_hash(name: str, room: int, *identity: str) -> str:
    digest = hashlib.sha1("\0".join(identity).encode(errors="replace"), usedforsecurity=False)
    mark = f"_{digest.hexdigest()[:12]}"
    return name[: room - len(mark)] + mark


def namespaces_of(servers: Iterable[str]) -> dict[str, str]:
    cleaned = {server: "mcp__" + _NOT_ALLOWED.sub("_", server) for server in servers}
    uses = Counter(cleaned.values())
    return {
        server: name
        if uses[name] == 1 and len(name) <= _NAMESPACE_LENGTH
        else _with_hash(name, _NAMESPACE_LENGTH, server, server, "")
        for server, name in cleaned.items()
    }


def tool_names(
    server: str, namespace: str, tools: Iterable[str], all_namespaces: Collection[str]
) -> dict[str, str]:
    cleaned = {tool: _NOT_ALLOWED.sub("_", tool) for tool in tools}
    uses = Counter(cleaned.values())
    room = _FLAT_LENGTH - len(namespace) - len("__")
    # As flat names, the tool `b__c` of `a` and the tool `c` of `a__b` would be the same.
    taken = tuple(f"{other}__" for other in all_namespaces if len(other) > len(namespace))
    names = {}
    for tool, name in cleaned.items():
        is_unique = uses[name] == 1 and not f"{namespace}__{name}".startswith(taken)
        if is_unique and 0 < len(name) <= room:
            names[tool] = name
        else:
            names[tool] = _with_hash(name, room, server, server, "", tool, tool)
    return names
