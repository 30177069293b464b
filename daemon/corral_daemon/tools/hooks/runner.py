"""Runs the hooks that match a call."""

import json
import logging
import os
from dataclasses import replace
from typing import Any

import trio

from corral_daemon.audit.log import Audit
from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.portable import portable
from corral_daemon.orchestrator.approvals import HookDecision
from corral_daemon.tools.hooks import answers, servers
from corral_daemon.tools.hooks.answers import Answer
from corral_daemon.tools.hooks.config import PERMISSION, POST, PRE, Handler
from corral_daemon.tools.hooks.matchers import stands_for
from corral_daemon.tools.hooks.processes import HookProcesses
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.spec import HookSubject, Json, Kind, Outcome, Status, Tool

log = logging.getLogger(__name__)

_MAX_UNSEEN = limits.MIB


def _subject_of(tool: Tool, call_id: str, payload: Any) -> HookSubject:
    view = tool.hook_view
    if view is None:
        return HookSubject((tool.key.flat,), call_id, payload)
    if view.shown:
        return HookSubject((*view.names, tool.key.flat), call_id, view.shown(payload))
    command = payload if view.argument is None else payload[view.argument]
    return HookSubject((*view.names, tool.key.flat), call_id, {"command": command})


def _matching(
    invocation: Invocation, event: str, subject: HookSubject
) -> list[tuple[Handler, bool]]:
    """Each with whether its matcher is exact."""
    step, tool = invocation.step, invocation.tool
    assert tool
    found = []
    for matcher, handler in step.context.hooks.get(event, ()):
        if event == PRE and not tool.pre_hooks:  # Only a hook that names it expects its input.
            if any(stands_for(word, subject.names, tool.key) for word in matcher.words):
                found.append((handler, True))
        elif matcher.matches(subject.names):
            found.append((handler, True))
        elif matcher.means(subject.names, tool.key, step.flat_names):
            found.append((handler, False))
    return found


def _as_configured(handler: Handler, answer: Answer, *, is_exact: bool) -> Answer:
    if answer.broken and handler.on_failure == "continue":
        log.warning("the call goes on, though %s", answer.block)
        return Answer()
    room = 4 * (handler.additional_context_limit or 0)  # A token is about four characters.
    context = [
        f"{note[:room]}\n(cut at additionalContextLimit)" if 0 < room < len(note) else note
        for note in answer.context
    ]
    # A guess at what a matcher meant may stop a call, and never approves one.
    return replace(answer, context=context, allow=answer.allow and is_exact)


def _rewritten(tool: Tool, payload: Any, updated: Any) -> Any:
    view = tool.hook_view
    if view is None:
        if not isinstance(updated, str if tool.kind is Kind.FREEFORM else dict):
            raise ValueError("updatedInput is not of the kind that the tool takes")
        return updated
    if view.shown and isinstance(updated, dict):
        command = view.shown(payload)["command"]
        if updated.get("command", command) == command:  # It has changed the arguments, if anything.
            return {**payload, **updated}
    if not (isinstance(updated, dict) and isinstance(updated.get("command"), str)):
        raise ValueError("updatedInput must hold a `command` string")
    command = updated["command"]
    return command if view.argument is None else {**payload, view.argument: command}


def _replaced(outcome: Outcome, text: str) -> Outcome:
    # The model must not get the original by another way. The client keeps what was done.
    details = {name: value for name, value in outcome.details.items() if name in ("exec", "patch")}
    return Outcome(text, Status.BLOCKED, details)


def withheld(outcome: Outcome, why: str) -> Outcome:
    """For output that no hook has passed. The model must not take the call for undone."""
    ran = outcome.details.get("exec", {})
    lines = [f"The call ran, but its output is withheld: {why}"]
    if ran.get("exit_code") is not None:
        lines.append(f"Process exited with code {ran['exit_code']}")
    if ran.get("process_id") is not None:
        lines.append(f"Processes are still running with session ID {ran['process_id']}")
    return _replaced(outcome, "\n".join(lines))


class Hooks:
    def __init__(self, session_id: str, call_server: servers.CallServer, audit: Audit) -> None:
        self._audit = audit
        self._call_server = call_server
        self._session_id = session_id
        self._processes = HookProcesses()
        # A command's PostToolUse hooks run at its exit. Until then this keeps the output that the
        # model has read, by the id of the call that began the command.
        self._unseen: dict[str, str] = {}

    async def aclose(self) -> None:
        await self._processes.aclose()

    async def around(self, invocation: Invocation, tool: Tool) -> Outcome:
        """Run the tool between its hooks."""
        blocked = await self._before(invocation, tool)
        if blocked:
            return blocked
        return await self._after(invocation, tool, await tool.run(invocation))

    async def _before(self, invocation: Invocation, tool: Tool) -> Outcome | None:
        """May rewrite the invocation. An outcome means that the call is blocked."""
        subject = _subject_of(tool, invocation.call_id, invocation.input)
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

    async def _after(self, invocation: Invocation, tool: Tool, outcome: Outcome) -> Outcome:
        if outcome.status is not Status.COMPLETED:
            return outcome
        subject = outcome.hook_subject or _subject_of(tool, invocation.call_id, invocation.input)
        if not _matching(invocation, POST, subject):
            return outcome
        response = outcome.output if outcome.hook_response is None else outcome.hook_response
        if outcome.hook_subject and isinstance(response, str):
            response = self._unseen.pop(subject.call_id, "") + response
            if not outcome.finished and len(response) < _MAX_UNSEEN:
                self._unseen[subject.call_id] = response
                if len(self._unseen) > 2 * limits.PROCESSES:  # Some ended with no call to see it.
                    del self._unseen[next(iter(self._unseen))]
                return outcome
        invocation.unchecked = outcome
        fields = {"tool_use_id": subject.call_id, "tool_response": response}
        answer = await self._ask(invocation, POST, subject, fields)
        if answer.block is None:
            return outcome
        return (withheld if answer.broken else _replaced)(outcome, answer.block)

    def aborted(self, invocation: Invocation, tool: Tool, outcome: Outcome) -> Outcome:
        """A cancelled command fires no hook, so what it wrote must not get past one."""
        subject = _subject_of(tool, invocation.call_id, invocation.input)
        written = outcome.details.get("exec", {}).get("output")
        if not (written and _matching(invocation, POST, subject)):
            return outcome
        header = str(outcome.output).partition("\nOutput:\n")[0]
        note = "Its output is withheld: no PostToolUse hook has seen it"
        return replace(outcome, output=f"{header}\n{note}")

    async def permission(self, invocation: Invocation, question: Json) -> HookDecision | None:
        """None leaves the question to the user."""
        assert invocation.tool
        subject = _subject_of(invocation.tool, invocation.call_id, invocation.input)
        description = question["justification"] or question["reason"]
        described = subject._replace(input={**subject.input, "description": description})
        answer = await self._ask(invocation, PERMISSION, described, {"approval": question})
        if answer.block is not None:
            return HookDecision(False, answer.block)
        return HookDecision(True) if answer.allow else None

    async def _ask(
        self, invocation: Invocation, event: str, subject: HookSubject, fields: Json
    ) -> Answer:
        context = invocation.step.context
        hooks = _matching(invocation, event, subject)
        if not hooks:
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
        # A hook runs on this host, and must know that a path in the input may be another's.
        if any(each.via for each in context.environments.values()):
            document["environments"] = [
                {"id": id, "cwd": each.cwd, "via": each.via or None}
                for id, each in context.environments.items()
            ]
        try:
            stdin = json.dumps(portable(document, binary=True), default=os.fsdecode).encode()
        except ValueError as error:
            return answers.broken(hooks[0][0].name, f"cannot be given this call: {error}")
        call_id = invocation.call_id
        found = [Answer() for _ in hooks]

        async def run(index: int, handler: Handler, is_exact: bool) -> None:
            try:
                record = {"kind": "hook", "name": handler.name, "event": event}
                has_process = {} if handler.type == "mcp_tool" else {"sandboxed": False}
                self._audit.commit("external", call_id, record | has_process)
                if handler.type == "mcp_tool":
                    finished = await servers.run(self._call_server, context, handler, stdin)
                else:
                    finished = await self._processes.run(
                        context.outside, handler.name, stdin, handler.seconds, call_id
                    )
                answer = answers.read(handler.name, finished)
            except Refusal as refusal:
                answer = answers.broken(handler.name, f"did not run: {refusal.message}")
            found[index] = _as_configured(handler, answer, is_exact=is_exact)

        try:
            async with trio.open_nursery() as nursery:
                for index, hook in enumerate(hooks):
                    nursery.start_soon(run, index, *hook)
        except BaseException:
            await self._processes.end(call_id)
            raise
        answer = answers.combine(found)
        invocation.notes += answer.context
        return answer
