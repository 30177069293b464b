"""What the model is told about the shell tools, and the arguments that they take."""

from typing import Annotated, Literal

import msgspec

from corral_daemon.base.ostext import OsText
from corral_daemon.tools.spec import Json, object_schema, typed

MAX_OUTPUT_TOKENS = 10_000

Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]


class ExecArguments(msgspec.Struct):
    cmd: OsText
    workdir: OsText = OsText()
    shell: str = ""
    login: bool = False
    tty: bool = False
    stdin: bool = False
    yield_time_ms: Count = 10_000
    timeout_ms: Count = 10_000
    max_output_tokens: Count = MAX_OUTPUT_TOKENS
    sandbox_permissions: Literal["use_default", "require_escalated"] = "use_default"
    environment_id: str | None = None


class WriteArguments(msgspec.Struct):
    session_id: int
    chars: str = ""
    close_stdin: bool = False
    yield_time_ms: Count = 0
    max_output_tokens: Count = MAX_OUTPUT_TOKENS


_BUDGET = typed("integer", "The most output to return. The middle is cut. At most 10000.")
_COMMON = {
    "cmd": typed("string", "The shell script to run."),
    "workdir": typed("string", "The folder to run in. Default: the workspace."),
    "shell": typed("string", "bash, zsh or sh. Default: the user's shell."),
    "login": typed("boolean", "Use the variables that a login shell sets. Default: false."),
    "max_output_tokens": _BUDGET,
}

EXEC_DESCRIPTION = (
    "Runs a shell command and returns its output. If it is still running after yield_time_ms, "
    "returns a session ID for write_stdin. Background processes keep running between calls."
)
ONE_SHOT_DESCRIPTION = (
    "Runs a shell command to its end, or until its timeout, and returns its output."
)
WRITE_DESCRIPTION = (
    "Sends input to a process that exec_command left running, or only waits for it, and returns "
    "its new output."
)


def exec_schema(*, one_shot: bool) -> Json:
    if one_shot:
        timeout = typed("integer", "When to kill the command. Default: 10000.")
        return object_schema(["cmd"], **_COMMON, timeout_ms=timeout)
    return object_schema(
        ["cmd"],
        **_COMMON,
        tty=typed("boolean", "Run on a terminal, for interactive programs."),
        stdin=typed("boolean", "Without a terminal, keep a pipe open for write_stdin."),
        yield_time_ms=typed("integer", "How long to wait for the exit: 250-30000. Default: 10000."),
    )


def write_schema() -> Json:
    return object_schema(
        ["session_id"],
        session_id=typed("integer", "The session ID that exec_command returned."),
        chars=typed("string", "The input. Empty only waits, and \\u0003 interrupts."),
        close_stdin=typed("boolean", "End the input after chars."),
        yield_time_ms=typed(
            "integer", "How long to wait for the exit: 250-30000 with input, 5000-300000 without."
        ),
        max_output_tokens=_BUDGET,
    )
