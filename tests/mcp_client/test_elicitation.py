"""A server's questions to the user."""

import json

import pytest

import corral
from mcp_client.helpers import begin, call, text

FIELDS = {"name": {"type": "string"}, "age": {"type": "integer", "default": 30}}
FORM = {"message": "Who?", "requestedSchema": {"type": "object", "properties": FIELDS}}
ON = {"mcp_elicitation": True}


@pytest.mark.parametrize("modern", [False, True])
def test_a_form(connect, mock, client, modern):
    session = connect({"m": mock(modern=modern).table(tool_timeout_sec=2)}, features=ON)

    def answered(answer, hesitate=0):
        sent = begin(session, arguments={"ask": FORM})
        id, method, request = client.request()
        assert (method, request["server"], request["message"]) == (
            "elicitation.request",
            "m",
            "Who?",
        )
        assert not client.answered(sent, within=hesitate)
        client.reply(id, answer)
        return client.answer(sent)

    result = answered({"action": "accept", "content": {"name": "A"}}, hesitate=2.2 * modern)
    assert json.loads(text(result)) == {"action": "accept", "content": {"name": "A", "age": 30}}
    assert json.loads(text(answered({"action": "decline"}))) == {"action": "decline"}
    assert "does not fit" in str(answered({"action": "accept", "content": {"age": "x"}})["output"])

    sent = begin(session, arguments={"ask": FORM}, call_id="dropped")
    assert client.request()[2]["call_id"] == "dropped"
    session.call("tool.cancel", call_id="dropped")
    assert client.event("request.cancel") and client.answer(sent)["status"] == "aborted"


def test_it_is_offered_only_where_somebody_answers(connect, mock):
    server = mock()
    for settings in ({"features": ON}, {}, {"features": ON, "approval": {"granular": {}}}):
        assert text(call(connect({"m": server.table()}, **settings)))
    offered = [
        "elicitation" in each["params"]["capabilities"] for each in server.heard("initialize")
    ]
    assert offered == [True, False, False]


def test_in_the_sdk(configure, mock, daemon, workspace):
    configure({"m": mock().table()})
    with corral.connect(daemon.socket, start=False) as client:
        session = client.session(workspace, on_elicitation=lambda asked: {"name": asked.message})
        result = session.call("echo", {"ask": FORM}, namespace="mcp__m")
    assert json.loads(result.output[1]["text"])["content"]["name"] == "Who?"
