"""The process.* and terminal.* methods: commands for programs, with exact argv and raw bytes."""

import math
import os
import secrets
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.executor.process import (
    STREAMS,
    ExecPlan,
    Input,
    Running,
    WaitCondition,
    check_variable_names,
    cleaned,
)
from corral_daemon.orchestrator.jobs import Job
from corral_daemon.orchestrator.orchestrator import Request
from corral_daemon.orchestrator.to_completion import run_to_completion
from corral_daemon.rpc import wire
from corral_daemon.rpc.connection import Connection, Method
from corral_daemon.rpc.params import (
    Expect,
    InProcess,
    InTerminal,
    Kill,
    ListProcesses,
    Params,
    Read,
    Resize,
    ResizeHeld,
    Run,
    Signal,
    Start,
    TypeInTerminal,
    Wait,
    WatchTerminal,
    Write,
    as_bytes,
)
from corral_daemon.session.session import Session
from corral_daemon.session.sessions import Sessions
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.results import check_call_id
from corral_daemon.tools.spec import Call, Json, Key, Kind, Source

_START = Key(None, "process.start")
_RUN = Key(None, "process.run")


class InputAhead(Params):
    call_id: str
    data: Any = None

    def __post_init__(self) -> None:
        if self.data is not None:
            self.data = as_bytes(self.data, "data")


def listing(session: Session) -> list[Json]:
    entries = []
    for job in session.jobs:
        status = job.running.status
        entries.append(
            {
                "process_id": job.id,
                "session": session.id,
                "call_id": job.plan.call_id,
                "command": job.plan.argv,
                "cwd": job.plan.cwd,
                "tty": job.plan.tty,
                "state": job.state,
                "exit_code": status.exit_code,
                "wall_time": status.wall_time,
            }
        )
    return entries


def _after(seconds: float | None) -> float:
    return math.inf if seconds is None else trio.current_time() + seconds


def _check_offset(offset: int, size: int) -> None:
    if offset > size:
        raise Refusal("invalid_params", f"offset {offset} is past the end, at {size}")


def _stdin(job: Job) -> Input:
    if job.running.stdin is None:
        raise Refusal("stdin_closed", f"process {job.id} was started without stdin or tty")
    return job.running.stdin


class ProcessMethods:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        # The first parts of inputs that are too large for a frame, by the id of their run.
        self._ahead: WeakKeyDictionary[Connection, dict[str, list[bytes]]] = WeakKeyDictionary()

    def table(self) -> dict[str, Method]:
        return {
            "process.input": Method(InputAhead, self._input),
            "process.start": Method(Start, self._start),
            "process.run": Method(Run, self._run, outlives=True),
            "process.write": Method(Write, self._write),
            "process.read": Method(Read, self._read),
            "process.expect": Method(Expect, self._expect),
            "process.screen": Method(InProcess, self._screen),
            "process.wait": Method(Wait, self._wait),
            "process.resize": Method(Resize, self._resize),
            "process.signal": Method(Signal, self._signal),
            "process.kill": Method(Kill, self._kill, outlives=True, urgent=True),
            "process.list": Method(ListProcesses, self._list),
        }

    def _job(self, connection: Connection, params: InProcess) -> Job:
        return self._sessions.held_by(connection, params.session).jobs.get(params.process_id)

    def _process(self, connection: Connection, params: InProcess) -> Running:
        return self._job(connection, params).running

    def _admit(
        self, connection: Connection, session: Session, params: Start, key: Key
    ) -> tuple[Invocation, Request]:
        call_id = params.call_id or f"process-{secrets.token_hex(6)}"
        check_call_id(call_id)
        step = session.steps.current
        environment = step.context.environment(params.environment_id)
        check_variable_names({**(params.env or {}), **(params.session_env or {})})
        plan = ExecPlan(
            call_id,
            params.argv,
            os.path.join(environment.cwd, params.cwd) if params.cwd else environment.cwd,
            stdin=params.stdin,
            tty=params.tty,
            timeout=params.timeout,
            stream=params.stream,
            env=params.env,
            session_env=params.session_env,
            rows=params.rows,
            cols=params.cols,
            relayed=params.relayed,
        )
        invocation = Invocation(Call(call_id, key, Kind.FUNCTION, None), step, Source.PROGRAM)
        session.dispatcher.admit(invocation)
        if connection in session.link.guests:
            session.link.guests[connection].add(call_id)
        return invocation, Request(plan, environment)

    async def _start(self, connection: Connection, params: Start) -> Json:
        session = self._sessions.held_by(connection, params.session)
        invocation, request = self._admit(connection, session, params, _START)
        start = partial(session.orchestrator.start, invocation, request._replace(live=True))
        job = await session.dispatcher.run_for_program(invocation, start)
        return {"process_id": job.id, "call_id": job.plan.call_id, "sandbox": job.process.sandbox}

    async def _input(self, connection: Connection, params: InputAhead) -> Json:
        check_call_id(params.call_id)
        ahead = self._ahead.setdefault(connection, {})
        parts = [*ahead.pop(params.call_id, ()), params.data]
        if params.data is not None:
            held = sum(len(part) for each in (parts, *ahead.values()) for part in each)
            if held > limits.RUN_INPUT_BYTES:
                most = f"at most {limits.RUN_INPUT_BYTES >> 20} MiB of input"
                advice = "Put it in a file, or write it to a started process"
                raise Refusal("limit", f"a connection may send {most} ahead. {advice}")
            ahead[params.call_id] = parts
        return {}

    async def _run(self, connection: Connection, params: Run) -> Json | wire.Packed:
        session = self._sessions.held_by(connection, params.session)
        input = self._ahead.get(connection, {}).pop(params.call_id or "", [])
        if params.input is not None:
            input.append(params.input)
        params.stdin = bool(input)
        invocation, request = self._admit(connection, session, params, _RUN)
        run = partial(run_to_completion, session.orchestrator, invocation, request, input)
        job, stdout, stderr = await session.dispatcher.run_for_program(invocation, run)
        status = job.process.status
        if status.gone and connection.open:  # Otherwise a client that resumes can still read it.
            session.jobs.forget(job)
        result = job.ending(status) | {
            "stdout": stdout,
            "stderr": stderr,
            "process_id": None if status.gone else job.id,
            "call_id": job.plan.call_id,
            "sandbox": job.process.sandbox,
        }
        return wire.pack_large(result) if len(stdout) + len(stderr) > limits.MIB else result

    async def _write(self, connection: Connection, params: Write) -> Json:
        job = self._job(connection, params)
        terminal, deadline = job.running.terminal, _after(params.timeout)
        if terminal and not await terminal.wait_until_free(deadline):
            return {"accepted_bytes": 0}
        try:
            write = _stdin(job).write(params.data, close=params.close_stdin, deadline=deadline)
            return {"accepted_bytes": await write}
        except Refusal as refusal:
            # A caller cannot know whether the process is still there to be told of the end.
            if params.data or refusal.code not in ("stdin_closed", "remote_failed"):
                raise
            return {"accepted_bytes": 0}

    async def _expect(self, connection: Connection, params: Expect) -> Json:
        job = self._job(connection, params)
        process, deadline = job.running, _after(params.timeout)
        condition = WaitCondition(params.pattern, params.quiet, params.screen)
        job.environment.executor.check_condition(condition)
        terminal = process.require_terminal() if params.screen else None
        stream = STREAMS.index(params.stream)
        if stream >= len(process.outputs):
            raise Refusal("invalid_params", f"the stderr of process {job.id} is in its stdout")
        output = process.outputs[stream]
        _check_offset(params.offset, output.size)
        start = 0 if terminal else params.offset
        accepted = 0
        if params.data:
            free = not process.terminal or await process.terminal.wait_until_free(deadline)
            start = output.size  # An earlier prompt is no answer to this input.
            if free:
                accepted = await _stdin(job).write(params.data, close=False, deadline=deadline)
        reason = await process.wait_for(condition, stream, start, deadline)
        if terminal:
            await terminal.settle()
            offset, text = params.offset, terminal.screen.plain().text
        else:
            offset = max(params.offset, output.size - limits.READ_BYTES)
            offset, data = output.read(offset, limits.READ_BYTES)
            text = cleaned(data).text
        return {
            "waited_until": reason,
            "output": text,
            "offset": offset,
            "next_offset": output.size,
            "accepted_bytes": accepted,
            "exit_code": process.exit_code,
        }

    async def _screen(self, connection: Connection, params: InProcess) -> Json:
        terminal = self._process(connection, params).require_terminal()
        await terminal.settle()
        shown = terminal.screen.plain()
        return {
            "rows": shown.rows,
            "cols": shown.cols,
            "cursor": shown.cursor,
            "lines": shown.lines,
        }

    async def _read(self, connection: Connection, params: Read) -> Json:
        job = self._job(connection, params)
        process = job.running
        index = STREAMS.index(params.stream)
        output = process.outputs[index] if index < len(process.outputs) else None
        _check_offset(params.offset, output.size if output else 0)
        state = job.state
        with trio.move_on_after(params.wait):
            while job.state == state and not job.is_gone:
                if output and output.size > params.offset:
                    break
                await process.changed()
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
        job = self._job(connection, params)
        with trio.move_on_at(_after(params.timeout)):
            await job.running.exited.wait()
        return job.ending(job.running.status)

    async def _resize(self, connection: Connection, params: Resize) -> Json:
        self._process(connection, params).require_terminal().resize(params.rows, params.cols)
        return {}

    async def _signal(self, connection: Connection, params: Signal) -> Json:
        self._process(connection, params).signal(params.signal)
        return {}

    async def _kill(self, connection: Connection, params: Kill) -> Json:
        sessions, id = self._sessions, params.process_id
        owner = sessions.find(params.session) if params.session else sessions.owner_of(id)
        process = owner.jobs.get(id).running
        await process.kill()
        return {"exit_code": process.exit_code}

    async def _list(self, connection: Connection, params: ListProcesses) -> Json:
        named = params.session
        sessions = self._sessions if named is None else [self._sessions.find(named)]
        return {"processes": [entry for session in sessions for entry in listing(session)]}


class TerminalMethods:
    """By these a person watches or takes over any session's terminal."""

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions

    def table(self) -> dict[str, Method]:
        return {
            "terminal.watch": Method(WatchTerminal, self._watch),
            "terminal.take": Method(InTerminal, self._take),
            "terminal.type": Method(TypeInTerminal, self._type),
            "terminal.resize": Method(ResizeHeld, self._resize),
        }

    def _process(self, params: InTerminal) -> Running:
        return self._sessions.owner_of(params.process_id).jobs.get(params.process_id).running

    def _held(self, connection: Connection, params: InTerminal) -> Running:
        process = self._process(params)
        if process.require_terminal().holder is not connection:
            message = f"this connection has not taken over process {params.process_id}"
            raise Refusal("not_taken", message)
        return process

    async def _watch(self, connection: Connection, params: WatchTerminal) -> Json:
        """The watcher asks for each picture, so a slow one holds up nothing."""
        return await self._process(params).next_picture(params.seen)

    async def _take(self, connection: Connection, params: InTerminal) -> Json:
        """It lasts as long as the request does, so closing the connection hands it back."""
        session = self._sessions.owner_of(params.process_id)
        job = session.jobs.get(params.process_id)
        with job.running.require_terminal().taken_over(connection):
            session.orchestrator.audit.add("takeover", job.plan.call_id, {"process_id": job.id})
            await job.running.gone.wait()
        return {}

    async def _type(self, connection: Connection, params: TypeInTerminal) -> Json:
        stdin = self._held(connection, params).stdin
        assert stdin
        return {"accepted_bytes": await stdin.write(params.data, close=False)}

    async def _resize(self, connection: Connection, params: ResizeHeld) -> Json:
        terminal = self._held(connection, params).require_terminal()
        terminal.resize(params.rows, params.cols, by=connection)
        return {}
