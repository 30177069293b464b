"""The gate and cancellation, under any order of calls, answers and cancels."""

import itertools
import sys

from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

TOOLS = [{"name": "shared", "parallel": True}, {"name": "alone"}]
names = st.sampled_from(["shared", "alone"])
picks = st.integers(0, 20)


class Calls(RuleBasedStateMachine):
    def __init__(self, daemon):
        super().__init__()
        self.session = daemon.session(dynamic_tools=TOOLS, environments=[])
        self.client = self.session.client
        self.step = self.session.call("step.open")["step"]
        self.ids = map(str, itertools.count())
        self.alone = {}
        self.response = {}  # By call: the request that made it, if that was a dispatch.
        self.waiting = []
        self.running = {}  # By call: the id of its `tool.invoke`.
        self.expected = {}
        self.sent = []

    def enqueue(self, name):
        self.waiting.append(call := next(self.ids))
        self.alone[call] = name == "alone"
        return call

    @rule(name=names)
    def call(self, name):
        self.sent.append(self.session.begin(name, {}, self.enqueue(name)))

    @rule(batch=st.lists(names, min_size=1, max_size=4))
    def dispatch(self, batch):
        items = [{"type": "function_call", "call_id": self.enqueue(n), "name": n} for n in batch]
        self.sent.append(self.session.send("step.dispatch", step=self.step, items=items))
        self.response |= {item["call_id"]: self.sent[-1] for item in items}

    @precondition(lambda self: self.running)
    @rule(pick=picks, fails=st.booleans(), then_cancel=st.booleans())
    def answer(self, pick, fails, then_cancel):
        call = list(self.running)[pick % len(self.running)]
        self.client.reply(self.running.pop(call), {"output": call}, "broke" if fails else None)
        self.expected[call] = "failed" if fails else "completed"
        if then_cancel:
            self.session.call("tool.cancel", call_id=call)

    @precondition(lambda self: self.running or self.waiting)
    @rule(pick=picks)
    def cancel(self, pick):
        live = [*self.running, *self.waiting]
        call = live[pick % len(live)]
        self.session.call("tool.cancel", call_id=call)
        self.take_requests(cancelled=call)
        self.expected[call] = "aborted"

    def take_requests(self, cancelled=None):
        if cancelled in self.running:
            self.client.reply(self.running.pop(cancelled), {"output": "late"})
        elif cancelled:
            self.waiting.remove(cancelled)
        while self.client.requests:
            id, _, params = self.client.request()
            if (call := params["call_id"]) == cancelled:
                continue
            assert not any(self.alone[call] or self.alone[other] for other in self.running)
            # A call queues for the session's gate once those before it in its response allow.
            for earlier in self.waiting[: self.waiting.index(call)]:
                if self.response.get(earlier) in (None, self.response.get(call)):
                    assert not (self.alone[call] or self.alone[earlier]), "overtaken"
            self.waiting.remove(call)
            self.running[call] = id

    @invariant()
    def no_overlap_and_no_needless_wait(self):
        self.client.call("hello")
        self.take_requests()
        all_share = not any(self.alone[call] for call in (*self.running, *self.waiting))
        while self.waiting and (all_share or not self.running):
            self.client.pump()
            self.take_requests()

    def teardown(self):
        try:
            if sys.exception():  # The model is out of step, and would wait for ever.
                return
            while self.running:
                self.answer(0, fails=False, then_cancel=False)
                self.no_overlap_and_no_needless_wait()
            answers = map(self.client.answer, self.sent)
            results = [result for answer in answers for result in answer.get("results", [answer])]
            assert [result["call_id"] for result in results] == list(self.alone)
            assert {result["call_id"]: result["status"] for result in results} == self.expected
            for call, status in self.expected.items():
                mine = [e for e in self.client.events if e["call_id"] == call]
                seen = [(e["type"], e.get("status")) for e in mine if e["type"][:5] == "call."]
                assert seen == [("call.start", None), ("call.finish", status)]
        finally:
            self.client.close()


def test_gate_and_cancellation(daemon):
    limits = settings(max_examples=60, stateful_step_count=30, deadline=None, database=None)
    run_state_machine_as_test(seed(1)(lambda: Calls(daemon)), settings=limits)
