"""A function's parameters as a JSON schema, and JSON as its arguments."""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import docstring_parser
import msgspec


class Signature:
    def __init__(self, function: Callable[..., object], hidden: type) -> None:
        """Parameters of the type `hidden` are not the model's to give. Raises TypeError."""
        hints = typing.get_type_hints(function, include_extras=True)
        parameters = inspect.signature(function).parameters
        docstring = docstring_parser.parse(inspect.getdoc(function) or "")
        self.description = (docstring.description or "").strip()
        self._hidden = [name for name in parameters if hints.get(name) is hidden]
        self._types = {name: hints.get(name) for name in parameters if name not in self._hidden}
        for name, kind in self._types.items():
            if problem := _problem(parameters[name], kind):
                raise TypeError(f"{function.__name__}: the parameter {name!r} {problem}")

        schemas, definitions = msgspec.json.schema_components(
            self._types.values(), schema_hook=_schema
        )
        properties = dict(zip(self._types, schemas, strict=True))
        for documented in docstring.params:
            if documented.arg_name in properties and documented.description:
                properties[documented.arg_name].setdefault("description", documented.description)
        required = []
        for name, schema in properties.items():
            if (default := parameters[name].default) is inspect.Parameter.empty:
                required.append(name)
            else:
                with suppress(TypeError):  # A sentinel means nothing to the model.
                    schema["default"] = msgspec.json.decode(to_json(default))
        self.schema: dict[str, Any] = {
            "type": "object",
            "properties": properties,
            "required": required,
            "additionalProperties": False,
            **({"$defs": definitions} if definitions else {}),
        }

    def convert(self, arguments: Mapping[str, Any], hidden: object) -> dict[str, Any]:
        converted = dict.fromkeys(self._hidden, hidden)
        for name, value in arguments.items():
            if name not in self._types:
                raise ValueError(f"there is no argument {name!r}")
            try:
                # The daemon has checked them against the schema, to which 2.0 is an integer.
                converted[name] = msgspec.convert(
                    value, self._types[name], strict=False, dec_hook=_decode
                )
            except msgspec.ValidationError as error:
                raise ValueError(f"the argument {name!r}: {error}") from None
        return converted


def check_options(options: Mapping[str, object], kind: type) -> None:
    try:
        unknown = options.keys() - msgspec.convert(options, kind).keys()
    except msgspec.ValidationError as error:
        raise TypeError(f"a tool's options: {error}") from None
    if unknown:
        raise TypeError(f"a tool has no option {min(unknown)!r}")


def to_json(value: object) -> str:
    return msgspec.json.encode(_spelled_out(value), enc_hook=_encode).decode()


def _spelled_out(value: object) -> object:
    """msgspec would leave out the defaulted fields of a dataclass that it has built itself."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _spelled_out(item) for key, item in value.items()}
    return list(map(_spelled_out, value)) if isinstance(value, list | tuple) else value


def _problem(parameter: inspect.Parameter, kind: object) -> str | None:
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        return "cannot be passed by name"
    if kind is None:
        return "needs a type annotation"
    try:
        msgspec.json.schema(kind, schema_hook=_schema)
    except TypeError as error:
        return f"has a type that JSON cannot carry: {error}"
    return None


def _schema(kind: type) -> dict[str, Any]:
    if isinstance(kind, type) and issubclass(kind, PurePath):
        return {"type": "string"}
    raise TypeError(repr(kind))


def _decode(kind: type, value: object) -> object:
    return kind(value)  # A path: `_schema` has refused every other type that gets here.


def _encode(value: object) -> object:
    if isinstance(value, PurePath):
        return str(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    raise TypeError(f"a value of type {type(value).__name__} cannot be written as JSON")
