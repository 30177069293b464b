"""Numbers and booleans as models really send them."""

import json


def test_built_in_tools(session):
    for spelled in (
        {"tty": "true", "yield_time_ms": "30000", "max_output_tokens": 1e3},
        {"tty": 1, "yield_time_ms": "3e4", "login": "False", "workdir": None},
    ):
        assert session.run("test -t 0 && echo 5", **spelled)["output"] == "5\r\n"
    plan = json.dumps([{"step": "5", "status": "pending"}])
    assert session.tool("update_plan", {"plan": plan})["output"] == "Plan updated"
    twice = json.dumps(json.dumps({"plan": []}))
    assert session.tool("update_plan", twice)["output"] == "Plan updated"
    for unclear in ({"tty": "maybe"}, {"tty": 2}, {"yield_time_ms": True}, {"quiet_ms": "5s"}):
        assert session.exec("true", **unclear)["output"].startswith("failed to parse")


def test_added_tools(open_session, kit, echo):
    properties = {
        "text": {"type": "string"},
        "either": {"type": ["string", "number"]},
        "on": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}},
    }
    schema = {"properties": properties, "$defs": {"size": {"type": "integer"}}}
    session = open_session(dynamic_tools=[kit.tool("t", parameters=schema)])
    session.tool("t", {"text": "5", "either": "5", "on": "true", "sizes": ["1", 2.0]})
    assert repr(echo[0]["arguments"]) == repr(
        {"text": "5", "either": "5", "on": True, "sizes": [1, 2]}
    )
    assert session.tool("t", {"sizes": ["1.5"]})["status"] == "failed"
