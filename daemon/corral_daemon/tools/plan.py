"""A step: the frozen tools and settings behind one model request."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from corral_daemon.tools import menu, search
from corral_daemon.tools.context import Context
from corral_daemon.tools.registry import Registry
from corral_daemon.tools.spec import Call, Exposure, Json, Kind, Skipped, Source, Tool

ToolSource = Callable[[Context], Iterable[Tool | Skipped]]

# For a model that cannot search, which would otherwise have no way to these tools.
_LISTED = {
    Exposure.DEFERRED: Exposure.DIRECT,
    Exposure.DEFERRED_MODEL_ONLY: Exposure.DIRECT_MODEL_ONLY,
}


@dataclass(frozen=True, eq=False)
class Step:
    context: Context
    registry: Registry

    @cached_property
    def menu(self) -> list[Json]:
        return menu.entries(tool for tool in self.registry if tool.surfaces.menu)

    def route(self, call: Call, source: Source) -> Tool | None:
        """To a caller that may not use it, a tool does not exist."""
        tool = self.registry.get(call.key)
        return (
            tool if tool and tool.kind is not Kind.HOSTED and tool.surfaces.admit(source) else None
        )


def plan(context: Context, sources: Iterable[ToolSource]) -> Step:
    registry = Registry(context.settings)
    searches = context.settings.provider.tool_search
    for source in sources:
        for tool in source(context):
            if not searches and isinstance(tool, Tool) and tool.exposure in _LISTED:
                tool = replace(tool, exposure=_LISTED[tool.exposure])
            registry.add(tool)
    _finalize(registry)
    return Step(context, registry)


def _finalize(registry: Registry) -> None:
    """Add the tools that depend on all the others. Allowing a tool allows the way to it."""
    if deferred := [tool for tool in registry if tool.surfaces.search and tool.key != search.KEY]:
        registry.insist(search.search_tool(deferred))
