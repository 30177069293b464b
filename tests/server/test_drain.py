"""Stopping the daemon while it has work."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import corral
from faults.tools import begin_tree
from harness import RpcError, is_alive, until

# It ends when the test makes the file `go`.
HELD = "touch began; until test -e go; do sleep 0.02; done; echo finished"


@pytest.fixture
def daemon(start_daemon):
    """Its deadline never comes."""
    return start_daemon(CORRAL_DRAIN_SECONDS="600")


def drain(daemon):
    watcher = daemon.connect()
    daemon.process.terminate()
    until(lambda: watcher.call("daemon.status")["stopping"])


def test_a_call_in_flight_finishes_and_new_work_is_refused(daemon):
    session = daemon.session(one_shot=True)
    step = session.call("step.open")["step"]
    call = session.begin("exec_command", {"cmd": HELD, "timeout_ms": 600_000})
    until((daemon.workspace / "began").exists)
    drain(daemon)
    for refused in (
        lambda: session.exec("touch new"),
        lambda: session.start("touch", "new"),
        lambda: session.call("step.open"),
        lambda: session.call("step.dispatch", step=step, items=[]),
        daemon.session,
    ):
        with pytest.raises(RpcError, match="stopping: the daemon is shutting down"):
            refused()
    assert "now stopping" in daemon.cli("status").stdout
    (daemon.workspace / "go").touch()
    assert session.client.answer(call)["exec"]["output"] == "finished\n"
    assert daemon._child.wait(30) == 0
    assert not (daemon.workspace / "new").exists()


def test_the_sdk_gets_the_result_of_a_command_that_has_yielded(daemon):
    watcher = daemon.connect()
    with ThreadPoolExecutor() as pool, corral.connect(socket=str(daemon.socket)) as client:
        result = pool.submit(client.session(cwd=daemon.workspace).exec, HELD)
        try:
            until(lambda: watcher.call("daemon.status")["tools"])
            drain(daemon)
        finally:
            (daemon.workspace / "go").touch()
        assert (result.result().exit_code, result.result().output) == (0, "finished\n")
        assert daemon._child.wait(30) == 0


def test_corral_run_finishes_under_stop_with_drain(daemon):
    watcher = daemon.connect()
    with ThreadPoolExecutor() as pool:
        run = pool.submit(daemon.cli, "run", "--", "sh", "-c", HELD)
        try:
            until((daemon.workspace / "began").exists)
            stop = pool.submit(daemon.cli, "stop", "--drain")
            until(lambda: watcher.call("daemon.status")["stopping"])
        finally:
            (daemon.workspace / "go").touch()
        assert (run.result().returncode, run.result().stdout) == (0, "finished\n")
        assert stop.result().returncode == 0 and not is_alive(daemon.process)


def test_a_slow_client_gets_all_its_answers(daemon):
    session = daemon.session()
    id = session.start("head", "-c", "1000000", "/dev/zero")
    session.call("process.wait", process_id=id)
    reads = [session.send("process.read", process_id=id) for _ in range(8)]
    session.send("process.start", argv=["touch", "sent"])
    until((daemon.workspace / "sent").exists)
    drain(daemon)
    with pytest.raises(subprocess.TimeoutExpired):
        daemon._child.wait(1.5)  # Longer than a daemon that stops at once waits for its clients.
    assert all(len(session.client.answer(read)["data"]) == 1_000_000 for read in reads)
    assert daemon._child.wait(30) == 0


@pytest.mark.parametrize("end", ["the deadline", "a signal", "corral stop"])
def test_what_is_left_is_torn_down(start_daemon, end):
    daemon = start_daemon(CORRAL_DRAIN_SECONDS="0.1" if end == "the deadline" else "600")
    session = daemon.session()
    call, sleepers = begin_tree(daemon, session, 7480)
    until(lambda: session.call("process.list")["processes"])
    if end != "the deadline":
        drain(daemon)
    if end == "corral stop":
        assert daemon.cli("stop").returncode == 0
    else:
        daemon.process.terminate()
    result = session.client.answer(call)
    assert result["status"] == "aborted" and "began" in result["output"]
    assert not any(map(is_alive, sleepers))
    assert daemon._child.wait(30) == 0


def test_idle_and_lingering_sessions_are_not_waited_for(daemon):
    daemon.session().output("true")
    lingering = daemon.session(linger=600)
    _, sleepers = begin_tree(daemon, lingering, 7481)
    lingering.client.close()
    daemon.process.terminate()
    assert daemon._child.wait(30) == 0
    assert not any(map(is_alive, sleepers))


def test_a_hangup_stops_it_unless_it_runs_under_nohup(start_daemon):
    daemon = start_daemon(["env", "--default-signal=HUP"])
    daemon.process.send_signal(signal.SIGHUP)
    assert daemon._child.wait(30) == 0
    daemon = start_daemon(["env", "--ignore-signal=HUP"])
    session = daemon.session()
    daemon.process.send_signal(signal.SIGHUP)
    assert session.run("kill -HUP $$")["exit_code"] == 128 + signal.SIGHUP
    assert not session.client.call("daemon.status")["stopping"]


@pytest.mark.parametrize("value", ["soon", "nan", "-1"])
def test_a_time_that_is_no_time_is_refused(root, value):
    env = {"HOME": str(root), "XDG_RUNTIME_DIR": str(root), "CORRAL_DRAIN_SECONDS": value}
    argv = [sys.executable, "-m", "corral_daemon"]
    ended = subprocess.run(argv, env=env, capture_output=True, text=True)
    assert ended.returncode == 1 and "CORRAL_DRAIN_SECONDS must be a number" in ended.stderr
