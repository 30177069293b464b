"""What is registered: tools in order, keyed by namespace and name."""

from collections.abc import Iterator

from corral_daemon.tools.spec import Key, Tool


class Registry:
    def __init__(self) -> None:
        self._tools: dict[Key, Tool] = {}

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._tools.values())

    def add(self, tool: Tool) -> None:
        self._tools.setdefault(tool.key, tool)

    def get(self, key: Key) -> Tool | None:
        return self._tools.get(key)
