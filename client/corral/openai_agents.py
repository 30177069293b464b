"""Corral behind openai-agents' ShellTool and ApplyPatchTool. Needs the `openai-agents` extra."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any

from agents import (
    ApplyPatchOperation,
    ApplyPatchResult,
    ApplyPatchTool,
    ShellCallOutcome,
    ShellCommandOutput,
    ShellCommandRequest,
    ShellResult,
    ShellTool,
    Tool,
)

from . import aio, blocking
from ._core.connection import new_call_id
from ._shell import NOT_RUN, denial_notes
from .errors import CorralError
from .results import CallResult, ExecResult

__all__ = ["PatchEditor", "ShellExecutor", "tools"]

Session = aio.Session | blocking.Session

_REFUSALS = ("failed", "blocked", "rejected", "aborted")


def tools(session: Session) -> list[Tool]:
    """The two, for `Agent(tools=...)`."""
    return [ShellTool(executor=ShellExecutor(session)), ApplyPatchTool(editor=PatchEditor(session))]


class ShellExecutor:
    """`timeout` is in seconds, for each command that the model gives none."""

    def __init__(self, session: Session, timeout: float | None = 120) -> None:
        self._session = session
        self._timeout = timeout

    async def __call__(self, request: ShellCommandRequest) -> ShellResult:
        action = request.data.action
        timeout = action.timeout_ms / 1000 if action.timeout_ms else self._timeout
        outputs: list[ShellCommandOutput] = []
        for command in action.commands:
            try:
                ran: ExecResult = await _ask(self._session, "exec", command, timeout=timeout)
            except CorralError as error:
                if error.code not in _REFUSALS:
                    raise
                outputs.append(_not_run(command, error.message))
                break
            outputs.append(_output_of(command, ran))
            if ran.timed_out:
                break
        # They may count on the one that did not finish.
        why = "Not run, as the command before it did not finish."
        return ShellResult(outputs + [_not_run(c, why) for c in action.commands[len(outputs) :]])


class PatchEditor:
    """Each operation is a patch of its own."""

    def __init__(self, session: Session) -> None:
        self._session = session

    async def create_file(self, operation: ApplyPatchOperation) -> ApplyPatchResult:
        return await self._apply({"Add File": operation.path}, operation.diff)

    async def update_file(self, operation: ApplyPatchOperation) -> ApplyPatchResult:
        move = {"Move to": operation.move_to} if operation.move_to else {}
        return await self._apply({"Update File": operation.path, **move}, operation.diff)

    async def delete_file(self, operation: ApplyPatchOperation) -> ApplyPatchResult:
        return await self._apply({"Delete File": operation.path}, None)

    async def _apply(self, headers: dict[str, str], diff: str | None) -> ApplyPatchResult:
        try:
            patch = _patch(headers, diff or "")
        except ValueError as error:
            return ApplyPatchResult("failed", str(error))
        result: CallResult = await _ask(self._session, "call", "apply_patch", input=patch)
        output = "\n".join([result.text, *(result.context or ())])
        return ApplyPatchResult("completed" if result.status == "completed" else "failed", output)


def _patch(headers: dict[str, str], diff: str) -> str:
    """`needs_approval` has judged one operation, so neither path nor diff may bring another."""
    for path in headers.values():
        if "\n" in path or path != path.strip():
            raise ValueError(f"{path!r} holds a line break, or begins or ends with a space")
    lines = diff.removesuffix("\n").split("\n") if diff else []
    if lines and lines[-1].rstrip() == "*** End Patch":
        lines.pop()
    in_chunk = False
    for line in lines:
        # With a space in front it is a line of context, but only within a chunk.
        marker = line.rstrip() if in_chunk else line.strip()
        if marker.startswith("*** ") and marker != "*** End of File":
            raise ValueError(f"a diff is for one file, and cannot hold {marker[:200]!r}")
        if marker.startswith(("@@", "*** ")):
            in_chunk = marker.startswith("@@")
    named = (f"*** {name}: {path}" for name, path in headers.items())
    return "\n".join(["*** Begin Patch", *named, *lines, "*** End Patch"])


def _output_of(command: str, ran: ExecResult) -> ShellCommandOutput:
    """Both streams are in `stdout`, in their order. `stderr` has what Corral says."""
    notes = [*denial_notes(ran), *ran.notices]
    outcome = (
        ShellCallOutcome("timeout") if ran.timed_out else ShellCallOutcome("exit", ran.exit_code)
    )
    return ShellCommandOutput(ran.output, "\n".join(notes), outcome, command)


def _not_run(command: str, why: str) -> ShellCommandOutput:
    return ShellCommandOutput("", why, ShellCallOutcome("exit", NOT_RUN), command)


async def _ask(session: Session, method: str, *arguments: Any, **options: Any) -> Any:
    """Cancelling the task cancels the call in the daemon, with either kind of session."""
    call_id = new_call_id()
    call = partial(getattr(session, method), *arguments, call_id=call_id, **options)
    if isinstance(session, aio.Session):
        return await call()
    running = asyncio.ensure_future(asyncio.to_thread(call))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        while not running.done():  # The thread may not have sent the call yet.
            with suppress(CorralError):
                session.cancel(call_id)
            await asyncio.wait([running], timeout=0.05)
        running.exception()  # That it was aborted is no news.
        raise
