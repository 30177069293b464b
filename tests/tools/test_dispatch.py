"""The router, the gate and the lifecycle."""

import pytest

from harness import RpcError

COUNT = {"properties": {"n": {"type": "integer"}}, "required": ["n"]}


@pytest.fixture
def gated(open_session, kit):
    return open_session(dynamic_tools=[kit.tool("read", parallel=True), kit.tool("write")])


def test_calls_are_routed_and_other_items_passed_over(open_session, client, kit, echo):
    session = open_session(dynamic_tools=[kit.tool("x", namespace="n", exposure="deferred")])
    search = {"type": "tool_search_call", "arguments": {"query": "x"}}
    sent = kit.dispatch(
        session,
        {"type": "reasoning"},
        {"role": "assistant", "content": "hello"},
        {"type": "web_search_call", "call_id": "hosted"},
        {**search, "call_id": "theirs", "execution": "server"},
        {**search, "call_id": "1", "execution": "client"},
        kit.call("2", "x", {"a": 1}, namespace="n"),
        {"type": "custom_tool_call", "call_id": "3", "name": "nothing", "input": "text"},
        kit.call("4", "y", namespace="n"),
        kit.call("5", "n__x"),
    )
    found, *rest = client.answer(sent)["items"]
    assert (found["type"], found["call_id"]) == ("tool_search_output", "1")
    assert [tuple(item.values()) for item in rest] == [
        ("function_call_output", "2", '{"a": 1}'),
        ("custom_tool_call_output", "3", "unsupported custom tool call: nothing"),
        ("function_call_output", "4", "unsupported call: ny"),
        ("function_call_output", "5", "unsupported call: n__x"),
    ]


@pytest.mark.parametrize(
    ("arguments", "detail"),
    [
        ('{"n": x}', "at line 1 column 7"),
        ('{"n": 1', "at line 1 column"),
        ('{"n": "one"}', "`$.n`"),
        ("", '"n" is a required property'),
        ("[1]", "must be a JSON object"),
        ([], "must be a JSON object"),
        ('{"n": 1e999}', "out of range"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_bad_arguments_go_back_to_the_model(open_session, client, kit, echo, arguments, detail):
    session = open_session(dynamic_tools=[kit.tool("count", parameters=COUNT)])
    sent = kit.dispatch(session, kit.call("1", "count") | {"arguments": arguments})
    (result,) = client.answer(sent)["results"]
    assert result["status"] == "failed" and not echo
    assert result["output"].startswith("failed to parse function arguments: ")
    assert detail in result["output"]


def test_a_payload_of_the_wrong_kind_is_fatal_and_loses_no_other_result(session, client, kit):
    with pytest.raises(RpcError, match="fatal: exec_command is a function tool"):
        session.call("tool.call", call_id="1", name="exec_command", input="true")
    wrong = {"type": "custom_tool_call", "call_id": "2", "name": "exec_command", "input": "true"}
    sent = kit.dispatch(session, wrong, kit.call("3", "exec_command", {"cmd": "echo kept"}))
    fatal, other = client.answer(sent)["results"]
    assert (fatal["error"]["code"], fatal["item"]["output"]) == ("fatal", "aborted")
    assert other["exec"]["output"] == "kept\n"


@pytest.mark.parametrize("second", [{"call_id": "1"}, {"call_id": None}, {"name": 5}])
def test_a_malformed_response_runs_nothing(session, client, kit, second):
    first = kit.call("1", "exec_command", {"cmd": "true"})
    with pytest.raises(RpcError, match=r"duplicate_call|invalid_params"):
        client.answer(kit.dispatch(session, first, {**first, "call_id": "2", **second}))
    assert not client.events
    assert client.answer(kit.dispatch(session, first))["results"][0]["status"] == "completed"


def test_the_gate_is_shared_exclusive_and_fair(gated, client, kit):
    for call_id in ("read1", "read2", "write1", "read3"):
        gated.begin(call_id[:-1], {}, call_id)
    assert kit.asked(client) == ["read1", "read2"]
    kit.finish(client, "read1")
    assert kit.asked(client) == ["read2"]
    kit.finish(client, "read2")
    assert kit.asked(client) == ["write1"]
    kit.finish(client, "write1")
    assert kit.asked(client) == ["read3"]


def test_each_session_has_its_own_gate(gated, session, client):
    gated.begin("write", {})
    client.request()
    assert session.output("echo free") == "free\n"


def test_a_poll_does_not_hold_the_gate(gated, client, kit):
    process = gated.live("sleep 1000")
    poll = gated.begin("write_stdin", {"session_id": process, "yield_time_ms": 300_000})
    write = gated.begin("write", {}, "write")
    kit.finish(client, "write")
    assert client.answer(write)["status"] == "completed" and not client.answered(poll)


def test_results_come_in_call_order(gated, client, kit):
    sent = kit.dispatch(gated, *(kit.call(call_id, "read") for call_id in "abc"))
    for call_id in "cab":
        kit.finish(client, call_id, call_id.upper())
    answer = client.answer(sent)
    assert [item["output"] for item in answer["items"]] == ["A", "B", "C"]
    assert [result["item"] for result in answer["results"]] == answer["items"]


def test_calls_that_waited_together_start_in_order(gated, client, kit):
    reads = [f"r{number}" for number in range(4)]
    for _ in range(10):
        sent = kit.dispatch(gated, kit.call("w", "write"), *(kit.call(r, "read") for r in reads))
        kit.finish(client, "w")
        for call_id in reads:
            id, _, params = client.request()
            assert params["call_id"] == call_id
            client.reply(id, {"output": ""})
        client.answer(sent)


def test_provider_fields_reach_the_handler_untouched(gated, client, kit, echo):
    opaque = {"id": "fc_1", "signature": b"\xff\0", "meta": {"big": 2**64 - 1, "list": [None, 1.5]}}
    client.answer(kit.dispatch(gated, kit.call("1", "read", **opaque)))
    gated.tool("read", {}, extra=opaque)
    assert [params["extra"] for params in echo] == [opaque, opaque]


def test_every_outcome_has_one_start_and_one_finish(gated, client, kit):
    gated.tool("nothing", {}, call_id="unknown")
    gated.tool("read", "{", call_id="unparsed")
    gated.tool("exec_command", {"cmd": "false"}, call_id="ran")
    with pytest.raises(RpcError):
        gated.call("tool.call", call_id="fatal", name="read", input="")
    for call_id in ("running", "queued"):
        gated.begin("write", {}, call_id)
    for call_id in ("queued", "queued", "ran"):
        gated.call("tool.cancel", call_id=call_id)
    gated.call("session.close")
    statuses = {"ran": "completed", "running": "aborted", "queued": "aborted"}
    for call_id in ("unknown", "unparsed", "fatal", *statuses):
        mine = [e for e in client.events if e["call_id"] == call_id and e["type"][:5] == "call."]
        assert [event["type"] for event in mine] == ["call.start", "call.finish"]
        assert mine[1]["status"] == statuses.get(call_id, "failed")


def test_status_shows_counts_and_timings(start_daemon):
    daemon = start_daemon()
    session = daemon.session()
    session.run("true")
    session.tool("exec_command", {})
    session.tool("made_up", {})
    tools = session.client.call("daemon.status")["tools"]
    assert set(tools) == {"exec_command", "(other)"}
    assert tools["exec_command"]["outcomes"] == {"completed": 1, "failed": 1}
    assert tools["exec_command"]["seconds"] > 0
    assert "1 completed, 1 failed" in daemon.cli("status").stdout
