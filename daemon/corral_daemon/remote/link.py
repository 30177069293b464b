"""The near side of one run of the `via` program: its calls in flight, and what it hears.

A link is never mended. When it fails, nobody knows which calls the far side has carried out, so
each of them fails and none is sent again. The next call makes a new link.

The far side can only answer a call, or tell the observer of one. Nothing that it sends names a
method of this side, and the first frame that breaks a rule ends the link.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.peer import Peer
from corral_daemon.base.poller import Poller
from corral_daemon.policy.profile import Profile
from corral_daemon.remote import checks
from corral_daemon.remote.carrier import Carrier
from corral_daemon.remote.forms import EVENTS, Failure, Form, Passing, State
from corral_daemon.remote.wire import BEATS, ToFar, ToNear

log = logging.getLogger(__name__)

_PROFILE_SLOTS = 64
# A command's connections may close, and be told of, after it has gone.
_ENDED_OBSERVERS = 256
# How often one call may tell of these. Each is kept for as long as the call is.
_MOST_EVENTS = {
    "noticed": 1024,
    "denied": limits.TRACED_DENIALS + limits.PROXY_QUESTIONS,
    "may_connect": limits.PROXY_QUESTIONS,
}
# Beats do not show that a call will ever be answered. These are multiples of the silence limit.
_PATIENCE = 40
_TEARDOWN_PATIENCE = 2
_PROMPT = ("Far.open", "Far.check_settings", "Far.aclose", "Running.kill")
_UNHURRIED = ("Running.next_picture", "Far.receive_stdout")


class Mirror(Protocol):
    """The near side's copy of a command."""

    def take_output(self, index: int, offset: int, data: bytes) -> None: ...

    def take_state(self, state: State) -> None: ...

    def cut_off(self, notice: str | None) -> None: ...


class Lease:
    """A handle. The far side keeps the thing for as long as this is referred to."""

    def __init__(self, link: "Link", handle: int) -> None:
        self.link = link
        self.handle = handle

    def __del__(self) -> None:
        self.link.released.append(self.handle)


@dataclass(slots=True)
class _Call:
    form: Form
    due: float
    room: int  # What its answer may take beyond an ordinary frame.
    answered: trio.Event = field(default_factory=trio.Event)
    cancelled: bool = False
    value: Any = None
    failure: Failure | None = None


class Link:
    def __init__(
        self, carrier: Carrier, silence: float, peer: Peer, poller: Poller, nursery: trio.Nursery
    ) -> None:
        """`carrier` has been greeted."""
        self.is_up = True
        self.is_lost = True  # Once it is down, unless this side has closed it.
        self.closed = trio.Event()  # Once the program has gone.
        self.peer = peer
        self.mirrors: dict[int, Mirror] = {}
        self.observers: dict[int, Any] = {}
        self.released: list[int] = []
        self._carrier = carrier
        self._channel = carrier.channel
        self._silence = silence
        self._poller = poller
        self._nursery = nursery
        self._last_id = 0
        self._calls: dict[int, _Call] = {}
        self._slots: dict[Profile, int] = {}
        self._heard: dict[int, Counter[str]] = {}
        self._ended: dict[int, float] = {}  # When each of those observers is to be dropped.
        self._questions: dict[int, trio.CancelScope] = {}
        self._sent_while_paused: int | None = None
        self._why: str | None = None  # It failed for this reason.
        self._watching = trio.CancelScope()
        poller.watch(self._channel.reading, self._hear)
        nursery.start_soon(self._run)

    # Calls

    def lease(self) -> Lease:
        """For a call that makes something."""
        self._last_id += 1
        return Lease(self, self._last_id)

    def tell(self, form: Form, target: int, *arguments: Any) -> None:
        if self.is_up:
            self._channel.send(ToFar.CALL, 0, target, form.name, arguments, ())

    async def call(
        self, form: Form, target: int, arguments: Sequence[Any], lease: Lease | None = None
    ) -> Any:
        """A cancel is passed on, and is raised only if the far side has given the call up."""
        await trio.lowlevel.checkpoint_if_cancelled()
        if not self.is_up:
            raise self._failure("Nothing was sent")
        if lease is None:
            self._last_id += 1
        id = lease.handle if lease else self._last_id
        call = self._send(id, form, target, arguments)
        # As for a local command, this spares a quick one a turn of the loop.
        is_brief = form.name == "Executor.start" and self.peer.is_only_call()
        if is_brief and self._poller.wait_in_place(self._channel.reading):
            self._hear()
        try:
            if not call.answered.is_set():
                await call.answered.wait()
        except trio.Cancelled:
            call.cancelled = True
            call.due = min(call.due, trio.current_time() + _TEARDOWN_PATIENCE * self._silence)
            self._channel.send(ToFar.CANCEL, id)
            with trio.CancelScope(shield=True):
                await call.answered.wait()
            if call.failure and call.failure.kind == "cancelled":
                raise
        if call.failure:
            raise call.failure.exception()
        return call.value

    def _send(self, id: int, form: Form, target: int, arguments: Sequence[Any]) -> _Call:
        now, sent, room = trio.current_time(), [], 0
        seconds = self._silence * (_TEARDOWN_PATIENCE if form.name in _PROMPT else _PATIENCE)
        if form.name in _UNHURRIED:
            seconds = math.inf
        if len(self._slots) >= _PROFILE_SLOTS:
            self._slots.clear()
        for (name, passing), value in zip(form.passing.items(), arguments, strict=True):
            if passing is Passing.PROFILE:
                value = self._slot(value)
            elif passing is Passing.DEADLINE:
                value = max(value - now, 0.0)
                seconds = value + self._silence * _TEARDOWN_PATIENCE
            elif passing is Passing.OBSERVER:
                value = value is not None
            elif name == "limit":
                room = value
            sent.append(value)
        released, self.released = self.released, []
        try:
            self._channel.send(ToFar.CALL, id, target, form.name, sent, released)
        except (TypeError, ValueError, OverflowError) as error:
            self.released += released
            raise Refusal("invalid_params", f"cannot send it to another host: {error}") from None
        call = self._calls[id] = _Call(form, now + seconds, room)
        return call

    def _slot(self, profile: Profile) -> int:
        slot = self._slots.get(profile)
        if slot is None:
            slot = self._slots[profile] = len(self._slots)
            self._channel.send(ToFar.PROFILE, slot, profile)
        return slot

    def forget(self, handle: int, *, linger: bool = False) -> None:
        """Whatever else comes for this command or block is dropped."""
        self.mirrors.pop(handle, None)
        if linger and handle in self.observers:
            self._ended[handle] = trio.current_time() + 2 * limits.PROXY_LINGER_SECONDS
            if len(self._ended) > _ENDED_OBSERVERS:
                self.forget(next(iter(self._ended)))
            return
        for table in (self.observers, self._heard, self._ended):
            table.pop(handle, None)

    def stream(self, frame: bytes | memoryview) -> None:
        """Passes output on to the client. A slow one holds up the far side's commands."""
        keeps_up = self.peer.stream(frame, self._resume)
        if self._sent_while_paused is not None:
            self._sent_while_paused += len(frame)
            if self._sent_while_paused > limits.REMOTE_FRAME_BYTES:
                raise ValueError("output goes on though it was asked to wait")
        elif not keeps_up:
            self._sent_while_paused = 0
            self._channel.send(ToFar.PAUSE, True)

    def _resume(self) -> None:
        if self._sent_while_paused is not None:
            self._sent_while_paused = None
            self._channel.send(ToFar.PAUSE, False)

    # What the far side sends

    def _hear(self) -> None:
        room = max((call.room for call in self._calls.values()), default=0)
        try:
            self._channel.receive()
            for message in self._channel.messages(limits.REMOTE_FRAME_BYTES + room):
                self._handle(message)
        except EOFError:
            self._end(None)
        except ValueError as error:
            self.reject(str(error))
        except Exception:
            log.exception("a frame from %s could not be handled", self._carrier.route)
            self.reject("a frame could not be handled")

    def _handle(self, message: Any) -> None:
        match message:
            case [ToNear.ANSWER, int(id), failure, value] if id in self._calls:
                self._take_answer(id, failure, value)
            case [ToNear.OUTPUT, int(handle), int(index), {"offset": int(at), "data": bytes(data)}]:
                if handle in self.mirrors:
                    self.mirrors[handle].take_output(index, at, data)
            case [ToNear.STATE, int(handle), state]:
                if handle in self.mirrors:
                    self.mirrors[handle].take_state(checks.checked(state, State))
            case [ToNear.EVENT, int(handle), str(name), arguments, int(id)] if name in EVENTS:
                self._take_event(handle, EVENTS[name], arguments, id)
            case [ToNear.WITHDRAW, int(id)]:
                if id in self._questions:
                    self._questions[id].cancel()
            case [ToNear.BEAT]:
                pass
            case _:
                raise ValueError("a frame is not one that it may send")

    def _take_answer(self, id: int, failure: Any, value: Any) -> None:
        call = self._calls[id]
        if failure is None:
            call.value = checks.result(call.form, value)
        else:
            call.failure = checks.failure(call.form, failure)
            if call.failure.kind == "cancelled" and not call.cancelled:
                raise ValueError("it gave up a call that was not cancelled")
        del self._calls[id]
        call.answered.set()

    def _take_event(self, handle: int, form: Form, arguments: Any, id: int) -> None:
        arguments = checks.event(form, arguments)
        if handle not in self.observers:
            return
        hear = getattr(self.observers[handle], form.method, None)
        heard = self._heard.setdefault(handle, Counter())
        heard[form.method] += 1
        if hear is None or heard[form.method] > _MOST_EVENTS.get(form.method, math.inf):
            raise ValueError(f"one call has had too many `{form.method}` events")
        if not form.waits:
            hear(*arguments)
        elif id in self._questions:
            raise ValueError("two questions have one id")
        else:
            self._questions[id] = scope = trio.CancelScope()
            self._nursery.start_soon(self._answer_question, id, scope, hear, arguments)

    async def _answer_question(
        self, id: int, scope: trio.CancelScope, hear: Callable[..., Any], arguments: Sequence[Any]
    ) -> None:
        try:
            with scope:
                self._channel.send(ToFar.REPLY, id, await hear(*arguments))
        except Exception:
            log.exception("a question from %s could not be answered", self._carrier.route)
            self.reject("a question could not be answered")
        finally:
            del self._questions[id]

    # The end

    def reject(self, problem: str) -> Refusal:
        """Ends the link for something that the far side has sent."""
        self._end(f"broke the protocol: {checks.readable(problem[:300])}")
        return self._failure("Its answer was not used")

    def close(self) -> None:
        self.is_lost = self.is_lost and not self.is_up
        self._end("was closed")

    def _end(self, why: str | None) -> None:
        """With no `why`, the program has closed its end, and is yet to show the reason."""
        if self.is_up:
            self.is_up, self._why = False, why
            self._channel.close()
            self._watching.cancel()

    def _failure(self, consequence: str) -> Refusal:
        why = self._why or "closed its output"
        what = f"the link to the remote environment is down. {consequence}, and the next call"
        return Refusal("remote_failed", f"{what} reconnects. {self._carrier.route} {why}")

    async def _run(self) -> None:
        try:
            with self._watching:
                await self._watch()
            if self._why is None:
                self._why = await self._carrier.ending()
        finally:
            self.close()
            self._fail_all()
            await self._carrier.aclose()
            self.closed.set()

    async def _watch(self) -> None:
        """Beats are counted, not timed: a pause of this daemon is no silence of the far side."""
        while True:
            await trio.sleep(self._silence / BEATS)
            now = trio.current_time()
            released, self.released = self.released, []
            self._channel.send(ToFar.BEAT, released)
            for handle in [handle for handle, due in self._ended.items() if due < now]:
                self.forget(handle)
            self._channel.missed_beats += 1
            if self._channel.missed_beats > BEATS:
                self._end(f"was silent for {self._silence:g} seconds")
            elif any(call.due < now for call in self._calls.values()):
                self._end("did not answer a call in time")

    def _fail_all(self) -> None:
        refusal = self._failure("The call may or may not have taken effect, it is not sent again")
        for call in self._calls.values():
            call.failure = Failure.of(refusal)
            call.answered.set()
        self._calls.clear()
        for scope in self._questions.values():
            scope.cancel()
        notice = self._failure("The command ends with it, it is not run again").message
        for mirror in list(self.mirrors.values()):
            mirror.cut_off(f"T{notice[1:]}" if self.is_lost else None)
        for handle in list(self.observers):
            self.forget(handle)
        if self.is_lost:
            log.warning("%s %s", self._carrier.route, self._why)
