"""How clients find, start, replace and stop the daemon."""

import json
import os
import signal
import socket
import sys
from contextlib import ExitStack

import psutil
import pytest

import corral
from corral.version import VERSION

OLD = {"protocol": 0, "version": "0.0.1", "pid": 0}
NO_NEW_PRIVS = "import ctypes; assert ctypes.CDLL(None).prctl(38, 1, 0, 0, 0) == 0"


def test_the_first_client_starts_a_detached_daemon(newcomer):
    reader, writer = os.pipe()
    with open(reader, "rb") as inherited:
        result = newcomer.corral("run", "--", "echo", "hi", pass_fds=[writer])
        os.close(writer)
        assert inherited.read() == b""
    assert (result.returncode, result.stdout, result.stderr) == (0, b"hi\n", b"")
    [daemon] = newcomer.daemons()
    assert os.getsid(daemon.pid) == daemon.pid
    assert daemon.cwd() == "/"
    assert os.readlink(f"/proc/{daemon.pid}/fd/0") == "/dev/null"


@pytest.mark.parametrize("private", [False, True])
def test_the_daemon_is_not_a_child_of_the_client(newcomer, private):
    before = psutil.Process().children()
    with corral.connect(private=private) as client:
        assert client.status().pid == newcomer.daemons()[0].pid
        assert set(psutil.Process().children()) <= set(before)


def test_the_workspace_cannot_supply_the_daemon(newcomer):
    (newcomer.workspace / "corral_daemon.py").write_text("raise SystemExit(1)")
    with corral.connect() as client:
        assert client.status().version == VERSION


def test_racing_clients_share_one_daemon(newcomer, until):
    script = "import corral; input(); print(corral.connect().status().pid)"
    with ExitStack() as stack:
        racers = [
            stack.enter_context(newcomer.spawn(sys.executable, "-c", script, stdin=-1, bufsize=0))
            for _ in range(4)
        ]
        for racer in racers:
            racer.stdin.write(b"\n")
        [pid] = {int(racer.communicate()[0]) for racer in racers}
    until(lambda: [daemon.pid for daemon in newcomer.daemons()] == [pid])


def test_a_killed_daemon_and_its_socket_are_replaced(newcomer, until):
    with corral.connect() as client:
        first = client.status().pid
        os.kill(first, signal.SIGKILL)
        until(lambda: not newcomer.daemons())
        with pytest.raises(corral.CorralError) as caught:
            client.status()
    assert caught.value.code == "disconnected"
    assert newcomer.socket.is_socket()
    with corral.connect() as client:
        assert client.status().pid != first


def test_a_daemon_that_exits_during_the_handshake_is_replaced(mock):
    del mock.answers["hello"]
    mock.exit_after = "hello"
    with corral.connect() as client:
        assert client.status().version == VERSION
    assert mock.methods == ["hello"]


def test_an_idle_daemon_of_another_version_is_replaced(mock):
    asked = []
    mock.answers["hello"] = OLD
    mock.answers["daemon.stop"] = lambda params: asked.append(params) or {"stopping": True}
    mock.exit_after = "daemon.stop"
    with corral.connect() as client:
        assert client.status().version == VERSION
    assert asked == [{"if_idle": True}]


def test_a_busy_daemon_of_another_version_is_left_until_stopped(newcomer, mock):
    mock.answers["hello"] = OLD
    mock.answers["daemon.stop"] = lambda params: {"stopping": not params.get("if_idle")}
    refused = newcomer.corral("run", "--", "true")
    assert refused.returncode == 125
    assert b"0.0.1" in refused.stderr and b"corral stop" in refused.stderr
    assert mock.methods == ["hello", "daemon.stop"]
    assert b"corral stop" in newcomer.corral("ps").stderr

    mock.exit_after = "daemon.stop"
    assert newcomer.corral("stop").returncode == 0
    assert newcomer.corral("run", "--", "true").returncode == 0


def test_nothing_is_sent_to_another_user(mock, monkeypatch):
    uid = os.geteuid()
    monkeypatch.setattr(os, "geteuid", lambda: uid + 1)
    with pytest.raises(corral.CorralError) as caught:
        corral.connect()
    assert caught.value.code == "wrong_user"
    monkeypatch.setattr(os, "geteuid", lambda: uid)
    corral.connect().close()
    assert mock.methods == ["hello"]


def test_a_daemon_started_on_demand_exits_when_idle(newcomer, until):
    result = newcomer.corral("run", "--", "sleep", "1.5", env={"CORRAL_IDLE_SECONDS": "1"})
    assert result.returncode == 0
    until(lambda: not newcomer.daemons())
    assert not newcomer.socket.exists()


def test_a_failed_start_says_why(newcomer):
    result = newcomer.corral("run", "--", "true", env={"CORRAL_SOCKET": "/proc/nowhere/socket"})
    assert result.returncode == 125
    assert b"/proc/nowhere" in result.stderr and b"Traceback" not in result.stderr
    assert result.stderr.count(b"cannot start") == 1


def test_a_socket_path_that_is_too_long_is_an_error(newcomer):
    with pytest.raises(corral.CorralError, match="too long"):
        corral.connect(newcomer.root / ("x" * 120))


@pytest.mark.parametrize("confine", [NO_NEW_PRIVS, "os.environ['CORRAL_SANDBOX'] = '1'"])
def test_a_confined_client_uses_a_shared_daemon_only_if_named(newcomer, until, confine):
    script = f"import os, corral; {confine}; print(corral.connect().status().pid)"

    def daemon_pid(**env):
        with newcomer.spawn(sys.executable, "-c", script, env=env) as process:
            return int(process.communicate()[0])

    named = {"CORRAL_SOCKET": str(newcomer.socket)}
    daemon_pid(**named)
    until(lambda: not newcomer.daemons())
    assert not newcomer.socket.exists()
    with corral.connect() as client:
        assert daemon_pid() != client.status().pid
        assert daemon_pid(**named) == client.status().pid


def test_a_confined_process_does_not_serve_the_shared_socket(newcomer):
    result = newcomer.corral("serve", env={"CORRAL_SANDBOX": "1"})
    assert result.returncode == 1 and b"CORRAL_SOCKET" in result.stderr


def test_reports_start_no_daemon(newcomer):
    newcomer.socket.parent.mkdir()
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(newcomer.socket))
    status = newcomer.corral("status", "--json")
    assert (status.returncode, json.loads(status.stdout)) == (3, {"running": False})
    assert json.loads(newcomer.corral("ps", "--json").stdout) == {"processes": []}
    assert newcomer.corral("stop").returncode == 0
    kill = newcomer.corral("kill", "1")
    assert kill.returncode == 1 and b"no daemon" in kill.stderr
    with pytest.raises(corral.CorralError) as caught:
        corral.connect(start=False)
    assert caught.value.code == "not_running"
    assert not newcomer.daemons()


def test_serve_stays_in_the_foreground_until_stopped(newcomer, until):
    with newcomer.start("serve") as server:
        until(lambda: newcomer.corral("status").returncode == 0)
        second = newcomer.corral("serve")
        assert second.returncode != 0 and b"running" in second.stderr
        with corral.connect() as client, client.session() as session:
            assert (client.status().pid, client.status().on_demand) == (server.pid, False)
            assert client.status().stopping is False
            session.start(["sleep", "600"])
            stopped = newcomer.corral("stop", "--json")
            assert server.poll() == 0
            assert not newcomer.processes("sleep")
        assert json.loads(stopped.stdout) == {"stopped": True, "pid": server.pid}
