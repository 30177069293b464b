"""The tools that a step's scripts can call, under the names that they have there."""

import itertools
from collections.abc import Iterable
from functools import cached_property

from corral_daemon.handlers.code import protocol, values
from corral_daemon.handlers.code.typescript import comment
from corral_daemon.tools.spec import Tool


class Catalog:
    def __init__(self, tools: Iterable[Tool]) -> None:
        self.tools: dict[str, Tool] = {}
        listed = list(tools)
        own_names = {tool.key.flat for tool in listed}
        for tool in listed:
            # A name that had to change gives way to one that is a tool's own.
            wanted = _identifier(tool.key.flat)
            numbered = (f"{wanted}_{number}" for number in itertools.count(2))
            for name in itertools.chain([wanted], numbered):
                if name not in self.tools and (name == tool.key.flat or name not in own_names):
                    self.tools[name] = tool
                    break

    def declarations(self) -> str:
        """For the description of `exec`. It leaves out what the model is meant to look up."""
        shown = {name: tool for name, tool in self.tools.items() if not tool.surfaces.search}
        used = set(map(values.result_type, shown.values()))
        parts = [text for name, text in values.RESULT_TYPES.items() if name in used]
        introduced = set()
        for name, tool in shown.items():
            if tool.namespace_description.strip() and tool.key.namespace not in introduced:
                introduced.add(tool.key.namespace)
                about = f"About {tool.key.namespace}: {tool.namespace_description}"
                parts.append(comment(about).rstrip())
            parts.append(comment(tool.description) + _signature(name, tool))
        return "\n\n".join(parts)

    @cached_property
    def messages(self) -> bytes:
        """What a host needs for `tools` and ALL_TOOLS."""
        described = [
            {"name": name, "description": f"{tool.description}\n\n{_signature(name, tool)}".strip()}
            for name, tool in self.tools.items()
        ]
        return protocol.encode("names", list(self.tools)) + protocol.encode("catalog", described)


def _identifier(flat: str) -> str:
    return ("_" if flat[0].isdigit() else "") + flat.replace("-", "_")


def _signature(name: str, tool: Tool) -> str:
    return f"tools.{name}({values.parameter_of(tool)}): Promise<{values.result_type(tool)}>;"
