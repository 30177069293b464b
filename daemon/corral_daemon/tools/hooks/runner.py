"""Runs the hooks that match a call."""

import json
from typing import Any

import trio

from corral_daemon.base.errors import Refusal
from corral_daemon.process.errands import Errands
from corral_daemon.tools.hooks import answers
from corral_daemon.tools.hooks.answers import Answer
from corral_daemon.tools.hooks.config import PERMISSION, POST, PRE, Hook
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.spec import HookSubject, Json, Kind, Outcome, Status, Tool


def subject_of(tool: Tool, call_id: str, payload: Any) -> HookSubject:
    if (view := tool.hook_view) is None:
        return HookSubject((tool.key.flat,), call_id, payload)
    command = payload if view.argument is None else payload[view.argument]
    return HookSubject((*view.names, tool.key.flat), call_id, {"command": command})


def _rewritten(tool: Tool, payload: Any, updated: Any) -> Any:
    if (view := tool.hook_view) is None:
        if not isinstance(updated, str if tool.kind is Kind.FREEFORM else dict):
            raise ValueError("updatedInput is not of the kind that the tool takes")
        return updated
    if not (isinstance(updated, dict) and isinstance(updated.get("command"), str)):
        raise ValueError("updatedInput must hold a `command` string")
    command = updated["command"]
    return command if view.argument is None else {**payload, view.argument: command}


class Hooks:
    def __init__(self, session_id: str, errands: Errands) -> None:
        self._session_id = session_id
        self._errands = errands

    async def before(self, invocation: Invocation, tool: Tool) -> Outcome | None:
        """May rewrite the invocation. An outcome means that the call is blocked."""
        subject = subject_of(tool, invocation.call.call_id, invocation.input)
        answer = await self._ask(invocation, PRE, subject, {"tool_use_id": subject.call_id})
        if answer.block is None and answer.updated_input is not None:
            try:
                payload = _rewritten(tool, invocation.input, answer.updated_input)
                invocation.arguments, invocation.input = tool.parse(payload), payload
            except ValueError as error:
                answer.block = f"a hook's rewritten input is invalid: {error}"
        if answer.block is None:
            return None
        reason = f"blocked by PreToolUse hook: {answer.block.rstrip('.')}."
        if tool.hook_view:
            return Outcome(f"Command {reason} Command: {subject.input['command']}", Status.BLOCKED)
        return Outcome(f"Tool call {reason} Tool: {subject.names[0]}", Status.BLOCKED)

    async def after(self, invocation: Invocation, tool: Tool, outcome: Outcome) -> Outcome:
        if outcome.status is not Status.COMPLETED or not outcome.finished:
            return outcome
        subject = outcome.hook_subject or subject_of(
            tool, invocation.call.call_id, invocation.input
        )
        response = outcome.output if outcome.hook_response is None else outcome.hook_response
        fields = {"tool_use_id": subject.call_id, "tool_response": response}
        answer = await self._ask(invocation, POST, subject, fields)
        if answer.block is None:
            return outcome
        # The model must not get the original by another way. The client keeps what a command did.
        details = {name: value for name, value in outcome.details.items() if name == "exec"}
        return Outcome(answer.block, Status.BLOCKED, details)

    async def permission(self, invocation: Invocation, subject: HookSubject, reason: str) -> Answer:
        described = subject._replace(input={**subject.input, "description": reason})
        return await self._ask(invocation, PERMISSION, described, {})

    async def _ask(
        self, invocation: Invocation, event: str, subject: HookSubject, fields: Json
    ) -> Answer:
        context = invocation.step.context
        if not (hooks := context.hooks.matching(event, subject.names)):
            return Answer()
        document = {
            "session_id": self._session_id,
            "turn_id": str(invocation.turn),
            "transcript_path": None,
            "cwd": context.outside.cwd,
            "hook_event_name": event,
            "model": context.settings.provider.model,
            "permission_mode": "default",
            "tool_name": subject.names[0],
            "tool_input": subject.input,
            **fields,
        }
        stdin = json.dumps(document, default=repr).encode()
        found = [Answer() for _ in hooks]

        async def run(index: int, hook: Hook) -> None:
            argv = [context.outside.shell(), "-c", hook.command]
            try:
                finished = await self._errands.run(context.outside, argv, stdin, hook.timeout)
                found[index] = answers.read(hook.command, finished)
            except Refusal as refusal:
                found[index] = answers.broken(hook.command, f"did not run: {refusal.message}")

        async with trio.open_nursery() as nursery:
            for index, hook in enumerate(hooks):
                nursery.start_soon(run, index, hook)
        answer = answers.combine(found)
        invocation.notes += answer.context
        return answer
