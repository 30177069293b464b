"""OpenAI Chat Completions, as far as the many compatible endpoints share it."""

from collections.abc import Iterable, Iterator

from corral_daemon.tools.formats.format import (
    Format,
    call_of,
    caption,
    content_of,
    images_of,
    notes_of,
    parts_of,
    text,
    unfinished,
)
from corral_daemon.tools.spec import Call, Json, Kind, Tool

_KNOWN_FIELDS = {"type", "id", "index", "function", "custom", "finish_reason"}
# Endpoints have many more words for an early stop, such as Mistral's "model_length".
_FINISHED = (
    *("", "stop", "tool_calls", "function_call"),
    *("tool_call", "tool_use", "end_turn", "stop_sequence", "eos", "eos_token", "complete"),
)
_PAYLOADS = {"function": (Kind.FUNCTION, "arguments"), "custom": (Kind.FREEFORM, "input")}


def _entries(tools: Iterable[Tool]) -> list[Json]:
    return [
        {
            "type": "function",
            "function": {
                "name": tool.key.name,
                "description": tool.description,
                "parameters": tool.parameters,
            },
        }
        for tool in tools
        if tool.kind is not Kind.HOSTED
    ]


def _calls_in(item: Json) -> Iterator[Call]:
    """`item` is a choice, a message or one call."""
    message = item["message"] if isinstance(item.get("message"), dict) else item
    for made in parts_of(message, "tool_calls"):
        # Not by its `type`, which some endpoints leave out.
        for field, (kind, payload) in _PAYLOADS.items():
            body = made.get(field)
            if isinstance(body, dict):
                call = call_of(
                    made.get("id"), body.get("name"), kind, body.get(payload), made, _KNOWN_FIELDS
                )
                if str(item.get("finish_reason") or "").lower() not in _FINISHED:
                    call.problem = unfinished(item["finish_reason"])
                yield call


def _item(call: Call, result: Json) -> Json:
    lines = (
        part["text"] if part["type"] == "input_text" else "(An image follows the tool results.)"
        for part in content_of(result)
    )
    return {"role": "tool", "tool_call_id": call.call_id, "content": "\n".join(lines)}


def _history(results: list[Json]) -> list[Json]:
    """Only a user's message holds images, and many endpoints take no late system message."""
    messages = [result["item"] for result in results]
    shown: list[Json] = []
    for result in results:
        if images := images_of(result):
            shown += [caption(result), *map(_image, images)]
    notes = notes_of(results)
    if shown or notes:
        content = [*shown, *map(text, notes)] if shown else "\n\n".join(notes)
        messages.append({"role": "user", "content": content})
    return messages


def _image(part: Json) -> Json:
    detail = {"detail": part["detail"]} if "detail" in part else {}
    return {"type": "image_url", "image_url": {"url": part["image_url"], **detail}}


FORMAT = Format(name="chat", entries=_entries, calls_in=_calls_in, item=_item, history=_history)
