"""What a hook's exit code and output mean. An answer that cannot be read blocks the call."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from corral_daemon.base.settings import Table
from corral_daemon.tools.hooks.processes import HookExit

_MAX_REASON = 10_000
# Plain chatter means nothing, but chatter around an answer must not hide the answer.
_LIKE_AN_ANSWER = re.compile(
    r"""^[ \t]*\{|["'](decision|continue|hookSpecificOutput|permissionDecision)["']\s*:""", re.M
)


class _Decision(Table, frozen=True):
    behavior: Literal["allow", "deny"]
    message: str | None = None


class _Specific(Table, frozen=True, rename="camel"):
    hook_event_name: str | None = None
    permission_decision: Literal["allow", "deny", "ask"] | None = None
    permission_decision_reason: str | None = None
    updated_input: Any = None
    additional_context: str | None = None
    decision: _Decision | None = None


class _Output(Table, frozen=True, rename="camel"):
    decision: Literal["block", "approve"] | None = None
    reason: str | None = None
    proceed: bool = msgspec.field(default=True, name="continue")
    stop_reason: str | None = None
    suppress_output: bool = False
    system_message: str | None = None
    hook_specific_output: _Specific | None = None


@dataclass
class Answer:
    block: str | None = None  # The reason.
    broken: bool = False  # Whether that reason is Corral's, about the hook.
    allow: bool = False  # To a permission request.
    updated_input: Any = None
    context: list[str] = field(default_factory=list)


def broken(command: str, problem: str) -> Answer:
    return Answer(block=f"the hook `{command}` {problem}", broken=True)


def read(command: str, finished: HookExit) -> Answer:
    errors = finished.stderr.decode(errors="replace").strip()[:_MAX_REASON]
    if finished.timed_out:
        return broken(command, "timed out")
    if finished.exit_code == 2:
        return Answer(block=errors) if errors else broken(command, "gave no reason")
    if finished.exit_code != 0:
        return broken(command, f"exited with code {finished.exit_code}: {errors}".rstrip(": "))
    text = finished.stdout.decode("utf-8-sig", "replace").strip()
    if not _LIKE_AN_ANSWER.search(text):
        return Answer()
    try:
        return _understood(command, msgspec.json.decode(text, type=_Output))
    except (msgspec.DecodeError, RecursionError) as error:
        return broken(command, f"gave an answer that cannot be read: {error}")


def _understood(command: str, output: _Output) -> Answer:
    specific = output.hook_specific_output or _Specific()
    decision = specific.decision
    denial = decision.message if decision else None
    blocks = (
        (output.decision == "block", output.reason),
        (not output.proceed, output.stop_reason or output.reason),
        (specific.permission_decision in ("deny", "ask"), specific.permission_decision_reason),
        (decision is not None and decision.behavior == "deny", denial),
    )
    reasons = [why or f"the hook `{command}` gave no reason" for blocked, why in blocks if blocked]
    return Answer(
        block=reasons[0][:_MAX_REASON] if reasons else None,
        allow=decision is not None and decision.behavior == "allow",
        updated_input=specific.updated_input,
        context=[specific.additional_context] if specific.additional_context else [],
    )


def combine(answers: list[Answer]) -> Answer:
    """In config order: the first block gives the reason."""
    rewrites = [answer.updated_input for answer in answers if answer.updated_input is not None]
    first = next((answer for answer in answers if answer.block is not None), Answer())
    block = first.block
    if block is None and any(rewrite != rewrites[0] for rewrite in rewrites):
        block = "two hooks rewrote the input in different ways"
    return Answer(
        block=block,
        broken=first.broken,
        allow=block is None and any(answer.allow for answer in answers),
        updated_input=rewrites[0] if rewrites else None,
        context=[note for answer in answers for note in answer.context],
    )
