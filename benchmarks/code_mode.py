"""What it costs to make a call from a script."""

from collections.abc import Iterator
from functools import partial

import corral
from measure import Bench, Figure, exec_true

_SCRIPT = 'text((await tools.exec_command({cmd: "true"})).exit_code)'


def _scripted(session: corral.Session) -> None:
    output = session.call("exec", input=_SCRIPT).output
    if not (isinstance(output, list) and output[-1]["text"] == "0"):
        raise RuntimeError(output)


def measure(bench: Bench) -> Iterator[Figure]:
    with bench.daemon() as daemon, daemon.session(code_mode="on") as session:
        scripted, direct = bench.interleave(
            {
                "exec_command from a warm script": partial(_scripted, session),
                "exec_command, with code mode on": partial(exec_true, session),
            },
            1000,
        ).values()
    extra = (scripted.p50 - direct.p50) * 1000
    yield Figure("a warm script's call p50, over a direct one", extra, "ms", at_most=5)
