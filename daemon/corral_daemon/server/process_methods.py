"""The process.* methods: commands for programs, with exact arguments and raw bytes."""

import math
import os
import secrets
import signal
from typing import Annotated, Any, Literal

import trio
from msgspec import Meta

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.ostext import OsText
from corral_daemon.orchestrator.orchestrator import Request
from corral_daemon.process.command import Command
from corral_daemon.process.environment import check_names, pack_variables
from corral_daemon.process.process import STREAMS, Process
from corral_daemon.sandbox.profile import Profile
from corral_daemon.server.connection import Connection, Method
from corral_daemon.server.params import InSession, Params, Seconds
from corral_daemon.server.session import Session
from corral_daemon.server.sessions import Sessions
from corral_daemon.tools.router import check_call_id
from corral_daemon.tools.spec import Json

Cells = Annotated[int, Meta(ge=1, le=65_535)]


class Start(InSession):
    argv: Annotated[list[OsText], Meta(min_length=1)]
    cwd: OsText = OsText()
    env: dict[OsText, OsText] | None = None
    stdin: bool = False
    tty: bool = False
    rows: Cells = 24
    cols: Cells = 80
    timeout: Seconds | None = None
    stream: bool = False
    call_id: str | None = None
    environment_id: str | None = None


class InProcess(InSession):
    process_id: int


class Write(InProcess):
    data: Any = b""  # Declared as bytes, a string would be read as base64.
    close_stdin: bool = False
    timeout: Seconds | None = None

    def __post_init__(self) -> None:
        if isinstance(self.data, str):
            self.data = self.data.encode()
        elif not isinstance(self.data, bytes):
            raise TypeError("`data` must be bytes or a string")


class Read(InProcess):
    stream: Literal["stdout", "stderr"] = "stdout"
    offset: Annotated[int, Meta(ge=0)] = 0
    max_bytes: Annotated[int, Meta(ge=1)] = limits.READ_BYTES
    wait: Seconds = 0


class Wait(InProcess):
    timeout: Seconds | None = None


class Resize(InProcess):
    rows: Cells
    cols: Cells


class Signal(InProcess):
    signal: Annotated[int, Meta(ge=1, lt=signal.NSIG)]


class Kill(Params):
    process_id: int
    session: str | None = None


class List(Params):
    session: str | None = None


def listing(session: Session) -> list[Json]:
    return [
        {
            "process_id": process.id,
            "session": session.id,
            "call_id": process.command.call_id,
            "command": process.command.argv,
            "cwd": process.command.cwd,
            "tty": process.command.tty,
            "state": process.state,
            "exit_code": process.exit_code,
            "wall_time": process.wall_time,
        }
        for process in session.processes
    ]


def _after(seconds: float | None) -> float:
    return math.inf if seconds is None else trio.current_time() + seconds


class ProcessMethods:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions

    def table(self) -> dict[str, Method]:
        return {
            "process.start": Method(Start, self._start),
            "process.write": Method(Write, self._write),
            "process.read": Method(Read, self._read),
            "process.wait": Method(Wait, self._wait),
            "process.resize": Method(Resize, self._resize),
            "process.signal": Method(Signal, self._signal),
            "process.kill": Method(Kill, self._kill, outlives=True, urgent=True),
            "process.list": Method(List, self._list),
        }

    def _process(self, connection: Connection, params: InProcess) -> Process:
        return self._sessions.held_by(connection, params.session).processes.get(params.process_id)

    async def _start(self, connection: Connection, params: Start) -> Json:
        session = self._sessions.held_by(connection, params.session)
        call_id = params.call_id or f"process-{secrets.token_hex(6)}"
        check_call_id(call_id)
        context = session.steps.context
        environment = context.environment(params.environment_id)
        check_names(params.env or {})

        def variables(profile: Profile) -> bytes:
            if not params.env:
                return environment.packed(profile, plain=False)
            return pack_variables(environment.variables(profile, plain=False) | params.env)

        command = Command(
            call_id,
            list(params.argv),
            os.path.join(environment.cwd, params.cwd) if params.cwd else environment.cwd,
            environment.profile,
            b"",
            environment.umask,
            stdin=params.stdin,
            tty=params.tty,
            rows=params.rows,
            cols=params.cols,
            timeout=params.timeout,
            stream=params.stream,
        )
        request = Request(command, environment, variables)
        session.orchestrator.audit.add(
            "call", call_id, {"tool": "process.start", "source": "program"}
        )
        with session.program_calls.track(call_id, context.terms) as caller:
            process = await session.orchestrator.start(caller, request)
        return {"process_id": process.id, "call_id": call_id, "sandbox": process.enforced}

    async def _write(self, connection: Connection, params: Write) -> Json:
        process = self._process(connection, params)
        if process.stdin is None:
            raise Refusal("stdin_closed", f"process {process.id} was started without stdin or tty")
        deadline = _after(params.timeout)
        accepted = await process.stdin.write(
            params.data, close=params.close_stdin, deadline=deadline
        )
        return {"accepted_bytes": accepted}

    async def _read(self, connection: Connection, params: Read) -> Json:
        process = self._process(connection, params)
        index = STREAMS.index(params.stream)
        output = process.outputs[index] if index < len(process.outputs) else None
        size = output.size if output else 0
        if params.offset > size:
            raise Refusal("invalid_params", f"offset {params.offset} is past the end, at {size}")
        state = process.state
        with trio.move_on_after(params.wait):
            while process.state == state != "exited" and not (
                output and output.size > params.offset
            ):
                await process.activity.park()
        offset, data = 0, b""
        if output:
            offset, data = output.read(params.offset, min(params.max_bytes, limits.READ_BYTES))
        return {
            "data": data,
            "offset": offset,
            "next_offset": offset + len(data),
            "exit_code": process.exit_code,
            "eof": process.gone.is_set() and not (output and output.size > offset + len(data)),
        }

    async def _wait(self, connection: Connection, params: Wait) -> Json:
        process = self._process(connection, params)
        with trio.move_on_at(_after(params.timeout)):
            await process.exited.wait()
        return process.ending()

    async def _resize(self, connection: Connection, params: Resize) -> Json:
        self._process(connection, params).resize(params.rows, params.cols)
        return {}

    async def _signal(self, connection: Connection, params: Signal) -> Json:
        self._process(connection, params).signal(params.signal)
        return {}

    async def _kill(self, connection: Connection, params: Kill) -> Json:
        owner = params.session or self._sessions.shared.process_owners.get(params.process_id)
        if owner is None:
            raise Refusal("unknown_process", f"Unknown process id {params.process_id}")
        process = self._sessions.find(owner).processes.get(params.process_id)
        await process.kill()
        return {"exit_code": process.exit_code}

    async def _list(self, connection: Connection, params: List) -> Json:
        named = params.session
        sessions = self._sessions if named is None else [self._sessions.find(named)]
        return {"processes": [entry for session in sessions for entry in listing(session)]}
