"""What the daemon and a script host say to each other, one message a line.

The daemon sends a kind, a space and JSON: `names` and `catalog` when the tools change, `run` (with
its seconds of processor time before the JSON), a `result` for each Call, and an `answer` for each
Image, Store and Load. The host sends the JSON below, and none of it is trusted.
"""

import json
import os
from typing import Any

import msgspec


class _Message(msgspec.Struct, tag=True, forbid_unknown_fields=True):
    pass


class Started(_Message):
    pass


class Call(_Message):
    id: int
    name: str
    input: str  # JSON.


class Text(_Message):
    text: str


class Image(_Message):
    url: str
    detail: str


class Store(_Message):
    key: str
    json: str | None  # None removes the key.


class Load(_Message):
    key: str


class Yield(_Message):
    pass


class End(_Message):
    error: str | None
    last: bool  # Whether the host wants no more scripts.


Message = Started | Call | Text | Image | Store | Load | Yield | End

_DECODER: msgspec.json.Decoder[Message] = msgspec.json.Decoder(Message)


class HostError(Exception):
    """The host has gone or has broken the protocol. The text is for the model."""


def decode(line: bytes | bytearray) -> Message:
    try:
        return _DECODER.decode(line)
    except (ValueError, RecursionError):
        raise HostError("the script's process sent a malformed message") from None


def encode(kind: str, value: Any) -> bytes:
    return f"{kind} {json.dumps(value, default=os.fsdecode)}\n".encode()
