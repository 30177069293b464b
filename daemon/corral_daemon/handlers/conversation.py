"""update_plan and request_user_input: the tools that talk to the user through the client."""

import json
from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct, to_builtins

from corral_daemon.base.errors import Refusal
from corral_daemon.base.peer import Peer
from corral_daemon.base.portable import portable
from corral_daemon.tools.arguments import parser
from corral_daemon.tools.context import Context
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.spec import Exposure, Json, Key, Outcome, Skipped, Tool, typed


class _PlanItem(Struct):
    step: str
    status: Literal["pending", "in_progress", "completed"]


class _Plan(Struct):
    plan: list[_PlanItem]
    explanation: str | None = None


class _Option(Struct):
    label: str
    description: str


class _Question(Struct):
    id: str
    header: str
    question: str
    options: Annotated[list[_Option], Meta(min_length=1)]


class _Questions(Struct):
    questions: Annotated[list[_Question], Meta(min_length=1, max_length=3)]


def _record(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


_STATES = {"type": "string", "enum": ["pending", "in_progress", "completed"]}
_PLAN = {
    "type": "object",
    "properties": {
        "explanation": {"type": ["string", "null"], "description": "Why the plan has changed."},
        "plan": {
            "type": "array",
            "items": _record(step=typed("string", "One short sentence."), status=_STATES),
        },
    },
    "required": ["plan"],
}
_OPTION = _record(
    label=typed("string", "A few words."), description=typed("string", "What choosing it means.")
)
_QUESTION = _record(
    id=typed("string", "The key of its answer."),
    header=typed("string", "A short title."),
    question=typed("string", "One sentence."),
    options={"type": "array", "items": _OPTION, "minItems": 1},
)
_QUESTIONS = _record(questions={"type": "array", "items": _QUESTION, "minItems": 1, "maxItems": 3})


class ConversationTools:
    def __init__(self, peer: Peer) -> None:
        self._peer = peer

    def tools(self, context: Context) -> Iterator[Tool | Skipped]:
        for tool in (
            Tool(
                key=Key(None, "update_plan"),
                description="Shows the user your plan. Give the whole plan each time.",
                parameters=_PLAN,
                parse=parser(_Plan),
                run=self._update_plan,
                read_only=True,
            ),
            Tool(
                key=Key(None, "request_user_input"),
                description="Asks the user up to three questions, and waits for the answers.",
                parameters=_QUESTIONS,
                parse=parser(_Questions),
                run=self._ask,
                exposure=Exposure.DIRECT_MODEL_ONLY,
                read_only=True,
            ),
        ):
            off = context.why_off(tool.key.name)
            yield Skipped(tool.key, "core", "off", off) if off else tool

    async def _update_plan(self, invocation: Invocation) -> Outcome:
        self._peer.emit(invocation.call.call_id, "plan.update", to_builtins(invocation.arguments))
        return Outcome("Plan updated")

    async def _ask(self, invocation: Invocation) -> Outcome:
        questions = to_builtins(invocation.arguments)
        async with invocation.standing_aside():
            answer = await self._peer.request(invocation.call.call_id, "input.request", questions)
        if not (isinstance(answer, dict) and isinstance(answer.get("answers"), dict)):
            raise Refusal("invalid_params", "the client's answer has no `answers` map")
        try:
            answers = portable(answer["answers"])
        except ValueError as error:
            raise Refusal("invalid_params", f"the client's answers are not JSON: {error}") from None
        return Outcome(json.dumps({"answers": answers}, ensure_ascii=False))
