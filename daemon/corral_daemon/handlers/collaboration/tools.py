"""spawn_agent and its family: what the model is told, their arguments, and how they run."""

from collections.abc import Iterator

import trio
from msgspec import Struct

from corral_daemon.base.errors import Refusal
from corral_daemon.base.text import within
from corral_daemon.handlers.collaboration.agent import Agent
from corral_daemon.handlers.collaboration.family import (
    LONGEST_WAIT_MS,
    MODEL_CHOICES,
    TIMEOUT,
    Spawn,
    Spawner,
    Spec,
    Text,
    Wait,
    family_tools,
    reply,
)
from corral_daemon.handlers.collaboration.first_family import FirstFamily
from corral_daemon.tools.context import Context
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.spec import (
    Outcome,
    Skipped,
    Tool,
    object_schema,
    typed,
)


class _Target(Struct):
    target: str


class _Message(_Target):
    message: Text


class _List(Struct):
    path_prefix: str = ""


_TARGET = typed("string", "The name of a child of yours, or a full path such as /root/review.")

_SPECS = {
    "spawn_agent": Spec(
        "Starts an agent on a task, and returns at once. Its answer comes to you as a message.",
        object_schema(
            ["task_name", "message"],
            task_name=typed("string", "Its name: up to 64 letters, digits, `_` or `-`."),
            message=typed("string", "The task, with all that it needs to know."),
            fork_turns=typed("string", "Your turns that it sees: `none`, `all` or a number."),
            **MODEL_CHOICES,
        ),
        Spawn,
    ),
    "send_message": Spec(
        "Leaves a message for an agent. One that is idle reads it with its next task.",
        object_schema(["target", "message"], target=_TARGET, message=typed("string", "The text.")),
        _Message,
    ),
    "followup_task": Spec(
        "Gives another task to an agent beneath you, and wakes it if it is idle.",
        object_schema(["target", "message"], target=_TARGET, message=typed("string", "The task.")),
        _Message,
    ),
    "wait_agent": Spec(
        "Waits for messages and answers from other agents, and returns those that have come.",
        object_schema([], timeout_ms=TIMEOUT),
        Wait,
    ),
    "interrupt_agent": Spec(
        "Stops the turn of an agent beneath you. It can still be given a follow-up task.",
        object_schema(["target"], target=_TARGET),
        _Target,
    ),
    "list_agents": Spec(
        "Lists the agents, each with its state and its latest task.",
        object_schema([], path_prefix=typed("string", "Only this agent and those beneath it.")),
        _List,
    ),
}


_LISTED_TASK_CHARACTERS = 200


class CollaborationTools:
    def __init__(self, agent: Agent, spawn: Spawner) -> None:
        self._agent = agent
        self._spawner = spawn
        self._first_family = FirstFamily(agent, spawn)

    def tools(self, context: Context) -> Iterator[Tool | Skipped]:
        if context.settings.agent_tools == "multi_agent_v1":
            return self._first_family.tools(context)
        handlers = (
            self._spawn,
            self._send,
            self._follow_up,
            self._wait,
            self._interrupt,
            self._list,
        )
        return family_tools(context, self._agent, "collaboration", _SPECS, handlers)

    async def _spawn(self, invocation: Invocation) -> Outcome:
        return reply(task_name=(await self._spawner(self._agent, invocation)).path)

    async def _send(self, invocation: Invocation) -> Outcome:
        target = self._agent.find(invocation.arguments.target)
        target.send(self._agent, "message", invocation.arguments.message)
        return reply(target=target.path, state=target.state)

    async def _follow_up(self, invocation: Invocation) -> Outcome:
        target = self._beneath(invocation.arguments.target)
        target.follow_up(self._agent, invocation.arguments.message)
        return reply(target=target.path, state=target.state)

    async def _wait(self, invocation: Invocation) -> Outcome:
        seconds = min(invocation.arguments.timeout_ms, LONGEST_WAIT_MS) / 1000
        async with invocation.standing_aside():
            with trio.move_on_after(seconds) as timer:
                await self._agent.wait_for_mail()
        messages = self._agent.receive()
        if messages:
            return reply(messages=messages, timed_out=False)
        note = {} if self._agent.others_are_active() else {"note": "No other agent is running."}
        return reply(messages=[], timed_out=timer.cancelled_caught, **note)

    async def _interrupt(self, invocation: Invocation) -> Outcome:
        target = self._beneath(invocation.arguments.target)
        before = target.state
        await target.interrupt()
        return reply(target=target.path, previous_state=before)

    async def _list(self, invocation: Invocation) -> Outcome:
        prefix = invocation.arguments.path_prefix or "/"
        if not prefix.startswith("/"):
            prefix = f"{self._agent.path}/{prefix}"
        agents = []
        for agent in self._agent.root.family():
            if within(agent.path, prefix.rstrip("/") or "/"):
                task = agent.task[:_LISTED_TASK_CHARACTERS] if agent.task else None
                agents.append({"path": agent.path, "state": agent.state, "task": task})
        return reply(you=self._agent.path, agents=agents)

    def _beneath(self, target: str) -> Agent:
        """An agent may direct only those whose rights come from its own."""
        found = self._agent.find(target)
        if found is self._agent or not found.is_under(self._agent):
            raise Refusal("invalid_params", f"{found.path} is not beneath you; use send_message")
        return found
