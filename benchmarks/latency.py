"""What one command costs on each tier, beside no sandbox and beside the peers."""

from collections.abc import Callable, Iterator
from functools import partial

import corral
import peers
from measure import TIERS, Bench, Daemon, Figure, exec_script, exec_true, run, unsandboxed_true

BASELINE = "subprocess.run, no sandbox"
CORRAL = "Corral exec_command"
_EVERY = {"bubblewrap": 5, "nono": 5, "sandlock": 5, "codex sandbox": 50, "sandbox-runtime": 100}
COMPARED = (BASELINE, CORRAL, *_EVERY)

_SCRIPTS = {"true": "true", "a small program": "ls", "a pipeline": "cat README.md | head -3"}
_AT_MOST = {"namespaces": 1.0, "brokered": 1.2}


def _beside_peers(bench: Bench) -> Iterator[Figure]:
    others = peers.installed(bench)
    with bench.daemon() as daemon, daemon.session() as session:
        actions: dict[str, Callable[[], object]] = {
            BASELINE: unsandboxed_true,
            CORRAL: partial(exec_true, session),
            **others,
        }
        timings = bench.interleave(actions, 2000, _EVERY)
    ours, baseline = timings[CORRAL], timings[BASELINE]
    yield Figure("exec_command p99, to no sandbox", ours.p99 / baseline.p99, at_most=1.2)
    for name in others:
        bound = 4 if name == "bubblewrap" else None
        yield Figure(f"{name} p50, to exec_command", timings[name].p50 / ours.p50, at_least=bound)


def _start_and_wait(session: corral.Session, *argv: str) -> None:
    if session.start(argv, stdin=False).wait().exit_code != 0:
        raise RuntimeError(f"{argv} failed")


def _on_tier(bench: Bench, daemon: Daemon, tier: str) -> Iterator[Figure]:
    with daemon.session() as session:
        for name, script in _SCRIPTS.items():
            ways = partial(run, "bash", "-c", script), partial(exec_script, session, script)
            yield from bench.compare(f"{tier}: {name}", daemon, *ways, 1000, _AT_MOST[tier])
            yield from bench.compare(f"{tier}: {name} after idling", daemon, *ways, 40, idle=True)
        ways = partial(run, "true"), partial(_start_and_wait, session, "true")
        yield from bench.compare(f"{tier}: process.start with no shell", daemon, *ways, 1000)


def measure(bench: Bench) -> Iterator[Figure]:
    yield from _beside_peers(bench)
    for tier in TIERS:
        with bench.daemon(CORRAL_TIER=tier) as daemon:
            yield from _on_tier(bench, daemon, tier)
