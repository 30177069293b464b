"""Keeps `exec` and `wait` out of the session's gate."""

from corral_daemon.handlers.code.specs import EXEC, WAIT
from corral_daemon.tools.dispatch import Dispatcher
from corral_daemon.tools.gate import Gate
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.spec import Outcome, Tool


class CodeDispatcher(Dispatcher):
    """The two only watch a script, whose calls each take the gate.

    Even passing through it would not do: `wait` could not stop a script whose call holds it. They
    keep their place among the calls of their own response, which is another gate's job.
    """

    async def _run_tool(self, invocation: Invocation, tool: Tool, order: Gate | None) -> Outcome:
        if tool.key not in (EXEC, WAIT) or tool.origin != "core":
            return await super()._run_tool(invocation, tool, order)
        if order:
            await invocation.enter_gate(order, exclusive=True)
        invocation.hooks = self._hooks
        return await self._hooks.around(invocation, tool)
