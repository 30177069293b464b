"""What the model sees, in the shape of the Responses API."""

from collections.abc import Iterable

from corral_daemon.tools.spec import Json, Kind, Tool


def entries(tools: Iterable[Tool], *, found: bool = False) -> list[Json]:
    """A namespace stands where its first tool does. What a search `found` keeps its rank."""
    menu: list[Json] = []
    namespaces: dict[str, Json] = {}
    for tool in tools:
        entry = _entry(tool) | {"defer_loading": True} if found else _entry(tool)
        if (name := tool.key.namespace) is None:
            menu.append(entry)
            continue
        if name not in namespaces:
            namespaces[name] = {"type": "namespace", "name": name, "description": "", "tools": []}
            menu.append(namespaces[name])
        namespace = namespaces[name]
        namespace["description"] = namespace["description"] or tool.namespace_description.strip()
        namespace["tools"].append(entry)
    for name, namespace in namespaces.items():
        namespace["description"] = namespace["description"] or f"The tools of {name}."
        if not found:
            namespace["tools"].sort(key=lambda entry: entry["name"])
    return menu


def _entry(tool: Tool) -> Json:
    described = {"name": tool.key.name, "description": tool.description}
    match tool.kind:
        case Kind.FUNCTION:
            return {"type": "function", **described, "strict": False, "parameters": tool.parameters}
        case Kind.FREEFORM:
            return {"type": "custom", **described, "format": tool.parameters}
        case Kind.SEARCH:
            return {
                "type": "tool_search",
                "execution": "client",
                "description": tool.description,
                "parameters": tool.parameters,
            }
        case Kind.HOSTED:
            return tool.parameters
