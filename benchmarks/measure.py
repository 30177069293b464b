"""What the benchmarks share: a daemon in a scratch home, interleaved timing, and figures."""

import os
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

import corral

MIB = 1 << 20
GIB = 1 << 30
TIERS = ("namespaces", "brokered")
# A model thinks between its calls, and meanwhile processors sleep and their caches go cold.
IDLE_SECONDS = 0.1
_CHECKOUT = Path(__file__).parents[1]
# What one action leaves to finish after its answer must not be billed to the next.
_SETTLE_SECONDS = 0.0005
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass
class Timing:
    samples: list[float] = field(default_factory=list)
    cpu_seconds: float = 0  # For all samples, in this process and the children that it reaped.

    def percentile(self, rank: float) -> float:
        ordered = sorted(self.samples)
        return ordered[min(int(len(ordered) * rank / 100), len(ordered) - 1)]

    @property
    def p50(self) -> float:
        return self.percentile(50)

    @property
    def p99(self) -> float:
        return self.percentile(99)


@dataclass
class Figure:
    name: str
    value: float
    unit: str = "×"
    at_most: float | None = None
    at_least: float | None = None

    @property
    def holds(self) -> bool:
        too_high = self.at_most is not None and self.value > self.at_most
        return not too_high and (self.at_least is None or self.value >= self.at_least)


class Bench:
    """One run. Everything that it compares runs with the same home, variables and workspace."""

    def __init__(self, root: Path, scale: float) -> None:
        self.root = root
        self.workspace = root / "workspace"
        self.timings: dict[str, Timing] = {}
        self._scale = scale
        self._daemons = 0

    def rounds(self, count: int) -> int:
        return max(round(count * self._scale), 3)

    def interleave(
        self,
        actions: Mapping[str, Callable[[], object]],
        rounds: int,
        every: Mapping[str, int] | None = None,
        pause: float = _SETTLE_SECONDS,
    ) -> dict[str, Timing]:
        """Time each action once a round, in shuffled order. Slow ones run `every` nth round.

        An action that returns a float has timed itself, to leave out its preparation.
        """
        timings = {name: Timing() for name in actions}
        order, shuffler = list(actions), random.Random(0)
        for action in actions.values():
            action()
        for turn in range(self.rounds(rounds)):
            shuffler.shuffle(order)
            for name in order:
                if turn % (every or {}).get(name, 1) == 0:
                    time.sleep(pause)
                    cpu_before = _own_cpu_seconds()
                    began = time.perf_counter()
                    own = actions[name]()
                    seconds = time.perf_counter() - began
                    timings[name].cpu_seconds += _own_cpu_seconds() - cpu_before
                    timings[name].samples.append(own if isinstance(own, float) else seconds)
        self.timings |= timings
        return timings

    def compare(
        self,
        name: str,
        daemon: "Daemon",
        plain: Callable[[], object],
        ours: Callable[[], object],
        rounds: int,
        at_most: float | None = None,
        *,
        idle: bool = False,
    ) -> Iterator[Figure]:
        """The wall time and the CPU time of `ours`, to those of the same with no sandbox."""
        ours()  # The session's set-up is not this action's cost.
        daemon_before = daemon.cpu_seconds()
        actions = {f"{name}, no sandbox": plain, f"{name}, Corral": ours}
        pause = IDLE_SECONDS if idle else _SETTLE_SECONDS
        baseline, timing = self.interleave(actions, rounds, pause=pause).values()
        yield Figure(f"{name}, p50 to no sandbox", timing.p50 / baseline.p50, at_most=at_most)
        count = len(timing.samples)
        in_daemon = (daemon.cpu_seconds() - daemon_before) * count / (count + 1)  # One was untimed.
        cpu = (timing.cpu_seconds + in_daemon) / baseline.cpu_seconds
        yield Figure(f"{name}, CPU time to no sandbox", cpu)

    @contextmanager
    def daemon(self, *wrapper: str, **variables: str) -> Iterator["Daemon"]:
        self._daemons += 1
        socket = self.root / f"run/daemon-{self._daemons}.sock"
        ready, write = os.pipe()
        argv = [sys.executable, "-m", "corral_daemon", "--socket", str(socket), "--ready-fd"]
        child = subprocess.Popen(
            [*wrapper, *argv, str(write)], pass_fds=[write], env=os.environ | variables
        )
        os.close(write)
        with child, open(ready) as reader:
            if (answer := reader.readline()) != "ready\n":
                raise RuntimeError(answer)
            with corral.connect(socket, start=False) as client:
                try:
                    yield Daemon(
                        socket, client, psutil.Process(client.status().pid), self.workspace
                    )
                finally:
                    client.request("daemon.stop")


@dataclass
class Daemon:
    socket: Path
    client: corral.Client
    process: psutil.Process
    workspace: Path

    def session(self, **settings: Any) -> corral.Session:
        return self.client.session(cwd=self.workspace, **settings)

    def cpu_seconds(self) -> float:
        """With its cells, and the commands that they have reaped. Each counts in ticks of 10 ms."""
        processes = (self.process, *self.process.children(recursive=True))
        return sum(sum(process.cpu_times()[:4]) for process in processes)


def _own_cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def run(*argv: str, **options: Any) -> None:
    subprocess.run(argv, capture_output=True, check=True, **options)


def unsandboxed_true() -> None:
    run("bash", "-c", "true")


def exec_script(session: corral.Session, script: str) -> None:
    result = session.call("exec_command", {"cmd": script})
    if not (result.exec and result.exec.exit_code == 0):
        raise RuntimeError(result.output)


def exec_true(session: corral.Session) -> None:
    exec_script(session, "true")


def _make_repository(workspace: Path) -> None:
    """Of Corral's own sources."""
    built = shutil.ignore_patterns("__pycache__", "*.egg-info")
    for folder in ("client", "daemon", "docs", "tests"):
        shutil.copytree(_CHECKOUT / folder, workspace / folder, ignore=built)
    shutil.copy(_CHECKOUT / "README.md", workspace)
    identity = "-c", "user.name=Bench", "-c", "user.email=bench@example.invalid"
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Begin"]):
        run("git", *command)


@contextmanager
def prepared(scale: float) -> Iterator[Bench]:
    # Not under /tmp, which the sandbox hides: a real home has credentials to protect.
    with tempfile.TemporaryDirectory(prefix="corral-bench-", dir="/var/tmp") as folder:
        bench, home = Bench(Path(folder), scale), Path(folder, "home")
        for name in (".ssh", ".aws", ".gnupg", ".config/gh", ".cache", ".local/share"):
            (home / name).mkdir(parents=True)
        bench.workspace.mkdir()
        # The system's folders come first, so that the baseline does not pay for a long search.
        path = f"{_SYSTEM_PATH}:{os.environ['PATH']}"
        os.environ.clear()
        os.environ.update(PATH=path, HOME=str(home), LANG="C.UTF-8", SHELL="/bin/bash")
        os.chdir(bench.workspace)
        _make_repository(bench.workspace)
        yield bench
