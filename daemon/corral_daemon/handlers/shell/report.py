"""The result of a shell tool, in the layout that models are trained on."""

import json
import random
from collections.abc import Sequence

from corral_daemon.base.text import visible
from corral_daemon.executor.process import ProcessStatus
from corral_daemon.orchestrator.jobs import Job
from corral_daemon.policy.denial import REASON
from corral_daemon.tools.spec import Json, Outcome, Status
from corral_native.output import Excerpt


def report(
    job: Job,
    status: ProcessStatus,
    seconds: float,
    excerpt: Excerpt,
    notes: Sequence[str],
    *,
    may_ask: bool,
) -> Outcome:
    details = _details(job, status, excerpt, seconds)
    digits = str(int(seconds * 10_000 + 0.5)).zfill(5)  # Formatting a float costs far more.
    chunk = random.getrandbits(24).to_bytes(3).hex()
    lines = [f"Chunk ID: {chunk}\nWall time: {digits[:-4]}.{digits[-4:]} seconds"]
    if status.exit_code is None:
        lines += (f"Process running with session ID {job.id}", *notes)
    else:
        lines += (f"Process exited with code {status.exit_code}", *notes)
        if not status.gone:
            lines.append(f"Background processes are still running with session ID {job.id}")
        elif status.lost:
            lines.append("It was ended, as a process of its sandbox was killed")
    if details["limit"]:
        lines.append(f"Limit reached: {details['limit']['message']}. Only the user can raise it.")
    for denial in details["denials"]:
        lines.append(_denial_note(denial, may_ask))
    for path in details["created"]:
        lines.append(f"Created {visible(path)}, which is protected from now on")
    for notice in details["notices"]:
        lines.append(visible(notice))
    lines.append(f"Original token count: {excerpt.tokens}\nOutput:\n{excerpt.text}")
    ending = Status.FAILED if status.cut_off else Status.COMPLETED
    return Outcome("\n".join(lines), ending, {"exec": details})


def report_aborted(job: Job, max_tokens: int) -> Outcome:
    status = job.process.status
    excerpt = job.process.outputs[0].take(max_tokens)
    details = _details(job, status, excerpt, status.wall_time)
    lines = [aborted_text(status.wall_time)]
    lines += (_denial_note(d, False) for d in details["denials"] if d["operation"] == "git")
    lines += map(visible, details["notices"])
    if excerpt.text:
        lines.append(f"Output:\n{excerpt.text}")
    return Outcome("\n".join(lines), Status.ABORTED, {"exec": details})


def aborted_text(seconds: float) -> str:
    return f"Wall time: {seconds:.1f} seconds\naborted by user"


def _denial_note(denial: Json, may_ask: bool) -> str:
    is_git = denial["operation"] == "git"
    is_explained = denial["evidence"].startswith(REASON)
    has_reason = is_git or is_explained or denial["operation"] == "env"
    why = f": {visible(denial['evidence'])}" if has_reason else ""
    what = f"Sandbox denied: {denial['operation']} {visible(denial['target'])}{why}."
    if denial["grant"] is None:
        return what if is_git or is_explained else f"{what} No grant can allow it."
    grant = json.dumps(denial["grant"])
    if not may_ask:
        return f"{what} You cannot ask for it; the user could grant {grant}."
    return (
        f'{what} To ask for it, call again with sandbox_permissions "with_additional_permissions" '
        f"and additional_permissions {grant}."
    )


def _details(job: Job, status: ProcessStatus, excerpt: Excerpt, seconds: float) -> Json:
    return {
        "exit_code": status.exit_code,
        "process_id": None if status.gone else job.id,
        "output": excerpt.text,
        "wall_time": seconds,
        "omitted_bytes": excerpt.omitted_bytes,
        "timed_out": status.timed_out,
        **job.take_news(status),
        "sandbox": job.process.sandbox,
        **status.usage,
    }
