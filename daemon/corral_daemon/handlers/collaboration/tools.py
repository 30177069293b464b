"""spawn_agent and its family."""

import json
from collections.abc import Awaitable, Callable, Iterator

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.ostext import within
from corral_daemon.handlers.collaboration import specs
from corral_daemon.handlers.collaboration.agent import Agent
from corral_daemon.tools.arguments import parser
from corral_daemon.tools.context import Context
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.spec import Exposure, Key, Outcome, Skipped, Tool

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
        for name, spec in specs.SPECS.items():
            key = Key(specs.NAMESPACE, name)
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
                namespace_description=specs.DESCRIPTION,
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
        seconds = min(invocation.arguments.timeout_ms, specs.LONGEST_WAIT_MS) / 1000
        async with invocation.standing_aside():
            with trio.move_on_after(seconds) as timer:
                await self._agent.wait_for_mail()
        if messages := self._agent.receive():
            return _reply(messages=messages, timed_out=False)
        note = {} if self._agent.has_company() else {"note": "No other agent is running."}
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
        agents = [
            {"path": a.path, "state": a.state, "task": a.task and a.task[:_LISTED_TASK_CHARACTERS]}
            for a in self._agent.root.family()
            if within(a.path, prefix.rstrip("/") or "/")
        ]
        return _reply(you=self._agent.path, agents=agents)

    def _beneath(self, target: str) -> Agent:
        """An agent may direct only those whose rights come from its own."""
        found = self._agent.find(target)
        if found is self._agent or not found.is_under(self._agent):
            raise Refusal("invalid_params", f"{found.path} is not beneath you; use send_message")
        return found


def _reply(**fields: object) -> Outcome:
    return Outcome(json.dumps(fields, ensure_ascii=False))
