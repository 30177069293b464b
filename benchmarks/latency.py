"""What one command costs, beside no sandbox and beside the peers."""

from collections.abc import Callable, Iterator
from functools import partial

import peers
from measure import Bench, Figure, exec_true, unsandboxed_true

BASELINE = "subprocess.run, no sandbox"
CORRAL = "Corral exec_command"
_EVERY = {"bubblewrap": 5, "sandlock": 5, "codex sandbox": 50, "sandbox-runtime": 100}
COMPARED = (BASELINE, CORRAL, *_EVERY)


def measure(bench: Bench) -> Iterator[Figure]:
    others = peers.installed(bench)
    with bench.daemon() as daemon, daemon.session() as session:
        actions: dict[str, Callable[[], object]] = {
            BASELINE: unsandboxed_true,
            CORRAL: partial(exec_true, session),
            **others,
        }
        timings = bench.interleave(actions, 2000, _EVERY)
    ours, baseline = timings[CORRAL], timings[BASELINE]
    yield Figure("exec_command p50, to no sandbox", ours.p50 / baseline.p50, at_most=1.10)
    yield Figure("exec_command p99, to no sandbox", ours.p99 / baseline.p99, at_most=1.5)
    for name in others:
        yield Figure(f"{name} p50, to exec_command", timings[name].p50 / ours.p50, at_least=3)
