"""The OpenAI Responses API, which has every kind of tool."""

from collections.abc import Iterable, Iterator

from corral_daemon.tools.formats.format import Format, call_of, notes_of, parts_of, unfinished
from corral_daemon.tools.spec import Call, Json, Kind, Tool

_CALL_TYPES = {
    "function_call": (Kind.FUNCTION, "arguments"),
    "custom_tool_call": (Kind.FREEFORM, "input"),
    "tool_search_call": (Kind.SEARCH, "arguments"),
}
_OUTPUT_TYPES = {Kind.FUNCTION: "function_call_output", Kind.FREEFORM: "custom_tool_call_output"}
_KNOWN_FIELDS = {"type", "call_id", "name", "namespace", "arguments", "input", "execution"}


def entries(tools: Iterable[Tool], *, found: bool = False) -> list[Json]:
    """A namespace stands where its first tool does. What a search `found` keeps its rank."""
    menu: list[Json] = []
    namespaces: dict[str, Json] = {}
    for tool in tools:
        entry = _entry(tool) | {"defer_loading": True} if found else _entry(tool)
        name = tool.key.namespace
        if name is None:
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


def _calls_in(item: Json) -> Iterator[Call]:
    """`item` is a whole response, or one of its items."""
    for part in parts_of(item, "output") if "type" not in item else [item]:
        for call in _call_in(part):
            for status in (item.get("status"), part.get("status")):
                if status not in ("completed", None):  # The first half of a script may well run.
                    call.problem = unfinished(status)
            yield call


def _call_in(item: Json) -> Iterator[Call]:
    """Messages, reasoning and the provider's own tool calls are passed over."""
    type = item.get("type")
    if not isinstance(type, str) or type not in _CALL_TYPES:
        return
    kind, field = _CALL_TYPES[type]
    if kind is Kind.SEARCH and item.get("execution") != "client":
        return
    name = "tool_search" if kind is Kind.SEARCH else item.get("name")
    yield call_of(item.get("call_id"), name, kind, item.get(field), item, _KNOWN_FIELDS)


def _item(call: Call, result: Json) -> Json:
    if call.kind is not Kind.SEARCH:
        output = result["output"]
        return {"type": _OUTPUT_TYPES[call.kind], "call_id": call.call_id, "output": output}
    return {
        "type": "tool_search_output",
        "call_id": call.call_id,
        "status": "completed",
        "execution": "client",
        "tools": result.get("tools", []),
    }


def _history(results: list[Json]) -> list[Json]:
    """Outputs come first: providers want nothing between a response's calls and their outputs."""
    return [result["item"] for result in results] + [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": note}]}
        for note in notes_of(results)
    ]


FORMAT = Format(name="responses", entries=entries, calls_in=_calls_in, item=_item, history=_history)
