"""What is registered: tools in order, keyed by namespace and name, and why others are not."""

from collections.abc import Iterator
from dataclasses import replace

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.settings import Settings
from corral_daemon.tools.spec import Exposure, Key, Kind, Skipped, Tool


class Registry:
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
            if (winner := self._tools.get(tool.key)) is None:
                self._tools[tool.key] = tool
            elif self._settings.strict_collisions and tool.kind is not Kind.HOSTED:
                message = f"the tool {tool.key} comes from both {winner.origin} and {tool.origin}"
                raise Refusal("tool_collision", message)
            else:
                self._skip(tool, "collision", f"it lost a collision to {winner.origin}")

    def insist(self, tool: Tool, *, first: bool = False) -> None:
        """Register one of the tools that the others are reached through, displacing a namesake."""
        if loser := self._tools.pop(tool.key, None):
            self._skip(loser, "collision", f"it lost a collision to {tool.origin}")
        self._tools = {tool.key: tool, **self._tools} if first else {**self._tools, tool.key: tool}

    def expose(self, key: Key, exposure: Exposure) -> None:
        self._tools[key] = replace(self._tools[key], exposure=exposure)

    def allows(self, key: Key) -> bool:
        names = (str(key), key.flat, f"{key.namespace or 'functions'}.*")
        return self._allowed is None or not self._allowed.isdisjoint(names)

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
