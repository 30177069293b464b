"""What the model is told about the shell tools, and the arguments that they take."""

import re
from typing import Annotated, Any, Literal, get_args

import msgspec

from corral_daemon.base.text import OsText
from corral_daemon.tools.spec import Json, object_schema, typed

MAX_OUTPUT_TOKENS = 10_000

Permissions = Literal["use_default", "with_additional_permissions", "require_escalated"]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]

# The one test for patches that each command meets: it names apply_patch, holds a patch, or runs a
# script that might. Other commands keep their PATH, since a change to it makes some builds rerun.
_MAY_PATCH = re.compile(
    r"apply_?patch|\*\*\* Begin Patch|sh\b(?<![^\Waz]sh)|\./(?<![\w.]\./)|source\s"
)


class WatchArguments(msgspec.Struct, kw_only=True):
    wait_for: str = ""
    quiet_ms: Count = 0
    screen: bool = False


class ExecArguments(WatchArguments):
    cmd: OsText
    workdir: OsText = msgspec.field(default_factory=OsText)
    shell: str = ""
    login: bool = False
    tty: bool = False
    stdin: bool = False
    yield_time_ms: Count = 10_000
    timeout_ms: Count = 10_000
    max_output_tokens: Count = MAX_OUTPUT_TOKENS
    sandbox_permissions: Permissions | None = None
    additional_permissions: dict[str, Any] | None = None
    justification: str | None = None
    prefix_rule: list[str] | None = None
    environment_id: str | None = None
    # These two are not the model's to give.
    may_patch: Any = None
    programs: Any = None  # For the plan.

    def __post_init__(self) -> None:
        self.may_patch, self.programs = _MAY_PATCH.search(self.cmd), None
        adds = self.sandbox_permissions == "with_additional_permissions"
        if adds != bool(self.additional_permissions):
            raise ValueError("additional_permissions and with_additional_permissions go together")
        if self.justification and self.sandbox_permissions is None:
            raise ValueError("justification needs sandbox_permissions")


class WriteArguments(WatchArguments):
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

_WATCHING = {
    "wait_for": typed(
        "string",
        "Return as soon as this regular expression (RE2; ^ and $ match at each line) is in the new "
        "output, or on the screen. A terminal echoes input, and the echo can match.",
    ),
    "quiet_ms": typed("integer", "Return as soon as there has been no output for this long."),
    "screen": typed(
        "boolean", "With a terminal, return what it shows now as the output: for vim, less or top."
    ),
}

_LIST = {"type": "array", "items": {"type": "string"}}
_ASKING = {
    "sandbox_permissions": typed(
        "string",
        "Asks the user for more than the sandbox allows. Prefer with_additional_permissions, which "
        "adds only what you name; require_escalated runs with no sandbox.",
    )
    | {"enum": list(get_args(Permissions))},
    "additional_permissions": object_schema(
        [],
        files=object_schema([], read=_LIST, write=_LIST, devices=_LIST),
        network=object_schema([], allow=_LIST, unix_sockets=_LIST),
        git={"type": "string", "enum": ["commit"]},
    )
    | {"description": "The grant to ask for. A denial names the one that you need."},
    "justification": typed("string", "Why you ask, in one sentence for the user."),
    "prefix_rule": _LIST | {"description": "A command prefix that the user could always allow."},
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


def exec_schema(*, one_shot: bool, may_ask: bool) -> Json:
    common = _COMMON | _ASKING if may_ask else _COMMON
    if one_shot:
        timeout = typed("integer", "When to kill the command. Default: 10000.")
        return object_schema(["cmd"], **common, timeout_ms=timeout)
    return object_schema(
        ["cmd"],
        **common,
        tty=typed("boolean", "Run on a terminal, for interactive programs."),
        stdin=typed("boolean", "Without a terminal, keep a pipe open for write_stdin."),
        yield_time_ms=typed("integer", "How long to wait for the exit: 250-30000. Default: 10000."),
        **_WATCHING,
    )


def write_schema() -> Json:
    return object_schema(
        ["session_id"],
        session_id=typed("integer", "The session ID that exec_command returned."),
        chars=typed("string", "The input. Empty only waits, and \\u0003 interrupts."),
        close_stdin=typed("boolean", "End the input after chars."),
        yield_time_ms=typed(
            "integer",
            "How long to wait for the exit: 250-30000 with input, 5000-300000 without. "
            "With wait_for or quiet_ms the default is 10000.",
        ),
        **_WATCHING,
        max_output_tokens=_BUDGET,
    )
