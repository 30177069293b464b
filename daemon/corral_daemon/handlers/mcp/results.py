"""From what a server answers to what the model reads."""

import base64
import contextlib
import json
from collections.abc import Callable
from typing import Any

import trio

from corral_daemon.base import limits
from corral_daemon.base.portable import is_large, portable
from corral_daemon.tools.results import image_item
from corral_daemon.tools.spec import Json, Outcome, Status
from corral_native.output import Output

OpenSpill = Callable[[], tuple[int, str]]


async def tool_outcome(result: Json, seconds: float, open_spill: OpenSpill, tokens: int) -> Outcome:
    header = f"Wall time: {seconds:.4f} seconds\nOutput:"
    items = [_item(content) for content in result["content"]]
    images = [item for item in items if item["type"] == "input_image"]
    output: str | list[Json]
    structured = result.get("structuredContent")
    words = [item["text"] for item in items if "text" in item]
    # It stands for the text only in a success, and only if it says anything.
    if words and (result.get("isError") or structured == {}):
        if structured:
            items.append(_text(_compact(structured)))
        structured = None
    if structured is not None:
        text = _fit(_compact(structured), open_spill, tokens)
        output = [_text(f"{header}\n{text}"), *images] if images else f"{header}\n{text}"
    else:
        whole = "\n".join(item["text"] for item in items if "text" in item)
        text = _fit(whole, open_spill, tokens)
        output = [_text(header), *(items if text == whole else [_text(text), *images])]
    status = Status.FAILED if result.get("isError") else Status.COMPLETED
    return Outcome(output, status, {"mcp": await _raw(result, text)})


async def json_outcome(value: Json, open_spill: OpenSpill) -> Outcome:
    text = _fit(_compact(value), open_spill)
    return Outcome(text, details={"mcp": await _raw(value, text)})


async def _raw(result: Json, shown: str) -> Json:
    if is_large(result):
        return await trio.to_thread.run_sync(_for_the_wire, result, shown)
    return _for_the_wire(result, shown)


def _for_the_wire(result: Json, shown: str) -> Json:
    if len(_compact(result).encode(errors="replace")) <= limits.MCP_RAW_CHARACTERS:
        with contextlib.suppress(ValueError):  # What the wire cannot carry would spoil the reply.
            return dict(portable(result, binary=True, rounding=True))
    content = [{"type": "text", "text": shown}]
    return {"content": content, "isError": bool(result.get("isError")), "truncated": True}


def _fit(text: str, open_spill: OpenSpill, tokens: int = limits.MCP_TEXT_TOKENS) -> str:
    """Cut as a command's output is, with the whole of it in a file."""
    data = text.encode(errors="replace")
    if len(data) <= 4 * tokens:
        return text
    output = Output(clean=True, open_spill=open_spill)
    try:
        output.feed(data)
        output.finish()
        return output.take(tokens).text
    finally:
        output.close()


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _text(text: str) -> Json:
    return {"type": "input_text", "text": text}


def _item(content: Json) -> Json:
    match content:
        case {"type": "text", "text": text}:
            return _text(text)
        case {"type": "image" | "audio", "data": data, "mimeType": kind}:
            return _binary(data, kind)
        case {"type": "resource", "resource": {"blob": data} as resource}:
            return _binary(data, resource.get("mimeType") or "unknown")
    return _text(_compact(content))


def _binary(data: str, kind: str) -> Json:
    try:
        decoded = base64.b64decode(data)
    except ValueError:
        decoded = b""
    try:
        return image_item(decoded)
    except ValueError as error:
        return _text(f"(Content of type {kind:.100} was left out: it {error}.)")
