"""Runs exec_command and write_stdin."""

import math
import os
import signal
import sys
import time
from collections.abc import Iterator
from functools import partial

import trio

from corral_daemon.base.errors import Refusal
from corral_daemon.executor.interface import Environment, Executor
from corral_daemon.executor.process import ExecPlan, Running, WaitCondition, cleaned
from corral_daemon.handlers.shell import specs
from corral_daemon.handlers.shell.report import aborted_text, report, report_aborted
from corral_daemon.handlers.shell.specs import (
    MAX_OUTPUT_TOKENS,
    ExecArguments,
    WatchArguments,
    WriteArguments,
)
from corral_daemon.orchestrator.approvals import Aborted, CannotAsk
from corral_daemon.orchestrator.jobs import Job
from corral_daemon.orchestrator.orchestrator import Orchestrator, Request
from corral_daemon.policy.approval import Situation
from corral_daemon.tools.arguments import parser
from corral_daemon.tools.context import Context
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.spec import (
    HookSubject,
    HookView,
    Json,
    Key,
    Outcome,
    Skipped,
    Source,
    Status,
    Tool,
)
from corral_native.output import Excerpt

# How long what a command leaves behind may delay its result: time for `tee` to finish.
_STRAGGLER_SECONDS = 0.05
_INTERRUPT = "\x03"


class _Watch:
    """What `wait_for`, `quiet_ms` and `screen` add to a call."""

    def __init__(self, arguments: WatchArguments, executor: Executor, *, tty: bool) -> None:
        if arguments.screen and not tty:
            raise Refusal("not_a_terminal", "screen needs a command that runs with tty=true")
        quiet_seconds = arguments.quiet_ms / 1000 or None
        self._condition = WaitCondition(arguments.wait_for, quiet_seconds, arguments.screen)
        executor.check_condition(self._condition)
        self.screen = arguments.screen
        self.ends_early = bool(arguments.wait_for or arguments.quiet_ms)
        self.notes: list[str] = []
        self.details: Json = {}

    async def wait(self, process: Running, seconds: float, offset: int) -> None:
        reason = await process.wait_for(self._condition, 0, offset, trio.current_time() + seconds)
        self.details["waited_until"] = reason
        missed = self._condition.pattern and reason != "match"
        self.notes = ["wait_for did not match"] if missed else []

    def take_screen(self, process: Running, max_tokens: int) -> Excerpt:
        """It stands for the output that drew it, which no later call returns."""
        process.outputs[0].take(None)
        shown = process.require_terminal().screen.plain()
        row, column = shown.cursor
        self.details["screen"] = {"rows": shown.rows, "cols": shown.cols, "cursor": shown.cursor}
        self.notes.append(
            f"Screen: {shown.rows} rows, {shown.cols} columns, "
            f"cursor at row {row + 1}, column {column + 1}"
        )
        return cleaned(shown.text.encode(), max_tokens)


class ShellTools:
    def __init__(self, orchestrator: Orchestrator) -> None:
        self._orchestrator = orchestrator
        self._jobs = orchestrator.jobs

    def tools(self, context: Context) -> Iterator[Tool | Skipped]:
        one_shot = context.settings.one_shot
        run, write = Key(None, "exec_command"), Key(None, "write_stdin")
        off = context.why_off("shell", needs_environment=True)
        if off:
            yield from (Skipped(key, "core", "off", off) for key in (run, write))
            return
        may_ask = context.policy.asks_about(Situation.GRANT)
        schema = specs.exec_schema(one_shot=one_shot, may_ask=may_ask)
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
        context = invocation.step.context
        environment = context.environment(arguments.environment_id)
        if arguments.login:
            await environment.executor.load_login(environment.profile, invocation.call_id)
        watch = None
        if context.settings.one_shot:
            seconds = math.inf  # The plan has a timeout.
        else:
            seconds = _clamp(arguments.yield_time_ms, 250, 30_000)
            if arguments.wait_for or arguments.quiet_ms or arguments.screen:
                watch = _Watch(arguments, environment.executor, tty=arguments.tty)
        request = _request(invocation, environment, live=watch is not None)
        try:
            job, note, retry_refused = await self._orchestrator.run(
                invocation, request, partial(_wait, seconds=seconds, watch=watch)
            )
        except CannotAsk as refusal:
            # Models are trained on this message as it stands, with no "exec_command failed".
            return Outcome(refusal.message, Status.REJECTED)
        except Aborted:
            if invocation.job is None:
                raise
            return await self._tear_down(invocation)
        notes = [note] if note else []
        return self._report(invocation, job, watch, notes, retry_refused=retry_refused)

    async def _tear_down(self, invocation: Invocation) -> Outcome:
        if invocation.job is None:
            return Outcome(aborted_text(time.monotonic() - invocation.began), Status.ABORTED)
        await self._jobs.remove(invocation.job)
        return report_aborted(invocation.job, _budget(invocation))

    async def _write(self, invocation: Invocation) -> Outcome:
        arguments: WriteArguments = invocation.arguments
        job = self._jobs.get(arguments.session_id)
        if not job.plan.for_model:
            raise Refusal("unknown_process", f"Unknown process id {job.id}")
        began = time.monotonic()
        data = arguments.chars.encode()
        accepted, notes = 0, []
        watch, milliseconds = None, arguments.yield_time_ms
        if arguments.wait_for or arguments.quiet_ms or arguments.screen:
            watch = _Watch(arguments, job.environment.executor, tty=job.plan.tty)
            if watch.ends_early and not milliseconds:
                milliseconds = 10_000
        if data or arguments.close_stdin:
            seconds = _clamp(milliseconds, 250, 30_000)
            if data and arguments.chars != _INTERRUPT:
                await self._orchestrator.approve_input(invocation, job, arguments.chars)
                began = time.monotonic()
            offset = job.running.outputs[0].size  # An earlier prompt is no answer to this input.
            accepted = await _send(job, data, arguments.close_stdin, seconds)
            if accepted < len(data):
                notes.append(f"Only {accepted} of {len(data)} bytes of input were accepted")
        else:
            seconds = _clamp(milliseconds, 250 if watch else 5_000, 300_000)
            offset = 0 if arguments.screen else job.bytes_reported
        invocation.leave_gate()
        seconds -= time.monotonic() - began
        await _wait(job, seconds, watch, offset, for_tree=job.end_reported)
        job.environment.executor.checkpoints.tell_notices(job)
        outcome = self._report(invocation, job, watch, notes, seconds=time.monotonic() - began)
        outcome.details["exec"]["accepted_bytes"] = accepted
        return outcome

    def _report(
        self,
        invocation: Invocation,
        job: Job,
        watch: _Watch | None,
        notes: list[str],
        *,
        seconds: float | None = None,
        retry_refused: bool = False,
    ) -> Outcome:
        """`seconds` is the time to show, if that is not the command's own."""
        status, output = job.process.status, job.process.outputs[0]
        if status.gone:
            self._jobs.forget(job)
        else:
            job.bytes_reported = output.size
            notes += _terminal_notes(job.running, watch)
        job.end_reported = status.exit_code is not None
        if watch and watch.screen:
            excerpt = watch.take_screen(job.running, _budget(invocation))
        else:
            excerpt = output.take(_budget(invocation))
        if watch:
            notes += watch.notes
        may_ask = False
        if job.denials and not retry_refused:
            may_ask = invocation.policy.asks_about(Situation.GRANT)
        if seconds is None:
            seconds = status.wall_time
        outcome = report(job, status, seconds, excerpt, notes, may_ask=may_ask)
        if watch:
            outcome.details["exec"] |= watch.details
        if invocation.hooks:
            names, script = ("Bash", "exec_command"), {"command": job.plan.argv[-1]}
            outcome.hook_subject = HookSubject(names, job.plan.call_id, script)
            outcome.hook_response = excerpt.text
            outcome.finished = job.end_reported
        return outcome


def _request(invocation: Invocation, environment: Environment, *, live: bool) -> Request:
    arguments: ExecArguments = invocation.arguments
    one_shot = invocation.step.context.settings.one_shot
    plan = ExecPlan(
        invocation.call_id,
        [environment.executor.shell(arguments.shell), "-c", arguments.cmd],
        os.path.join(environment.cwd, arguments.workdir) if arguments.workdir else environment.cwd,
        for_model=True,
        stdin=arguments.stdin and not one_shot,
        tty=arguments.tty and not one_shot,
        timeout=arguments.timeout_ms / 1000 if one_shot else None,
        stream=invocation.stream,
        login=arguments.login,
        programs=arguments.programs,
    )
    return Request(
        plan,
        environment,
        arguments.cmd,
        arguments.sandbox_permissions == "require_escalated",
        arguments.additional_permissions or None,
        arguments.justification,
        arguments.prefix_rule,
        live,
    )


def _terminal_notes(process: Running, watch: _Watch | None) -> Iterator[str]:
    if process.terminal is None:
        return
    if process.terminal.holder is not None:
        yield "The user has taken over this terminal"
    if process.terminal.screen.alternate and not (watch and watch.screen):
        yield "This is a full-screen program: pass screen=true to see what it shows"


def _budget(invocation: Invocation) -> int:
    if invocation.source is Source.SCRIPT:  # The cap is for a model. A script filters for itself.
        asked = invocation.input.get("max_output_tokens") is not None
        return int(invocation.arguments.max_output_tokens) if asked else sys.maxsize
    return int(min(invocation.arguments.max_output_tokens, MAX_OUTPUT_TOKENS))


def _clamp(milliseconds: int, least: int, most: int) -> float:
    return min(max(milliseconds, least), most) / 1000


async def _send(job: Job, data: bytes, close: bool, seconds: float) -> int:
    process = job.running
    if job.is_gone:
        return 0  # The result has the exit, which explains it better than an error would.
    if process.terminal and process.terminal.holder is not None:
        raise Refusal(
            "taken_over",
            "nothing was sent: the user has taken over this terminal. You can still read it",
        )
    if data == _INTERRUPT.encode() and not job.plan.tty:
        process.signal(signal.SIGINT)
        return len(data)
    if process.stdin is None:
        raise Refusal(
            "stdin_closed",
            "stdin is closed for this session; rerun exec_command with tty=true to keep stdin open",
        )
    return await process.stdin.write(data, close=close, deadline=trio.current_time() + seconds)


async def _wait(
    job: Job, seconds: float, watch: _Watch | None, offset: int = 0, *, for_tree: bool = False
) -> None:
    """Wait for what is watched for, in the output from `offset` on, or else for the exit."""
    if watch and watch.ends_early:
        await watch.wait(job.running, seconds, offset)
    elif not job.is_gone:
        await _wait_for_exit(job.running, seconds, for_tree)
    if not job.is_gone:
        await job.running.collect_changes()
    if not job.is_gone:
        job.running.collect_denials()
    if watch and watch.screen:
        await job.running.require_terminal().settle()


async def _wait_for_exit(process: Running, seconds: float, for_tree: bool) -> None:
    """`for_tree`: wait for the last background process too, and not only for a moment."""
    with trio.move_on_after(max(seconds, 0)) as scope:
        await process.exited.wait()
        if not process.gone.is_set():
            if not for_tree:
                scope.deadline = trio.current_time() + _STRAGGLER_SECONDS
            await process.gone.wait()
