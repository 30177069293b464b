"""One command's identity at the proxy, and the questions that were asked on its behalf."""

import logging
import os
from collections.abc import Awaitable, Callable

import trio

from corral_daemon.local.proxy import limits, policy
from corral_daemon.local.proxy.connections import Connections
from corral_daemon.local.proxy.plan import Port
from corral_daemon.policy.denial import Denial
from corral_daemon.policy.profile import Profile

log = logging.getLogger(__name__)

Approve = Callable[[str, int], Awaitable[bool]]


class _Question:
    def __init__(self) -> None:
        self.scope = trio.CancelScope()
        self.answered = trio.Event()
        self.approved = False


class Ticket:
    """Good until the command's whole tree is gone."""

    def __init__(
        self,
        profile: Profile,
        ports: dict[Port, tuple[str, ...]],
        approve: Approve,
        denied: Callable[[Denial], None],
        release: Callable[["Ticket"], None],
    ) -> None:
        self.token = os.urandom(16).hex().encode()
        self.variables = b""
        self.profile = profile
        self.ports = ports
        self.connections = Connections()
        self._approve = approve
        self._denied = denied
        self._release = release
        self._questions: dict[tuple[str, int], _Question] = {}
        self._closed = False

    def report(self, denial: Denial) -> None:
        if not self._closed:
            self._denied(denial)

    async def ask(self, host: str, port: int, nursery: trio.Nursery) -> bool:
        """The question has its own task, as it outlasts the connection that raised it."""
        if not (question := self._questions.get((host, port))):
            if self._closed or len(self._questions) >= limits.QUESTIONS:
                return False
            self._questions[host, port] = question = _Question()
            nursery.start_soon(self._put, question, host, port)
        await question.answered.wait()
        return question.approved and not self._closed

    async def _put(self, question: _Question, host: str, port: int) -> None:
        try:
            with question.scope:
                await trio.lowlevel.checkpoint_if_cancelled()
                question.approved = await self._approve(host, port)
        except Exception:
            log.exception("a question about a host failed")
        finally:
            question.answered.set()

    def close(self) -> None:
        if self._closed:
            return
        for (host, port), question in self._questions.items():
            if not question.answered.is_set():
                question.scope.cancel()
                self.report(policy.unlisted(host, port, ", and the command ended before an answer"))
        self._closed = True
        # They refer back to this ticket, and the cycle would keep the command's files open.
        del self._approve, self._denied
        self.connections.end()
        self._release(self)
