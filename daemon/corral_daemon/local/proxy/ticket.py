"""What a command is given to reach the network.

All of a session's commands share one proxy, but each has its own profile, and its own denials and
questions. A socket does not tell which command opened it. So each command gets a random token, as
the password in its proxy variables, and the token leads to its ticket.
"""

import logging
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import trio

from corral_daemon.base import limits
from corral_daemon.executor.process import Observer
from corral_daemon.local.resources import tree
from corral_daemon.local.sandbox.view import Keeper
from corral_daemon.policy import network as policy
from corral_daemon.policy.denial import Denial
from corral_daemon.policy.hosts import address_text
from corral_daemon.policy.network import LOCALHOST, is_loopback
from corral_daemon.policy.paths import PathContext
from corral_daemon.policy.profile import Profile
from corral_native.cell import pack_strings

if TYPE_CHECKING:  # It loads the library for certificates.
    from corral_daemon.local.proxy.vault import Vault

# Stands for `token@address:port` in a plan's variables.
PLACEHOLDER = b"<proxy>"
# ALL_PROXY is not the SOCKS address: httpx refuses to start with one, unless an extra is installed.
_PROXIES = ("http_proxy", "https_proxy", "all_proxy")
_LOOPBACK = ("localhost", *LOCALHOST, "127.0.0.0/8")

_SEARCHED_TASKS = 2000

log = logging.getLogger(__name__)


class Port(NamedTuple):
    address: str
    number: int
    published: bool  # It listens on the host and leads into the session. Otherwise the reverse.


class Plan(NamedTuple):
    """What a profile needs of the network: ports to listen on, and its commands' variables."""

    ports: dict[Port, str]  # With the host that each leads to.
    variables: bytes


def make_plan(profile: Profile) -> Plan:
    ports: dict[Port, str] = {
        Port(LOCALHOST[0], number, True): "localhost" for number in profile.publish
    }
    every_port = False
    for rule in profile.hosts:
        addresses = [a for a in policy.literal_addresses(rule.host) if is_loopback(a)]
        if rule.port is None:
            every_port |= bool(addresses)
        elif rule.port not in profile.publish:
            addresses = [a for a in addresses if not policy.denying_rule(profile, a, rule.port)]
            for address in addresses:
                ports[Port(address, rule.port, False)] = rule.host

    # Loopback is the session's own. Only the proxy can offer every port of the host's beside it.
    direct = ("0.0.0.0", *(() if every_port else _LOOPBACK))
    variables = dict.fromkeys(_PROXIES, f"http://corral:{PLACEHOLDER.decode()}")
    variables["no_proxy"] = ",".join(direct)
    variables |= {name.upper(): value for name, value in variables.items()}
    if profile.hosts:  # It slows every start of Node, and has Node 22 print a warning.
        variables["NODE_USE_ENV_PROXY"] = "1"
    for name, _ in profile.set_variables:
        variables.pop(name, None)
    return Plan(ports, pack_strings(f"{name}={value}" for name, value in variables.items()))


class Connections:
    """Those that one command or one port is answerable for."""

    __slots__ = ("_deadline", "_scopes")

    def __init__(self) -> None:
        self._scopes: set[trio.CancelScope] = set()
        self._deadline = math.inf

    @contextmanager
    def serving(self) -> Iterator[None]:
        with trio.CancelScope(deadline=self._deadline) as scope:
            self._scopes.add(scope)
            try:
                yield
            finally:
                self._scopes.remove(scope)

    def end(self) -> None:
        """Not at once, or the last bytes of a command that sends and exits would be lost."""
        self._deadline = trio.current_time() + limits.PROXY_LINGER_SECONDS
        for scope in self._scopes:
            scope.deadline = self._deadline


class _Question:
    def __init__(self, host: str, port: int, in_set: str | None) -> None:
        self.host, self.port, self.in_set = host, port, in_set
        self.scope = trio.CancelScope()
        self.answered = trio.Event()
        self.approved = False


class Ticket:
    """One command's identity at the proxy, good until its whole tree is gone."""

    keeper: Keeper | None = None  # Once the command has started.
    read_refusals: Callable[[], None] | None = None  # It brings `refused_ports` up to date.

    def __init__(
        self,
        profile: Profile,
        where: PathContext,
        ports: dict[Port, str],
        vault: "Vault | None",
        observer: Observer,
        denied: Callable[[Denial], None],
        release: Callable[["Ticket"], None],
    ) -> None:
        self.token = os.urandom(16).hex().encode()
        self.variables = b""
        self.profile = profile
        self.where = where
        self.ports = ports
        self.refused_ports: dict[int, bool] = {}  # True if no other command was running.
        self.connections = Connections()
        self.vault = vault
        self.observer = observer
        self._denied = denied
        self._release = release
        self._questions: dict[str, _Question] = {}
        self._closed = False

    def report(self, denial: Denial) -> None:
        if not self._closed:
            self._denied(denial)

    async def processes(self) -> list[int]:
        """The command's, as the host numbers them."""
        pid = tree.pid_of(self.keeper.pidfd) if self.keeper and not self._closed else None
        if not pid:
            return []
        pids, _ = await trio.to_thread.run_sync(tree.beneath, pid, _SEARCHED_TASKS)
        return pids

    async def ask(
        self, host: str, port: int, nursery: trio.Nursery, in_set: str | None = None
    ) -> bool:
        """The question has its own task, as it outlasts the connection that raised it."""
        entry = in_set or address_text(host, port)
        question = self._questions.get(entry)
        if question is None:
            if self._closed or len(self._questions) >= limits.PROXY_QUESTIONS:
                return False
            self._questions[entry] = question = _Question(host, port, in_set)
            nursery.start_soon(self._await_answer, question, entry)
        await question.answered.wait()
        return question.approved and not self._closed

    async def _await_answer(self, question: _Question, entry: str) -> None:
        try:
            with question.scope:
                await trio.lowlevel.checkpoint_if_cancelled()
                question.approved = await self.observer.may_connect(
                    question.host, question.port, entry
                )
        except Exception:
            log.exception("a question about a host failed")
        finally:
            question.answered.set()

    def close(self) -> None:
        if self._closed:
            return
        for question in self._questions.values():
            if not question.answered.is_set():
                question.scope.cancel()
                why = ", and the command ended before an answer"
                self.report(policy.unlisted(question.host, question.port, question.in_set, why))
        self._closed = True
        self.connections.end()
        self._release(self)
        # They refer back to this ticket, and the cycle would keep the command's files open.
        del self.observer, self._denied
