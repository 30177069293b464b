"""Mends arguments that have one clear meaning, such as "5" for a number or "true" for a boolean.

They are mended in place, so that hooks and approvals see the values that the tool will get.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from corral_daemon.base import limits

_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_TYPES = {str: "string", bool: "boolean", int: "integer", list: "array", dict: "object"}
_LOOKED_AT = 100_000  # Schemas, for one call.


def respelled(value: Any, types: set[str]) -> Any:
    """The same value as one of these JSON types, if it is one in another spelling."""
    if "boolean" in types and isinstance(value, str | int) and not {"integer", "number"} & types:
        value = _BOOLEANS.get(str(value).strip().lower(), value)
    if isinstance(value, str):
        try:
            decoded = json.loads(value)
        except (ValueError, RecursionError):
            return value
        decoded = decoded if isinstance(decoded, str) else respelled(decoded, types)
        return decoded if _is_one_of(decoded, types) else value
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:
        return int(value) if "integer" in types else value
    return value


def _is_one_of(value: Any, types: set[str]) -> bool:
    if value is None:
        return "null" in types
    return _TYPES.get(type(value)) in types or (type(value) in (int, float) and "number" in types)


def mend(arguments: dict[str, Any], schema: dict[str, Any]) -> None:
    """For arguments that do not fit `schema`. The caller checks them again."""

    def visit(value: Any, choices: list[dict[str, Any]]) -> Any:
        types = {name for choice in choices for name in _types_of(choice)}
        return value if _is_one_of(value, types) else respelled(value, types)

    _walk(arguments, schema, visit)


def renamed(arguments: dict[str, Any], schema: dict[str, Any], originals: dict[str, str]) -> Any:
    """With the names that `schema` has for properties, where the model was shown others."""

    def visit(value: Any, choices: list[dict[str, Any]]) -> Any:
        if not isinstance(value, dict):
            return value
        known = {
            name
            for choice in choices
            for name in (*_map(choice.get("properties")), *_list(choice.get("required")))
        }
        return {originals[k] if originals.get(k) in known else k: v for k, v in value.items()}

    return _walk(arguments, schema, visit)


def _walk(
    arguments: Any, root: dict[str, Any], visit: Callable[[Any, list[dict[str, Any]]], Any]
) -> Any:
    """Replaces each value by what `visit` makes of it and of the schemas that may apply to it."""
    room = _LOOKED_AT

    def walk(value: Any, schemas: list[Any], depth: int) -> Any:
        nonlocal room
        choices = list(choices_of(root, schemas)) if room > 0 else []
        room -= len(choices)
        if not choices or depth > limits.NESTING_DEPTH:
            return value
        value = visit(value, choices)
        if isinstance(value, dict):
            for name, item in value.items():
                inner = [
                    _map(choice.get("properties")).get(name, choice.get("additionalProperties"))
                    for choice in choices
                ]
                value[name] = walk(item, inner, depth + 1)
        elif isinstance(value, list):
            for index, item in enumerate(value):
                value[index] = walk(item, [_item_schema(c, index) for c in choices], depth + 1)
        return value

    return walk(arguments, [root], 0)


def choices_of(root: dict[str, Any], schemas: list[Any]) -> Iterator[dict[str, Any]]:
    """These, and all that they combine or refer to."""
    seen: set[int] = set()
    for schema in schemas:  # It grows.
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            schemas.append(referred(root, schema.get("$ref")))
            for union in ("anyOf", "oneOf", "allOf"):
                schemas += schema[union] if isinstance(schema.get(union), list) else ()


def referred(root: dict[str, Any], reference: object) -> Any:
    """What a `$ref` such as `#/$defs/name` points at, or None."""
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    found: Any = root
    for part in reference.split("/")[1:]:
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        found = _map(found).get(unquote(part).replace("~1", "/").replace("~0", "~"))
    return found


def _map(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _types_of(schema: dict[str, Any]) -> list[str]:
    named = schema.get("type")
    if named:
        return [str(name) for name in named] if isinstance(named, list) else [str(named)]
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return ["null" if each is None else _TYPES.get(type(each), "number") for each in _list(values)]


def _item_schema(schema: dict[str, Any], index: int) -> Any:
    first = schema.get("prefixItems", schema.get("items"))
    if isinstance(first, list) and index < len(first):
        return first[index]
    return schema.get("additionalItems", schema.get("items"))
