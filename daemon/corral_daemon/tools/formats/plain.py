"""The plain-function form of a tool, for providers that have no other."""

import json
from dataclasses import replace
from typing import Any

import msgspec

from corral_daemon.tools import arguments
from corral_daemon.tools.spec import Call, Json, Key, Kind, Tool, object_schema, typed

_UNIONS = ("oneOf", "anyOf", "allOf")
_REFUSED_AT_THE_TOP = (*_UNIONS, "not", "enum")
# Every tool of a namespace repeats its description.
_NAMESPACE_TEXT = 200


class _Wrapped(msgspec.Struct):
    input: str


_unwrap = arguments.parser(_Wrapped)


def as_function(tool: Tool) -> Tool:
    """A freeform tool, with its text as the one argument."""
    description = (
        f"{tool.description}\n\nHere the text goes in the argument `input`. "
        "All that is said of its form holds for that string."
    )
    if tool.parameters.get("type") == "grammar":
        syntax, definition = tool.parameters["syntax"], tool.parameters["definition"]
        description += f" It follows this {syntax} grammar:\n{definition}"
    schema = object_schema(["input"], input=typed("string", "The whole text."))
    return replace(tool, kind=Kind.FUNCTION, description=description, parameters=schema)


def as_freeform(call: Call) -> Call:
    """A call to what `as_function` made, as the tool itself takes it."""
    try:
        text = _unwrap(arguments.decode(call.payload)).input
    except ValueError as error:
        return replace(call, problem=str(error))
    return replace(call, kind=Kind.FREEFORM, payload=text)


def flattened(tool: Tool, name: str) -> Tool:
    """Under `name`, outside any namespace."""
    if tool.kind is Kind.HOSTED:
        return tool
    parts, schema = [tool.description], tool.parameters
    if about := tool.namespace_description.strip()[:_NAMESPACE_TEXT]:
        parts.append(f"About {tool.key.namespace}: {about}")
    # One such schema would fail the whole request. Arguments are still checked against all of it.
    if rules := {key: schema[key] for key in _REFUSED_AT_THE_TOP if key in schema}:
        parts.append(f"The arguments must also fit: {json.dumps(rules, ensure_ascii=False)}")
        rest = {key: value for key, value in schema.items() if key not in rules}
        schema = rest | {"properties": _branch_properties(schema) | schema["properties"]}
    return replace(
        tool,
        key=Key(None, name),
        kind=Kind.FUNCTION if tool.kind is Kind.SEARCH else tool.kind,
        description="\n\n".join(filter(None, parts)),
        parameters=schema,
    )


def _branch_properties(schema: Json) -> Json:
    choices: dict[str, list[Any]] = {}
    for branch in (branch for union in _UNIONS for branch in schema.get(union, ())):
        if isinstance(branch, dict):
            for name, choice in branch.get("properties", {}).items():
                choices.setdefault(name, []).append(choice)
    return {
        name: found[0] if len(found) == 1 else {"anyOf": found} for name, found in choices.items()
    }
