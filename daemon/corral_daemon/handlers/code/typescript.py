"""A JSON schema as a TypeScript type, for the model to read."""

import json
import re
from typing import Any

from corral_daemon.tools.spec import Json

_IDENTIFIER = re.compile(r"[A-Za-z_$][A-Za-z0-9_$]*")
_PRIMITIVES = {
    "string": "string",
    "integer": "number",
    "number": "number",
    "boolean": "boolean",
    "null": "null",
}
_DEPTH = 16
# References can make a small schema expand exponentially, so only so much comes through them.
_REFERRED_CHARACTERS = 20_000


def type_of(schema: Json) -> str:
    return _Writer(schema).write(schema, "", 0)


def comment(text: Any, indent: str = "") -> str:
    lines = text.strip().splitlines() if isinstance(text, str) else []
    return "".join(f"{indent}// {line}".rstrip() + "\n" for line in lines)


class _Writer:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._following: list[str] = []
        self._referred = 0

    def write(self, schema: Any, indent: str, depth: int) -> str:
        if not isinstance(schema, dict) or depth > _DEPTH:
            return "never" if schema is False else "unknown"
        parts = [self._own(schema, indent, depth + 1)]
        if isinstance(reference := schema.get("$ref"), str):
            parts.append(self._follow(reference, indent, depth + 1))
        for keyword in ("anyOf", "oneOf"):
            choices = [self.write(s, indent, depth + 1) for s in _listed(schema.get(keyword))]
            parts.append(_union(choices))
        parts += [self.write(s, indent, depth + 1) for s in _listed(schema.get("allOf"))]
        known = [part for part in parts if part != "unknown"]
        if len(known) > 1:
            return " & ".join(f"({part})" if " | " in part else part for part in known)
        return known[0] if known else "unknown"

    def _own(self, schema: Json, indent: str, depth: int) -> str:
        if values := [schema["const"]] if "const" in schema else _listed(schema.get("enum")):
            return _union([json.dumps(value, ensure_ascii=False) for value in values])
        implied = "object" if "properties" in schema else "array" if "items" in schema else None
        kind = schema.get("type", implied)
        kinds = dict.fromkeys(map(str, _listed(kind) or [kind]))
        return _union([self._of_kind(kind, schema, indent, depth) for kind in kinds])

    def _of_kind(self, kind: str, schema: Json, indent: str, depth: int) -> str:
        if kind == "object":
            return self._object(schema, indent, depth)
        if kind != "array":
            return _PRIMITIVES.get(kind, "unknown")
        if fixed := _listed(schema.get("prefixItems", schema.get("items"))):
            return f"[{', '.join(self.write(item, indent, depth) for item in fixed)}]"
        return f"Array<{self.write(schema.get('items'), indent, depth)}>"

    def _object(self, schema: Json, indent: str, depth: int) -> str:
        properties, rest = schema.get("properties"), schema.get("additionalProperties")
        if not (properties and isinstance(properties, dict)):
            if rest is False or (rest is None and properties is not None):
                return "{}"
            return f"Record<string, {self.write(rest, indent, depth)}>"
        required = set(map(str, _listed(schema.get("required"))))
        inner, lines = indent + "  ", []
        for name, member in properties.items():
            about = comment(member.get("description"), inner) if isinstance(member, dict) else ""
            key = name if _IDENTIFIER.fullmatch(name) else json.dumps(name, ensure_ascii=False)
            mark = "" if name in required else "?"
            lines.append(f"{about}{inner}{key}{mark}: {self.write(member, inner, depth)};\n")
        if isinstance(rest, dict):
            lines.append(f"{inner}[key: string]: {self.write(rest, inner, depth)};\n")
        return f"{{\n{''.join(lines)}{indent}}}"

    def _follow(self, reference: str, indent: str, depth: int) -> str:
        start, *steps = reference.split("/")
        if start != "#" or reference in self._following or self._referred > _REFERRED_CHARACTERS:
            return "unknown"
        target: Any = self._root
        for step in steps:
            name = step.replace("~1", "/").replace("~0", "~")
            target = target.get(name) if isinstance(target, dict) else None
        self._following.append(reference)
        written = self.write(target, indent, depth)
        self._following.pop()
        self._referred += len(written)
        return written


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _union(choices: list[str]) -> str:
    return "unknown" if not choices or "unknown" in choices else " | ".join(dict.fromkeys(choices))
