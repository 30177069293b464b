"""The result of a patch, in the layout that models are trained on."""

import json
from dataclasses import dataclass, field

from corral_daemon.base.visible import visible
from corral_daemon.handlers.patch.language import Operation
from corral_daemon.handlers.patch.rewrite import WriteError
from corral_daemon.local.denials.denials import MAX_DENIALS
from corral_daemon.local.process.meter import UNUSED
from corral_daemon.policy.denial import Denial
from corral_daemon.tools.spec import Json, Outcome, Status

_LETTERS = {"add": "A", "update": "M", "delete": "D"}


@dataclass
class Facts:
    """What is known of a call so far."""

    operations: list[Operation] = field(default_factory=list)
    denials: list[Denial] = field(default_factory=list)
    created: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    sandbox: Json | None = None

    def fields(self) -> Json:
        return {
            "changes": [
                {"kind": each.kind, "path": each.path, "move_to": each.move_to}
                for each in self.operations
            ],
            "denials": [denial._asdict() for denial in self.denials],
            "created": self.created,
            "left": self.left,
            "sandbox": self.sandbox,
        }


def applied(facts: Facts, seconds: float) -> Outcome:
    lines = [
        "Success. Updated the following files:",
        *(
            f"{letter} {visible(operation.move_to or operation.path)}"
            for kind, letter in _LETTERS.items()
            for operation in facts.operations
            if operation.kind == kind
        ),
        *(f"Created {visible(path)}, which is protected from now on" for path in facts.created),
        *(f"Could not remove {visible(path)}, which holds a deleted file" for path in facts.left),
    ]
    return Outcome(_exited(0, seconds, lines))


def unwritten(facts: Facts, error: WriteError, seconds: float) -> Outcome:
    lines = [f"Failed to write file {visible(error.path)}: {error.why}"]
    lines += [f"Could not undo the change to {visible(path)}" for path in facts.left]
    if error.originals:
        lines.append(f"The user can find the old contents in {visible(error.originals)}")
    lines.append("No other file was changed." if facts.left else "No file was changed.")
    return Outcome(_exited(1, seconds, lines), Status.FAILED)


def unverified(problem: str) -> Outcome:
    return Outcome(f"apply_patch verification failed: {problem}", Status.FAILED)


def rejected(facts: Facts, message: str) -> Outcome:
    lines = [f"patch {message}"]
    for denial in sorted(facts.denials, key=lambda each: each.grant is not None)[:MAX_DENIALS]:
        remedy = f"It needs the grant {json.dumps(denial.grant)}."
        lines.append(
            f"Sandbox denied: write {visible(denial.target)} ({visible(denial.evidence)}). "
            + (remedy if denial.grant else "No grant can allow it.")
        )
    return Outcome("\n".join(lines), Status.REJECTED)


def as_command(outcome: Outcome) -> Outcome:
    """For a patch that came through exec_command."""
    if outcome.status is not Status.COMPLETED:
        return outcome
    patch = outcome.details["patch"]
    ran = {
        "exit_code": 0,
        "process_id": None,
        "output": outcome.output,
        "wall_time": 0.0,
        "omitted_bytes": 0,
        "timed_out": False,
        **UNUSED,
        **{name: patch[name] for name in ("denials", "created", "sandbox")},
    }
    text = f"Wall time: 0.0000 seconds\nOutput:\n{outcome.output}"
    return Outcome(text, details={"exec": ran, "patch": patch}, hook_response=outcome.output)


def _exited(code: int, seconds: float, lines: list[str]) -> str:
    header = f"Exit code: {code}\nWall time: {round(seconds, 1):g} seconds\nOutput:"
    return "\n".join([header, *lines, ""])
