"""Runs exec_command and write_stdin."""

import json
import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from functools import partial

import trio

from corral_daemon.base.errors import Refusal
from corral_daemon.base.visible import visible
from corral_daemon.handlers.shell import shells, specs
from corral_daemon.handlers.shell.report import aborted_text, report, report_aborted
from corral_daemon.handlers.shell.specs import MAX_OUTPUT_TOKENS, ExecArguments, WriteArguments
from corral_daemon.handlers.shell.watching import Watching
from corral_daemon.local.process.command import Command
from corral_daemon.local.process.environment import Environment
from corral_daemon.local.process.process import Process
from corral_daemon.local.process.table import ProcessTable
from corral_daemon.orchestrator.orchestrator import Orchestrator, Request
from corral_daemon.policy.approval import Action, Situation
from corral_daemon.tools.arguments import parser
from corral_daemon.tools.context import Context
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.spec import (
    HookSubject,
    HookView,
    Key,
    Outcome,
    Skipped,
    Source,
    Status,
    Tool,
)

# How long what a command leaves behind may delay its result: time for `tee` to finish.
_STRAGGLER_SECONDS = 0.05
_INTERRUPT = "\x03"


class ShellTools:
    def __init__(self, orchestrator: Orchestrator, processes: ProcessTable) -> None:
        self._orchestrator = orchestrator
        self._processes = processes

    def tools(self, context: Context) -> Iterator[Tool | Skipped]:
        one_shot = context.settings.one_shot
        run, write = Key(None, "exec_command"), Key(None, "write_stdin")
        if off := context.why_off("shell", needs_environment=True):
            yield from (Skipped(key, "core", "off", off) for key in (run, write))
            return
        schema = specs.exec_schema(one_shot=one_shot, may_ask=_may_ask(context))
        yield Tool(
            key=run,
            description=specs.ONE_SHOT_DESCRIPTION if one_shot else specs.EXEC_DESCRIPTION,
            parameters=context.with_environment_id(schema),
            parse=parser(ExecArguments),
            run=self._exec,
            teardown=self._tear_down,
            parallel=True,
            for_reviewers=True,
            hook_view=HookView(("Bash",), "cmd"),
        )
        if one_shot:
            yield Skipped(write, "core", "off", "the session is one_shot")
            return
        yield Tool(
            key=write,
            description=specs.WRITE_DESCRIPTION,
            parameters=specs.write_schema(),
            parse=parser(WriteArguments),
            run=self._write,
            parallel=True,
            for_reviewers=True,
            pre_hooks=False,
        )

    async def _exec(self, invocation: Invocation) -> Outcome:
        arguments: ExecArguments = invocation.arguments
        environment = invocation.step.context.environment(arguments.environment_id)
        if arguments.login and environment.login is None:
            await shells.snapshot_login(self._processes, environment, invocation.call.call_id)
        request = _request(invocation, environment)
        watching = None
        asked = arguments.wait_for or arguments.quiet_ms or arguments.screen
        if asked and request.command.timeout is None:
            watching = Watching(arguments, tty=arguments.tty)
        try:
            invocation.process = process = await self._orchestrator.start(invocation, request)
        except Refusal as refusal:
            if refusal.message.startswith("approval policy is"):  # Models know it with no prefix.
                return Outcome(refusal.message, Status.REJECTED)
            raise
        seconds = _clamp(arguments.yield_time_ms, 250, 30_000)
        if request.command.timeout is not None:
            seconds = math.inf
        await _wait(process, seconds, watching)
        try:
            again = process.command.denials and await self._orchestrator.may_retry(
                invocation, request, process
            )
        except Refusal as refusal:
            if refusal.code == "aborted":
                return await self._tear_down(invocation)
            note = f"Not run again with more permissions: {visible(refusal.message)}"
            return self._report(
                invocation, process, process.wall_time, watching, note, refused=True
            )
        if not again:
            return self._report(invocation, process, process.wall_time, watching)
        await process.kill()  # Whatever the first run left in the background.
        self._processes.forget(process)
        invocation.process = process = await self._orchestrator.retry(invocation, request)
        await _wait(process, seconds, watching)
        note = (
            f"The sandbox stopped a first run. This is a second, with {json.dumps(request.grant)}"
        )
        return self._report(invocation, process, process.wall_time, watching, note)

    async def _tear_down(self, invocation: Invocation) -> Outcome:
        if (process := invocation.process) is None:
            return Outcome(aborted_text(time.monotonic() - invocation.began), Status.ABORTED)
        await process.kill()
        self._processes.forget(process)
        return report_aborted(process, process.wall_time, _budget(invocation))

    async def _write(self, invocation: Invocation) -> Outcome:
        arguments: WriteArguments = invocation.arguments
        process = self._processes.get(arguments.session_id)
        if not process.command.for_model:
            raise Refusal("unknown_process", f"Unknown process id {process.id}")
        began = time.monotonic()
        data = arguments.chars.encode()
        accepted, notes = 0, []
        watching, milliseconds = None, arguments.yield_time_ms
        if arguments.wait_for or arguments.quiet_ms or arguments.screen:
            watching = Watching(arguments, tty=process.command.tty)
            milliseconds = milliseconds or (10_000 if watching.ends_early else 0)
        if data or arguments.close_stdin:
            seconds = _clamp(milliseconds, 250, 30_000)
            if data and arguments.chars != _INTERRUPT:
                await self._orchestrator.approve_input(invocation, process, arguments.chars)
                began = time.monotonic()
            start = process.outputs[0].size  # An earlier prompt is no answer to this input.
            accepted = await _send(process, data, arguments.close_stdin, seconds)
            if accepted < len(data):
                notes.append(f"Only {accepted} of {len(data)} bytes of input were accepted")
        else:
            seconds = _clamp(milliseconds, 250 if watching else 5_000, 300_000)
            start = 0 if arguments.screen else process.bytes_reported
        invocation.leave_gate()
        seconds -= time.monotonic() - began
        await _wait(process, seconds, watching, start, for_tree=process.end_reported)
        seconds = time.monotonic() - began
        outcome = self._report(invocation, process, seconds, watching, *notes)
        outcome.details["exec"]["accepted_bytes"] = accepted
        return outcome

    def _report(
        self,
        invocation: Invocation,
        process: Process,
        seconds: float,
        watching: Watching | None,
        *notes: str,
        refused: bool = False,
    ) -> Outcome:
        if process.gone.is_set():
            self._processes.forget(process)
        else:
            process.bytes_reported = process.outputs[0].size
            notes += _terminal_notes(process, watching)
        process.end_reported = process.exit_code is not None
        may_ask = not refused and _may_ask(invocation.step.context)
        if watching and watching.screen:
            excerpt = watching.take_screen(process, _budget(invocation))
        else:
            excerpt = process.outputs[0].take(_budget(invocation))
        if watching:
            notes += watching.notes
        outcome = report(process, seconds, excerpt, notes, may_ask=may_ask)
        if watching:
            outcome.details["exec"] |= watching.details
        if invocation.hooks:
            names, script = ("Bash", "exec_command"), {"command": process.command.argv[-1]}
            outcome.hook_subject = HookSubject(names, process.command.call_id, script)
            outcome.hook_response = outcome.details["exec"]["output"]
            outcome.finished = process.end_reported
        return outcome


def _request(invocation: Invocation, environment: Environment) -> Request:
    arguments: ExecArguments = invocation.arguments
    one_shot = invocation.step.context.settings.one_shot
    command = Command(
        invocation.call_id,
        [environment.shell(arguments.shell), "-c", arguments.cmd],
        os.path.join(environment.cwd, arguments.workdir) if arguments.workdir else environment.cwd,
        environment.profile,
        b"",
        environment.umask,
        for_model=True,
        stdin=arguments.stdin and not one_shot,
        tty=arguments.tty and not one_shot,
        timeout=arguments.timeout_ms / 1000 if one_shot else None,
        stream=invocation.stream,
    )
    return Request(
        command,
        environment,
        partial(environment.packed, plain=True, login=arguments.login, tty=command.tty),
        arguments.cmd,
        arguments.sandbox_permissions == "require_escalated",
        arguments.additional_permissions or None,
        arguments.justification,
        arguments.prefix_rule,
    )


def _terminal_notes(process: Process, watching: Watching | None) -> tuple[str, ...]:
    notes = []
    if terminal := process.terminal:
        if terminal.holder is not None:
            notes.append("The user has taken over this terminal")
        if terminal.screen.alternate and not (watching and watching.screen):
            notes.append("This is a full-screen program: pass screen=true to see what it shows")
    return tuple(notes)


def _may_ask(context: Context) -> bool:
    return context.terms.actions[Situation.GRANT] is Action.ASK


def _budget(invocation: Invocation) -> int:
    if invocation.source is Source.SCRIPT:  # The cap is for a model. A script filters for itself.
        asked = invocation.input.get("max_output_tokens") is not None
        return int(invocation.arguments.max_output_tokens) if asked else sys.maxsize
    return int(min(invocation.arguments.max_output_tokens, MAX_OUTPUT_TOKENS))


def _clamp(milliseconds: int, least: int, most: int) -> float:
    return min(max(milliseconds, least), most) / 1000


async def _send(process: Process, data: bytes, close: bool, seconds: float) -> int:
    if process.gone.is_set():
        return 0  # The result has the exit, which explains it better than an error would.
    if process.terminal and process.terminal.holder is not None:
        raise Refusal(
            "taken_over",
            "nothing was sent: the user has taken over this terminal. You can still read it",
        )
    if data == _INTERRUPT.encode() and not process.command.tty:
        process.signal(signal.SIGINT)
        return len(data)
    if process.stdin is None:
        raise Refusal(
            "stdin_closed",
            "stdin is closed for this session; rerun exec_command with tty=true to keep stdin open",
        )
    return await process.stdin.write(data, close=close, deadline=trio.current_time() + seconds)


async def _wait(
    process: Process,
    seconds: float,
    watching: Watching | None,
    start: int = 0,
    *,
    for_tree: bool = False,
) -> None:
    """Wait for what is watched for, from the offset `start` on. Else for the exit or, `for_tree`,
    for the last background process."""
    if watching and watching.ends_early:
        await watching.wait(process, seconds, start)
    elif not process.gone.is_set():
        await _wait_for_exit(process, seconds, for_tree)
    if not process.gone.is_set():
        process.collect_git_denials()
    if watching and watching.screen:
        await process.require_terminal().settle()


async def _wait_for_exit(process: Process, seconds: float, for_tree: bool) -> None:
    with trio.move_on_after(max(seconds, 0)) as scope:
        await process.exited.wait()
        if not process.gone.is_set():
            if process.timed_out:
                scope.deadline = math.inf
            elif not for_tree:
                scope.deadline = trio.current_time() + _STRAGGLER_SECONDS
            await process.gone.wait()
