"""The agent tools of `multi_agent_v1`."""

import json

import pytest

from harness import Session


@pytest.fixture
def parent(open_session, client):
    client.handlers["agent.run"] = lambda request: {}
    return open_session(features={"collaboration": True}, agent_tools="multi_agent_v1")


def attempt(session, name, **arguments):
    return session.tool(name, arguments, namespace="multi_agent_v1")


def use(session, name, **arguments):
    return json.loads(attempt(session, name, **arguments)["output"])


def test_exactly_one_family(parent):
    def families():
        menu = parent.call("step.open")["tools"]
        return {e["name"]: len(e["tools"]) for e in menu if e["type"] == "namespace"}

    assert families() == {"multi_agent_v1": 5}
    parent.call("session.update", agent_tools="collaboration")
    assert families() == {"collaboration": 6}


def test_an_agents_life(parent, client, daemon):
    id = use(parent, "spawn_agent", message="count")["agent_id"]
    child = Session(client, id)
    assert [each["text"] for each in child.call("agent.receive")["messages"]] == ["count"]
    assert use(parent, "wait_agent", targets=[id], timeout_ms=0) == {
        "status": {},
        "timed_out": True,
    }
    waiting = parent.begin("wait_agent", {"targets": [id]}, namespace="multi_agent_v1")
    child.call("agent.finish", message="3")
    assert json.loads(client.answer(waiting)["output"])["status"] == {id: {"completed": "3"}}
    assert parent.call("agent.receive")["messages"] == []

    use(parent, "send_input", target=id, message="again")
    assert client.event("agent.followup")["task"] == "again"
    child.live("exec sleep 6011")
    assert use(parent, "close_agent", target=id) == {"previous_status": "running"}
    assert not daemon.descendants("sleep", "6011") and child.exec("true")["status"] == "aborted"
    child.call("agent.finish")
    statuses = use(parent, "wait_agent", targets=[id, "nobody"])["status"]
    assert statuses == {id: "shutdown", "nobody": "not_found"}
    assert "resume_agent" in attempt(parent, "send_input", target=id, message="x")["output"]

    assert use(parent, "resume_agent", id=id) == {"status": "interrupted"}
    use(parent, "send_input", target=id, message="more")
    assert child.output("echo back") == "back\n"
    assert "beneath you" in attempt(child, "close_agent", target=parent.id)["output"]
