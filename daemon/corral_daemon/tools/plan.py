"""A step: the frozen tools and settings behind one model request."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from corral_daemon.tools import search
from corral_daemon.tools.context import Context
from corral_daemon.tools.registry import Registry
from corral_daemon.tools.spec import Call, Exposure, Key, Kind, Skipped, Source, Tool

ToolSource = Callable[[Context], Iterable[Tool | Skipped]]
# Gives the tools that stand first, and that are made from all the others.
Front = Callable[[Context, Registry], Iterable[Tool | Skipped]]

# For a model that cannot search, which would otherwise have no way to these tools.
_LISTED = {
    Exposure.DEFERRED: Exposure.DIRECT,
    Exposure.DEFERRED_MODEL_ONLY: Exposure.DIRECT_MODEL_ONLY,
}


@dataclass(frozen=True, eq=False)
class Step:
    context: Context
    registry: Registry
    # What `code_mode = only` has taken from the model. A program's own calls, which name no step,
    # still reach these.
    withdrawn: frozenset[Key] = frozenset()
    open_to_programs: bool = True

    @property
    def for_model(self) -> "Step":
        return self._for_model if self.withdrawn else self

    @cached_property
    def _for_model(self) -> "Step":
        return replace(self, open_to_programs=False)

    def route(self, call: Call, source: Source) -> Tool | None:
        """To a caller that may not use it, a tool does not exist."""
        tool = self.registry.get(call.key)
        if tool is None or tool.kind is Kind.HOSTED:
            return None
        by_program = self.open_to_programs and call.key in self.withdrawn
        return tool if by_program or tool.surfaces.admit(source) else None


def plan(context: Context, sources: Iterable[ToolSource], front: Front | None = None) -> Step:
    registry = Registry(context.settings)
    searches = context.settings.provider.tool_search
    for source in sources:
        for tool in source(context):
            if not searches and isinstance(tool, Tool) and tool.exposure in _LISTED:
                tool = replace(tool, exposure=_LISTED[tool.exposure])
            registry.add(tool)
    # The rest depend on all the others. Allowing a tool allows the way to it.
    for tool in reversed(list(front(context, registry) if front else ())):
        if isinstance(tool, Tool):
            registry.insist(tool, first=True)
        else:
            registry.add(tool)
    withdrawn = _withdraw(registry) if context.settings.code_mode == "only" else frozenset()
    _add_search(registry)
    return Step(context, registry, withdrawn)


def _withdraw(registry: Registry) -> frozenset[Key]:
    """Leave the model only what scripts cannot call."""
    both = [tool for tool in registry if all(map(tool.surfaces.admit, Source))]
    for tool in both:
        registry.expose(tool.key, Exposure.CODE_MODE_ONLY)
    return frozenset(tool.key for tool in both)


def _add_search(registry: Registry) -> None:
    if deferred := [tool for tool in registry if tool.surfaces.search and tool.key != search.KEY]:
        registry.insist(search.search_tool(deferred))
