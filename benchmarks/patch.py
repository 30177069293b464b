"""How apply_patch grows with its file and its chunks, and what it costs other clients."""

import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

import corral
from measure import MIB, Bench, Figure, Timing

_LINE = 50  # Bytes.


def _numbered(size: int) -> bytes:
    return b"".join(b"    value_%031d = True\r\n" % n for n in range(size // _LINE))


def _one_chunk(size: int) -> tuple[bytes, str]:
    return _numbered(size), f"-    value_{size // _LINE - 2:031d} = True\n+    last\n"


def _loose_chunks(size: int) -> tuple[bytes, str]:
    """One for each 10 KB, wrongly indented, so that each misses on the two strictest rungs."""
    numbers = range(0, size // _LINE, 200)
    return _numbered(size), "".join(f"@@\n-value_{n:031d} = True\n+changed\n" for n in numbers)


def _repetitive(size: int) -> tuple[bytes, str]:
    """Context that grows with the file, and nearly fits everywhere."""
    line = "x" * (_LINE - 1) + "\n"
    return (line * (size // _LINE) + "end\n").encode(), f" {line}" * (size // 5000) + "-end\n"


def _case(
    bench: Bench, session: corral.Session, make: Callable[[int], tuple[bytes, str]], size: int
) -> Callable[[], float]:
    data, chunks = make(size)
    text = f"*** Begin Patch\n*** Update File: patched\n{chunks}*** End Patch\n"

    def seconds() -> float:
        (bench.workspace / "patched").write_bytes(data)
        began = time.perf_counter()
        result = session.call("apply_patch", input=text)
        if result.status != "completed":
            raise RuntimeError(result.output)
        return time.perf_counter() - began

    return seconds


def _ping(client: corral.Client, timing: Timing, stop: threading.Event) -> None:
    while not stop.wait(0.002):
        began = time.perf_counter()
        client.request("hello")
        timing.samples.append(time.perf_counter() - began)


def measure(bench: Bench) -> Iterator[Figure]:
    shapes = {"one chunk": _one_chunk, "loose chunks": _loose_chunks, "repetitive": _repetitive}
    with bench.daemon() as daemon, daemon.session() as session:
        case = partial(_case, bench, session)
        small = case(_one_chunk, 5000)
        bench.timings["apply_patch, 5 KB"] = Timing([small() for _ in range(bench.rounds(200))])
        large = {}
        for name, make in shapes.items():
            tenth, large[name] = case(make, 5 * MIB), case(make, 50 * MIB)
            pairs = [(tenth(), large[name]()) for _ in range(bench.rounds(3))]
            short, long = (Timing(list(samples)) for samples in zip(*pairs, strict=True))
            bench.timings[f"apply_patch, 5 MiB, {name}"] = short
            bench.timings[f"apply_patch, 50 MiB, {name}"] = long
            yield Figure(f"apply_patch, 50 MiB to 5, {name}", long.p50 / short.p50, at_most=15)

        waits, stop = Timing(), threading.Event()
        with corral.connect(daemon.socket, start=False) as other:
            pinger = threading.Thread(target=_ping, args=(other, waits, stop))
            pinger.start()
            try:
                shortest = min(seconds() for seconds in large.values())
            finally:
                stop.set()
                pinger.join()
    (bench.workspace / "patched").unlink()
    bench.timings["another client's hello, during 50 MiB patches"] = waits
    yield Figure("its longest wait, to a 50 MiB patch", max(waits.samples) / shortest, at_most=0.1)
