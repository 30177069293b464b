"""Names that providers accept. None depends on which servers are up, or on a list's order."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Iterable

_FLAT_LENGTH = 128
_NAMESPACE_LENGTH = 96
_NOT_ALLOWED = re.compile(r"[^A-Za-z0-9_]")


def _marked(name: str, room: int, *identity: str) -> str:
    digest = hashlib.sha1("\0".join(identity).encode(errors="replace"), usedforsecurity=False)
    mark = f"_{digest.hexdigest()[:12]}"
    return name[: room - len(mark)] + mark


def namespaces(servers: Iterable[str]) -> dict[str, str]:
    cleaned = {server: "mcp__" + _NOT_ALLOWED.sub("_", server) for server in servers}
    uses = Counter(cleaned.values())
    return {
        server: name
        if uses[name] == 1 and len(name) <= _NAMESPACE_LENGTH
        else _marked(name, _NAMESPACE_LENGTH, server, server, "")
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
    return {
        tool: name
        if uses[name] == 1
        and 0 < len(name) <= room
        and not f"{namespace}__{name}".startswith(taken)
        else _marked(name, room, server, server, "", tool, tool)
        for tool, name in cleaned.items()
    }
