"""A step as one provider sees it: its tools on the way out, and their calls on the way back."""

import json
from dataclasses import replace
from functools import cached_property

from corral_daemon.base.errors import Refusal
from corral_daemon.tools.formats import anthropic, chat, mcp, plain, responses, rewriting
from corral_daemon.tools.formats.format import Format
from corral_daemon.tools.formats.plain import Found, flat_names
from corral_daemon.tools.plan import Step
from corral_daemon.tools.spec import Call, Json, Key, Kind, Source, Tool

_FORMATS = {
    format.name: format for format in (responses.FORMAT, chat.FORMAT, anthropic.FORMAT, mcp.FORMAT)
}
_SUMMARY_LENGTH = 200


def format_named(name: str) -> Format:
    if name not in _FORMATS:
        raise Refusal("invalid_params", f"format is one of {', '.join(_FORMATS)}, not {name!r:.50}")
    return _FORMATS[name]


class Menu:
    def __init__(self, step: Step, format: Format, found: Found) -> None:
        provider, native = step.context.settings.provider, format is responses.FORMAT
        self.step = step = replace(step, format=format.name)
        self.format = format
        self._freeform = native and provider.freeform
        # The provider's own search loads namespaces, so it goes when they do.
        self._flat = not (native and provider.namespaces)
        self._found = found
        self._searches = found.searches
        tools = [tool for tool in step.registry if tool.surfaces.menu and step.has(tool)]
        if self._flat:
            deferred = {tool.key: tool for tool in step.registry if tool.surfaces.search}
            tools += (deferred[key] for key in found.beside(len(tools), deferred))
        self._tools = tools
        self.has_outside_tools = any(tool.origin != "core" for tool in tools)

    def entries(self) -> list[Json]:
        """Slow for many outside tools, whose schemas are rewritten. A thread may call it."""
        return self.format.entries(map(self._shown, self._tools))

    @property
    def outdated(self) -> bool:
        return self._flat and self._searches != self._found.searches

    def calls_in(self, items: list[Json]) -> list[Call]:
        """As the model made them."""
        calls: list[Call] = []
        for index, item in enumerate(items):
            try:
                calls += list(self.format.calls_in(item)) or self._refuse_foreign(item)
            except Refusal as refusal:
                raise Refusal(refusal.code, f"items[{index}]: {refusal.message}") from None
        return calls

    def resolve(self, made: Call) -> Call:
        """The call to the tool itself."""
        call = made
        if self._flat and made.key.namespace is None:
            call = replace(made, key=self._keys.get(made.key.name, made.key))
        tool = self.step.route(call, Source.MODEL)
        if tool and call.kind is Kind.FUNCTION:
            if tool.kind is Kind.SEARCH and self._flat:
                return replace(call, kind=Kind.SEARCH)
            if tool.kind is Kind.FREEFORM and not self._freeform:
                return plain.as_freeform(call)
            if self._flat:
                return plain.with_original_names(call, tool)
        return call

    def finish(self, made: Call, result: Json) -> Json:
        """Gives the result its `item`."""
        if self._flat and "tools" in result:
            result["output"] = self._take_found(result["tools"])
            made = replace(made, kind=Kind.FUNCTION)  # As the menu has it.
        result["item"] = self.format.item(made, result)
        return result

    @cached_property
    def _names(self) -> dict[Key, str]:
        """Deferred tools count too, so that finding one renames no other."""
        keys = [tool.key for tool in self.step.registry if tool.surfaces.admit(Source.MODEL)]
        return flat_names(keys, self.format.name_length)

    @cached_property
    def _keys(self) -> dict[str, Key]:
        return {name: key for key, name in self._names.items()}

    def _shown(self, tool: Tool) -> Tool:
        tool = rewriting.accepted(tool, renaming=self._flat)
        if tool.kind is Kind.FREEFORM and not self._freeform:
            tool = plain.as_function(tool)
        return plain.flattened(tool, self._names[tool.key]) if self._flat else tool

    def _take_found(self, specs: list[Json]) -> str:
        """The next menu has the schemas, so the model need not read them twice."""
        found = {
            Key(entry["name"] if "tools" in entry else None, spec["name"]): spec["description"]
            for entry in specs
            for spec in entry.get("tools", [entry])
        }
        self._found.add(list(found))
        listed = [
            {"name": self._names[key], "description": description[:_SUMMARY_LENGTH]}
            for key, description in found.items()
        ]
        return json.dumps(listed, ensure_ascii=False)

    def _refuse_foreign(self, item: Json) -> list[Call]:
        """Passing over another format's call would look like a model that has finished."""
        for other in _FORMATS.values():
            if any(other.calls_in(item)):
                message = f"this call is in the format {other.name!r}, and the step was opened with"
                raise Refusal("invalid_params", f"{message} {self.format.name!r}")
        return []
