"""What goes on while an approval is open."""

import json

import msgpack
import pytest

from authority.tools import ESCALATED, answer
from harness import RpcError, Session, until

TOUCH = {"cmd": "touch f", **ESCALATED}


def dispatch(session, **calls):
    items = [
        {"type": "function_call", "call_id": id, "name": "exec_command", "arguments": json.dumps(a)}
        for id, a in calls.items()
    ]
    return session.send("step.dispatch", step=session.call("step.open")["step"], items=items)


def launched(client):
    return [event["call_id"] for event in client.events if event["type"] == "exec.begin"]


def test_others_proceed_and_a_late_yes_runs_nothing(open_session, client, workspace):
    session = open_session(approval="on-request", dynamic_tools=[{"name": "alone"}])
    client.handlers["tool.invoke"] = lambda _: {"output": "done", "success": True}
    call = session.begin("exec_command", TOUCH, "waits")
    request = client.request()[0]
    assert session.output("echo meanwhile") == "meanwhile\n"
    assert session.tool("alone", {})["output"] == "done"
    session.call("tool.cancel", call_id="waits")
    assert client.answer(call)["status"] == "aborted"
    assert client.event("request.cancel")["request"] == request
    client.reply(request, {"decision": "approved_for_session"})
    answer(session, "denied")
    assert session.tool("exec_command", TOUCH)["status"] == "rejected"
    assert "waits" not in launched(client) and not (workspace / "f").exists()


def test_a_yes_right_behind_a_cancel_runs_nothing(open_session, client):
    session = open_session(approval="untrusted")
    for turn in range(30):
        tool = session.begin("exec_command", {"cmd": "true"}, f"tool-{turn}")
        program = session.send("process.start", argv=["true"], call_id=f"program-{turn}")
        for _ in range(2):
            request, _, params = client.request()
            cancel = [2, "tool.cancel", [{"session": session.id, "call_id": params["call_id"]}]]
            yes = [1, request, None, {"decision": "approved"}]
            client.socket.sendall(msgpack.packb(cancel) + msgpack.packb(yes))
        assert client.answer(tool)["status"] == "aborted"
        with pytest.raises(RpcError, match="aborted"):
            client.answer(program)
    assert launched(client) == []


def test_closing_the_session_ends_the_wait(open_session, client):
    session = open_session(approval="on-request")
    call = session.begin("exec_command", TOUCH)
    client.request()
    session.call("session.close")
    assert (client.answer(call)["status"], launched(client)) == ("aborted", [])


def test_abort_ends_the_rest_of_the_response(open_session, client):
    session = open_session(approval="on-request")
    answer(session, "abort")
    results = client.answer(dispatch(session, slow={"cmd": "sleep 600"}, asks=TOUCH))["results"]
    assert [result["status"] for result in results] == ["aborted", "aborted"]


def test_an_approval_and_its_finished_siblings_survive_a_crash(daemon, client, workspace):
    old = daemon.session(cwd=str(workspace), approval="on-request", linger=60)
    slow = {"cmd": "until [ -e go ]; do sleep .01; done", "yield_time_ms": 30_000}
    dispatch(old, quick={"cmd": "echo quick"}, slow=slow, asks=TOUCH)
    first = old.client.request()[2]
    old.client.event("call.finish", call_id="quick")
    old.client.close()

    new = Session(client, old.id)
    resumed = new.call("session.resume")
    assert [result["exec"]["output"] for result in resumed["results"]] == ["quick\n"]
    assert (resumed["calls"], resumed["approvals"]) == (["slow", "asks"], [first])
    (workspace / "go").touch()
    client.event("call.result", call_id="slow")
    request, _, again = client.request()
    assert again == first and not (workspace / "f").exists()
    client.reply(request, {"decision": "approved"})
    client.event("call.result", call_id="asks")
    until((workspace / "f").exists)
    assert new.call("session.resume")["approvals"] == []
    assert [e["call_id"] for e in client.events if e["type"] == "call.result"] == ["slow", "asks"]
    new.call("session.close")


def test_a_programs_start_is_a_call_in_flight_but_no_tool_call(open_session, client):
    session = open_session(approval="untrusted")
    start = session.send("process.start", argv=["true"], call_id="program")
    request = client.request()[0]
    with pytest.raises(RpcError, match="duplicate_call"):
        session.tool("exec_command", {"cmd": "true"}, call_id="program")
    # A client that resumes would wait for a `call.result` of each of these.
    assert session.call("session.resume")["calls"] == []
    client.reply(request, {"decision": "approved"})
    client.answer(start)
    client.event("exec.end")
    assert session.call("tool.cancel", call_id="program") == {}
    assert [event["type"] for event in client.events] == ["exec.begin", "exec.end"]
