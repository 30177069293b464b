"""The example on a cluster of two nodes, in network and process namespaces of the test's own.

Nothing of Ray's can reach a network, and the end of the first process ends all the others.
"""

import fcntl
import os
import re
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from conftest import scratch_folder
from docs.pages import CHECKOUT
from harness import is_alive, until

NODES = HEAD, OTHER = "10.9.0.1", "10.9.0.2"
SESSIONS = [int(count) for count in os.environ.get("ROLLOUT_SESSIONS", "10").split()]
_SETUP = f"""set -e
ip link set lo up
ip address add {HEAD}/32 dev lo
ip address add {OTHER}/32 dev lo
echo ready
sleep infinity &
wait
"""


class Cluster:
    def __init__(self, root):
        self._root = root
        self._token = secrets.token_hex(32)
        unshare = ["unshare", "-Urnp", "--mount-proc", "--kill-child", "sh", "-c", _SETUP]
        self._holder = subprocess.Popen(unshare, env=self._env(HEAD), stdout=subprocess.PIPE)
        with self._holder.stdout as ready:
            assert ready.readline() == b"ready\n"
        [self._first] = psutil.Process(self._holder.pid).children()

    def _env(self, node):
        """Each node has a home and a socket of its own, and so a daemon."""
        home = self._root / node
        home.mkdir(exist_ok=True)
        return {
            "PATH": f"{os.path.dirname(sys.executable)}:/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME": str(home),
            "XDG_RUNTIME_DIR": str(home / "run"),
            "RAY_ADDRESS": f"{HEAD}:6379",
            "RAY_AUTH_TOKEN": self._token,
            "RAY_TMPDIR": str(self._root),
            "RAY_USAGE_STATS_ENABLED": "0",
        }

    def spawn(self, node, *argv):
        enter = ["nsenter", "-t", str(self._first.pid), "-U", "-n", "-p", "-m"]
        enter.append("--preserve-credentials")
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([*enter, *map(str, argv)], env=self._env(node), **options)

    def start(self):
        head = ["--head", "--include-dashboard=false"]
        for node, flags in {HEAD: head, OTHER: [f"--address={HEAD}:6379"]}.items():
            flags = [*flags, f"--node-ip-address={node}", "--disable-usage-stats", "--num-cpus=1"]
            ray = f"ray start {' '.join(flags)} --object-store-memory=100000000 >$HOME/log 2>&1"
            with self.spawn(node, "sh", "-c", ray) as starting:
                assert starting.wait() == 0, (self._root / node / "log").read_text()

    @contextmanager
    def example(self, *arguments):
        argv = [sys.executable, CHECKOUT / "examples/ray_rollouts.py", *arguments]
        with self.spawn(HEAD, *argv) as driver:
            try:
                yield driver
            finally:
                driver.kill()

    def processes(self, *words):
        found = []
        for process in self._first.children(recursive=True):
            with suppress(psutil.Error):
                if is_alive(process) and set(words) <= set(process.cmdline()):
                    found.append(process)
        return found

    def memory(self):
        """In MiB, of the daemons, their sandboxes and the commands. Shared pages count once."""
        daemons = self.processes("corral_daemon")
        everything = [each for daemon in daemons for each in (daemon, *daemon.children(True))]
        total = 0
        for process in everything:
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
        return total / (1 << 20)

    def stop(self):
        self._first.kill()
        self._holder.wait()


@pytest.fixture(scope="module")
def cluster():
    with scratch_folder() as root:
        cluster = Cluster(root)
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()


@pytest.fixture
def gate(root):
    """A locked file, at which rollouts wait until the test closes it."""
    with open(root / "gate", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file


def finish(driver):
    output, _ = driver.communicate()
    assert driver.returncode == 0, output
    return output


def waiting(cluster, driver, count):
    def enough():
        assert driver.poll() is None, driver.stdout.read()
        time.sleep(0.5)  # Looking at thousands of processes is slow.
        found = [each for each in cluster.processes("-s") if each.name() == "flock"]
        return found if len(found) == count else None

    return until(enough, 200)


@pytest.mark.timeout(300)
def test_a_lost_worker_leaves_nothing_and_its_rollouts_run_again(cluster, root, workspace, gate):
    (workspace / "log").write_text("start\n")
    script = f"echo $ROLLOUT >>log; setsid sleep 7656 & flock -s {gate.name} true"
    arguments = "--rollouts=8", "--sessions=4", "--out", root / "diffs", workspace
    with cluster.example(*arguments, "--", "sh", "-c", script) as driver:
        before = {*waiting(cluster, driver, 4), *cluster.processes("sleep", "7656")}
        (workspace / "log").write_text("after the checkpoint\n")
        assert len(cluster.processes("corral_daemon")) == 2
        [worker] = [
            each
            for each in cluster.processes()
            if each.name().startswith("ray::Worker") and OTHER in each.parent().environ()["HOME"]
        ]
        [daemon] = [d for d in cluster.processes("corral_daemon") if OTHER in d.environ()["HOME"]]
        lost = before.intersection(daemon.children(recursive=True))
        folders = {each.cwd() for each in lost}
        assert len(lost) == 4
        worker.kill()
        until(lambda: not any(map(is_alive, lost)))
        assert all(map(is_alive, before - lost))
        waiting(cluster, driver, 4)
        gate.close()
        output = finish(driver)

    ran = re.findall(r"rollout (\d) on (\S+): exit 0", output)
    assert sorted(number for number, _ in ran) == list("01234567")
    assert {node for _, node in ran} == set(NODES)
    for number in range(8):
        assert (root / f"diffs/{number}.diff").read_text().endswith(f"@@\n start\n+{number}\n")
    assert not cluster.processes("sleep", "7656") and not any(map(os.path.exists, folders))


@pytest.mark.timeout(600)
@pytest.mark.parametrize("sessions", SESSIONS)
def test_many_sessions_at_once(cluster, root, workspace, gate, sessions):
    """It also prints the figures of docs/internals/benchmarks.md."""
    for number in range(20):
        (workspace / f"file-{number}").write_text("some text\n" * 100)
    arguments = f"--sessions={sessions}", "--out", root / "diffs", workspace, "--"
    edit, rollouts = ("sh", "-c", "echo $ROLLOUT >>file-0"), max(sessions, 100)
    with cluster.example("--rollouts=4", *arguments, *edit) as driver:
        finish(driver)
    idle = cluster.memory()
    with cluster.example(
        f"--rollouts={sessions}", *arguments, "flock", "-s", gate.name, "true"
    ) as driver:
        waiting(cluster, driver, sessions)
        busy = cluster.memory()
        gate.close()
        assert finish(driver).count(": exit 0\n") == sessions
    with cluster.example(f"--rollouts={rollouts}", *arguments, *edit) as driver:
        rate = finish(driver).splitlines()[-1]
    for number in range(rollouts):
        assert (root / f"diffs/{number}.diff").read_text().endswith(f"\n+{number}\n")
    memory = f"{(busy - idle) / sessions:.1f} MiB a session above the idle daemons' {idle:.0f} MiB"
    print(f"\n{sessions} sessions: {rate}, {memory}, at a load of {os.getloadavg()[0]:.1f}")
