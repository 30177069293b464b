"""Work that grows with tools or arguments runs in a thread, and gives the same results."""

import json
import threading
from types import SimpleNamespace

import pytest

from corral_daemon.handlers.dynamic import DynamicTools
from corral_daemon.tools import outside
from corral_daemon.tools.arguments import SchemaParser

NUMBERS = {"properties": {"a": {"type": "array", "items": {"type": "integer"}}}}


def with_tools(*names):
    return SimpleNamespace(settings=SimpleNamespace(dynamic_tools=[{"name": n} for n in names]))


async def test_schemas_are_compiled_once_and_in_a_thread(monkeypatch):
    threads, compiled = [], outside.compiled

    def spy(schema):
        threads.append(threading.current_thread())
        return compiled(schema)

    monkeypatch.setattr(outside, "compiled", spy)
    source, context = DynamicTools(None), with_tools("x")
    await source.prepare(context)
    for _ in range(2):
        assert [tool.key.name for tool in source.tools(context)] == ["x"]
    assert len(threads) == 1 and threading.current_thread() not in threads

    await source.prepare(with_tools("of_an_update_that_fails"))
    assert [tool.key.name for tool in source.tools(context)] == ["x"]


def test_large_arguments_are_not_checked_on_the_loop():
    parse, large = SchemaParser(NUMBERS), {"a": [1] * 5000}
    with pytest.raises(TimeoutError):
        parse.briefly(large)
    assert parse(large) == large


def test_large_arguments_are_checked_and_keep_their_place(open_session, kit, echo):
    session = open_session(dynamic_tools=[kit.tool("x", parameters=NUMBERS)])
    lists = [["1"] * 5000, [2], [3] * 5000 + ["three"], [4]]
    items = [
        {
            "type": "function_call",
            "call_id": f"c{n}",
            "name": "x",
            "arguments": json.dumps({"a": a}),
        }
        for n, a in enumerate(lists)
    ]
    step = session.call("step.open")["step"]
    results = session.call("step.dispatch", step=step, items=items)["results"]
    assert [call["arguments"]["a"] for call in echo] == [[1] * 5000, [2], [4]]
    assert results[2]["status"] == "failed"
    assert results[2]["output"].startswith("failed to parse function arguments")


def test_a_long_command_is_asked_about_like_a_short_one(open_session, client):
    session = open_session(approval="untrusted")
    script = "echo hello\n" + "# comment\n" * 10_000
    sent = session.begin("exec_command", {"cmd": script})
    id, _, request = client.request()
    assert request["prefix_rule"] == ["echo", "hello"]
    assert request["summary"].count(r"# comment\n") == 10_000
    client.reply(id, {"decision": "approved"})
    assert client.answer(sent)["exec"]["output"] == "hello\n"
