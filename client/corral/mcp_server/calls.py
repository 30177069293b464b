"""The calls in flight, and the approvals that they ask for through elicitation forms.

A call runs in a task of its own: under 2026-07-28 a question ends the request, and the client
brings the answer with a new one. The call must wait meanwhile, and never run a second time.
"""

from dataclasses import dataclass, field
from typing import Any

import trio
from mcp import types

from .._core.connection import new_call_id
from ..errors import CorralError
from ..results import ApprovalRequest, Decision, Event
from .backend import Backend

Answer = tuple[Decision, str]

CANNOT_ASK: Answer = (
    "denied",
    "this MCP client cannot show a question. The user can allow it with the flags of `corral mcp`",
)
NOBODY_TO_ASK: Answer = "denied", "no tool call was open to ask the user through"
DISMISSED: Answer = "denied", "the question was dismissed, or nobody was there to answer it"
UNREADABLE: Answer = "denied", "the MCP client gave no valid answer"

# Not `abort`, which ends a response's other calls: those are the client's to end.
_TITLES: dict[Decision, str] = {
    "approved": "Allow once",
    "approved_for_session": "Allow for this session",
    "approved_always": "Always allow",
    "denied": "Deny",
}


def can_ask(capabilities: types.ClientCapabilities | None) -> bool:
    """A client that names no mode has forms."""
    modes = capabilities.elicitation if capabilities else None
    return modes is not None and (modes.form is not None or modes.url is None)


def form_of(request: ApprovalRequest) -> dict[str, Any]:
    """It has no default, so a client that accepts forms unseen approves nothing."""
    offered = _offered(request)
    choice = {"title": "Decision", "enum": offered, "enumNames": [_TITLES[d] for d in offered]}
    return {
        "type": "object",
        "properties": {"decision": {"type": "string", **choice}},
        "required": ["decision"],
    }


def answer_of(request: ApprovalRequest, result: object) -> Answer:
    if not isinstance(result, types.ElicitResult):
        return UNREADABLE
    if result.action == "cancel":
        return DISMISSED
    if result.action != "accept":
        return "denied", ""
    chosen = (result.content or {}).get("decision")
    for decision in _offered(request):
        if decision == chosen:
            return decision, ""
    return UNREADABLE


def _offered(request: ApprovalRequest) -> list[Decision]:
    return [decision for decision in request.decisions if decision in _TITLES]


@dataclass(eq=False)
class Question:
    request: ApprovalRequest
    answer: Answer = NOBODY_TO_ASK
    # Set when it is answered, and when the daemon withdraws it.
    closed: trio.Event = field(default_factory=trio.Event)

    def settle(self, answer: Answer) -> None:
        if not self.closed.is_set():
            self.answer = answer
            self.closed.set()


class Call:
    def __init__(self, name: str, arguments: dict[str, Any]) -> None:
        self.id = new_call_id()
        self.name = name
        self.arguments = arguments
        self.began = trio.current_time()
        polled = arguments.get("session_id") if name == "write_stdin" else None
        self.process_id = polled if type(polled) is int and 0 <= polled < 2**31 else None
        self.result: dict[str, Any] | None = None  # A CallToolResult.
        self.scope = trio.CancelScope()
        self.done = trio.Event()
        self._questions: list[Question] = []
        self._changed = trio.Event()

    def put(self, question: Question) -> None:
        self._questions.append(question)
        self._changed.set()

    async def next_question(self) -> Question | None:
        """The first that is open, or None once the call has ended."""
        while not self.done.is_set():
            self._questions = [each for each in self._questions if not each.closed.is_set()]
            if self._questions:
                return self._questions[0]
            await self._changed.wait()
            self._changed = trio.Event()
        return None

    def finish(self) -> None:
        self.done.set()
        self._changed.set()

    def refuse_questions(self) -> None:
        for question in self._questions:
            question.settle(NOBODY_TO_ASK)

    async def cancel(self, backend: Backend) -> None:
        """Returns after its teardown."""
        self.scope.cancel()
        with trio.CancelScope(shield=True):
            await self.done.wait()
            # It may have yielded already, with an id that the model will now never read.
            if self.name == "exec_command" and self.process_id is not None:
                await backend.kill(self.process_id)
        self.refuse_questions()


class Calls:
    def __init__(self) -> None:
        self._running: dict[str, Call] = {}

    def start(self, nursery: trio.Nursery, backend: Backend, call: Call) -> None:
        self._running[call.id] = call
        nursery.start_soon(self._run, backend, call)

    def on_event(self, event: Event) -> None:
        call = self._running.get(event.call_id)
        if call and event.type == "exec.begin":
            call.process_id = event.process_id

    async def on_approval(self, request: ApprovalRequest) -> Answer:
        """A process may want a host after its own call has yielded. Then any open call will do."""
        call = self._running.get(request.call_id) or next(reversed(self._running.values()), None)
        question = Question(request)
        if call:
            call.put(question)
            try:
                await question.closed.wait()
            finally:
                question.closed.set()
        return question.answer

    async def _run(self, backend: Backend, call: Call) -> None:
        try:
            with call.scope:
                call.result = (await backend.call(call.name, call.arguments, call.id)).item
        except CorralError as error:
            call.result = {"content": [{"type": "text", "text": str(error)}], "isError": True}
        finally:
            del self._running[call.id]
            call.finish()
