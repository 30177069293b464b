"""Checks data from outside before it is passed on, so that whoever gets it can decode it."""

import math
from typing import Any

from corral_daemon.base import limits

_INTEGERS = range(-(2**63), 2**64)
_FEW_VALUES = 2000


def is_large(whole: Any) -> bool:
    """Whether a walk through it belongs in a thread. Finding that out takes a bounded time."""
    values = [whole]
    for value in values:  # It grows.
        if isinstance(value, dict | list):
            if len(values) + len(value) > _FEW_VALUES:
                return True
            values += value.values() if isinstance(value, dict) else value
    return False


def portable(value: Any, *, binary: bool = False, rounding: bool = False) -> Any:
    """A copy that both JSON and MessagePack can carry. Raises ValueError.

    With `binary`, only MessagePack has to. With `rounding`, a huge integer becomes a float.
    """

    def copy(value: Any, depth: int) -> Any:
        if value is None or isinstance(value, str):
            return value
        if depth > limits.NESTING_DEPTH:
            raise ValueError(f"it is nested more than {limits.NESTING_DEPTH} levels deep")
        if isinstance(value, dict):
            if not all(isinstance(key, str) for key in value):
                raise ValueError("a map has a key that is not a string")
            return {key: copy(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [copy(item, depth + 1) for item in value]
        if isinstance(value, int):
            if int(value) in _INTEGERS:
                return value
            if rounding and value.bit_length() < 1024:
                return float(value)
            raise ValueError("an integer does not fit in 64 bits")
        if isinstance(value, float):
            if binary or math.isfinite(value):
                return value
            raise ValueError(f"JSON has no number {value}")
        if binary and isinstance(value, bytes):
            return value
        raise ValueError(f"JSON has no values of the type {type(value).__name__}")

    return copy(value, 1)
