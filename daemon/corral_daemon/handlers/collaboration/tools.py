"""spawn_agent and its family: what the model is told, their arguments, and how they run."""

import json
from collections.abc import Awaitable, Callable, Iterator
from typing import Annotated, NamedTuple

import trio
from msgspec import Meta, Struct

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.text import within
from corral_daemon.handlers.collaboration.agent import Agent
from corral_daemon.tools.arguments import parser
from corral_daemon.tools.context import Context
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.spec import (
    Exposure,
    Json,
    Key,
    Outcome,
    Skipped,
    Tool,
    object_schema,
    typed,
)

_NAMESPACE = "collaboration"
_DESCRIPTION = "Hand work to other agents, which share your workspace and run alongside you."
_WAIT_MS = 30_000
_LONGEST_WAIT_MS = 3_600_000

_Text = Annotated[str, Meta(min_length=1, max_length=limits.AGENT_MESSAGE_CHARACTERS)]
_Word = Annotated[str, Meta(max_length=limits.ID_LENGTH)]


class Spawn(Struct):
    task_name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}\Z")]
    message: _Text
    fork_turns: _Word | int | None = None
    model: _Word | None = None
    reasoning_effort: _Word | None = None


class _Target(Struct):
    target: str


class _Message(_Target):
    message: _Text


class _Wait(Struct):
    timeout_ms: Annotated[float, Meta(ge=0)] = _WAIT_MS


class _List(Struct):
    path_prefix: str = ""


class _Spec(NamedTuple):
    description: str
    parameters: Json
    arguments: type


_TARGET = typed("string", "The name of a child of yours, or a full path such as /root/review.")

_SPECS = {
    "spawn_agent": _Spec(
        "Starts an agent on a task, and returns at once. Its answer comes to you as a message.",
        object_schema(
            ["task_name", "message"],
            task_name=typed("string", "Its name: up to 64 letters, digits, `_` or `-`."),
            message=typed("string", "The task, with all that it needs to know."),
            fork_turns=typed("string", "Your turns that it sees: `none`, `all` or a number."),
            model=typed("string", "Leave this out unless the user asked for another model."),
            reasoning_effort=typed("string", "Leave this out unless the user asked for a level."),
        ),
        Spawn,
    ),
    "send_message": _Spec(
        "Leaves a message for an agent. One that is idle reads it with its next task.",
        object_schema(["target", "message"], target=_TARGET, message=typed("string", "The text.")),
        _Message,
    ),
    "followup_task": _Spec(
        "Gives another task to an agent beneath you, and wakes it if it is idle.",
        object_schema(["target", "message"], target=_TARGET, message=typed("string", "The task.")),
        _Message,
    ),
    "wait_agent": _Spec(
        "Waits for messages and answers from other agents, and returns those that have come.",
        object_schema(
            [], timeout_ms=typed("number", f"Default: {_WAIT_MS}. At most {_LONGEST_WAIT_MS}.")
        ),
        _Wait,
    ),
    "interrupt_agent": _Spec(
        "Stops the turn of an agent beneath you. It can still be given a follow-up task.",
        object_schema(["target"], target=_TARGET),
        _Target,
    ),
    "list_agents": _Spec(
        "Lists the agents, each with its state and its latest task.",
        object_schema([], path_prefix=typed("string", "Only this agent and those beneath it.")),
        _List,
    ),
}


# Takes the parent and its spawn_agent call, and returns the child once the client runs it.
Spawner = Callable[[Agent, Invocation], Awaitable[Agent]]

_LISTED_TASK_CHARACTERS = 200


class CollaborationTools:
    def __init__(self, agent: Agent, spawn: Spawner) -> None:
        self._agent = agent
        self._spawner = spawn

    def tools(self, context: Context) -> Iterator[Tool | Skipped]:
        handlers = {
            "spawn_agent": self._spawn,
            "send_message": self._send,
            "followup_task": self._follow_up,
            "wait_agent": self._wait,
            "interrupt_agent": self._interrupt,
            "list_agents": self._list,
        }
        for name, spec in _SPECS.items():
            key = Key(_NAMESPACE, name)
            off = context.why_off("collaboration")
            if not off and name == "spawn_agent" and self._agent.depth >= limits.AGENT_DEPTH:
                off = f"agents nest at most {limits.AGENT_DEPTH} deep"
            if off:
                yield Skipped(key, "core", "off", off)
                continue
            yield Tool(
                key=key,
                description=spec.description,
                parameters=spec.parameters,
                parse=parser(spec.arguments),
                run=handlers[name],
                exposure=Exposure.DIRECT_MODEL_ONLY,
                namespace_description=_DESCRIPTION,
                parallel=name in ("wait_agent", "list_agents"),
                read_only=name == "list_agents",
            )

    async def _spawn(self, invocation: Invocation) -> Outcome:
        return _reply(task_name=(await self._spawner(self._agent, invocation)).path)

    async def _send(self, invocation: Invocation) -> Outcome:
        target = self._agent.find(invocation.arguments.target)
        target.send(self._agent, "message", invocation.arguments.message)
        return _reply(target=target.path, state=target.state)

    async def _follow_up(self, invocation: Invocation) -> Outcome:
        target = self._beneath(invocation.arguments.target)
        target.follow_up(self._agent, invocation.arguments.message)
        return _reply(target=target.path, state=target.state)

    async def _wait(self, invocation: Invocation) -> Outcome:
        seconds = min(invocation.arguments.timeout_ms, _LONGEST_WAIT_MS) / 1000
        async with invocation.standing_aside():
            with trio.move_on_after(seconds) as timer:
                await self._agent.wait_for_mail()
        messages = self._agent.receive()
        if messages:
            return _reply(messages=messages, timed_out=False)
        note = {} if self._agent.others_are_active() else {"note": "No other agent is running."}
        return _reply(messages=[], timed_out=timer.cancelled_caught, **note)

    async def _interrupt(self, invocation: Invocation) -> Outcome:
        target = self._beneath(invocation.arguments.target)
        before = target.state
        await target.interrupt()
        return _reply(target=target.path, previous_state=before)

    async def _list(self, invocation: Invocation) -> Outcome:
        prefix = invocation.arguments.path_prefix or "/"
        if not prefix.startswith("/"):
            prefix = f"{self._agent.path}/{prefix}"
        agents = []
        for agent in self._agent.root.family():
            if within(agent.path, prefix.rstrip("/") or "/"):
                task = agent.task[:_LISTED_TASK_CHARACTERS] if agent.task else None
                agents.append({"path": agent.path, "state": agent.state, "task": task})
        return _reply(you=self._agent.path, agents=agents)

    def _beneath(self, target: str) -> Agent:
        """An agent may direct only those whose rights come from its own."""
        found = self._agent.find(target)
        if found is self._agent or not found.is_under(self._agent):
            raise Refusal("invalid_params", f"{found.path} is not beneath you; use send_message")
        return found


def _reply(**fields: object) -> Outcome:
    return Outcome(json.dumps(fields, ensure_ascii=False))
