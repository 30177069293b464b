"""A call on its way: with its step, its cancel scope and its place at the gate."""

import time
from typing import Any

import trio

from corral_daemon.process.process import Process
from corral_daemon.tools.gate import Gate
from corral_daemon.tools.plan import Step
from corral_daemon.tools.spec import Call


class Invocation:
    __slots__ = (
        "_gate",
        "arguments",
        "began",
        "call",
        "done",
        "process",
        "scope",
        "step",
        "stream",
    )

    def __init__(self, call: Call, step: Step, *, stream: bool) -> None:
        self.call = call
        self.step = step
        self.stream = stream
        self.arguments: Any = None
        self.process: Process | None = None  # What a teardown must end.
        self.began = time.monotonic()
        self.scope = trio.CancelScope()
        self.done = trio.Event()
        self._gate: Gate | None = None

    async def enter_gate(self, gate: Gate, *, exclusive: bool) -> None:
        await gate.enter(exclusive)
        self._gate = gate

    def leave_gate(self) -> None:
        """A tool calls this early when all that it has left to do is wait."""
        if self._gate:
            self._gate.leave()
            self._gate = None
