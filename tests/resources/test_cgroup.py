"""A daemon in a cgroup that the test makes. It gets the controllers that the host passes down."""

import os
import secrets
import subprocess

import pytest

from corral_daemon.local.resources.machine import own_cgroup
from harness import until
from resources.tools import MIB, holding, met
from sandbox.tools import python


@pytest.fixture
def cgroup():
    if not (parent := own_cgroup()) or not os.access(parent, os.W_OK):
        pytest.skip("needs a cgroup v2 in which it can make another")
    folder = parent / f"corral-test-{secrets.token_hex(4)}"
    folder.mkdir()
    yield folder
    until(lambda: "populated 0" in (folder / "cgroup.events").read_text())
    for each in (*children(folder), folder):
        each.rmdir()


def children(folder):
    return sorted(path for path in folder.iterdir() if path.is_dir())


def entering(cgroup):
    return ["sh", "-c", 'echo 0 >"$0/cgroup.procs" && exec "$@"', str(cgroup)]


@pytest.fixture(params=["namespaces", "brokered"])
def daemon(request, cgroup, start_daemon):
    return start_daemon(entering(cgroup), CORRAL_TIER=request.param, CORRAL_CGROUP="delegated")


def place(session, before=""):
    return session.output(f"{before}grep ^0:: /proc/self/cgroup").strip().rpartition("/")[2]


def test_only_a_delegated_cgroup_is_written(cgroup, start_daemon):
    def used(**variables):
        daemon = start_daemon(entering(cgroup), **variables)
        found = daemon.session().call("policy.show")["cgroup"]
        daemon.stop()
        assert bool(children(cgroup)) == bool(found)
        return found

    assert not used()
    os.setxattr(cgroup, "user.delegate", b"1")
    assert not used(CORRAL_CGROUP="off")
    with subprocess.Popen([*entering(cgroup), "cat"], stdin=subprocess.PIPE) as stranger:
        until((cgroup / "cgroup.procs").read_text)
        assert not used(CORRAL_CGROUP="delegated")
        assert (cgroup / "cgroup.procs").read_text() == f"{stranger.pid}\n"
    assert used()["path"] == str(cgroup)


def test_a_command_gets_a_cgroup_once_it_has_lasted_and_none_is_left(cgroup, daemon, session):
    assert children(cgroup) == [cgroup / "daemon"]
    moved = "until grep -q keeper- /proc/$$/cgroup; do sleep 0.02; done; sleep 0.05; "
    assert place(session, moved).startswith("keeper-")
    session.call("session.close")
    until(lambda: children(cgroup) == [cgroup / "daemon"])
    daemon.session().output(moved)
    daemon.stop()
    assert children(cgroup) == [cgroup / "daemon"]


def test_set_limits_hold_from_the_first_instant(cgroup, daemon, limited):
    session = limited(memory="64MiB", processes=10)
    own = cgroup / place(session)
    assert own.name.startswith("keeper-")
    for controller in session.call("policy.show")["cgroup"]["controllers"]:
        wanted = {"memory": 64 * MIB, "pids": 11}[controller]
        assert int((own / f"{controller}.max").read_text()) == wanted
    assert session.run(f"echo 0 >{cgroup}/daemon/cgroup.procs")["exit_code"] == 1

    ran = session.run(holding(100))
    assert (ran["exit_code"], met(ran)) == (137, "memory") and ran["peak_memory"] >= 64 * MIB
    assert met(session.run("for i in $(seq 30); do sleep 20 & done; wait")) == "processes"
    assert session.run("false")["limit"] is None
    until(lambda: len(children(cgroup)) == 2)


def test_the_time_of_children_that_nobody_waits_for_counts(limited):
    source = """import os, signal, time
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
for _ in range(50):
    if not os.fork():
        while time.process_time() < 0.1: pass
        os._exit(0)
    time.sleep(0.1)"""
    assert met(limited(cpu_seconds=1).run(python(source))) == "cpu_seconds"
