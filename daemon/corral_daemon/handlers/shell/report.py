"""The result of a shell tool, in the layout that models are trained on."""

import random

from corral_daemon.process.process import Process
from corral_daemon.tools.spec import Json, Outcome, Status
from corral_native.output import Excerpt


def report(process: Process, seconds: float, max_tokens: int, *notes: str) -> Outcome:
    """Takes the output that is new since the last report."""
    excerpt = process.outputs[0].take(max_tokens)
    if process.exit_code is None:
        state = f"Process running with session ID {process.id}"
    else:
        state = f"Process exited with code {process.exit_code}"
        if not process.gone.is_set():
            notes += (f"Background processes are still running with session ID {process.id}",)
    created = process.take_created()
    notes += tuple(f"Created {path}, which is protected from now on" for path in created)
    text = "\n".join(
        (
            f"Chunk ID: {random.getrandbits(24):06x}\nWall time: {seconds:.4f} seconds\n{state}",
            *notes,
            f"Original token count: {excerpt.tokens}\nOutput:\n{excerpt.text}",
        )
    )
    return Outcome(text, details={"exec": _details(process, excerpt, seconds, created)})


def report_aborted(process: Process, seconds: float, max_tokens: int) -> Outcome:
    excerpt = process.outputs[0].take(max_tokens)
    text = aborted_text(seconds) + (f"\nOutput:\n{excerpt.text}" if excerpt.text else "")
    details = _details(process, excerpt, seconds, process.take_created())
    return Outcome(text, Status.ABORTED, {"exec": details})


def aborted_text(seconds: float) -> str:
    return f"Wall time: {seconds:.1f} seconds\naborted by user"


def _details(process: Process, excerpt: Excerpt, seconds: float, created: list[str]) -> Json:
    return {
        "exit_code": process.exit_code,
        "process_id": None if process.gone.is_set() else process.id,
        "output": excerpt.text,
        "wall_time": seconds,
        "omitted_bytes": excerpt.omitted_bytes,
        "timed_out": process.timed_out,
        "denials": [],
        "created": created,
        "sandbox": process.enforced,
    }
