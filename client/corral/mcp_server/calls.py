"""The calls in flight, and the questions that they raise.

A call runs in a task of its own: under 2026-07-28 a question ends the request, and the client
brings the answer with a new one. The call must wait meanwhile, and never run a second time.
"""

import json
from dataclasses import dataclass, field
from typing import Any

import trio

from .._core.params import new_call_id
from ..errors import CorralError
from ..results import ApprovalRequest, Event
from . import approvals
from .backend import Backend


@dataclass(eq=False)
class Question:
    request: ApprovalRequest
    answer: approvals.Answer = approvals.NOBODY_TO_ASK
    # Set when it is answered, and when the daemon withdraws it.
    closed: trio.Event = field(default_factory=trio.Event)

    def settle(self, answer: approvals.Answer) -> None:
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
            question.settle(approvals.NOBODY_TO_ASK)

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
        if event.type == "exec.begin" and (call := self._running.get(event.call_id)):
            call.process_id = event.process_id

    async def on_approval(self, request: ApprovalRequest) -> approvals.Answer:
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
                # As text, since JSON can hold what MessagePack cannot.
                arguments = json.dumps(call.arguments)
                call.result = (await backend.call(call.name, arguments, call.id)).item
        except CorralError as error:
            call.result = {"content": [{"type": "text", "text": str(error)}], "isError": True}
        finally:
            del self._running[call.id]
            call.finish()
