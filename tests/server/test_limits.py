"""Past a limit a client is refused, and what it has goes on working."""

import resource

import psutil
import pytest

from harness import RpcError, until


def test_requests_in_flight(session, client):
    id = session.start("sleep", "600")
    waits = [session.send("process.wait", process_id=id) for _ in range(1024)]
    with pytest.raises(RpcError, match=r"limit.*1024 requests"):
        client.call("hello")
    session.call("process.kill", process_id=id)
    assert {client.answer(wait)["exit_code"] for wait in waits} == {143}
    client.call("hello")


def test_calls_in_flight(session):
    items = [{"type": "function_call", "call_id": str(n), "name": "none"} for n in range(1025)]
    step = session.call("step.open")["step"]
    with pytest.raises(RpcError, match=r"limit.*1024 calls"):
        session.call("step.dispatch", step=step, items=items)
    assert len(session.call("step.dispatch", step=step, items=items[1:])["items"]) == 1024


def test_open_steps(session):
    steps = [session.call("step.open")["step"] for _ in range(17)]
    assert session.tool("exec_command", {"cmd": "true"}, step=steps[1])["status"] == "completed"
    with pytest.raises(RpcError, match="unknown_step"):
        session.tool("exec_command", {"cmd": "true"}, step=steps[0])


@pytest.fixture
def many_descriptors():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (before[1], before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_connections(many_descriptors, start_daemon):
    daemon = start_daemon()
    clients = [daemon.connect() for _ in range(1023)]  # The harness holds one.
    clients[-1].call("hello")
    with pytest.raises(RpcError, match=r"limit.*1024 connections"):
        daemon.connect().answer(None)
    before = daemon.process.num_fds()
    clients.pop().close()
    clients.pop().close()
    until(lambda: daemon.process.num_fds() <= before - 2)
    daemon.connect().call("hello")


@pytest.mark.parametrize("tty", [False, True])
def test_running_out_of_descriptors(start_daemon, tty):
    daemon = start_daemon()
    session = daemon.session()
    survivor = session.start("cat", stdin=True)
    plenty = daemon.process.rlimit(psutil.RLIMIT_NOFILE)
    for spare in range(8):
        daemon.process.rlimit(psutil.RLIMIT_NOFILE, (daemon.process.num_fds() + spare, plenty[1]))
        with pytest.raises(RpcError, match=r"launch_failed|exhausted"):
            for _ in range(20):
                session.start("sleep", "600", stdin=True, tty=tty)
        daemon.process.rlimit(psutil.RLIMIT_NOFILE, plenty)
        session.output("true")
    session.call("process.write", process_id=survivor, data=b"fine")
    assert session.read_until(survivor, b"fine") == b"fine"
