"""Rewrites an outside tool's schema into one that providers accept.

A provider refuses a whole request for one schema that it dislikes, even if that schema is valid. So
each construct that is known to fail is replaced, and a schema with none is left exactly as it was.
"""

import json
import re
from dataclasses import replace
from typing import Any

from corral_daemon.tools.spec import Json, Kind, Tool
from corral_daemon.tools.spellings import choices_of, referred

_UNIONS = ("oneOf", "anyOf", "allOf")
_REFUSED_AT_THE_TOP = (*_UNIONS, "not", "enum", "const", "$ref")
_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_SCHEMAS = (
    *_UNIONS,
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "propertyNames"),
    *("additionalProperties", "unevaluatedProperties", "not", "if", "then", "else"),
)
_NEVER_NULL = (*_MAPS, *_SCHEMAS, "required", "enum", "description", "title", "format", "pattern")
_STABLE_REFERENCE = re.compile(r"#(?:/(?:\$defs|definitions)/[^/]+)?")
# Some providers check patterns with an engine that lacks Unicode classes and these named groups.
_FOREIGN_PATTERN = re.compile(r"\\[pP]\{|\(\?<[A-Za-z]")
_NAME_LENGTH = 64
_IN_NO_NAME = re.compile(r"[^A-Za-z0-9_.-]")


class Rewriter:
    def __init__(self, root: Json, *, renaming: bool = False) -> None:
        self.originals: dict[str, str] = {}  # Properties' names, by the names that replace them.
        self._root = root
        self._renaming = renaming
        self._aliases: dict[str, str] = {}
        self._hoisted: dict[str, str] = {}  # Names in `$defs`, by reference.
        self._hoisting = False
        self._text = ""  # The whole schema, in which no alias may occur.

    def run(self) -> Json:
        """In draft 2020-12. But for the names and for odd patterns, it means the same."""
        is_old = "draft-04" in str(self._root.get("$schema"))
        is_lifted = any(key in self._root for key in _UNIONS)
        if self._visit(self._root) == self._root and not (is_old or is_lifted):
            return self._root
        # What has moved may be the target of a `$ref`, so each target gets a place of its own.
        self._hoisting = True
        made: Json = self._visit(self._root)
        made.pop("$schema", None)
        definitions: Json = {}
        while len(definitions) < len(self._hoisted):
            for reference, name in list(self._hoisted.items())[len(definitions) :]:
                definitions[name] = self._visit(referred(self._root, reference))
        if definitions and isinstance(made.setdefault("$defs", {}), dict):
            made["$defs"] |= definitions
        return made

    def _visit(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self._visit(item) for item in node]
        if not isinstance(node, dict):
            return node
        node = _tidied(node)
        made = dict(node)
        for key, value in node.items():
            if key in _MAPS and isinstance(value, dict):
                made[key] = {name: self._visit(schema) for name, schema in value.items()}
            elif key in _SCHEMAS:
                made[key] = self._visit(value)
        _upgrade(made)
        _give_items(made)
        if isinstance(made.get("pattern"), str) and _FOREIGN_PATTERN.search(made["pattern"]):
            rule = f"It must match {made.pop('pattern')}"
            made["description"] = f"{made.get('description', '')} {rule}".lstrip()
        if self._renaming:
            self._rename(made)
        reference = made.get("$ref")
        is_local = isinstance(reference, str) and reference.startswith("#/")
        if self._hoisting and is_local and not _STABLE_REFERENCE.fullmatch(made["$ref"]):
            name = self._hoisted.setdefault(made["$ref"], f"corral-{len(self._hoisted) + 1}")
            made["$ref"] = f"#/$defs/{name}"
        return made

    def _rename(self, made: Json) -> None:
        if isinstance(made.get("properties"), dict):
            made["properties"] = {self._alias(name): s for name, s in made["properties"].items()}
        if isinstance(made.get("required"), list):
            made["required"] = [self._alias(str(name)) for name in made["required"]]

    def _alias(self, name: str) -> str:
        if 0 < len(name) <= _NAME_LENGTH and not _IN_NO_NAME.search(name):
            return name
        if name not in self._aliases:
            if not self._aliases:
                self._text = json.dumps(self._root)
            stem = _IN_NO_NAME.sub("_", name).strip("_")[: _NAME_LENGTH - 8] or "field"
            alias = stem
            if alias in self.originals or f'"{alias}"' in self._text:
                alias = f"{stem}_{len(self._aliases) + 2}"
            while alias in self.originals or f'"{alias}"' in self._text:
                alias += "_"
            self._aliases[name], self.originals[alias] = alias, name
        return self._aliases[name]


def _tidied(node: Json) -> Json:
    """Go servers write null for an empty keyword, and draft 3 marks each required property."""
    made = {
        key: value for key, value in node.items() if value is not None or key not in _NEVER_NULL
    }
    if isinstance(made.get("required"), bool):
        del made["required"]
    if "properties" in node and isinstance(made.setdefault("properties", {}), dict):
        listed = made.get("required", [])
        for name, schema in made["properties"].items():
            is_marked = isinstance(schema, dict) and schema.get("required") is True
            if is_marked and isinstance(listed, list) and name not in listed:
                listed = made["required"] = [*listed, name]
    return made


def _upgrade(made: Json) -> None:
    """From the spellings of earlier drafts."""
    if isinstance(made.get("items"), list):
        first, made["items"] = made["items"], made.pop("additionalItems", {})
        made |= {"prefixItems": first} if first else {}
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(made.get(flag), bool) and made.pop(flag) and bound in made:
            made[flag] = made.pop(bound)


def _give_items(made: Json) -> None:
    """OpenAI wants a schema in every array's `items`, and not a boolean."""
    types = made.get("type")
    if types != "array" and not (isinstance(types, list) and "array" in types):
        return
    if made.get("items") is False:
        first = made.get("prefixItems")
        most = len(first) if isinstance(first, list) else 0
        given = made.get("maxItems")
        made["maxItems"] = min(most, given) if isinstance(given, int) else most
    if isinstance(made.get("items", True), bool):
        made["items"] = {}


def accepted(tool: Tool, *, renaming: bool) -> Tool:
    """As a provider is shown it. Arguments are still checked against the original schema."""
    if tool.origin == "core" or tool.kind is not Kind.FUNCTION:
        return tool
    schema, description = Rewriter(tool.parameters, renaming=renaming).run(), tool.description
    rules = {key: schema[key] for key in _REFUSED_AT_THE_TOP if key in schema}
    if rules:
        rule = f"The arguments must also fit: {json.dumps(rules, ensure_ascii=False)}"
        description = "\n\n".join(filter(None, (description, rule)))
        rest = {key: value for key, value in schema.items() if key not in rules}
        schema = rest | {"properties": _branch_properties(schema) | schema["properties"]}
    return replace(tool, description=description, parameters=schema)


def _branch_properties(schema: Json) -> Json:
    found: dict[str, list[Any]] = {}
    for branch in choices_of(schema, [schema]):
        for name, choice in branch.get("properties", {}).items():
            if choice not in found.setdefault(name, []):
                found[name].append(choice)
    return {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in found.items()}


def original_names(tool: Tool) -> dict[str, str]:
    """Of its properties, by the names that `accepted` gives them when it is renaming."""
    if tool.origin == "core" or tool.kind is not Kind.FUNCTION:
        return {}
    rewriter = Rewriter(tool.parameters, renaming=True)
    rewriter.run()
    return rewriter.originals
