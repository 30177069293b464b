"""The functions behind a session's dynamic tools."""

import logging
import threading
from collections.abc import Iterable
from typing import Any

from ..functions import Tool, ToolCall, describe_error, output_of
from .connection import Connection, Params

Tools = Iterable[Tool[..., Any]]
Table = dict[tuple[str | None, str], Tool[..., Any]]

# More than the daemon keeps open.
REMEMBERED_STEPS = 64


def table_of(connection: Connection, tools: Tools) -> Table:
    table: Table = {}
    for tool in tools:
        if not isinstance(tool, Tool):
            raise TypeError(f"{tool!r} is not a tool; decorate it with corral.tool")
        if tool.is_async and not connection.is_async:
            raise TypeError(f"{tool.declaration['name']} is async, and so needs corral.aio")
        if table.setdefault(_key(tool.declaration), tool) is not tool:
            raise ValueError(f"two tools are named {tool.declaration['name']}")
    return table


def _key(fields: Params) -> tuple[str | None, str]:
    namespace = fields.get("namespace")
    return None if namespace in ("", "functions") else namespace, fields.get("name", "")


class Toolbox:
    """A call under a step runs the function that the step had, whatever has replaced it since."""

    def __init__(self, current: Table) -> None:
        self.current = current
        self._steps: dict[int, Table] = {}
        self._calls: dict[str, Table] = {}

    def freeze(self, step: int) -> None:
        self._steps[step] = self.current
        self._steps.pop(step - REMEMBERED_STEPS, None)

    def begin(self, step: int | None, call_ids: Iterable[str]) -> list[str]:
        """Returns what `end` takes."""
        table = self._steps.get(step or 0, self.current)
        added = []
        for id in call_ids:
            # An id that is in use, or is no string, is the daemon's to refuse.
            if isinstance(id, str) and id not in self._calls:
                self._calls[id] = table
                added.append(id)
        return added

    def end(self, call_ids: list[str]) -> None:
        for id in call_ids:
            self._calls.pop(id, None)

    def find(self, request: Params) -> Tool[..., Any] | None:
        return self.of_call(request["call_id"]).get(_key(request))

    def of_call(self, call_id: str) -> Table:
        return self._calls.get(call_id, self.current)


async def invoke(
    connection: Connection, tool: Tool[..., Any], cancelled: threading.Event, request: Params
) -> Params:
    """Answers `tool.invoke`."""
    call = ToolCall(request["session"], request["call_id"], request["extra"], cancelled)
    try:
        value = await connection.run(tool.bind(request["arguments"], call))
        return {"output": output_of(value), "success": True}
    except (Exception, SystemExit) as error:
        logging.getLogger("corral").info("the tool %s raised", request["name"], exc_info=True)
        return {"output": describe_error(error), "success": False}
