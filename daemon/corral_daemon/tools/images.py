"""An image's bytes as an item for the model.

A provider refuses an image of the wrong type, and with it every later request of the conversation.
So the type comes from the bytes, never from a name or a label.
"""

import base64
import re

from corral_daemon.base import limits
from corral_daemon.tools.spec import Json

_SIGNATURE = re.compile(
    rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)",
    re.DOTALL,
)


def image_item(data: bytes, detail: str = "high") -> Json:
    """Raises ValueError, whose text follows a name for the image."""
    if len(data) > limits.IMAGE_BYTES:
        raise ValueError(f"is larger than {limits.IMAGE_BYTES >> 20} MiB")
    if not (format := _SIGNATURE.match(data)):
        raise ValueError("is not a PNG, JPEG, GIF or WebP image")
    url = f"data:image/{format.lastgroup};base64,{base64.b64encode(data).decode()}"
    return {"type": "input_image", "image_url": url, "detail": detail}
