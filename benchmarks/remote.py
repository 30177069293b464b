"""What a remote environment adds to a command, with a pipe in the place of a network."""

import sys
from collections.abc import Iterator
from functools import partial

from measure import Bench, Figure, exec_true


def measure(bench: Bench) -> Iterator[Figure]:
    far = {"id": "far", "via": [sys.executable, "-m", "corral", "serve", "--stdio"]}
    with (
        bench.daemon() as daemon,
        daemon.session() as local,
        daemon.session(environments=[far]) as remote,
    ):
        actions = {
            "a local command": partial(exec_true, local),
            "a remote command over a pipe": partial(exec_true, remote),
        }
        here, there = bench.interleave(actions, 1000).values()
    extra = (there.p50 - here.p50) * 1000
    yield Figure("a warm command over a pipe, p50 more than a local one", extra, "ms", at_most=1)
