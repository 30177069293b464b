"""Every byte of a flood, carried to a client."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import corral
from measure import GIB, Bench, Daemon, Figure, exec_true, run

_SOURCE = f"yes 'The quick brown fox jumps over the lazy dog, 0123456789' | head -c {GIB}"


def _stream(daemon: Daemon, take: Callable[[bytes], object] = len) -> None:
    received = 0

    def on_event(event: corral.Event) -> None:
        nonlocal received
        if event.data is not None and event.offset == received:
            received += len(event.data)
            take(event.data)

    with daemon.session(on_event=on_event) as session:
        session.start(["bash", "-c", _SOURCE], stream=True).wait()
    if received != GIB:
        raise RuntimeError(f"{received} bytes arrived in order")


def _check_exact(daemon: Daemon) -> None:
    digest = hashlib.sha1()
    _stream(daemon, digest.update)
    expected = subprocess.check_output(["bash", "-c", f"{_SOURCE} | sha1sum"], text=True)
    if digest.hexdigest() not in expected:
        raise RuntimeError("the stream differs from its source")


def measure(bench: Bench) -> Iterator[Figure]:
    with bench.daemon() as daemon:
        _check_exact(daemon)
        corral_run = [str(Path(sys.executable).with_name("corral")), "run", "--"]
        options: dict[str, Any] = {
            "env": os.environ | {"CORRAL_SOCKET": str(daemon.socket)},
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.DEVNULL,
        }
        actions: dict[str, Callable[[], object]] = {
            "1 GiB through a pipe": partial(run, "bash", "-c", f"{_SOURCE} | cat >/dev/null"),
            "1 GiB streamed to the SDK": partial(_stream, daemon),
            "1 GiB through corral run": partial(
                subprocess.check_call, [*corral_run, "bash", "-c", _SOURCE], **options
            ),
        }
        pipe, sdk, command = bench.interleave(actions, 5).values()
        yield Figure("speed of streaming to the SDK, to a pipe", pipe.p50 / sdk.p50, at_least=0.5)
        yield Figure("speed of corral run, to a pipe", pipe.p50 / command.p50, at_least=0.5)

        with daemon.session() as session:
            action = partial(exec_true, session)
            [idle] = bench.interleave({"exec_command, with no flood": action}, 500).values()
            flood = subprocess.Popen([*corral_run, "timeout", "60", "yes"], **options)
            try:
                [beside] = bench.interleave({"exec_command, beside a flood": action}, 1000).values()
            finally:
                flood.terminate()
                flood.wait()
        yield Figure("exec_command p50 beside a flood, to idle", beside.p50 / idle.p50, at_most=3)
