"""Runs a shell command to its exit, through the tools that a model would use.

`exec_command` returns after a while even if its command still runs, whereas `Session.exec` returns
at the exit. So a slow command takes three requests: the call, a wait for the process, and a poll
for the rest of the output. A cancellation may come during any of them, or between two.
"""

import time
from dataclasses import replace

from ..errors import CorralError
from ..results import CallResult, ExecResult, PathChange
from .connection import (
    Connection,
    Message,
    Params,
    cancel_request,
    given,
    kill_request,
)

TIMED_OUT = 124
# The shortest that the daemon allows. After it, `process.wait` waits with no limit on the time.
FIRST_YIELD_MS = 250
# The longest. A command that has yielded is never retried, so this is for sessions that ask.
RETRY_YIELD_MS = 30_000
# A one-shot command must have a timeout.
NO_TIMEOUT_MS = 2**31 - 1
# Those of `exec_command`, less the ones that say when to return.
ARGUMENTS = (
    *("workdir", "shell", "login", "tty", "stdin", "max_output_tokens", "environment_id"),
    *("sandbox_permissions", "additional_permissions", "justification", "prefix_rule"),
)


def check_arguments(arguments: Params) -> None:
    """The tool ignores what it does not know: with `cwd=`, it would run in the wrong folder."""
    for name in arguments:
        if name not in ARGUMENTS:
            known = ", ".join(("timeout", "call_id", *ARGUMENTS))
            raise TypeError(f"exec() has no argument {name!r}; it takes {known}")


def _combined(earlier: list[PathChange], later: list[PathChange]) -> list[PathChange]:
    """One for each path, and none for a path that came and went."""
    changes = {change.path: change for change in earlier}
    for change in later:
        first = changes.setdefault(change.path, change)
        if first is change:
            continue
        if first.kind != "add":
            first.kind = "delete" if change.kind == "delete" else "update"
        elif change.kind == "delete":
            del changes[change.path]
    return list(changes.values())


class ShellCommand:
    def __init__(self, connection: Connection, session: str, call_id: str, asks: bool) -> None:
        self._connection = connection
        self._asks = asks
        self._session = session
        self._call_id = call_id
        self._process_id: int | None = None
        self._cancelled = False

    async def run_one_shot(self, arguments: Params, timeout: float | None) -> ExecResult:
        timeout_ms = NO_TIMEOUT_MS if timeout is None else max(1, round(timeout * 1000))
        return await self._tool("exec_command", {**arguments, "timeout_ms": timeout_ms})

    async def run(self, arguments: Params, timeout: float | None) -> ExecResult:
        yield_ms = RETRY_YIELD_MS if self._asks else FIRST_YIELD_MS
        if timeout is not None:
            yield_ms = round(max(0, min(yield_ms, timeout * 1000)))
        first = await self._tool("exec_command", {**arguments, "yield_time_ms": yield_ms})
        if first.exit_code is not None or first.process_id is None:
            return first
        self._process_id = first.process_id
        yielded = time.monotonic()
        if self._cancelled:
            timeout = 0
        left = None if timeout is None else max(0.0, timeout - first.wall_time)
        kill = kill_request(self._session, first.process_id)
        ended = await self._connection.call(
            "process.wait", given(**kill[1], timeout=left), stop=[kill]
        )
        timed_out = ended["exit_code"] is None
        if timed_out:
            await self._connection.call(*kill)
        poll = given(
            session_id=first.process_id, max_output_tokens=arguments.get("max_output_tokens")
        )
        rest = await self._tool("write_stdin", poll)
        if self._cancelled:
            raise CorralError("aborted", f"{first.output}{rest.output}\naborted by user")
        return replace(
            rest,
            exit_code=TIMED_OUT if timed_out else rest.exit_code,
            timed_out=timed_out,
            created=list(dict.fromkeys(first.created + rest.created)),
            output=first.output + rest.output,
            wall_time=first.wall_time + time.monotonic() - yielded,
            omitted_bytes=first.omitted_bytes + rest.omitted_bytes,
            denials=first.denials + rest.denials,
            notices=first.notices + rest.notices,
            changes=_combined(first.changes or [], rest.changes or []),
            accepted_bytes=None,
        )

    async def cancel(self) -> None:
        self._cancelled = True
        if self._process_id is None:
            cancellation = cancel_request(self._session, self._call_id)
            await self._connection.clean_up(*cancellation, unless="unknown_call")
        # It may have yielded meanwhile, and then no call is left to cancel.
        if self._process_id is not None:
            kill = kill_request(self._session, self._process_id)
            await self._connection.clean_up(*kill, unless="unknown_process")

    async def _tool(self, name: str, arguments: Params) -> ExecResult:
        call = {"session": self._session, "call_id": self._call_id, "name": name}
        answer = await self._connection.call(
            "tool.call",
            {**call, "arguments": arguments},
            stop=[cancel_request(self._session, self._call_id)],
            undo=self._kill_if_running,
        )
        result = CallResult.from_wire(answer)
        if result.status != "completed" or result.exec is None:
            raise CorralError(result.status, result.text)
        return result.exec

    def _kill_if_running(self, answer: Params) -> list[Message]:
        process_id = (answer.get("exec") or {}).get("process_id")
        return [] if process_id is None else [kill_request(self._session, process_id)]
