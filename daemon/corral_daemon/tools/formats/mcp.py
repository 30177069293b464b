"""The Model Context Protocol, for `corral mcp`. Its calls come one by one, through `tool.call`."""

from collections.abc import Iterable

from corral_daemon.tools.formats.format import (
    Format,
    content_of,
    image_left_out,
    inline_image,
    notes_of,
    text,
)
from corral_daemon.tools.spec import Call, Json, Kind, Status, Tool

# The core tools that reach nothing but the session and its files.
_CLOSED_WORLD = ("apply_patch", "Read", "Write", "Edit", "view_image", "update_plan", "tool_search")


def _entries(tools: Iterable[Tool]) -> list[Json]:
    return [
        {
            "name": tool.key.name,
            "description": tool.description,
            "inputSchema": tool.parameters,
            "annotations": {
                "readOnlyHint": tool.read_only,
                "destructiveHint": not tool.read_only,
                "idempotentHint": tool.read_only,
                "openWorldHint": tool.origin != "core" or tool.key.name not in _CLOSED_WORLD,
            },
        }
        for tool in tools
        if tool.kind is not Kind.HOSTED
    ]


def _item(call: Call, result: Json) -> Json:
    content = [*map(_block, content_of(result)), *map(text, notes_of([result]))]
    return {"content": content, "isError": result["status"] is not Status.COMPLETED}


def _block(part: Json) -> Json:
    if part["type"] == "input_text":
        return text(part["text"])
    if image := inline_image(part["image_url"]):
        return {"type": "image", "mimeType": image.media_type, "data": image.data}
    return image_left_out("it is not inline PNG, JPEG, GIF or WebP data")


FORMAT = Format(
    name="mcp",
    entries=_entries,
    calls_in=lambda item: (),
    item=_item,
    history=lambda results: [],
    name_length=50,  # Clients put `mcp__corral__` or the like in front, and must stay within 64.
)
