"""JSON from a server, on its way to the model and the client."""

import json
from typing import Any


def compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def portable(value: Any) -> Any:
    """MessagePack has no integer beyond 64 bits, and one would spoil the whole reply."""
    return json.loads(json.dumps(value), parse_int=_integer)


def _integer(text: str) -> int | float:
    number = int(text)
    return number if -(2**63) <= number < 2**64 else float(text)
