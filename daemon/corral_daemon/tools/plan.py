"""A step: the frozen tools and settings behind one model request."""

from collections.abc import Iterable
from dataclasses import dataclass

from corral_daemon.base.settings import Settings
from corral_daemon.process.environment import Environment
from corral_daemon.tools.registry import Registry
from corral_daemon.tools.spec import Json, Tool


@dataclass(frozen=True, eq=False)
class Step:
    settings: Settings
    environment: Environment
    registry: Registry
    menu: list[Json]


def plan(settings: Settings, environment: Environment, tools: Iterable[Tool]) -> Step:
    registry = Registry()
    for tool in tools:
        registry.add(tool)
    return Step(settings, environment, registry, [_menu_entry(tool) for tool in registry])


def _menu_entry(tool: Tool) -> Json:
    return {
        "type": "function",
        "name": tool.key.name,
        "description": tool.description,
        "strict": False,
        "parameters": tool.parameters,
    }
