"""From a call's outcome to its result, which is the same in every format."""

import base64
import re
from typing import Any

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.settings import Provider
from corral_daemon.tools.spec import Call, Json, Kind, Outcome

_SIGNATURE = re.compile(
    rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)",
    re.DOTALL,
)


def check_call_id(call_id: Any) -> None:
    if not isinstance(call_id, str) or not 0 < len(call_id) <= limits.ID_LENGTH or "\0" in call_id:
        message = f"call_id must be a string of 1 to {limits.ID_LENGTH} characters, with no NUL"
        raise Refusal("invalid_params", message)


def unsupported(call: Call) -> str:
    if call.kind is Kind.FREEFORM:
        return f"unsupported custom tool call: {call.key.name}"
    return f"unsupported call: {call.key.namespace or ''}{call.key.name}"


def result_of(call: Call, outcome: Outcome, notes: list[str], provider: Provider) -> Json:
    output = outcome.output
    if isinstance(output, list):
        output = [_supported(content, provider) for content in output]
    result: Json = {"call_id": call.call_id, "status": outcome.status, "output": output}
    if notes:
        result["context"] = notes
    return result | outcome.details


def size_of(output: str | list[Json]) -> int:
    """About how many bytes an output takes."""
    if isinstance(output, str):
        return len(output)
    return sum(len(content.get("text") or content.get("image_url") or "") for content in output)


def _supported(content: Json, provider: Provider) -> Json:
    if content["type"] != "input_image":
        return content
    if not provider.images:
        return {"type": "input_text", "text": "(An image was left out: this model reads none.)"}
    if content.get("detail") in provider.image_details:
        return content
    return {name: value for name, value in content.items() if name != "detail"}


def is_image(data: bytes) -> bool:
    return bool(_SIGNATURE.match(data))


def image_kind(data: bytes) -> str:
    """Raises ValueError, whose text follows a name for the image.

    A provider refuses an image of the wrong type, and with it every later request of the
    conversation. So the type comes from the bytes, never from a name or a label.
    """
    if len(data) > limits.IMAGE_BYTES:
        raise ValueError(f"is larger than {limits.IMAGE_BYTES >> 20} MiB")
    format = _SIGNATURE.match(data)
    if not format:
        raise ValueError("is not a PNG, JPEG, GIF or WebP image")
    return str(format.lastgroup)


def image_item(data: bytes, detail: str = "high") -> Json:
    """Raises ValueError, as `image_kind` does."""
    url = f"data:image/{image_kind(data)};base64,{base64.b64encode(data).decode()}"
    return {"type": "input_image", "image_url": url, "detail": detail}
