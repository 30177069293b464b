"""From a response's items to calls, and from outcomes to items for the history."""

from typing import Any

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.tools.spec import Call, Json, Kind, Outcome, key_of

_CALL_TYPES = {
    "function_call": (Kind.FUNCTION, "arguments"),
    "custom_tool_call": (Kind.FREEFORM, "input"),
}
_OUTPUT_TYPES = {kind: f"{type}_output" for type, (kind, _) in _CALL_TYPES.items()}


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
        name, namespace = item.get("name"), item.get("namespace")
        if not isinstance(name, str) or not isinstance(namespace, str | None):
            raise Refusal("invalid_params", f"items[{index}]: name and namespace must be strings")
        check_call_id(item.get("call_id"))
        calls.append(Call(item["call_id"], key_of(namespace, name), kind, item.get(field, "")))
    return calls


def unsupported(call: Call) -> str:
    if call.kind is Kind.FREEFORM:
        return f"unsupported custom tool call: {call.key.name}"
    return f"unsupported call: {call.key.namespace or ''}{call.key.name}"


def result_of(call: Call, outcome: Outcome) -> Json:
    item = {"type": _OUTPUT_TYPES[call.kind], "call_id": call.call_id, "output": outcome.output}
    return {
        "call_id": call.call_id,
        "status": outcome.status,
        "output": outcome.output,
        "item": item,
        **outcome.details,
    }
