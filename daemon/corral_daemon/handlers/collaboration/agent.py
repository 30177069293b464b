"""A session as an agent: its place in a tree of them, its turns and its mailbox."""

from collections.abc import Awaitable, Callable, Iterator
from enum import StrEnum

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.peer import Peer
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.spec import Json, Outcome


class State(StrEnum):
    RUNNING = "running"
    STOPPING = "stopping"  # Interrupted, and its host has yet to end the turn.
    COMPLETED = "completed"
    FAILED = "failed"
    INTERRUPTED = "interrupted"


class Agent:
    """Every session begins as a root, which counts as always running."""

    def __init__(self, id: str, peer: Peer) -> None:
        self.id = id
        self.peer = peer
        self.path = "/root"
        self.parent: Agent | None = None
        self.children: dict[str, Agent] = {}  # By path.
        self.state = State.RUNNING
        self.task: str | None = None
        self.model_options: Json = {}  # What `spawn_agent` asked of its host.
        self.spawned_by = ""  # A call of its parent's.
        self.hosted = False  # Whether the client has agreed to run it.
        self.answer: str | None = None  # What its latest turn ended with.
        self.closed = False  # By `close_agent`. It may be resumed.
        # For a child: these end its processes, and its whole session.
        self.end_processes: Callable[[], Awaitable[None]] | None = None
        self.discard: Callable[[], Awaitable[None]] | None = None
        self.forbids: Callable[[Invocation], bool] = lambda invocation: False
        # These two are one for the whole tree. The lock is held while settings pass down it.
        self.settling = trio.StrictFIFOLock()
        self._changed = trio.lowlevel.ParkingLot()
        self._mailbox: list[Json] = []
        self._task_is_unread = False
        self._calls: set[Invocation] = set()

    @property
    def root(self) -> "Agent":
        return self.parent.root if self.parent else self

    @property
    def depth(self) -> int:
        return self.path.count("/") - 1

    @property
    def active(self) -> bool:
        return self.state in (State.RUNNING, State.STOPPING)

    def is_under(self, other: "Agent") -> bool:
        """Whether it is `other`, or descends from it."""
        return self is other or (self.parent is not None and self.parent.is_under(other))

    def family(self) -> Iterator["Agent"]:
        """Itself and its descendants, each before its own."""
        yield self
        for child in list(self.children.values()):
            yield from child.family()

    def find(self, target: str) -> "Agent":
        path = target if target.startswith("/") else f"{self.path}/{target}"
        known = {agent.path: agent for agent in self.root.family()}
        if path not in known:
            raise Refusal(
                "invalid_params", f"no agent is {path:.200}; there are {', '.join(known)}"
            )
        return known[path]

    def summary(self) -> Json:
        return {"agent": self.id, "path": self.path, "state": self.state, "task": self.task}

    def description(self) -> Json:
        """All that a host needs to run it."""
        return self.summary() | self.model_options

    def check_child(self, name: str) -> None:
        if f"{self.path}/{name}" in self.children:
            message = f"{self.path}/{name} exists; choose another name, or use followup_task"
            raise Refusal("invalid_params", message)
        if sum(1 for _ in self.root.family()) > limits.AGENTS:
            message = f"there are {limits.AGENTS} agents; give one of them a followup_task"
            raise Refusal("limit", message)
        self._check_new_turn()

    def adopt(
        self, child: "Agent", name: str, call_id: str, task: str, model_options: Json
    ) -> None:
        """The child's first turn begins."""
        child.parent, child.path, child.spawned_by = self, f"{self.path}/{name}", call_id
        child.settling, child._changed = self.settling, self._changed
        child.task, child.model_options = task, model_options
        child._mailbox.append({"sender": self.path, "kind": "task", "text": task})
        self.children[child.path] = child

    def leave(self) -> None:
        """Its session is closing."""
        if self.parent and self.parent.children.get(self.path) is self:
            del self.parent.children[self.path]
            if self.hosted and self.active:
                self.parent._put(self, "closed", "Its session was closed before it finished.")
            self.announce("agent.close")
            self._changed.unpark_all()

    def announce(self, type: str) -> None:
        """Events about a child belong to the call that spawned it."""
        if self.parent:
            self.parent.peer.emit(self.spawned_by, type, self.description())

    def send(self, sender: "Agent", kind: str, text: str) -> None:
        if len(self._mailbox) >= limits.MAILBOX_MESSAGES:
            raise Refusal("limit", f"{self.path} has {len(self._mailbox)} unread messages")
        self._put(sender, kind, text)

    def follow_up(self, sender: "Agent", task: str) -> None:
        assert self.parent
        self.closed = False
        if not self.active:
            self.parent._check_new_turn()
        self.send(sender, "task", task)
        self.task, self._task_is_unread = task, True
        if not self.active:
            self._begin_turn()

    def receive(self) -> list[Json]:
        # A turn that is being stopped will not act on them, so they wait for the next.
        if self.state is State.STOPPING:
            return []
        messages, self._mailbox, self._task_is_unread = self._mailbox, [], False
        return messages

    async def wait_for_mail(self) -> None:
        """Also returns when nobody is left who could send any."""
        while not self._mailbox and self.others_are_active():
            await self._changed.park()

    async def wait_for_change(self) -> None:
        """Until a message is sent, a turn ends or an agent closes, anywhere in the tree."""
        await self._changed.park()

    def drop_reports(self, child: "Agent") -> None:
        """The caller knows by another way how the child's turns ended."""
        self._mailbox = [
            each
            for each in self._mailbox
            if each["sender"] != child.path or each["kind"] in ("task", "message")
        ]

    async def close(self) -> None:
        """Returns once nothing of it or of its descendants runs. Their sessions stay."""
        family = list(self.family())
        for each in family:
            each.closed = True
        self._changed.unpark_all()
        for each in family:
            await each.interrupt()
            if each.end_processes:
                await each.end_processes()

    def others_are_active(self) -> bool:
        return any(agent.active for agent in self.root.family() if agent is not self)

    async def interrupt(self) -> None:
        """Returns after the teardown of its calls."""
        self._task_is_unread = False
        if self.state is State.RUNNING:
            self.state = State.STOPPING
            self.announce("agent.interrupt")
            await self.cancel_calls(lambda invocation: True)

    async def cancel_calls(self, which: Callable[[Invocation], bool]) -> None:
        calls = list(filter(which, self._calls))
        for invocation in calls:
            invocation.cancel()
        for invocation in calls:
            await invocation.wait_until_done()

    def finish(self, message: str | None = None, error: str | None = None) -> None:
        if not (self.parent and self.active):
            raise Refusal("invalid_params", f"{self.path} is not a child in the middle of a turn")
        if self.state is State.STOPPING:
            self.state, text = State.INTERRUPTED, message
        elif error is None:
            self.state, text = State.COMPLETED, message
        else:
            self.state, text = State.FAILED, error
        self.answer = text
        # A report is never refused: a full mailbox stops new turns instead.
        if not self.closed:
            self.parent._put(self, self.state, text or "")
        self._changed.unpark_all()
        if self._task_is_unread:
            self._begin_turn()

    def started(self, invocation: Invocation) -> None:
        if self.parent:
            self._calls.add(invocation)
            # Its host may have been waiting for the model, and not have heard yet.
            if self.state is State.STOPPING or self.closed or self.forbids(invocation):
                invocation.cancel()

    def finished(self, invocation: Invocation, outcome: Outcome) -> None:
        self._calls.discard(invocation)

    def _check_new_turn(self) -> None:
        """For a child of this one."""
        if sum(agent.active for agent in self.root.family()) > limits.RUNNING_AGENTS:
            raise Refusal("limit", f"{limits.RUNNING_AGENTS} agents are running; wait for one")
        if len(self._mailbox) >= limits.MAILBOX_MESSAGES:
            raise Refusal("limit", f"{self.path} must first read its messages, with wait_agent")

    def _begin_turn(self) -> None:
        self.state, self._task_is_unread = State.RUNNING, False
        self.announce("agent.followup")

    def _put(self, sender: "Agent", kind: str, text: str) -> None:
        self._mailbox.append({"sender": sender.path, "kind": kind, "text": text})
        self.peer.emit(self.spawned_by, "agent.message", {"path": sender.path})
        self._changed.unpark_all()
