"""From a cancel to an empty tree."""

import queue
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import corral
from measure import Bench, Figure

_TREE = "for i in $(seq 49); do sleep 600 & done; echo up; wait"


def measure(bench: Bench) -> Iterator[Figure]:
    outputs: queue.Queue[corral.Event] = queue.Queue()

    def on_event(event: corral.Event) -> None:
        if event.type == "exec.output":
            outputs.put(event)

    with (
        bench.daemon() as daemon,
        daemon.session(on_event=on_event) as session,
        ThreadPoolExecutor(1) as pool,
    ):

        def cancel() -> float:
            call = pool.submit(session.call, "exec_command", {"cmd": _TREE}, stream=True)
            call_id = outputs.get(timeout=10).call_id
            time.sleep(0.1)  # Until every child has reached its sleep.
            began = time.perf_counter()
            session.cancel(call_id)
            seconds = time.perf_counter() - began
            if call.result().status != "aborted":
                raise RuntimeError(call.result().output)
            return seconds

        [timing] = bench.interleave({"cancelling a tree of 50": cancel}, 50).values()
    yield Figure("cancelling a tree of 50, p50", timing.p50 * 1000, "ms", at_most=10)
