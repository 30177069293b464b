"""Tools that the client runs, and schemas and values that could hurt it or the daemon."""

import json

import pytest

from corral_daemon.tools.outside import outside_tool
from corral_daemon.tools.spec import Key
from harness import RpcError, Session, until
from pictures import URL

IMAGE = {"type": "input_image", "image_url": URL}


@pytest.fixture
def session(open_session, kit):
    return open_session(dynamic_tools=[kit.tool("x")])


@pytest.fixture
def with_property(open_session, kit):
    def make(schema):
        return open_session(dynamic_tools=[kit.tool("x", parameters={"properties": {"a": schema}})])

    return make


def test_the_client_runs_the_call(open_session, client, kit):
    session = open_session(dynamic_tools=[kit.tool("x", namespace="n")])
    sent = session.begin("x", '{"a": "é"}', "c", namespace="n")
    id, method, params = client.request()
    assert method == "tool.invoke"
    assert params == {
        "session": session.id,
        "call_id": "c",
        "name": "x",
        "namespace": "n",
        "arguments": {"a": "é"},
        "extra": {},
    }
    client.reply(id, {"output": "fine", "success": True})
    item = {"type": "function_call_output", "call_id": "c", "output": "fine"}
    result = {"call_id": "c", "status": "completed", "output": "fine", "item": item}
    assert client.answer(sent) == result


@pytest.mark.parametrize(
    ("answer", "error", "said"),
    [
        ({"output": "no such city", "success": False}, None, "no such city"),
        (None, {"code": "oops", "message": "it broke"}, "with an error: it broke"),
        (None, "it broke", "with an error: it broke"),
        (None, [1, 2], "with an error: [1, 2]"),
        (None, None, "no `output`"),
        ({"output": "", "success": "false"}, None, "not true or false"),
        ({"output": 5}, None, "neither text nor"),
        ({"output": [{"type": "input_text"}]}, None, "neither text nor"),
        ({"output": [{**IMAGE, b"key": 1}]}, None, "key that is not a string"),
    ],
)
def test_a_failure_is_for_the_model_to_read(session, client, answer, error, said):
    sent = session.begin("x", {})
    client.reply(client.request()[0], answer, error)
    result = client.answer(sent)
    assert result["status"] == "failed" and said in result["output"]


def test_images_are_fitted_to_the_model(session, client):
    content = [{**IMAGE, "detail": "low"}, {**IMAGE, "detail": "original"}]
    client.handlers["tool.invoke"] = lambda _: {"output": content}
    assert session.tool("x", {})["item"]["output"] == [content[0], IMAGE]
    session.call("session.update", provider={"images": False})
    assert [item["type"] for item in session.tool("x", {})["output"]] == ["input_text"] * 2


def test_a_late_answer_to_a_cancelled_call_is_dropped(session, client):
    first = session.begin("x", {}, "same")
    late = client.request()[0]
    session.call("tool.cancel", call_id="same")
    assert client.answer(first)["status"] == "aborted"
    assert client.event("request.cancel")["request"] == late
    second = session.begin("x", {}, "same")
    id = client.request()[0]
    client.reply(late, {"output": "late"})
    client.reply(id, {"output": "in time"})
    assert client.answer(second)["output"] == "in time"
    with pytest.raises(RpcError, match="unknown_call"):
        session.call("tool.cancel", call_id="never made")


def test_a_request_is_asked_again_after_a_resume(daemon, client, kit):
    session = daemon.session(linger=60, dynamic_tools=[kit.tool("x")])
    kit.dispatch(session, kit.call("1", "x", {"a": 1}), kit.call("2", "x"))
    asked = session.client.request()[2]
    session.client.close()

    def lingers():
        listed = client.call("daemon.status")["sessions"]
        return not next(entry["connected"] for entry in listed if entry["session"] == session.id)

    until(lingers)
    resumed = Session(client, session.id)
    assert resumed.call("session.resume")["calls"] == ["1", "2"]
    id, _, again = client.request()
    assert again == asked
    client.reply(id, {"output": "one"})
    kit.finish(client, "2", "two")
    outputs = [client.event("call.result", call_id=id)["result"]["output"] for id in "12"]
    assert outputs == ["one", "two"]
    resumed.call("session.close")


def test_no_frame_is_sent_that_a_client_cannot_decode(session, client, kit, echo):
    for arguments, extra, said in (
        (json.dumps({"a": 2**64}), None, "64 bits"),
        (json.dumps({"a": [-(2**63) - 1]}), None, "64 bits"),
        ({"a": {b"key": 1}}, None, "not a string"),
        (kit.nested(1015), None, "nested"),
        ({}, kit.nested(1015), "nested"),
        ({}, {"a": {b"key": 1}}, "not a string"),
    ):
        result = session.tool("x", arguments, extra=extra)
        assert result["status"] == "failed" and said in result["output"]
    assert not echo
    assert session.tool("x", kit.nested(90))["status"] == "completed"


def test_a_deep_error_or_output_is_not_passed_on(session, client, kit):
    deep = kit.nested(1015)
    for answer, error in ((None, deep), ({"output": [{**IMAGE, "more": deep}]}, None)):
        sent = session.begin("x", {})
        client.reply(client.request()[0], answer, error)
        assert client.answer(sent)["status"] == "failed"


@pytest.mark.parametrize("key", ["not", "default"])
def test_a_deep_schema_is_skipped(with_property, kit, key):
    session = with_property(kit.nested(1000, key))
    assert "x" not in kit.names(session)
    assert "nested" in kit.explain(session, "x")[0]["reason"]


def test_a_schema_that_came_as_json_is_made_fit_for_the_wire():
    def convert(schema):
        return outside_tool(Key(None, "x"), "a test", "", {"properties": {"a": schema}}, None)

    assert repr(convert({"maximum": 2**64}).parameters["properties"]["a"]["maximum"]) == repr(
        2.0**64
    )
    assert convert({"maximum": 10**400}).state == "invalid"
    assert convert({"default": {1: "one"}}).state == "invalid"


def test_a_schema_keeps_its_meaning(open_session, kit, echo):
    schema = {
        "type": "object",
        "$defs": {"count": {"type": ["integer", "null"]}},
        "properties": {"a": {"$ref": "#/$defs/count"}, "pattern": {}},
    }
    session = open_session(dynamic_tools=[kit.tool("x", parameters=schema)])
    assert kit.schema(session, "x") == schema
    statuses = [session.tool("x", {"a": a, "pattern": [1]})["status"] for a in (1, None, "one")]
    assert statuses == ["completed", "completed", "failed"]


def test_a_schema_cannot_refer_to_a_file(with_property, kit, root):
    (root / "schema.json").write_text("{}")
    session = with_property({"$ref": f"file://{root}/schema.json"})
    assert kit.explain(session, "x")[0]["state"] == "invalid"


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^\d+$", "12", "12\n"),
        (r"^(?!\.)(?!.*\.\.)[\w.]+@\w+$", "a.b@c", "a..b@c"),
        (r"^\p{L}{1,50}$", "é", "1"),
        (r"^(a+)+$", "aaa", "a" * 5000 + "!"),
        (r"^(a+)+\1$", "aaaa", "a" * 500 + "!"),
    ],
    ids=range(5),
)
def test_patterns_are_checked(with_property, echo, pattern, good, bad):
    session = with_property({"pattern": pattern})
    assert session.tool("x", {"a": good})["status"] == "completed"
    assert session.tool("x", {"a": bad})["status"] == "failed"


@pytest.mark.parametrize(("pattern", "most"), [("^b", 100_000), ("^(?=b)", 1000)])
def test_a_string_is_checked_up_to_the_stated_length(with_property, echo, pattern, most):
    session = with_property({"pattern": pattern})
    assert session.tool("x", {"a": "a" * most})["status"] == "failed"
    assert session.tool("x", {"a": "a" * (most + 1)})["status"] == "completed"


def test_arguments_may_nest_to_the_stated_depth(session, echo):
    def nested(depth):
        return '{"a":' * depth + "null" + "}" * depth

    assert session.tool("x", nested(99))["status"] == "completed"
    assert "more than 100 levels" in session.tool("x", nested(101))["output"]


def test_a_pattern_cannot_hang_the_daemon(with_property, echo):
    # Unguarded, the first takes hours, and the second minutes.
    slow = {"pattern": "(?=.*a)(?=.*z)"}
    assert with_property(slow).tool("x", {"a": "a" * 1_000_000})["status"] == "completed"
    many = with_property({"items": {"not": slow}}).tool("x", {"a": ["a" * 1000] * 20_000})
    assert "too long to check" in many["output"]


@pytest.mark.parametrize("draft", [{}, {"$schema": "http://json-schema.org/draft-07/schema#"}])
def test_a_recursive_union_cannot_hang_the_daemon(open_session, kit, echo, draft):
    tree = {"$ref": "#/definitions/tree"}
    branches = [
        {"type": "object", "properties": {"a": tree, "op": {"const": {"$ref": op}}}} for op in "xyz"
    ]
    schema = {**draft, **tree, "definitions": {"tree": {"anyOf": branches}}}
    session = open_session(dynamic_tools=[kit.tool("x", parameters=schema)])
    assert session.tool("x", {"a": {"op": {"$ref": "y"}}})["status"] == "completed"
    assert session.tool("x", {"a": {"a": 1}})["status"] == "failed"
    for depth in (8, 40):
        result = session.tool("x", '{"a":' * depth + "1" + "}" * depth)
        assert result["output"].startswith("failed to parse")
