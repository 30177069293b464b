"""Many connections, and many requests in flight on each."""

import json

import msgpack
import pytest

from harness import RpcError


def meeting(me, count):
    """A script that ends only if `count` of them run at once."""
    return f"touch {me}; until set -- *; [ $# = {count} ]; do sleep .05; done; printf {me}"


def test_calls_on_many_connections_run_at_once(daemon, workspace):
    sessions = [daemon.session(cwd=str(workspace)) for _ in range(6)]
    calls = {
        n: session.begin("exec_command", {"cmd": meeting(n, 30), "yield_time_ms": 30_000})
        for n, session in enumerate(sessions * 5)
    }
    for n, call in calls.items():
        assert sessions[n % 6].client.answer(call)["exec"]["output"] == str(n)
    for session in sessions:
        assert {event["session"] for event in session.client.events} == {session.id}
        session.client.close()


def test_answers_come_in_any_order(session):
    id = session.start("sleep", "600")
    wait = session.send("process.wait", process_id=id)
    assert session.output("echo quick") == "quick\n"
    assert not session.client.answered(wait)
    session.call("process.kill", process_id=id)
    assert session.client.answer(wait)["exit_code"] == 143


def test_a_step_runs_its_calls_together_and_answers_in_order(session):
    items = [
        {
            "type": "function_call",
            "call_id": f"c{n}",
            "name": "exec_command",
            "arguments": json.dumps({"cmd": meeting(n, 5), "yield_time_ms": 30_000}),
        }
        for n in range(5)
    ]
    answer = session.call("step.dispatch", step=session.call("step.open")["step"], items=items)
    assert [result["exec"]["output"] for result in answer["results"]] == list("01234")
    assert [item["call_id"] for item in answer["items"]] == [f"c{n}" for n in range(5)]


def test_a_call_id_is_unique_while_it_runs(open_session):
    session, other = open_session(), open_session()
    session.begin("exec_command", {"cmd": "sleep 600"}, "same")
    with pytest.raises(RpcError, match="duplicate_call"):
        session.tool("exec_command", {"cmd": "true"}, call_id="same")
    assert other.tool("exec_command", {"cmd": "true"}, call_id="same")["status"] == "completed"
    session.call("tool.cancel", call_id="same")
    assert session.tool("exec_command", {"cmd": "true"}, call_id="same")["status"] == "completed"


def test_a_session_belongs_to_its_connection(session, daemon):
    other = daemon.connect()
    for method in ("step.open", "session.resume", "session.close", "session.update"):
        with pytest.raises(RpcError, match="session_busy"):
            other.call(method, session=session.id)
    session.output("true")


def test_frames_may_be_split_or_joined_anywhere(client):
    for byte in msgpack.packb([0, "split", "hello", [{}]]):
        assert not client.answered("split", within=0.002)
        client.socket.sendall(bytes([byte]))
    client.socket.sendall(b"".join(msgpack.packb([0, n, "hello", []]) for n in range(3000)))
    assert {client.answer(id)["protocol"] for id in ("split", *range(3000))} == {1}


def test_a_notification_runs_and_has_no_answer(session, workspace):
    start = {"session": session.id, "argv": ["touch", "made"]}
    for frame in ([2, "unknown", []], [1, 99, None, "unasked"], [2, "process.start", [start]]):
        session.client.socket.sendall(msgpack.packb(frame))
    session.client.event("exec.end")
    assert (workspace / "made").exists()
    assert not session.client.answered(None)
