"""Many clients, many processes, and none."""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from multiprocessing.synchronize import Barrier
from pathlib import Path

import psutil

import corral
from measure import MIB, Bench, Daemon, Figure, exec_true, unsandboxed_true

_CLIENTS = 16
_COMMANDS = 100
_PER_SESSION = 50


def _work(socket: Path | None, cwd: Path, barrier: Barrier) -> None:
    with ExitStack() as stack:
        action: Callable[[], None] = unsandboxed_true
        if socket:
            client = stack.enter_context(corral.connect(socket, start=False))
            action = partial(exec_true, stack.enter_context(client.session(cwd=cwd)))
        action()
        barrier.wait()
        for _ in range(_COMMANDS):
            action()
        barrier.wait()


def _together(socket: Path | None, cwd: Path) -> float:
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(_CLIENTS + 1, timeout=120)
    workers = [context.Process(target=_work, args=(socket, cwd, barrier)) for _ in range(_CLIENTS)]
    for worker in workers:
        worker.start()
    barrier.wait()
    began = time.perf_counter()
    barrier.wait()
    seconds = time.perf_counter() - began
    for worker in workers:
        worker.join()
    return seconds


def _memory(daemon: psutil.Process) -> float:
    """Of the daemon and all its cells, with shared pages counted once."""
    processes = (daemon, *daemon.children(recursive=True))
    return sum(float(process.memory_full_info().pss) for process in processes) / MIB


def _idle(daemon: Daemon) -> Iterator[Figure]:
    with daemon.session() as first:
        exec_true(first)
    yield Figure("an idle daemon's memory", daemon.process.memory_info().rss / MIB, "MiB", 60)
    with ExitStack() as stack:
        before = _memory(daemon.process)
        for _ in range(20):
            exec_true(stack.enter_context(daemon.session()))
        yield Figure("an idle session's memory", (_memory(daemon.process) - before) / 20, "MiB", 3)
        time.sleep(1.5)  # The daemon trims its heap once, a second after a session closes.
        processes = (daemon.process, *daemon.process.children(recursive=True))
        woken = -sum(sum(process.num_ctx_switches()) for process in processes)
        time.sleep(3)
        woken += sum(sum(process.num_ctx_switches()) for process in processes)
        yield Figure("wake-ups in 3 s, with 20 idle sessions", woken, "", at_most=0)


def _with_live_processes(daemon: Daemon, count: int, stack: ExitStack) -> corral.Session:
    for started in range(count):
        if started % _PER_SESSION == 0:
            session = stack.enter_context(daemon.session())
        session.start(["sleep", "600"], stdin=False)
    return session


def measure(bench: Bench) -> Iterator[Figure]:
    with bench.daemon() as daemon:
        yield from _idle(daemon)
        name = f"{_CLIENTS} clients, {_COMMANDS} commands each"
        actions = {
            f"{name}, no sandbox": partial(_together, None, bench.workspace),
            f"{name}, exec_command": partial(_together, daemon.socket, bench.workspace),
        }
        plain, ours = bench.interleave(actions, 5).values()
        rate = plain.p50 / ours.p50
        yield Figure(f"commands a second of {_CLIENTS} clients, to no sandbox", rate, at_least=1.0)

    with bench.daemon() as quiet, bench.daemon() as busy, ExitStack() as stack:
        few, many = bench.interleave(
            {
                f"exec_command beside {count:,} live processes": partial(
                    exec_true, _with_live_processes(daemon, count, stack)
                )
                for daemon, count in ((quiet, 10), (busy, 1000))
            },
            1000,
        ).values()
        yield Figure(
            "exec_command p50 with 1,000 processes, to 10", many.p50 / few.p50, at_most=1.1
        )
