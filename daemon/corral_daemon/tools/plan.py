"""A step: the frozen tools and settings behind one model request.

Tools come and go while a model thinks, as servers start and clients change settings. Its calls must
still mean what its menu said. So all sources are read into a registry once, and the step keeps it.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NoReturn

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.settings import Settings
from corral_daemon.tools import search, warnings
from corral_daemon.tools.context import Context
from corral_daemon.tools.spec import Call, Exposure, Json, Key, Kind, Skipped, Source, Tool

ToolSource = Callable[[Context], Iterable[Tool | Skipped]]
# Gives the tools that head the menu and describe all the others, as code mode's do.
Front = Callable[[Context, "Registry"], Iterable[Tool | Skipped]]

# For a model that cannot search, which would otherwise have no way to these tools.
_LISTED = {
    Exposure.DEFERRED: Exposure.DIRECT,
    Exposure.DEFERRED_MODEL_ONLY: Exposure.DIRECT_MODEL_ONLY,
}

WEB_RUN = Key("web", "run")
_WEB_SEARCH = Key(None, "web_search")
_PROVIDER = "the provider"


class Registry:
    """Tools in order, keyed by namespace and name, and the reasons why others were left out."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._allowed = None if settings.allowed_tools is None else set(settings.allowed_tools)
        self._tools: dict[Key, Tool] = {}
        self.skipped: list[Skipped] = []

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._tools.values())

    def get(self, key: Key) -> Tool | None:
        return self._tools.get(key)

    def add(self, tool: Tool | Skipped) -> None:
        """The first registration wins."""
        if isinstance(tool, Skipped):
            self.skipped.append(tool)
        elif self._admits(tool):
            winner = self._tools.get(tool.key)
            if winner and winner.gives_way:
                self._skip(self._tools.pop(tool.key), "off", f"{tool.origin} has that name")
                winner = None
            if (
                tool.kind is Kind.HOSTED
                and (rival := self._tools.get(WEB_RUN))
                and rival.searches_web
            ):
                self._skip(tool, "off", f"{WEB_RUN} of {rival.origin} takes its place")
            elif winner is None:
                self._tools[tool.key] = tool
            else:
                self._collide(tool, winner.origin)

    def force(self, tool: Tool, *, first: bool = False) -> None:
        """Register one of the tools that the others are reached through, displacing a namesake."""
        self.displace(tool.key)
        self._tools = {tool.key: tool, **self._tools} if first else {**self._tools, tool.key: tool}

    def displace(self, key: Key) -> None:
        """Make way for a core tool."""
        if key in self._tools:
            self._collide(self._tools.pop(key), "core")

    def _collide(self, loser: Tool, winner: str) -> None:
        if self._settings.strict_collisions and loser.kind is not Kind.HOSTED:
            message = f"the tool {loser.key} comes from both {winner} and {loser.origin}"
            raise Refusal("tool_collision", message)
        self._skip(loser, "collision", f"it lost a collision to {winner}")

    def expose(self, key: Key, exposure: Exposure) -> None:
        self._tools[key] = replace(self._tools[key], exposure=exposure)

    def allows(self, key: Key) -> bool:
        return self._allowed is None or not self._allowed.isdisjoint(warnings.allowing(key))

    def _admits(self, tool: Tool) -> bool:
        if self._settings.restricted and not tool.for_reviewers:
            self._skip(tool, "not_allowed", "the session is restricted")
        elif not self.allows(tool.key):
            self._skip(tool, "not_allowed", "it is not in allowed_tools")
        elif len(self._tools) >= limits.TOOLS:
            self._skip(tool, "invalid", f"a step has at most {limits.TOOLS} tools")
        else:
            return True
        return False

    def _skip(self, tool: Tool, state: str, reason: str) -> None:
        self.skipped.append(Skipped(tool.key, tool.origin, state, reason))


@dataclass(frozen=True, eq=False)
class Step:
    context: Context
    registry: Registry
    # What `code_mode = only` has taken from the model. A program's own calls, which name no step,
    # still reach these.
    withdrawn: frozenset[Key] = frozenset()
    format: str | None = None  # Of the model's menu. A program's own calls have none.

    def has(self, tool: Tool) -> bool:
        return tool.formats is None or self.format is None or self.format in tool.formats

    @cached_property
    def flat_names(self) -> frozenset[str]:
        return frozenset(tool.key.flat for tool in self.registry)

    def warnings(self, *, all_listed: bool) -> list[tuple[str, str]]:
        keys = [tool.key for tool in self.registry]
        keys += [skipped.key for skipped in self.registry.skipped if skipped.state != "warning"]
        return warnings.find(self.context, keys, all_listed=all_listed)

    def route(self, call: Call, source: Source) -> Tool | None:
        """To a caller that may not use it, a tool does not exist."""
        tool = self.registry.get(call.key)
        if tool is None or tool.kind is Kind.HOSTED or (tool.formats and not self.has(tool)):
            return None
        by_program = self.format is None and call.key in self.withdrawn
        return tool if by_program or tool.surfaces.admit(source) else None


def plan(context: Context, sources: Iterable[ToolSource], front: Front | None = None) -> Step:
    registry = Registry(context.settings)
    searches = context.settings.provider.tool_search
    for source in sources:
        for tool in source(context):
            if not searches and isinstance(tool, Tool) and tool.exposure in _LISTED:
                tool = replace(tool, exposure=_LISTED[tool.exposure])
            registry.add(tool)
    scripts_only = context.settings.code_mode == "only"
    needs_search = _make_way_for_search(registry, scripts_only)
    # The rest depend on all the others. Allowing a tool allows the way to it.
    for tool in reversed(list(front(context, registry) if front else ())):
        if isinstance(tool, Tool):
            registry.force(tool, first=True)
        else:
            registry.add(tool)
    withdrawn = _withdraw(registry) if scripts_only else frozenset()
    if needs_search:
        registry.force(search.search_tool([tool for tool in registry if tool.surfaces.search]))
    return Step(context, registry, withdrawn)


def _withdraw(registry: Registry) -> frozenset[Key]:
    """Leave the model only what scripts cannot call."""
    both = [tool for tool in registry if tool.surfaces.script and tool.surfaces.admit(Source.MODEL)]
    for tool in both:
        registry.expose(tool.key, Exposure.CODE_MODE_ONLY)
    return frozenset(tool.key for tool in both)


def _make_way_for_search(registry: Registry, scripts_only: bool) -> bool:
    """Whether the step gets tool_search, which takes the namespace of its name too."""
    needed = any(
        tool.surfaces.search
        and tool.key != search.KEY
        and not (scripts_only and tool.surfaces.script)
        for tool in registry
    )
    for tool in list(registry) if needed else ():
        if search.KEY.name == (tool.key.namespace or tool.key.name):
            registry.displace(tool.key)
    return needed


def _never(_: object) -> NoReturn:
    raise AssertionError("a hosted tool was dispatched")


def hosted_tools(context: Context) -> Iterator[Tool | Skipped]:
    """Those that the provider runs: they are in the menu, and are never dispatched.

    They come last, so a `web_search` from anywhere else takes its place.
    """
    settings = context.settings
    if not settings.provider.web_search:
        yield Skipped(_WEB_SEARCH, _PROVIDER, "off", "provider.web_search is not set")
    elif settings.web_search == "disabled":
        yield Skipped(_WEB_SEARCH, _PROVIDER, "off", "web_search is disabled")
    else:
        yield Tool(
            key=_WEB_SEARCH,
            kind=Kind.HOSTED,
            description="",
            parameters={"type": "web_search", "external_web_access": settings.web_search == "live"},
            parse=_never,
            run=_never,
            exposure=Exposure.DIRECT_MODEL_ONLY,
            origin=_PROVIDER,
        )


def _standing(tool: Tool, step: Step) -> tuple[str, str]:
    if tool.kind is Kind.HOSTED:
        return "hosted", "it is in the menu, and the provider runs it"
    if tool.formats:
        return "listed", f"it is in the menus of the formats {' and '.join(tool.formats)}"
    if tool.surfaces.menu:
        return "listed", "it is in the menu"
    if tool.surfaces.search:
        return "deferred", "it is not in the menu, and tool_search finds it"
    if tool.key in step.withdrawn:
        return "code_mode_only", "code_mode is `only`, so the model calls it from a script"
    if tool.surfaces.script:
        return "code_mode_only", "only a script in code mode can call it"
    return "hidden", "it is registered, and nothing can see or call it"


def _entry(key: Key, origin: str | None, state: str, reason: str, tool: Tool | None = None) -> Json:
    return {
        "name": key.name,
        "namespace": key.namespace,
        "origin": origin,
        "state": state,
        "reason": reason,
        "exposure": tool.exposure if tool else None,
        "description": tool.description if tool else None,
    }


def _is_silent(skipped: Skipped) -> bool:
    return skipped.key.name == "*" or skipped.state == "unavailable"


def explain(step: Step, name: str | None = None) -> list[Json]:
    """Why each tool that a source offered is in the step or is not, or only those of this name."""

    def wanted(key: Key) -> bool:
        return name in (None, key.name, str(key), key.flat, key.namespace)

    found = [
        _entry(t.key, t.origin, *_standing(t, step), t) for t in step.registry if wanted(t.key)
    ]
    found += [_entry(*skipped) for skipped in step.registry.skipped if wanted(skipped.key)]
    for setting, text in step.warnings(all_listed=True):
        if name in (None, setting):
            found.append(_entry(Key(None, setting), None, "warning", text))
    if name and not found:
        # It may be a tool of a server or an extension that has not said what it offers.
        silent = [_entry(*skipped) for skipped in step.registry.skipped if _is_silent(skipped)]
        return [_entry(Key(None, name), None, "unknown", "it was never registered"), *silent]
    return found
