"""Checks arguments against a JSON schema from outside, which may be ruinously slow to apply.

The check cannot be interrupted, and no other thread runs during a match. The library's limit on
backtracking does not bound it: `(?=.*a)(?=.*z)` takes seconds on 20 kB and stays within that limit.
So each match is kept short, by its engine and the length of its text, and all share a deadline.
So does each `$ref`: a recursive union costs time and memory exponential in the arguments' depth.
"""

import threading
import time
from typing import Any

import jsonschema_rs
from jsonschema_rs import FancyRegexOptions, RegexOptions

from corral_daemon.base import limits

# Errors cost far more to hand over than to find, so the search for them gets less time.
_EXPLAINING_SECONDS = 0.01
_MAX_DETAIL = 1000
_LINEAR = RegexOptions(size_limit=1 << 17)
_BACKTRACKING = FancyRegexOptions(backtrack_limit=20_000)
_IN_TIME = "x-corral-in-time"
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")


class _Budget(threading.local):
    """Processor time, so that a busy machine fails no call."""

    def __init__(self) -> None:
        self.renew()

    def renew(self, seconds: float = limits.SCHEMA_CHECK_SECONDS) -> None:
        self._deadline = time.thread_time() + seconds
        self.spent = False

    def check(self) -> None:
        self.spent = time.thread_time() > self._deadline
        if self.spent:
            raise ValueError("it takes too long")


_budget = _Budget()


class _Pattern:
    """Stands in for the library's own `pattern` keyword."""

    def __init__(self, parent_schema: Any, value: Any, schema_path: Any) -> None:
        _budget.check()
        self._text = value
        alone = {"pattern": value}
        try:
            self._validator = jsonschema_rs.validator_for(alone, pattern_options=_LINEAR)
            self._longest = limits.SCHEMA_STRING_CHARACTERS
        except ValueError:
            self._validator = jsonschema_rs.validator_for(alone, pattern_options=_BACKTRACKING)
            self._longest = limits.SCHEMA_BACKTRACKING_CHARACTERS

    def validate(self, instance: Any) -> None:
        if isinstance(instance, str) and len(instance) <= self._longest:
            _budget.check()
            if not self._validator.is_valid(instance):
                raise ValueError(f'"{instance[:100]}" does not match "{self._text}"')


class _InTime:
    """A keyword that holds until the deadline."""

    def __init__(self, parent_schema: Any, value: Any, schema_path: Any) -> None:
        pass

    def validate(self, instance: Any) -> None:
        _budget.check()


def _guarded(node: Any, draft7: bool) -> Any:
    """The same schema, except that it follows no `$ref` past the deadline."""
    if isinstance(node, list):
        return [_guarded(item, draft7) for item in node]
    if not isinstance(node, dict):
        return node
    made: dict[str, Any] = {}
    for key, value in node.items():
        if key in _BY_NAME and isinstance(value, dict):
            made[key] = {name: _guarded(schema, draft7) for name, schema in value.items()}
        else:
            made[key] = value if key in ("const", "enum") else _guarded(value, draft7)
    if isinstance(made.get("$ref"), str) and isinstance(made.get("allOf", []), list):
        guard = {"if": {_IN_TIME: True}, "then": {"$ref": made.pop("$ref")}}
        if draft7:  # Where whatever stands beside a `$ref` asserts nothing.
            made = {key: made[key] for key in ("$schema", "$defs", "definitions") if key in made}
        made["allOf"] = [*made.get("allOf", ()), guard]
    return made


class Schema:
    """Raises ValueError, for the schema itself and for arguments that do not fit it.

    A check that needs more than its `seconds` raises TimeoutError.
    """

    def __init__(self, schema: dict[str, Any]) -> None:
        draft = str(schema.get("$schema"))
        if "draft-04" not in draft and "draft-06" not in draft:  # Those have no `if`.
            schema = _guarded(schema, "draft-07" in draft)
        _budget.renew()
        try:
            self._validator = jsonschema_rs.validator_for(
                schema,
                offline=True,  # Or a `$ref` would make the daemon fetch a URL, or read a file.
                keywords={"pattern": _Pattern, _IN_TIME: _InTime},
                pattern_options=RegexOptions(),  # For `patternProperties`.
            )
        except jsonschema_rs.ReferencingError as error:
            raise ValueError(str(error)) from None

    def admits(self, arguments: Any, seconds: float) -> bool:
        _budget.renew(seconds)
        valid = self._validator.is_valid(arguments)
        if _budget.spent:
            raise TimeoutError
        return valid

    def check(self, arguments: Any, seconds: float) -> None:
        if not self.admits(arguments, seconds):
            raise ValueError(self._problem(arguments))

    def _problem(self, arguments: Any) -> str:
        _budget.renew(_EXPLAINING_SECONDS)
        try:
            self._validator.validate(arguments)
        except jsonschema_rs.ValidationError as error:
            if not _budget.spent:
                path = "".join(f".{part}" for part in error.instance_path)
                return f"{error.message[:_MAX_DETAIL]} - at `${path[:_MAX_DETAIL]}`"
        return "they do not fit the schema"
