"""Reads a call's arguments. Each ValueError is worded for the model."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from corral_daemon.base import limits
from corral_daemon.base.portable import is_large, portable
from corral_daemon.base.text import convert
from corral_daemon.tools.formats.rewriting import Rewriter
from corral_daemon.tools.spellings import mend, respelled

T = TypeVar("T")

_BRIEF_SECONDS = 0.01
_POSITION = re.compile(r"(?:JSON is malformed: )?(.*?)(?: \(byte (\d+)\))?", re.DOTALL)


def decode(payload: Any) -> dict[str, Any]:
    """Models send an empty string for no arguments, and some encode the object twice."""
    if isinstance(payload, str):
        try:
            payload = msgspec.json.decode(payload) if payload.strip() else {}
        except msgspec.DecodeError as error:
            raise ValueError(_with_position(str(error), payload)) from None
        except RecursionError:
            raise ValueError("the JSON is nested too deeply") from None
        payload = respelled(payload, {"object"})
    if not isinstance(payload, dict):
        raise ValueError("the arguments must be a JSON object")
    return payload


def _with_position(message: str, text: str) -> str:
    match = _POSITION.fullmatch(message)
    assert match
    before = text.encode()[: int(match[2]) if match[2] else None].decode(errors="ignore")
    line, column = before.count("\n") + 1, len(before) - before.rfind("\n")
    return f"{match[1]} at line {line} column {column}"


def parser(kind: type[T]) -> Callable[[Any], T]:
    """For Corral's own tools. Unknown keys are ignored, and a null is as good as no key."""

    def parse(arguments: dict[str, Any]) -> T:
        try:
            return convert(
                _without_nulls(arguments) if None in arguments.values() else arguments, kind
            )
        except msgspec.ValidationError:
            mend(arguments, _schema_of(kind))
        try:
            return convert(_without_nulls(arguments), kind)
        except msgspec.ValidationError as error:
            raise ValueError(str(error)) from None

    return parse


def _without_nulls(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def _schema_of(kind: type) -> dict[str, Any]:
    return msgspec.json.schema(kind, schema_hook=lambda _: {"type": "string"})


class SchemaParser:
    """For tools from outside. Raises ValueError itself if the schema is no good."""

    def __init__(self, schema: Any) -> None:
        from corral_daemon.tools.schemas import Schema  # Slow to import.

        if not isinstance(schema, dict) or schema.get("type", "object") != "object":
            raise ValueError("its parameters must be the JSON schema of an object")
        try:
            self.schema: dict[str, Any] = portable(schema, rounding=True)
            try:
                self._compiled = Schema(self.schema)
            except ValueError:  # It may be of an earlier draft, and not say so.
                self._compiled = Schema(Rewriter(self.schema).run())
        except ValueError as error:
            raise ValueError(f"its schema is invalid: {str(error).splitlines()[0]}") from None

    def __call__(self, arguments: Any) -> Any:
        try:
            return self._parse(arguments, limits.SCHEMA_CHECK_SECONDS)
        except TimeoutError:
            raise ValueError("they take too long to check against the schema") from None

    def briefly(self, arguments: Any) -> Any:
        """The same, but it raises TimeoutError where that would hold up the daemon's loop."""
        if is_large(arguments):
            raise TimeoutError
        return self._parse(arguments, _BRIEF_SECONDS)

    def _parse(self, arguments: Any, seconds: float) -> Any:
        if not self._compiled.admits(portable(arguments), seconds):
            mend(arguments, self.schema)
            self._compiled.check(portable(arguments), seconds)
        return arguments
