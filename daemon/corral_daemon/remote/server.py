"""The far side: serves one local runtime to the daemon at the other end of stdin and stdout.

It lives exactly as long as its link. When the input ends or goes silent, every process of the
runtime is ended, as nobody could read or stop it any more.
"""

import contextlib
import logging
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import trio

from corral.version import VERSION
from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal, shortage
from corral_daemon.base.peer import Peer
from corral_daemon.base.poller import Poller
from corral_daemon.base.settings import Approval
from corral_daemon.base.spill import Spills
from corral_daemon.base.text import convert
from corral_daemon.executor.files import Files, WriteError
from corral_daemon.executor.interface import Runtime
from corral_daemon.executor.process import STREAMS, Finished, Running, Service
from corral_daemon.policy.paths import PathContext
from corral_daemon.policy.profile import Profile
from corral_daemon.remote import wire
from corral_daemon.remote.admission import Admission, check_settings
from corral_daemon.remote.forms import (
    CALLS,
    EVENTS,
    Failure,
    Form,
    Opened,
    Passing,
    Snapshot,
    Started,
    State,
    fingerprint,
)
from corral_daemon.remote.stdio import Greeted
from corral_daemon.remote.wire import BEATS, ToFar, ToNear

log = logging.getLogger(__name__)

_SHELLS = ("", "bash", "zsh", "sh", "dash")
# With these, bash would take each script for a login by ssh, and run ~/.bashrc before it.
_OF_THE_LOGIN = ("SSH_CLIENT", "SSH2_CLIENT", "SSH_CONNECTION")
_MOST_BYTES = (1 << 32) - 1  # The near side is the user, and a patch may be large.
# The id of the call that a task serves, which is the handle of whatever the call makes.
_handle: ContextVar[int] = ContextVar("handle")


@dataclass
class _Held:
    """What a handle stands for."""

    roles: dict[str, Any]  # By the name of the protocol.
    admission: Admission
    observer: Any = None
    outputs: Sequence[Any] = ()
    stdout: trio.abc.ReceiveStream | None = None
    takeover: contextlib.ExitStack | None = None
    # Of a block.
    leave: trio.Event = field(default_factory=trio.Event)
    left: trio.Event = field(default_factory=trio.Event)


class _Near:
    """Stands where the runtime expects a client. It takes output, and can hold that up."""

    quiet = True

    def __init__(self, channel: wire.Channel, calls: Mapping[int, object]) -> None:
        self.paused = False
        self._channel = channel
        self._calls = calls
        self._waiting: dict[Callable[[], None], None] = {}

    def is_only_call(self) -> bool:
        return len(self._calls) == 1

    def output_prefix(self, call_id: str, process_id: int, stream: str) -> bytes:
        return wire.output_prefix(_handle.get(), STREAMS.index(stream))

    def stream(self, frame: bytes | memoryview, resume: Callable[[], None]) -> bool:
        self._channel.send_packed(frame)
        if self.paused or len(self._channel.unsent) > limits.STREAM_BACKLOG:
            self._waiting[resume] = None
            return False
        return True

    def resume(self) -> None:
        if not self.paused:
            waiting, self._waiting = self._waiting, {}
            for resume in waiting:
                resume()


class _Observer:
    """Has each method of `Observer`, which sends its event."""

    def __init__(self, server: "Server", handle: int) -> None:
        self.id = handle
        self._server = server

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in EVENTS:
            raise AttributeError(name)
        server = self._server
        return partial(server.ask if EVENTS[name].waits else server.tell, self.id, name)

    def exited(self, status: object) -> None:
        """The near side sees this in the command's state, and the next too."""

    def background_ended(self, status: object) -> None:
        pass


class Server:
    def __init__(
        self,
        greeted: Greeted,
        poller: Poller,
        spills: Spills,
        open_runtime: Callable[[Peer], Runtime],
    ) -> None:
        self._channel = channel = wire.Channel(greeted.reading, greeted.writing, poller)
        self._silence_seconds = greeted.silence_seconds
        self._poller = poller
        self._spills = spills
        self._calls: dict[int, trio.CancelScope] = {}
        self._near = _Near(channel, self._calls)
        self._runtime = open_runtime(cast(Peer, self._near))
        self._held: dict[int, _Held] = {}
        self._live: set[Running] = set()
        self._latest: dict[str, Admission] = {}  # By workspace.
        self._profiles: dict[int, Profile] = {}
        self._questions: dict[int, trio.MemorySendChannel[Any]] = {}
        self._last_question = 0
        channel.on_drained = self._near.resume

    async def run(self) -> None:
        """Answers the greeting, and returns once the link and every process have ended."""
        ours = {"version": VERSION, "executor": fingerprint(), "pid": os.getpid()}
        self._channel.write(wire.pack((1, 0, None, ours)))
        try:
            async with trio.open_nursery() as self._nursery:
                self._poller.watch(self._channel.reading, self._hear)
                self._nursery.start_soon(self._end_on_signal)
                # Each call is cancelled then, so a patch is undone and a start leaves nothing.
                while self._channel.missed_beats <= BEATS:
                    await trio.sleep(self._silence_seconds / BEATS)
                    self._channel.send(ToNear.BEAT)
                    self._channel.missed_beats += 1
                log.warning("the near side has gone silent")
                self._end()
        finally:
            self._channel.close()
            with trio.CancelScope(shield=True):
                # As when a session closes: what they changed is recorded, and git is left whole.
                async with trio.open_nursery() as nursery:
                    for process in self._live:
                        nursery.start_soon(process.kill)
                await self.aclose()

    async def _end_on_signal(self) -> None:
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
            await anext(signals)
            self._end()

    def _end(self) -> None:
        self._channel.close()
        self._nursery.cancel_scope.cancel()

    # Frames

    def _hear(self) -> None:
        try:
            self._channel.receive()
            for message in self._channel.messages(_MOST_BYTES):
                self._handle(message)
        except EOFError:
            self._end()
        except Exception:
            log.exception("a frame from the near side could not be handled")
            self._end()

    def _handle(self, message: Any) -> None:
        match message:
            case [ToFar.CALL, id, target, name, arguments, released]:
                self._take_call(id, self._held.get(target), CALLS[name], arguments)
                self._release(released)
            case [ToFar.CANCEL, id]:
                if id in self._calls:
                    self._calls[id].cancel()
            case [ToFar.PROFILE, slot, profile]:
                self._profiles[slot] = convert(profile, Profile)
            case [ToFar.REPLY, id, value]:
                if id in self._questions:
                    self._questions[id].send_nowait(value)
            case [ToFar.PAUSE, paused]:
                self._near.paused = paused
                self._near.resume()
            case [ToFar.BEAT, released]:
                self._release(released)
            case _:
                raise ValueError("an unknown frame")

    def _release(self, handles: list[int]) -> None:
        for handle in handles:
            held = self._held.pop(handle, None)
            if held and held.stdout:
                self._nursery.start_soon(held.stdout.aclose)

    def tell(self, handle: int, name: str, *arguments: Any) -> None:
        self._channel.send(ToNear.EVENT, handle, name, arguments, 0)

    async def ask(self, handle: int, name: str, *arguments: Any) -> Any:
        id = self._last_question = self._last_question + 1
        self._questions[id], replies = trio.open_memory_channel[Any](1)
        self._channel.send(ToNear.EVENT, handle, name, arguments, id)
        try:
            return await replies.receive()
        except trio.Cancelled:
            self._channel.send(ToNear.WITHDRAW, id)
            raise
        finally:
            del self._questions[id]

    # Calls

    def _take_call(self, id: int, held: _Held | None, form: Form, sent: Any) -> None:
        """A slot is looked up at once, as the next frame may fill it anew."""
        arguments = {}
        values = convert(sent, form.arguments)
        for (name, passing), value in zip(form.passing.items(), values, strict=True):
            if passing is Passing.PROFILE:
                value = self._profiles[value]
            elif passing is Passing.DEADLINE:
                value += trio.current_time()
            elif passing is Passing.OBSERVER:
                value = _Observer(self, id) if value else None
            arguments[name] = value
        if form.waits:
            self._calls[id] = trio.CancelScope()
            self._nursery.start_soon(self._serve, id, held, form, arguments)
        else:
            getattr(held.roles[form.role] if held else self, form.method)(**arguments)

    async def _serve(
        self, id: int, held: _Held | None, form: Form, arguments: dict[str, Any]
    ) -> None:
        _handle.set(id)
        answer: tuple[Failure | None, Any] = Failure("cancelled"), None
        async with contextlib.AsyncExitStack() as block:
            try:
                with self._calls[id]:
                    answer = None, await self._result(id, held, form, arguments, block)
            except Exception as error:
                answer = _failure(error, form), None
            finally:
                del self._calls[id]
            if held and form.role == "Files":
                self._tell_notices(held)
            self._channel.send(ToNear.ANSWER, id, *answer)
            if form.is_block and answer[0] is None:
                await self._held[id].leave.wait()

    async def _result(
        self,
        id: int,
        held: _Held | None,
        form: Form,
        arguments: dict[str, Any],
        block: contextlib.AsyncExitStack,
    ) -> Any:
        if held is None:
            return await getattr(self, form.method)(**arguments)
        await held.admission.admit(form, arguments)
        if "plan" in arguments:
            arguments["plan"] = arguments["plan"]._replace(paced=True, stream=False)
        method = getattr(held.roles[form.role], form.method)
        if form.is_block:
            made = _Held({}, held.admission, _Observer(self, id))
            block.push_async_exit(partial(self._left, made))
            value = made.roles["Files"] = await block.enter_async_context(method(**arguments))
            self._held[id] = made
            self._tell_notices(made)
            return value and value.enforced
        value = await method(**arguments)
        if form.result is Started:
            return self._started(id, value, held, arguments.get("observer"))
        if "Running" in held.roles:
            self._update(held, form)
        return value

    async def _left(self, held: _Held, *exception: Any) -> bool:
        """A block that fails as it ends must not take the link with it."""
        self._tell_notices(held)
        held.left.set()
        if isinstance(exception[1], Exception):
            log.error("a block could not be ended", exc_info=exception[1])
        return isinstance(exception[1], Exception)

    def _tell_notices(self, held: _Held) -> None:
        files: Files | None = held.roles.get("Files")
        for notice in files.take_notices() if files else ():
            held.observer.noticed(notice)

    def _started(
        self, id: int, value: Finished | Running | Service, executor: _Held, observer: Any
    ) -> Started:
        held = self._held[id] = _Held({}, executor.admission, observer or _Observer(self, id))
        if isinstance(value, Service):
            value, held.stdout = value
        held.outputs = value.outputs
        if isinstance(value, Finished):
            streams = [output.read(0, output.size)[1] for output in value.outputs]
            return Started(dict(value.sandbox), (value.status, streams))
        held.roles = {"Running": value, "Input": value.stdin, "Terminal": value.terminal}
        self._live.add(value)
        self._nursery.start_soon(self._follow, id, value)
        return Started(dict(value.sandbox), None)

    async def _follow(self, handle: int, process: Running) -> None:
        await process.exited.wait()
        if not process.gone.is_set():
            self._send_state(handle, process)
            await process.gone.wait()
        self._live.remove(process)
        self._send_state(handle, process)

    def _update(self, held: _Held, form: Form) -> None:
        """Brings what the near side reads next, with no further call."""
        process: Running = held.roles["Running"]
        if form.name == "Running.collect_changes":
            process.collect_denials()
            held.admission.executor.checkpoints.tell_notices(held.observer)
        screen = None
        if process.terminal and form.name == "Terminal.settle":
            screen = _snapshot(process)
        elif process.terminal and form.name == "Running.wait_for":
            with contextlib.suppress(Refusal):  # This host may have no emulator.
                screen = _snapshot(process)
        self._send_state(held.observer.id, process, screen)

    def _send_state(self, handle: int, process: Running, screen: Snapshot | None = None) -> None:
        alternate = bool(process.terminal and process.terminal.screen.alternate)
        self._channel.send(ToNear.STATE, handle, State(process.status, alternate, screen))

    # `Far`

    async def open(self, cwd: str, variables: Mapping[str, str], umask: int) -> Opened:
        own = {name: value for name, value in os.environ.items() if name not in _OF_THE_LOGIN}
        executor = await self._runtime.open_executor(cwd, {**own, **variables}, umask)
        where, admission = executor.path_context, await Admission.of(executor)
        roles = {"Executor": executor, "Checkpoints": executor.checkpoints}
        self._held[_handle.get()] = _Held(roles, admission)
        self._latest[where.workspace] = admission
        bare = PathContext(where.workspace, {}, (), where.account_homes)
        return Opened(bare, {name: executor.shell(name) for name in _SHELLS}, self._spills.path)

    async def check_settings(self, approval: Approval, one_shot: bool) -> None:
        await check_settings(approval, one_shot=one_shot)

    async def prepare(self, profiles: Sequence[Profile]) -> None:
        await self._runtime.prepare([await self._latest[p.workspace].profile(p) for p in profiles])

    async def aclose(self) -> None:
        await self._runtime.aclose()

    async def leave(self, handle: int) -> None:
        held = self._held[handle]
        held.leave.set()
        await held.left.wait()

    async def receive_stdout(self, handle: int, max_bytes: int | None) -> bytes:
        stdout = self._held[handle].stdout
        assert stdout
        return bytes(await stdout.receive_some(max_bytes))

    def save_output(self, handle: int, name: str) -> None:
        if handle not in self._held:
            return
        output = self._held[handle].outputs[0]
        if not output.spill_path:
            output.take(0)  # Cutting it opens the file.
        with contextlib.suppress(OSError):
            os.symlink(os.path.basename(output.spill_path), f"{self._spills.path}/{name}")

    def hold_terminal(self, handle: int, held: bool) -> None:
        command = self._held[handle]
        if held:
            command.takeover = contextlib.ExitStack()
            command.takeover.enter_context(command.roles["Terminal"].taken_over(self))
        elif command.takeover:
            command.takeover.close()

    def resize_terminal(self, handle: int, rows: int, cols: int, by_holder: bool) -> None:
        self._held[handle].roles["Terminal"].resize(rows, cols, self if by_holder else None)


def _snapshot(process: Running) -> Snapshot:
    shown = process.require_terminal().screen.plain()
    return Snapshot(shown.rows, shown.cols, shown.cursor, shown.lines)


def _failure(error: Exception, form: Form) -> Failure:
    if isinstance(error, Refusal | WriteError | OSError):
        return Failure.of(error)
    refusal = shortage(error)
    if refusal is None:
        log.error("%s failed", form.name, exc_info=error)
        refusal = Refusal("remote_failed", f"the far side failed: {error!r}. See its daemon.log")
    return Failure.of(refusal)
