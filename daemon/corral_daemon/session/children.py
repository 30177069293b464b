"""Opens the sessions of spawned agents, and keeps each within its parent's rights."""

import logging
from functools import partial
from typing import TYPE_CHECKING

import trio

from corral_daemon.base.errors import Refusal
from corral_daemon.handlers.collaboration.agent import Agent
from corral_daemon.handlers.collaboration.specs import Spawn
from corral_daemon.session import inheritance
from corral_daemon.session.session import Session
from corral_daemon.tools.context import Context
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.spec import Json

if TYPE_CHECKING:
    from corral_daemon.session.sessions import Sessions

log = logging.getLogger(__name__)


class Children:
    def __init__(self, sessions: "Sessions") -> None:
        self._sessions = sessions

    async def spawn(self, agent: Agent, invocation: Invocation) -> Agent:
        async with agent.settling:
            child = await self._open(self._sessions.find(agent.id), invocation)
        try:
            await agent.peer.request(
                invocation.call.call_id, "agent.run", child.agent.description()
            )
        except BaseException:
            await self._sessions.close(child)
            raise
        child.agent.hosted = True
        return child.agent

    async def _open(self, parent: Session, invocation: Invocation) -> Session:
        asked: Spawn = invocation.arguments
        parent.agent.check_child(asked.task_name)
        context = _narrower(invocation.step.context, parent.steps.context)
        if parent.link.connection is None:
            raise Refusal("client_error", "no client is connected to run it")
        wishes = {
            "model": asked.model,
            "reasoning_effort": asked.reasoning_effort,
            "fork_turns": None if asked.fork_turns is None else str(asked.fork_turns),
        }
        async with self._sessions.opening(parent.link.connection) as child:
            call_id = invocation.call.call_id
            parent.agent.adopt(child.agent, asked.task_name, call_id, asked.message, wishes)
            child.agent.forbids = partial(_is_revoked, child)
            await child.adopt(inheritance.inherited(context, child.id))
        return child

    async def update(self, session: Session, changes: Json) -> None:
        """Returns once no descendant is left with a right that the session has given up."""
        async with session.agent.settling:
            if parent := session.agent.parent:
                outer = self._sessions.find(parent.id).steps.context
                await session.adopt(inheritance.updated(session.steps.context, changes, outer))
            else:
                await session.configure(changes)
            with trio.CancelScope(shield=True):
                await self._pass_down(session)

    async def _pass_down(self, parent: Session) -> None:
        if parent.agent.children:
            async with trio.open_nursery() as nursery:
                for child in self._sessions.children_of(parent):
                    nursery.start_soon(self._narrow, child, parent.steps.context)

    async def _narrow(self, child: Session, outer: Context) -> None:
        before = child.steps.context
        if child.closing or inheritance.is_within(before, outer):
            return
        try:
            await child.adopt(inheritance.inherited(outer, child.id, before.settings.provider))
        except Exception as error:
            log.warning("closed %s, which cannot take its parent's settings: %s", child.id, error)
            await self._sessions.close(child)
            return
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._pass_down, child)
            nursery.start_soon(child.agent.cancel_calls, child.agent.forbids)
            if not inheritance.runs_within(before, outer):
                for process in child.processes:
                    nursery.start_soon(process.kill)


def _narrower(frozen: Context, current: Context) -> Context:
    """A step may be older than the parent's settings, and a child outlasts the call."""
    if inheritance.is_within(frozen, current):
        return frozen
    if inheritance.is_within(current, frozen):
        return current
    raise Refusal("inherited", "the session's settings have changed since this step; try again")


def _is_revoked(child: Session, invocation: Invocation) -> bool:
    """Whether the call's step gives it a right that the child has lost since."""
    step, key = invocation.step, invocation.call.key
    if step.context is child.steps.context:
        return False
    lost = step.registry.get(key) and not child.steps.current.registry.get(key)
    return bool(lost) or not inheritance.runs_within(step.context, child.steps.context)
