"""A flood of output."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import corral
from measure import GIB, MIB, Bench, Figure, run

_LINE = "2026-01-01 12:00:00 INFO compiling src/module/file.c -> build/file.o (12 warnings)"
SOURCES = {
    "log lines": f"yes '{_LINE}' | head -c {GIB}",
    "zeros": f"head -c {GIB} /dev/zero",
}


def _through_exec(session: corral.Session, source: str) -> None:
    result = session.call("exec_command", {"cmd": source, "yield_time_ms": 30_000})
    if not (result.exec and result.exec.exit_code == 0):
        raise RuntimeError(result.output)


def _peak_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def measure(bench: Bench) -> Iterator[Figure]:
    with bench.daemon() as daemon, daemon.session() as session:
        before = daemon.process.memory_info().rss
        for name, source in SOURCES.items():
            actions = {
                f"1 GiB of {name} to cat": partial(run, "bash", "-c", f"{source} | cat >/dev/null"),
                f"1 GiB of {name} to exec_command": partial(_through_exec, session, source),
            }
            pipe, ours = bench.interleave(actions, 5).values()
            yield Figure(f"1 GiB of {name}, to a pipe", ours.p50 / pipe.p50, at_most=2)
        grown = (_peak_bytes(daemon.process.pid) - before) / MIB
        yield Figure("the daemon's growth meanwhile", grown, "MiB", at_most=30)
