"""Codex's first family of agent tools, over the same tree of agents.

These name an agent by its id, and wait for agents instead of for messages. A closed agent may be
resumed, and only its host has its history. So closing ends all its work and keeps its session,
until a new agent needs the room.
"""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any

import trio
from msgspec import Meta, Struct

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.handlers.collaboration.agent import Agent, State
from corral_daemon.handlers.collaboration.family import (
    LONGEST_WAIT_MS,
    MODEL_CHOICES,
    TIMEOUT,
    Spawn,
    Spawner,
    Spec,
    Text,
    Wait,
    Word,
    family_tools,
    reply,
)
from corral_daemon.tools.context import Context
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.spec import Outcome, Skipped, Tool, object_schema, typed


class _Spawn(Struct):
    message: Text
    fork_context: bool = False
    model: Word | None = None
    reasoning_effort: Word | None = None


class _Target(Struct):
    target: str


class _Input(_Target):
    message: Text
    interrupt: bool = False


class _Resume(Struct):
    id: str


class _Wait(Wait, kw_only=True):
    targets: Annotated[list[Word], Meta(min_length=1)]


_ID = typed("string", "An id that spawn_agent returned.")
_SPECS = {
    "spawn_agent": Spec(
        "Starts an agent on a task, and returns its id at once.",
        object_schema(
            ["message"],
            message=typed("string", "The task, with all that it needs to know."),
            fork_context=typed("boolean", "Let it see your conversation so far. Default: false."),
            **MODEL_CHOICES,
        ),
        _Spawn,
    ),
    "send_input": Spec(
        "Gives an agent another task or a message, and wakes it if it is idle.",
        object_schema(
            ["target", "message"],
            target=_ID,
            message=typed("string", "The text."),
            interrupt=typed("boolean", "Stop what it is doing first. Default: false."),
        ),
        _Input,
    ),
    "resume_agent": Spec(
        "Opens an agent that was closed, so that it takes input again.",
        object_schema(["id"], id=_ID),
        _Resume,
    ),
    "wait_agent": Spec(
        "Waits until one of these agents has finished, and returns the answers of those that have.",
        object_schema(["targets"], targets={"type": "array", "items": _ID}, timeout_ms=TIMEOUT),
        _Wait,
    ),
    "close_agent": Spec(
        "Ends the work of an agent and of those beneath it. Close each once you are done with it.",
        object_schema(["target"], target=_ID),
        _Target,
    ),
}


class FirstFamily:
    def __init__(self, agent: Agent, spawn: Spawner) -> None:
        self._agent = agent
        self._spawner = spawn
        self._numbers = itertools.count(1)

    def tools(self, context: Context) -> Iterator[Tool | Skipped]:
        handlers = (self._spawn, self._send, self._resume, self._wait, self._close)
        return family_tools(context, self._agent, "multi_agent_v1", _SPECS, handlers)

    async def _spawn(self, invocation: Invocation) -> Outcome:
        asked: _Spawn = invocation.arguments
        family = list(self._agent.root.family())
        closed = next((each for each in family if each.closed), None)
        if closed and closed.discard and len(family) > limits.AGENTS:
            await closed.discard()
        names = (f"agent_{number}" for number in self._numbers)
        name = next(n for n in names if f"{self._agent.path}/{n}" not in self._agent.children)
        turns = "all" if asked.fork_context else "none"
        invocation.arguments = Spawn(
            name, asked.message, turns, asked.model, asked.reasoning_effort
        )
        child = await self._spawner(self._agent, invocation)
        return reply(agent_id=child.id, nickname=name)

    async def _send(self, invocation: Invocation) -> Outcome:
        asked: _Input = invocation.arguments
        target = self._require(asked.target)
        if target.closed:
            raise Refusal("invalid_params", f"the agent {target.id} is closed; use resume_agent")
        if asked.interrupt:
            await target.interrupt()
        self._agent.drop_reports(target)
        target.follow_up(self._agent, asked.message)
        return reply(submission_id=invocation.call_id)

    async def _resume(self, invocation: Invocation) -> Outcome:
        target = self._require(invocation.arguments.id)
        if target.parent and target.parent.closed:
            raise Refusal("invalid_params", f"first resume its parent, {target.parent.id}")
        for each in target.family():
            each.closed = False
        return reply(status=_status(target))

    async def _wait(self, invocation: Invocation) -> Outcome:
        asked: _Wait = invocation.arguments

        def finished() -> dict[str, Agent | None]:
            known = self._beneath()
            found = {id: known.get(id) for id in asked.targets}
            return {id: a for id, a in found.items() if a is None or a.closed or not a.active}

        async with invocation.standing_aside():
            with trio.move_on_after(min(asked.timeout_ms, LONGEST_WAIT_MS) / 1000):
                while not finished():
                    await self._agent.wait_for_change()
        found = finished()
        for target in filter(None, found.values()):
            self._agent.drop_reports(target)
        return reply(status={id: _status(a) for id, a in found.items()}, timed_out=not found)

    async def _close(self, invocation: Invocation) -> Outcome:
        target = self._require(invocation.arguments.target)
        before = _status(target)
        with trio.CancelScope(shield=True):
            await target.close()
        self._agent.drop_reports(target)
        return reply(previous_status=before)

    def _beneath(self) -> dict[str, Agent]:
        """An agent may direct only those whose rights come from its own."""
        return {each.id: each for each in self._agent.family() if each is not self._agent}

    def _require(self, id: str) -> Agent:
        found = self._beneath().get(id)
        if found is None:
            raise Refusal("invalid_params", f"no agent beneath you has the id {id!r:.100}")
        return found


def _status(agent: Agent | None) -> Any:
    if agent is None:
        return "not_found"
    if agent.closed:
        return "shutdown"
    return {
        State.COMPLETED: {"completed": agent.answer},
        State.FAILED: {"errored": agent.answer or ""},
        State.INTERRUPTED: "interrupted",
    }.get(agent.state, "running")
