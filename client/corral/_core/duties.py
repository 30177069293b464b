"""What the client does for a session: runs its tools, asks its user, and hosts its agents."""

import threading
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from ..functions import Tool
from ..results import ApprovalRequest, Decision, Question
from .connection import Connection, Handler, Params
from .toolbox import Table, Toolbox, invoke

if TYPE_CHECKING:
    from .agent import Agent

# Each may be a plain function or, under `corral.aio`, an async one.
Answer = Decision | tuple[Decision, str]  # With a reason for the model.
OnApproval = Callable[[ApprovalRequest], Answer | Awaitable[Answer]]
OnInput = Callable[[list[Question]], Any]
OnAgent = Callable[[Any], Any]
Face = Callable[["Agent"], object]


class Duties:
    def __init__(
        self,
        connection: Connection,
        tools: Table,
        on_approval: OnApproval | None,
        on_input: OnInput | None,
        on_agent: OnAgent | None,
        face: Face,
    ) -> None:
        self.toolbox = Toolbox(tools)
        self._connection = connection
        self._on_approval = on_approval
        self.asks = on_approval is not None  # Whether approvals may be requested.
        self._on_input = on_input
        self._on_agent = on_agent
        self.face = face
        self._children: dict[str, Agent] = {}
        self._parent: Duties | None = None

    @property
    def any(self) -> bool:
        return bool(self.toolbox.current or self.asks or self._on_input or self._on_agent)

    def declare(self, settings: Params, tools: Table | None, *, opening: bool = False) -> Params:
        """Adds to `settings` what tells the daemon of these duties."""
        if tools is not None:
            declared = [tool.declaration for tool in tools.values()]
            settings["dynamic_tools"] = declared + list(settings.get("dynamic_tools") or ())
        if opening and self._on_approval:
            settings.setdefault("approval", "on-request")
        # Even with no handler, someone must be listening to refuse.
        self.asks |= settings.get("approval", "never") != "never"
        handlers = {"request_user_input": self._on_input, "collaboration": self._on_agent}
        features = {name: True for name, handler in handlers.items() if handler}
        if features and (opening or "features" in settings):
            settings["features"] = {**features, **(settings.get("features") or {})}
        return settings

    def handler(self, method: str, request: Params, cancelled: threading.Event) -> Handler | None:
        if method == "tool.invoke" and (tool := self._find(request)):
            return partial(invoke, self._connection, tool, cancelled)
        if method == "approval.request" and self._on_approval:
            return partial(self._approve, self._on_approval, cancelled)
        if method == "input.request" and self._on_input:
            return partial(self._ask, self._on_input)
        if method == "agent.run" and self._on_agent:
            # Not in the handler's task, which the child's next event could overtake.
            self._adopt(request, self._on_agent).begin_turn()
            return _accept
        return None

    def notice(self, event: Params) -> None:
        if event["type"] == "agent.resume" and self._on_agent:
            agent = self._adopt(event, self._on_agent)
            if event["state"] == "running":
                agent.begin_turn(resumed=True)
        elif child := self._children.get(event.get("agent", "")):
            if event["type"] == "agent.followup":
                child.task = event["task"]
                child.begin_turn()
            elif event["type"] == "agent.interrupt":
                child.interrupt()
            elif event["type"] == "agent.close":
                self._children.pop(child.session.id).interrupt()
                self._connection.forget(child.session.id)

    def _find(self, request: Params) -> Tool[..., Any] | None:
        """A child takes on its parent's new tools when the parent gives up a right."""
        return self.toolbox.find(request) or (self._parent._find(request) if self._parent else None)

    def _adopt(self, fields: Params, on_agent: OnAgent) -> "Agent":
        from .agent import Agent  # It has a Session, which has Duties.

        tools = self.toolbox.of_call(fields["call_id"])
        duties = Duties(
            self._connection, tools, self._on_approval, self._on_input, on_agent, self.face
        )
        duties._parent = self
        self._connection.adopt(fields["agent"], fields["session"])
        self._connection.delegate(fields["agent"], duties)
        agent = self._children[fields["agent"]] = Agent(self._connection, fields, duties, on_agent)
        return agent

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


async def _accept(request: Params) -> Params:
    return {}
