"""The Anthropic Messages API.

One block that it refuses would fail every later request of the conversation, so none is made.
"""

from collections.abc import Iterable, Iterator

from corral_daemon.tools.formats.format import (
    Format,
    call_of,
    caption,
    content_of,
    image_left_out,
    images_of,
    inline_image,
    notes_of,
    parts_of,
    text,
    unfinished,
)
from corral_daemon.tools.spec import Call, Json, Kind, Status, Tool

_KNOWN_FIELDS = {"type", "id", "name", "input", "stop_reason"}
# Anthropic gives only the first with calls that are to run. Compatible endpoints give the second.
_FINISHED = ("tool_use", "end_turn", None)


def _entries(tools: Iterable[Tool]) -> list[Json]:
    entries: list[Json] = []
    for tool in tools:
        if tool.kind is not Kind.HOSTED:
            described = {"name": tool.key.name, "description": tool.description}
            entries.append(described | {"input_schema": tool.parameters})
        # Its search is always live, which is more than `cached` allows.
        elif tool.parameters["type"] == "web_search" and tool.parameters["external_web_access"]:
            entries.append({"type": "web_search_20250305", "name": "web_search"})
    return entries


def _calls_in(item: Json) -> Iterator[Call]:
    """The input of a block that was cut short is still a map, less its last arguments."""
    for block in parts_of(item, "content"):
        if block.get("type") == "tool_use":
            id, name, input = map(block.get, ("id", "name", "input"))
            call = call_of(id, name, Kind.FUNCTION, input, block, _KNOWN_FIELDS)
            if item.get("stop_reason") not in _FINISHED:
                call.problem = unfinished(item["stop_reason"])
            yield call


def _item(call: Call, result: Json) -> Json:
    """A text block may not be blank, and an error may hold only text."""
    failed = result["status"] is not Status.COMPLETED
    blocks = [
        text(part["text"]) if part["type"] == "input_text" else _image(part)
        for part in content_of(result)
        if (part["text"].strip() if part["type"] == "input_text" else not failed)
    ]
    return {
        "type": "tool_result",
        "tool_use_id": call.call_id,
        "content": blocks or [text("(No output.)")],
        "is_error": failed,
    }


def _history(results: list[Json]) -> list[Json]:
    """One message, which must begin with the results."""
    blocks = [result["item"] for result in results]
    for result in results:
        images = images_of(result)
        if images and result["item"]["is_error"]:
            blocks += [caption(result), *map(_image, images)]
    blocks += [text(note) for note in notes_of(results) if note.strip()]
    return [{"role": "user", "content": blocks}] if blocks else []


def _image(part: Json) -> Json:
    url = part["image_url"]
    if url.startswith(("https://", "http://")):
        return {"type": "image", "source": {"type": "url", "url": url}}
    image = inline_image(url)
    if not image:
        return image_left_out("it is not a PNG, JPEG, GIF or WebP")
    return {"type": "image", "source": {"type": "base64", **image._asdict()}}


FORMAT = Format(
    name="anthropic", entries=_entries, calls_in=_calls_in, item=_item, history=_history
)
