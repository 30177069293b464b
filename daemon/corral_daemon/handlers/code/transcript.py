"""What a script has shown, and the model has not yet read."""

import base64
import re
from collections.abc import Callable

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.tools.results import image_item
from corral_daemon.tools.spec import Json
from corral_native.output import Output

MAX_TOKENS = 10_000

_IMAGE_URL = re.compile(r"data:[^,]{0,100};base64,")
_DETAILS = ("auto", "low", "high", "original")


def text_item(text: str) -> Json:
    return {"type": "input_text", "text": text}


class Transcript:
    def __init__(self, open_spill: Callable[[], tuple[int, str]]) -> None:
        self._open_spill = open_spill
        self._clear()

    def _clear(self) -> None:
        self._items: list[Json] = []
        self._text_bytes = -1  # With a newline between texts.
        self._images = self._image_bytes = 0
        # Takes over the text once there is too much for a result, and keeps its two ends.
        self._long: Output | None = None

    def add_text(self, text: str) -> None:
        data = text.encode()
        if self._long:
            self._long.feed(b"\n" + data)
            return
        self._items.append(text_item(text))
        self._text_bytes += len(data) + 1
        if self._text_bytes > 4 * MAX_TOKENS:
            self._merge_texts()

    def add_image(self, url: str, detail: str) -> None:
        """Never a web address: the provider would fetch it for a script that has no network."""
        prefix = _IMAGE_URL.match(url)
        try:
            data = base64.b64decode(url[prefix.end() :], validate=True) if prefix else b""
        except ValueError:
            data = b""
        size = len(data)
        if not size:
            raise Refusal("invalid_params", "an image is a base64 data: URL")
        if detail not in _DETAILS:
            raise Refusal("invalid_params", f"an image's detail is one of {', '.join(_DETAILS)}")
        if self._images >= limits.SCRIPT_IMAGES or self._image_bytes + size > limits.IMAGE_BYTES:
            room = f"{limits.SCRIPT_IMAGES} images, of {limits.IMAGE_BYTES >> 20} MiB in all"
            raise Refusal("limit", f"one result holds {room}")
        try:
            self._items.append(image_item(data, detail))
        except ValueError as error:
            raise Refusal("invalid_params", f"the data {error}") from None
        self._images += 1
        self._image_bytes += size

    def take(self, max_tokens: int) -> list[Json]:
        max_tokens = min(max_tokens, MAX_TOKENS)
        if not self._long and self._text_bytes > 4 * max_tokens:
            self._merge_texts()
        items, long = self._items, self._long
        self._clear()
        if long:
            long.finish()
            items.insert(0, text_item(long.take(max_tokens).text))
            long.close()
        return items

    def _merge_texts(self) -> None:
        self._long = Output(clean=True, open_spill=self._open_spill)
        self._long.feed("\n".join(item["text"] for item in self._items if "text" in item).encode())
        self._items = [item for item in self._items if "text" not in item]
