"""What each format supplies, and the helpers that they share."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from corral_daemon.base.errors import Refusal
from corral_daemon.tools.results import check_call_id
from corral_daemon.tools.spec import Call, Json, Kind, Tool, key_of

_DATA_URL = re.compile(r"data:(image/(?:png|jpeg|gif|webp));base64,")


@dataclass(frozen=True, kw_only=True)
class Format:
    name: str
    # The menu. It is given only the kinds of tool that the provider has.
    entries: Callable[[Iterable[Tool]], list[Json]]
    # The calls in one item of a response, as the model made them.
    calls_in: Callable[[Json], Iterable[Call]]
    # A call's result, as the model gets it.
    item: Callable[[Call, Json], Json]
    # All that follows a response in the history, from results that have their `item`.
    history: Callable[[list[Json]], list[Json]]
    name_length: int = 64


class Image(NamedTuple):
    media_type: str
    data: str


def call_of(call_id: Any, name: Any, kind: Kind, payload: Any, item: Json, known: set[str]) -> Call:
    """The fields of `item` that are not `known` are the provider's own."""
    namespace = item.get("namespace")
    if not isinstance(name, str) or not isinstance(namespace, str | None):
        raise Refusal("invalid_params", "name and namespace must be strings")
    check_call_id(call_id)
    extra = {key: value for key, value in item.items() if key not in known}
    return Call(call_id, key_of(namespace, name), kind, "" if payload is None else payload, extra)


def unfinished(why: object) -> str:
    """The problem of each call in such a response. Even a whole one may be half of a plan."""
    return f"the response ended before it was complete ({why!s:.100}), so this call did not run"


def parts_of(item: Json, field: str) -> list[Json]:
    """What a message holds in `field`, or else the item itself."""
    parts = item.get(field)
    return [part for part in parts if isinstance(part, dict)] if isinstance(parts, list) else [item]


def content_of(result: Json) -> list[Json]:
    output = result["output"]
    return [{"type": "input_text", "text": output}] if isinstance(output, str) else output


def images_of(result: Json) -> list[Json]:
    return [part for part in content_of(result) if part["type"] == "input_image"]


def notes_of(results: list[Json]) -> list[str]:
    return [note for result in results for note in result.get("context", ())]


def inline_image(url: str) -> Image | None:
    found = _DATA_URL.match(url)
    return Image(found[1], url[found.end() :]) if found else None


def text(text: str) -> Json:
    return {"type": "text", "text": text}


def image_left_out(why: str) -> Json:
    return text(f"(An image was left out: {why}.)")


def caption(result: Json) -> Json:
    """For images that cannot be in the result itself."""
    return text(f"The images of the tool call {result['call_id']}:")
