"""What the client does when a session's daemon asks: it runs tools, and asks its user."""

import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import Any, Protocol

from ..functions import Tool, ToolCall, describe_error, output_of
from ..results import ApprovalRequest, Decision, Elicitation, PluginSuggestion, Question
from .connection import Connection, Handler, Params, log

Tools = Iterable[Tool[..., Any]]
Table = dict[tuple[str | None, str], Tool[..., Any]]
# Each may be a plain function or, under `corral.aio`, an async one.
Answer = Decision | tuple[Decision, str]  # With a reason for the model.
OnApproval = Callable[[ApprovalRequest], Answer | Awaitable[Answer]]
OnInput = Callable[[list[Question]], Any]
OnElicitation = Callable[[Elicitation], Any]
OnPlugin = Callable[[PluginSuggestion], Any]
OnAgent = Callable[[Any], Any]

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


async def _invoke(
    connection: Connection, tool: Tool[..., Any], cancelled: threading.Event, request: Params
) -> Params:
    """Answers `tool.invoke`."""
    call = ToolCall(request["session"], request["call_id"], request["extra"], cancelled)
    try:
        value = await connection.run(tool.bind(request["arguments"], call))
        return {"output": output_of(value), "success": True}
    except (Exception, SystemExit) as error:
        log().info("the tool %s raised", request["name"], exc_info=True)
        return {"output": describe_error(error), "success": False}


class AgentHost(Protocol):
    """Runs a session's child agents."""

    def start(self, request: Params) -> None: ...
    def take_event(self, event: Params) -> None: ...


class Callbacks:
    """The user's functions for one session."""

    def __init__(
        self,
        connection: Connection,
        tools: Table,
        on_approval: OnApproval | None,
        on_input: OnInput | None,
    ) -> None:
        self.toolbox = Toolbox(tools)
        self.agents: AgentHost | None = None
        self.on_elicitation: OnElicitation | None = None
        self.on_plugin: OnPlugin | None = None
        self.asks = on_approval is not None  # Whether approvals may be requested.
        self._connection = connection
        self._on_approval = on_approval
        self._on_input = on_input
        self._parent: Callbacks | None = None

    @property
    def any(self) -> bool:
        handlers = self._on_input, self.on_elicitation, self.on_plugin, self.agents
        return bool(self.toolbox.current or self.asks or any(handlers))

    def for_child(self, call_id: str) -> "Callbacks":
        """Those of the agent that this call has spawned."""
        tools = self.toolbox.of_call(call_id)
        child = Callbacks(self._connection, tools, self._on_approval, self._on_input)
        child.on_elicitation, child.on_plugin = self.on_elicitation, self.on_plugin
        child._parent = self
        return child

    def declare(self, settings: Params, tools: Table | None, *, opening: bool = False) -> Params:
        """Adds to `settings` what tells the daemon of these callbacks."""
        if tools is not None:
            declared = [tool.declaration for tool in tools.values()]
            settings["dynamic_tools"] = declared + list(settings.get("dynamic_tools") or ())
        if opening and self._on_approval:
            settings.setdefault("approval", "on-request")
        # Even with no handler, someone must be listening to refuse.
        self.asks |= settings.get("approval", "never") != "never"
        handlers = {
            "request_user_input": self._on_input,
            "mcp_elicitation": self.on_elicitation,
            "collaboration": self.agents,
        }
        features = {name: True for name, handler in handlers.items() if handler}
        if features and (opening or "features" in settings):
            settings["features"] = {**features, **(settings.get("features") or {})}
        return settings

    def handler(self, method: str, request: Params, cancelled: threading.Event) -> Handler | None:
        if method == "tool.invoke":
            tool = self._find(request)
            return partial(_invoke, self._connection, tool, cancelled) if tool else None
        if method == "approval.request" and self._on_approval:
            return partial(self._approve, self._on_approval, cancelled)
        if method == "input.request" and self._on_input:
            return partial(self._ask, self._on_input)
        if method == "elicitation.request" and self.on_elicitation:
            return partial(self._elicit, self.on_elicitation)
        if method == "plugin.install" and self.on_plugin:
            return partial(self._install, self.on_plugin)
        if method == "agent.run" and self.agents:
            # Not in the handler's task, which the child's next event could overtake.
            self.agents.start(request)
            return _accept
        return None

    def take_agent_event(self, event: Params) -> None:
        if self.agents:
            self.agents.take_event(event)

    def _find(self, request: Params) -> Tool[..., Any] | None:
        """A child takes on its parent's new tools when the parent gives up a right."""
        tool = self.toolbox.find(request)
        if tool is None and self._parent:
            return self._parent._find(request)
        return tool

    async def _approve(
        self, on_approval: OnApproval, cancelled: threading.Event, fields: Params
    ) -> Params:
        request = ApprovalRequest.from_wire({**fields, "cancelled": cancelled})
        answer = await self._connection.run(partial(on_approval, request))
        decision, reason = answer if isinstance(answer, tuple) else (answer, None)
        return {"decision": decision, "reason": reason}

    async def _ask(self, on_input: OnInput, request: Params) -> Params:
        questions = [Question.from_wire(question) for question in request["questions"]]
        answers: Mapping[str, object] = await self._connection.run(partial(on_input, questions))
        return {"answers": dict(answers)}

    async def _elicit(self, on_elicitation: OnElicitation, request: Params) -> Params:
        answer = await self._connection.run(partial(on_elicitation, Elicitation.from_wire(request)))
        if isinstance(answer, Mapping):
            return {"action": "accept", "content": dict(answer)}
        return {"action": "cancel" if answer is None else "accept" if answer is True else "decline"}

    async def _install(self, on_plugin: OnPlugin, request: Params) -> Params:
        answer = await self._connection.run(partial(on_plugin, PluginSuggestion.from_wire(request)))
        return {"installed": bool(answer)}


async def _accept(request: Params) -> Params:
    return {}
