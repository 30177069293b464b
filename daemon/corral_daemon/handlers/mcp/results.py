"""From what a server answers to what the model reads."""

import base64
from collections.abc import Callable

from corral_daemon.base import limits
from corral_daemon.handlers.mcp.values import compact, portable
from corral_daemon.tools.spec import Json, Outcome, Status
from corral_native.output import Output

OpenSpill = Callable[[], tuple[int, str]]

_TEXT_TOKENS = 10_000
_RAW_LENGTH = 4 * limits.MIB
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def tool_outcome(result: Json, seconds: float, open_spill: OpenSpill) -> Outcome:
    header = f"Wall time: {seconds:.4f} seconds\nOutput:"
    items = [_item(content) for content in result["content"]]
    images = [item for item in items if item["type"] == "input_image"]
    output: str | list[Json]
    if (structured := result.get("structuredContent")) is not None:
        text = _fit(compact(structured), open_spill)
        output = [_text(f"{header}\n{text}"), *images] if images else f"{header}\n{text}"
    else:
        whole = "\n".join(item["text"] for item in items if "text" in item)
        text = _fit(whole, open_spill)
        output = [_text(header), *(items if text == whole else [_text(text), *images])]
    status = Status.FAILED if result.get("isError") else Status.COMPLETED
    return Outcome(output, status, {"mcp": _raw(result, text)})


def json_outcome(value: Json, open_spill: OpenSpill) -> Outcome:
    text = _fit(compact(value), open_spill)
    return Outcome(text, details={"mcp": _raw(value, text)})


def _raw(result: Json, shown: str) -> Json:
    if len(compact(result).encode(errors="replace")) <= _RAW_LENGTH:
        kept: Json = portable(result)
        return kept
    content = [{"type": "text", "text": shown}]
    return {"content": content, "isError": bool(result.get("isError")), "truncated": True}


def _fit(text: str, open_spill: OpenSpill) -> str:
    """Cut as a command's output is, with the whole of it in a file."""
    data = text.encode(errors="replace")
    if len(data) <= 4 * _TEXT_TOKENS:
        return text
    output = Output(clean=True, open_spill=open_spill)
    try:
        output.feed(data)
        output.finish()
        return output.take(_TEXT_TOKENS).text
    finally:
        output.close()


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
    return _text(compact(content))


def _binary(data: str, kind: str) -> Json:
    """One image that a provider refuses would spoil every later request of the conversation."""
    try:
        decoded = base64.b64decode(data)
    except ValueError:
        decoded = b""
    if kind not in _IMAGE_TYPES:
        problem = "only PNG, JPEG, GIF and WebP images can be shown"
    elif not decoded:
        problem = "it is empty, or not base64"
    elif len(decoded) > limits.IMAGE_BYTES:
        problem = f"it is larger than {limits.IMAGE_BYTES >> 20} MiB"
    else:
        url = f"data:{kind};base64,{base64.b64encode(decoded).decode()}"
        return {"type": "input_image", "image_url": url, "detail": "high"}
    return _text(f"(Content of type {kind} was left out: {problem}.)")
