"""A replay of one turn of a coding agent: some fifty reads, searches, git commands and patches."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import corral
from measure import IDLE_SECONDS, TIERS, Bench, Figure, exec_script, run


class Edit(NamedTuple):
    path: str
    old: str
    new: str


Step = str | Edit

_ORIENTING = (
    *("pwd", "ls -la", "git status --short", "git log --oneline -10", "cat README.md"),
    *("find . -name '*.py' -not -path './.git/*' | head -100", "git ls-files | wc -l"),
)
_CHECKING = ("git status --short", "git diff --stat", "git diff")


def _steps(workspace: Path) -> list[Step]:
    """It studies and edits the five longest modules, and takes the edits back at the end."""
    modules = sorted(workspace.glob("daemon/**/*.py"), key=lambda path: -path.stat().st_size)
    steps: list[Step] = [*_ORIENTING]
    undoing: list[Step] = []
    for module in modules[:5]:
        path = str(module.relative_to(workspace))
        first_line = module.read_text().partition("\n")[0]
        edited = f"{first_line}  # Edited."
        steps += [
            f"grep -rn {module.stem} --include='*.py' . | head -50",
            f"ls {module.parent}",
            f"sed -n '1,200p' {path}",
            f"grep -n 'def ' {path}",
            f"nl -ba {path} | sed -n '40,120p'",
            Edit(path, first_line, edited),
            f"git diff -- {path}",
        ]
        undoing.append(Edit(path, edited, first_line))
    return [*steps, *_CHECKING, *undoing]


def _unsandboxed(step: Step) -> None:
    if isinstance(step, str):
        run("bash", "-c", step)
        return
    file = Path(step.path)  # An agent with no sandbox edits in its own process.
    file.write_text(file.read_text().replace(step.old, step.new, 1))


def _sandboxed(session: corral.Session, step: Step) -> None:
    if isinstance(step, str):
        exec_script(session, step)
        return
    change = f"*** Update File: {step.path}\n-{step.old}\n+{step.new}\n"
    result = session.call("apply_patch", input=f"*** Begin Patch\n{change}*** End Patch\n")
    if result.status != "completed":
        raise RuntimeError(result.output)


def _replay(steps: list[Step], take: Callable[[Step], None], pause: float) -> float:
    """The time that it took, without the pauses."""
    seconds = 0.0
    for step in steps:
        time.sleep(pause)
        began = time.perf_counter()
        take(step)
        seconds += time.perf_counter() - began
    return seconds


def measure(bench: Bench) -> Iterator[Figure]:
    steps = _steps(bench.workspace)
    for tier in TIERS:
        with bench.daemon(CORRAL_TIER=tier) as daemon, daemon.session() as session:
            for name, pause, rounds in (("a turn", 0, 20), ("a turn with pauses", IDLE_SECONDS, 3)):
                plain = partial(_replay, steps, _unsandboxed, pause)
                ours = partial(_replay, steps, partial(_sandboxed, session), pause)
                yield from bench.compare(f"{tier}: {name}", daemon, plain, ours, rounds)
