"""What recording for undo costs a command, a workspace's first use, and other sessions."""

import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import corral
from measure import MIB, Bench, Daemon, Figure, Timing, exec_true, run

_FILE_BYTES = 200 * MIB // 50_000
_OFF = {"checkpoints": False}


def _fill(workspace: Path, files: int) -> None:
    """Ten to a folder, each with contents of its own, and all in git's index."""
    for number in range(files):
        folder = workspace / f"{number // 1000}/{number // 10}"
        if number % 10 == 0:
            folder.mkdir(parents=True)
        (folder / f"{number}.txt").write_bytes(os.urandom(8).hex().encode().ljust(_FILE_BYTES))
    run("git", "init", cwd=workspace)
    names = b"\0".join(os.fsencode(path.relative_to(workspace)) for path in workspace.glob("*/*/*"))
    run("git", "update-index", "--add", "--info-only", "-z", "--stdin", input=names, cwd=workspace)


def _change_a_file(session: corral.Session) -> None:
    result = session.call("exec_command", {"cmd": "echo $RANDOM$RANDOM >0/0/0.txt"})
    if not (result.exec and result.exec.exit_code == 0):
        raise RuntimeError(result.output)


def _first_command(daemon: Daemon, workspace: Path, **settings: Any) -> float:
    began = time.perf_counter()
    with daemon.client.session(cwd=workspace, **settings) as session:
        exec_true(session)
        return time.perf_counter() - began


def _first_use(bench: Bench, daemon: Daemon, workspace: Path, size: str) -> float:
    """Meanwhile, a session in another workspace runs commands."""
    waits, stop = Timing(), threading.Event()

    def keep_running(session: corral.Session) -> None:
        while not stop.wait(0.02):
            began = time.perf_counter()
            exec_true(session)
            waits.samples.append(time.perf_counter() - began)

    with corral.connect(daemon.socket, start=False) as client:
        session = client.session(cwd=bench.workspace)
        exec_true(session)
        other = threading.Thread(target=keep_running, args=(session,))
        other.start()
        try:
            seconds = _first_command(daemon, workspace)
        finally:
            stop.set()
            other.join()
    if waits.samples:
        bench.timings[f"another session's true, during a first use of {size}"] = waits
    return seconds


def _at_size(bench: Bench, files: int) -> Iterator[Figure]:
    size = f"{files:,} files"
    workspace, twin = bench.root / f"recorded-{files}", bench.root / "unrecorded"
    _fill(workspace, files)
    _fill(twin, 10)  # With no checkpoints the size does not matter, and its writes stay unseen.
    status = partial(run, "git", "status", "--porcelain", cwd=workspace)
    with bench.daemon() as daemon:
        seconds = _first_use(bench, daemon, workspace, size)
        yield Figure(f"undo, {size}: first use", seconds, "s", at_most=2)
        time.sleep(seconds + 1)  # The store is tidied afterwards.

        actions: dict[str, Callable[[], object]] = {
            f"a later session, {size}": partial(_first_command, daemon, workspace),
            f"the same with no checkpoints, {size}": partial(
                _first_command, daemon, workspace, profile=_OFF
            ),
            f"git status, {size}": status,
        }
        later, plain, git = (timing.p50 for timing in bench.interleave(actions, 10).values())
        yield Figure(
            f"undo, {size}: a later session, to git status", (later - plain) / git, at_most=1
        )

        on = daemon.client.session(cwd=workspace)
        off = daemon.client.session(cwd=twin, profile=_OFF)

        def compare(name: str, action: Callable[[corral.Session], None]) -> Iterator[float]:
            actions = {
                f"{name}, {size}": partial(action, on),
                f"{name}, no checkpoints, {size}": partial(action, off),
            }
            return (timing.p50 for timing in bench.interleave(actions, 500).values())

        recorded, unrecorded = compare("true", exec_true)
        yield Figure(f"undo, {size}: no change, on to off", recorded / unrecorded, at_most=1.03)
        recorded, unrecorded = compare("one write", _change_a_file)
        more = (recorded - unrecorded) * 1000
        yield Figure(f"undo, {size}: one changed file", more, "ms more", at_most=1)

    with bench.daemon() as daemon:
        more = _first_command(daemon, workspace) - plain
        yield Figure(f"undo, {size}: a later daemon's session, to git status", more / git)
    shutil.rmtree(workspace)
    shutil.rmtree(twin)


def measure(bench: Bench) -> Iterator[Figure]:
    """A scale below 0.1 also makes the trees smaller."""
    for files in (5000, 50_000):
        yield from _at_size(bench, min(files, max(bench.rounds(10 * files), 10)))
