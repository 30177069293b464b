"""What a program pays for a file call, and for a command with no shell."""

from collections.abc import Callable, Iterator
from functools import partial

import corral
from measure import MIB, TIERS, Bench, Daemon, Figure, exec_true, run

Actions = dict[str, Callable[[], object]]

_LARGE_MIB = 64


def _run_true(session: corral.Session) -> None:
    if session.run(["true"]).exit_code != 0:
        raise RuntimeError("true failed")


def _on_tier(bench: Bench, daemon: Daemon, tier: str) -> Iterator[Figure]:
    with daemon.session() as session:
        files = session.files
        actions: Actions = {
            f"{tier}: true beside file calls": partial(exec_true, session),
            f"{tier}: a small read": partial(files.read, "README.md"),
            f"{tier}: a stat": partial(files.stat, "README.md"),
        }
        (_, true), *calls = bench.interleave(actions, 1000).items()
        for name, timing in calls:
            yield Figure(f"{name}, p50 to true", timing.p50 / true.p50, at_most=1 / 3)

        ways = partial(run, "true"), partial(_run_true, session)
        yield from bench.compare(f"{tier}: process.run with no shell", daemon, *ways, 1000)

        large: Actions = {
            f"{tier}: a large write": partial(files.write, "/tmp/large", bytes(_LARGE_MIB * MIB)),
            f"{tier}: a large read": partial(files.read, "/tmp/large"),
        }
        for name, timing in bench.interleave(large, 5).items():
            yield Figure(name, _LARGE_MIB / timing.p50, "MiB/s")


def measure(bench: Bench) -> Iterator[Figure]:
    for tier in TIERS:
        with bench.daemon(CORRAL_TIER=tier) as daemon:
            yield from _on_tier(bench, daemon, tier)
