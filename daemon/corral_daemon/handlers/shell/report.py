"""The result of a shell tool, in the layout that models are trained on."""

import json
import random

from corral_daemon.base.visible import visible
from corral_daemon.local.process.process import Process
from corral_daemon.policy.denial import Denial
from corral_daemon.tools.spec import Json, Outcome, Status
from corral_native.output import Excerpt


def report(
    process: Process, seconds: float, excerpt: Excerpt, notes: tuple[str, ...], *, may_ask: bool
) -> Outcome:
    if process.exit_code is None:
        state = f"Process running with session ID {process.id}"
    else:
        state = f"Process exited with code {process.exit_code}"
        if not process.gone.is_set():
            notes += (f"Background processes are still running with session ID {process.id}",)
        elif process.lost:
            notes += ("It was ended, as a process of its sandbox was killed",)
    details = _details(process, excerpt, seconds)
    if limit := details["limit"]:
        notes += (f"Limit reached: {limit['message']}. Only the user can raise it.",)
    for denial in details["denials"]:
        notes += (_denial_note(denial, may_ask),)
    for path in details["created"]:
        notes += (f"Created {path}, which is protected from now on",)
    for notice in details["notices"]:
        notes += (visible(notice),)
    digits = str(int(seconds * 10_000 + 0.5)).zfill(5)  # Formatting a float costs far more.
    chunk = random.getrandbits(24).to_bytes(3).hex()
    text = "\n".join(
        (
            f"Chunk ID: {chunk}\nWall time: {digits[:-4]}.{digits[-4:]} seconds\n{state}",
            *notes,
            f"Original token count: {excerpt.tokens}\nOutput:\n{excerpt.text}",
        )
    )
    return Outcome(text, Status.COMPLETED, {"exec": details})


def report_aborted(process: Process, seconds: float, max_tokens: int) -> Outcome:
    excerpt = process.outputs[0].take(max_tokens)
    details = _details(process, excerpt, seconds)
    lost = (_denial_note(d, False) for d in details["denials"] if d["operation"] == "git")
    text = "\n".join((aborted_text(seconds), *lost, *map(visible, details["notices"])))
    text += f"\nOutput:\n{excerpt.text}" if excerpt.text else ""
    return Outcome(text, Status.ABORTED, {"exec": details})


def aborted_text(seconds: float) -> str:
    return f"Wall time: {seconds:.1f} seconds\naborted by user"


def _denial_note(denial: Json, may_ask: bool) -> str:
    is_git = denial["operation"] == "git"  # Its evidence is Corral's reason, not the output.
    why = f": {visible(denial['evidence'])}" if is_git else ""
    what = f"Sandbox denied: {denial['operation']} {visible(denial['target'])}{why}."
    if denial["grant"] is None:
        return what if is_git else f"{what} No grant can allow it."
    grant = json.dumps(denial["grant"])
    if not may_ask:
        return f"{what} You cannot ask for it; the user could grant {grant}."
    return (
        f'{what} To ask for it, call again with sandbox_permissions "with_additional_permissions" '
        f"and additional_permissions {grant}."
    )


def _details(process: Process, excerpt: Excerpt, seconds: float) -> Json:
    return {
        "exit_code": process.exit_code,
        "process_id": None if process.gone.is_set() else process.id,
        "output": excerpt.text,
        "wall_time": seconds,
        "omitted_bytes": excerpt.omitted_bytes,
        "timed_out": process.timed_out,
        "denials": list(map(Denial._asdict, process.take_denials())),
        "created": process.take_created(),
        "notices": process.take_notices(),
        "sandbox": process.enforced,
        **process.meter.fields(),
    }
