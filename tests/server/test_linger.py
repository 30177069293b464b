"""A client can crash, reconnect and resume."""

import pytest

from harness import RpcError, Session, until

BUILD = {
    "cmd": "echo start; until [ -e go ]; do sleep .01; done; echo done",
    "yield_time_ms": 30_000,
}


def status_of(client, session):
    return [s for s in client.call("daemon.status")["sessions"] if s["session"] == session.id]


@pytest.fixture
def session(daemon, workspace):
    return daemon.session(cwd=str(workspace), linger=30)


@pytest.fixture
def crash(session, client):
    """Drops the session's connection, and gives the session as a new client will hold it."""

    def crash():
        session.client.close()
        until(lambda: not status_of(client, session)[0]["connected"])
        return Session(client, session.id)

    yield crash
    if status_of(client, session):
        client.call("session.resume", session=session.id)
        client.call("session.close", session=session.id)


def test_a_running_call_reports_to_the_new_connection(session, crash, workspace):
    session.begin("exec_command", BUILD, "build")
    session.client.event("exec.begin")
    until(lambda: session.call("process.list")["processes"])
    new = crash()
    with pytest.raises(RpcError, match=r"session_busy.*resumed"):
        new.exec("true")
    resumed = new.call("session.resume")
    assert (resumed["calls"], resumed["results"]) == (["build"], [])
    assert [process["state"] for process in resumed["processes"]] == ["running"]
    (workspace / "go").touch()
    result = new.client.event("call.result", call_id="build")["result"]
    assert result["exec"]["output"] == "start\ndone\n"


def test_a_missed_result_is_handed_over_once(session, crash, workspace):
    session.begin("exec_command", BUILD, "build")
    until(lambda: session.call("process.list")["processes"])
    new = crash()
    (workspace / "go").touch()
    until(lambda: not new.call("process.list")["processes"])
    [result] = new.call("session.resume")["results"]
    assert (result["call_id"], result["exec"]["output"]) == ("build", "start\ndone\n")
    assert new.call("session.resume")["results"] == []


def test_the_new_connection_can_cancel_and_write(session, crash):
    id = session.live("cat", stdin=True)
    session.begin("exec_command", BUILD, "build")
    session.client.event("exec.begin", call_id="build")
    new = crash()
    new.call("session.resume")
    new.call("tool.cancel", call_id="build")
    assert new.client.event("call.result")["result"]["status"] == "aborted"
    assert new.write(id, "hi", close_stdin=True, yield_time_ms=30_000)["exec"]["output"] == "hi"


def test_a_stream_that_was_held_up_runs_on(session, crash, workspace):
    id = session.start(
        "sh", "-c", "head -c 20000000 /dev/zero; touch done; cat", stream=True, stdin=True
    )
    new = crash()
    until(lambda: (workspace / "done").exists())
    new.call("session.resume")
    new.call("process.write", process_id=id, data=b"end")
    assert new.client.event("exec.output", data=b"end")["offset"] == 20_000_000


def test_resuming_at_once_after_a_crash(session, daemon):
    for _ in range(30):
        new = Session(daemon.connect(), session.id)
        session.send("process.start", argv=["true"])
        session.client.close()
        assert new.call("session.resume")["session"] == session.id
        session = new
    session.call("session.close")


def test_resuming_stops_the_clock(daemon, session, client):
    id = session.start("sleep", "600")
    session.call("session.update", linger=2)
    abandoned = daemon.session(linger=2)
    session.client.close()
    new = Session(client, session.id)
    new.call("session.resume")
    abandoned.client.close()
    until(lambda: not status_of(client, abandoned))  # Its time began later, and has run out.
    assert new.call("process.wait", process_id=id, timeout=0)["exit_code"] is None


def test_it_is_too_late_after_the_linger(session, client):
    session.call("session.update", linger=0.1)
    session.client.close()
    until(lambda: not status_of(client, session))
    with pytest.raises(RpcError, match="unknown_session"):
        client.call("session.resume", session=session.id)
