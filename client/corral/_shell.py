"""A model's shell command, for frameworks that want all of its output as one text."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from .blocking import Session
from .errors import CorralError
from .results import ExecResult, RunResult

NOT_RUN = 126
# The model's own doing. Any other error must not pass for a command that failed.
_FOR_THE_MODEL = ("rejected", "limit", "not_executable", "invalid_params")


class ShellOutput(NamedTuple):
    text: str
    exit_code: int
    notes: list[str]  # What the model should know besides.


def run_shell(
    session: Session,
    command: str,
    timeout: float | None,
    cwd: str | None = None,
    env: Mapping[str, str] | None = None,
) -> ShellOutput:
    argv = ["/bin/bash", "-c", f"exec 2>&1; {command}"]
    try:
        ran = session.run(argv, timeout=timeout, cwd=cwd, env=env)
    except CorralError as error:
        if error.code not in _FOR_THE_MODEL:
            raise
        return ShellOutput("", NOT_RUN, [error.message])
    notes = explanations(ran)
    if ran.timed_out:
        notes.append(f"The command timed out after {timeout:g} seconds.")
    # Only a syntax error in the first line comes before the redirection.
    return ShellOutput((ran.stdout + ran.stderr).decode(errors="replace"), ran.exit_code, notes)


def denial_notes(ran: ExecResult | RunResult) -> list[str]:
    return [
        f"Sandbox denied: {denial.operation} {denial.target!r}."
        + (f" It needs the grant {json.dumps(denial.grant)}." if denial.grant else "")
        for denial in ran.denials
    ]


def explanations(ran: RunResult) -> list[str]:
    """Nothing for a command that the sandbox left alone, as a framework may parse its output."""
    notes = denial_notes(ran) + ([ran.limit.message] if ran.limit else [])
    return notes + list(ran.notices) if notes else []
