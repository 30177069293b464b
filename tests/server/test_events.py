"""Every call and every launch has a beginning and an end."""

import pytest

from harness import RpcError


def types(client):
    return [event["type"] for event in client.events]


@pytest.mark.parametrize("stream", [False, True])
def test_the_events_of_a_command(session, client, workspace, stream):
    session.tool("exec_command", {"cmd": "printf hi; exit 3"}, call_id="c", stream=stream)
    for event in client.events:
        assert (event.pop("session"), event.pop("call_id")) == (session.id, "c")
    start, begin, *output, end, finish = client.events
    assert start == {"type": "call.start", "name": "exec_command", "namespace": None}
    assert (begin["type"], begin["cwd"]) == ("exec.begin", str(workspace))
    assert begin["command"][1:] == ["-c", "printf hi; exit 3"]
    named = {"process_id": begin["process_id"]}
    data = {"type": "exec.output", **named, "stream": "stdout", "offset": 0, "data": b"hi"}
    assert output == [data] * stream
    assert end.pop("wall_time") > 0 and end.pop("peak_memory") > 0 and end.pop("cpu_time") >= 0
    assert end == {
        "type": "exec.end",
        **named,
        "exit_code": 3,
        "timed_out": False,
        "background": False,
        "denials": [],
        "created": [],
        "notices": [],
        "changes": [],
        "error": None,
        "limit": None,
    }
    assert finish == {"type": "call.finish", "status": "completed"}


def test_a_failed_launch_of_a_tool(session, client):
    session.exec("true", workdir="absent")
    assert types(client) == ["call.start", "exec.begin", "exec.end", "call.finish"]
    _, begin, end, finish = client.events
    assert (end["process_id"], end["exit_code"]) == (begin["process_id"], None)
    assert "absent" in end["error"]
    assert finish["status"] == "failed"


def test_a_failed_launch_of_a_program(session, client):
    with pytest.raises(RpcError) as caught:
        session.start(b"absent-\xff", call_id="c")
    assert types(client) == ["exec.begin", "exec.end"]
    assert client.event("exec.end", call_id="c")["error"] == caught.value.message


def test_a_call_that_launches_nothing(session, client):
    session.tool("unknown", {})
    session.tool("exec_command", "{")
    assert types(client) == ["call.start", "call.finish"] * 2


def test_an_exit_is_announced_with_no_call_waiting(session, client, workspace):
    result = session.exec("until [ -e go ]; do sleep .01; done; exit 4", yield_time_ms=0)
    assert "exec.end" not in types(client)
    (workspace / "go").touch()
    assert client.event("exec.end", call_id=result["call_id"])["exit_code"] == 4


def test_a_process_ends_once_though_its_children_go_on(session, client):
    id = session.start("sh", "-c", "sleep 600 &")
    client.event("exec.end", background=True)
    session.call("process.kill", process_id=id)
    session.call("session.close")
    assert types(client) == ["exec.begin", "exec.end"]
