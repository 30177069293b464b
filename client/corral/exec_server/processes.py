"""The process/* methods, and the notifications about each process."""

import asyncio
import os
import signal
from collections import deque
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Literal

from .. import aio
from .._core.connection import new_call_id
from .._display import printable
from .._wire import os_text
from ..errors import CorralError
from ..results import Event
from .protocol import (
    FAILED,
    INVALID_PARAMS,
    INVALID_REQUEST,
    Json,
    Method,
    Notify,
    Params,
    RpcError,
    Sandbox,
    path_of,
)
from .sessions import Sessions, Target

_KEPT_BYTES = 1 << 20
_KEPT_SECONDS = 30
_CORE = ("PATH", "SHELL", "TMPDIR", "TEMP", "TMP", "HOME", "LANG", "LC_*", "LOGNAME", "USER")
_USUAL_EXCLUDES = ("*KEY*", "*SECRET*", "*TOKEN*")


class EnvPolicy(Params):
    inherit: Literal["all", "core", "none"] = "all"
    ignore_default_excludes: bool = True
    exclude: list[str] = []
    set: dict[str, str] = {}
    include_only: list[str] = []


class Named(Params):
    process_id: str


class Start(Named):
    argv: list[str]
    cwd: str
    env: dict[str, str] = {}
    env_policy: EnvPolicy | None = None
    tty: bool = False
    pipe_stdin: bool = False
    arg0: str | None = None
    sandbox: Sandbox | None = None
    enforce_managed_network: bool = False


class Read(Named):
    after_seq: int | None = None
    max_bytes: int | None = None
    wait_ms: int | None = None


class Write(Named):
    chunk: bytes
    write_id: str | None = None


class Signal(Named):
    signal: Literal["interrupt"]


class _Command:
    """Its output, its exit and its close share one rising `seq`."""

    def __init__(self, params: Start, notify: Notify) -> None:
        self.params = params
        self.call_id = new_call_id()
        self.target: Target | None = None
        self.process: aio.Process | None = None
        self.launched = asyncio.Event()  # Also if that has failed.
        self.changed = asyncio.Event()
        self.writing = asyncio.Lock()
        self.written: deque[str] = deque(maxlen=4096)
        self.chunks: deque[Json] = deque()
        self.seq = 0
        self.exit_code: int | None = None
        self.denied = self.closed = False
        self.failure: str | None = None
        self._kept = 0
        self._notify = notify

    def tell(self, method: str, **fields: object) -> None:
        self.seq += 1
        self._notify(method, {"processId": self.params.process_id, "seq": self.seq, **fields})
        self.changed.set()
        self.changed = asyncio.Event()

    def output(self, stream: str, data: bytes) -> None:
        stream = "pty" if self.params.tty else stream
        self.tell("process/output", stream=stream, chunk=data)
        self.chunks.append({"seq": self.seq, "stream": stream, "chunk": data})
        self._kept += len(data)
        while self._kept > _KEPT_BYTES and len(self.chunks) > 1:
            self._kept -= len(self.chunks.popleft()["chunk"])

    def exit(self, code: int, remarks: list[str]) -> None:
        """The protocol has no place for a denial's name, so it follows the output."""
        if remarks:
            self.output("stderr", "".join(f"\n{line}" for line in remarks).encode() + b"\n")
        self.exit_code = code
        self.tell("process/exited", exitCode=code, sandboxDenied=self.denied)


class Processes:
    def __init__(self, sessions: Sessions, notify: Notify) -> None:
        self._sessions = sessions
        sessions.on_event = self._take_event
        self._notify = notify
        self._commands: dict[str, _Command] = {}
        self._by_call: dict[str, _Command] = {}
        self._watchers: set[asyncio.Task[None]] = set()

    def methods(self) -> dict[str, Method]:
        return {
            "process/start": (Start, self._start),
            "process/read": (Read, self._read),
            "process/write": (Write, self._write),
            "process/signal": (Signal, self._signal),
            "process/terminate": (Named, self._terminate),
        }

    async def _start(self, params: Start) -> Json:
        if not params.argv:
            raise RpcError(INVALID_PARAMS, "argv is empty")
        if params.process_id in self._commands:
            raise RpcError(INVALID_REQUEST, f"the process id {params.process_id} is in use")
        if params.enforce_managed_network and params.sandbox:
            # Codex's list of hosts stays with Codex, so no host is known to be on both lists.
            params.sandbox.permissions.network = "restricted"
        command = _Command(params, self._notify)
        self._commands[params.process_id] = self._by_call[command.call_id] = command
        try:
            target = command.target = await self._sessions.target(
                params.sandbox, path_of(params.cwd)
            )
            started = await target.request(
                "process.start",
                call_id=command.call_id,
                argv=await _argv(params, target),
                cwd=os_text(path_of(params.cwd)),
                session_env={os_text(k): os_text(v) for k, v in _variables(params).items()},
                tty=params.tty,
                stdin=params.pipe_stdin,
                stream=True,
            )
            command.process = target.session.process(started["process_id"])
        except CorralError as error:
            missing = {"kind": "spawnNotFound"} if error.code == "command_not_found" else None
            raise RpcError(FAILED, f"corral: {error}", missing) from None
        finally:
            command.launched.set()
            if command.process is None:
                del self._commands[params.process_id], self._by_call[command.call_id]
        watcher = asyncio.create_task(self._watch(command, command.process))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        kind = "linuxSeccomp" if started["sandbox"]["enforced"] else "none"
        return {"processId": params.process_id, "sandboxType": kind}

    def _take_event(self, event: Event) -> None:
        command = self._by_call.get(event.call_id)
        if command and event.type == "exec.output":
            command.output(event.stream or "stdout", event.data or b"")
        elif command and command.target and event.type == "exec.end" and not event.error:
            remarks = [command.target.explain(denial) for denial in event.denials or ()]
            command.denied = bool(remarks and event.exit_code)
            notices = [*(event.notices or ()), *([event.limit.message] if event.limit else ())]
            remarks += (f"Corral: {printable(notice)}" for notice in notices)
            command.exit(event.exit_code or 0, remarks)

    async def _watch(self, command: _Command, process: aio.Process) -> None:
        """Closes it once its whole tree is gone, or the daemon is."""
        try:
            if (await process.wait()).background:
                while not (await process.read(timeout=3600)).eof:
                    pass
        except CorralError as error:
            command.failure = str(error) if command.exit_code is None else None
        if command.exit_code is None and not command.failure:
            with suppress(TimeoutError):  # The event follows the output, which may be behind.
                while command.exit_code is None:
                    await asyncio.wait_for(command.changed.wait(), _KEPT_SECONDS)
        if command.exit_code is None:
            command.exit(128 + signal.SIGKILL, [f"Corral: {command.failure or 'it was lost'}"])
        command.closed = True
        command.tell("process/closed")
        del self._by_call[command.call_id]
        await asyncio.sleep(_KEPT_SECONDS)
        del self._commands[command.params.process_id]

    async def _find(self, params: Named) -> _Command | None:
        if command := self._commands.get(params.process_id):
            await command.launched.wait()
        return command if command and command.process else None

    async def _read(self, params: Read) -> Json:
        command = await self._find(params)
        if command is None:
            raise RpcError(INVALID_REQUEST, f"no process has the id {params.process_id}")
        after = params.after_seq or 0
        if command.seq <= after and not command.closed and params.wait_ms:
            with suppress(TimeoutError):
                await asyncio.wait_for(command.changed.wait(), params.wait_ms / 1000)
        chunks: list[Json] = []
        size, next_seq = 0, command.seq + 1
        for chunk in command.chunks:
            if chunk["seq"] > after:
                size += len(chunk["chunk"])
                if chunks and params.max_bytes is not None and size > params.max_bytes:
                    next_seq = chunk["seq"]
                    break
                chunks.append(chunk)
        return {
            "chunks": chunks,
            "nextSeq": next_seq,
            "exited": command.exit_code is not None,
            "exitCode": command.exit_code,
            "closed": command.closed,
            "failure": command.failure,
            "sandboxDenied": command.denied,
        }

    async def _write(self, params: Write) -> Json:
        command = await self._find(params)
        if command is None or command.process is None:
            return {"status": "unknownProcess"}
        async with command.writing:
            if params.write_id not in command.written:  # Codex repeats a write that it doubts.
                try:
                    await command.process.write(params.chunk)
                except CorralError:
                    return {"status": "stdinClosed"}
                if params.write_id:
                    command.written.append(params.write_id)
        return {"status": "accepted"}

    async def _signal(self, params: Signal) -> Json:
        command = await self._find(params)
        if command and command.process and command.exit_code is None:
            with suppress(CorralError):  # It has just ended.
                await command.process.signal(signal.SIGINT)
        return {}

    async def _terminate(self, params: Named) -> Json:
        """Codex sends this after every exit too, when what is in the background must live on."""
        command = await self._find(params)
        if not (command and command.process and command.exit_code is None):
            return {"running": False}
        await command.process.close()
        return {"running": True}


async def _argv(params: Start, target: Target) -> list[str]:
    argv = params.argv
    if argv[1:2] == ["-lc"] and os.path.basename(argv[0]) in ("bash", "zsh", "sh"):
        # Start-up files are in the private home, and Codex has inherited what they set.
        argv = [argv[0], "-c", *argv[2:]]
    if params.arg0 is None:
        return argv
    # Only a shell can give a program another name, and the rules would then see only the shell.
    decision = (await target.client.request("rules.check", argv=argv))["decision"]
    if decision in ("forbidden", "prompt"):
        return argv
    return ["bash", "-c", 'exec -a "$0" "$@"', params.arg0, *argv]


def _variables(params: Start) -> dict[str, str]:
    """The profile then withholds the secrets among them."""
    policy = params.env_policy
    if policy is None:
        return params.env

    def among(name: str, patterns: list[str] | tuple[str, ...]) -> bool:
        return any(fnmatchcase(name.upper(), pattern.upper()) for pattern in patterns)

    inherited = {"all": ("*",), "core": _CORE, "none": ()}[policy.inherit]
    excluded = [*policy.exclude, *(() if policy.ignore_default_excludes else _USUAL_EXCLUDES)]
    made = {k: v for k, v in os.environ.items() if among(k, inherited) and not among(k, excluded)}
    made |= policy.set
    return {k: v for k, v in made.items() if among(k, policy.include_only or ["*"])} | params.env
