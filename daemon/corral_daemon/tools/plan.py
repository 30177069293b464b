"""A step: the frozen tools and settings behind one model request."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from corral_daemon.tools import menu, search
from corral_daemon.tools.context import Context
from corral_daemon.tools.registry import Registry
from corral_daemon.tools.spec import Call, Json, Kind, Skipped, Source, Tool

ToolSource = Callable[[Context], Iterable[Tool | Skipped]]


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
    for source in sources:
        for tool in source(context):
            registry.add(tool)
    _finalize(registry)
    return Step(context, registry)


def _finalize(registry: Registry) -> None:
    """Add the tools that depend on all the others. Allowing a tool allows the way to it."""
    if deferred := [tool for tool in registry if tool.surfaces.search and tool.key != search.KEY]:
        registry.insist(search.search_tool(deferred))
