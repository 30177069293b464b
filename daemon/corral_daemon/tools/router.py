"""From a response's items to calls, and from outcomes to items for the history."""

from typing import Any

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.settings import Provider
from corral_daemon.tools import search
from corral_daemon.tools.spec import Call, Json, Kind, Outcome, key_of

_CALL_TYPES = {
    "function_call": (Kind.FUNCTION, "arguments"),
    "custom_tool_call": (Kind.FREEFORM, "input"),
    "tool_search_call": (Kind.SEARCH, "arguments"),
}
_OUTPUT_TYPES = {Kind.FUNCTION: "function_call_output", Kind.FREEFORM: "custom_tool_call_output"}
_KNOWN_FIELDS = {"type", "call_id", "name", "namespace", "arguments", "input", "execution"}


def check_call_id(call_id: Any) -> None:
    if not isinstance(call_id, str) or not 0 < len(call_id) <= limits.ID_LENGTH or "\0" in call_id:
        message = f"call_id must be a string of 1 to {limits.ID_LENGTH} characters, with no NUL"
        raise Refusal("invalid_params", message)


def calls_in(items: list[Json]) -> list[Call]:
    """Messages, reasoning and the provider's own tool calls are passed over."""
    calls = []
    for index, item in enumerate(items):
        type = item.get("type")
        if not isinstance(type, str) or type not in _CALL_TYPES:
            continue
        kind, field = _CALL_TYPES[type]
        if kind is Kind.SEARCH and item.get("execution") != "client":
            continue
        name = search.KEY.name if kind is Kind.SEARCH else item.get("name")
        namespace = item.get("namespace")
        if not isinstance(name, str) or not isinstance(namespace, str | None):
            raise Refusal("invalid_params", f"items[{index}]: name and namespace must be strings")
        check_call_id(item.get("call_id"))
        extra = {key: value for key, value in item.items() if key not in _KNOWN_FIELDS}
        payload = "" if item.get(field) is None else item[field]
        calls.append(Call(item["call_id"], key_of(namespace, name), kind, payload, extra))
    return calls


def unsupported(call: Call) -> str:
    if call.kind is Kind.FREEFORM:
        return f"unsupported custom tool call: {call.key.name}"
    return f"unsupported call: {call.key.namespace or ''}{call.key.name}"


def result_of(call: Call, outcome: Outcome, notes: list[str], provider: Provider) -> Json:
    output = outcome.output
    if isinstance(output, list):
        output = [_supported(content, provider) for content in output]
    if call.kind is Kind.SEARCH:
        item = {
            "type": "tool_search_output",
            "call_id": call.call_id,
            "status": "completed",
            "execution": "client",
            "tools": outcome.details.get("tools", []),
        }
    else:
        item = {"type": _OUTPUT_TYPES[call.kind], "call_id": call.call_id, "output": output}
    result: Json = {
        "call_id": call.call_id,
        "status": outcome.status,
        "output": output,
        "item": item,
    }
    if notes:
        result["context"] = notes
    return result | outcome.details


def items_of(results: list[Json]) -> list[Json]:
    """Outputs come first: providers want nothing between a response's calls and their outputs."""
    notes = [note for result in results for note in result.get("context", ())]
    return [result["item"] for result in results] + [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": note}]}
        for note in notes
    ]


def _supported(content: Json, provider: Provider) -> Json:
    if content["type"] != "input_image":
        return content
    if not provider.images:
        return {"type": "input_text", "text": "(An image was left out: this model reads none.)"}
    if content.get("detail") in provider.image_details:
        return content
    return {name: value for name, value in content.items() if name != "detail"}
