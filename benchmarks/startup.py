"""What a new session costs, and a new `corral run`."""

import compileall
import os
import sys
import time
import venv
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import corral
import peers
from measure import Bench, Daemon, Figure, exec_true, run


def _first_command(daemon: Daemon) -> float:
    began = time.perf_counter()
    with daemon.session() as session:
        exec_true(session)
        return time.perf_counter() - began


def _plain_environment(prefix: Path) -> str:
    """A Python with no editable install's hook, which would slow the baseline down."""
    venv.create(prefix, symlinks=True)
    [packages] = prefix.glob("lib/python*/site-packages")
    folders = [os.path.dirname(corral.__path__[0]), *filter(os.path.isdir, sys.path[1:])]
    (packages / "paths.pth").write_text("\n".join(folders))
    return str(prefix / "bin/python")


def measure(bench: Bench) -> Iterator[Figure]:
    compileall.compile_dir(corral.__path__[0], quiet=1)  # As an installation does.
    with bench.daemon() as daemon:
        if bubblewrap := peers.bubblewrap(bench):
            actions: dict[str, Callable[[], object]] = {
                "one bubblewrap run": bubblewrap,
                "a new session and its first command": partial(_first_command, daemon),
            }
            peer, ours = bench.interleave(actions, 200).values()
            yield Figure("a new session p50, to bubblewrap", ours.p50 / peer.p50, at_most=2)

        command = str(Path(sys.executable).with_name("corral"))
        installed = _plain_environment(bench.root / "venv")
        env = os.environ | {"CORRAL_SOCKET": str(daemon.socket)}
        named = partial(run, installed, command, "run", "--session", "bench", "--", "true", env=env)
        python, ours, joined = bench.interleave(
            {
                "python -c pass": partial(run, installed, "-c", "pass", env=env),
                "corral run -- true": partial(
                    run, installed, command, "run", "--", "true", env=env
                ),
                "corral run --session bench -- true": named,
            },
            100,
        ).values()
        yield Figure("corral run p50, to python -c pass", ours.p50 / python.p50, at_most=2.5)
        name = "corral run in a named session p50, to python -c pass"
        yield Figure(name, joined.p50 / python.p50, at_most=2)
