"""Menus and results in each format, on the wire."""

import json

import msgpack
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from corral_daemon.tools.formats.plain import flat_names
from corral_daemon.tools.spec import Key
from harness import RpcError
from pictures import DATA, URL
from ways.model import Use, calls, check, names

FLAT = ["chat", "anthropic"]
PATCH = "*** Begin Patch\n*** Add File: new.txt\n+hi\n*** End Patch"
IMAGE = {"type": "input_image", "image_url": URL, "detail": "high"}


def tool(name, namespace=None, **fields):
    return {"name": name, "namespace": namespace, "description": f"Does {name}.", **fields}


def menu(session, format):
    tools = session.call("step.open", format=format)["tools"]
    check(format, tools)
    return tools


def dispatch(session, format, *uses):
    step = session.call("step.open", format=format)["step"]
    answer = session.call("step.dispatch", step=step, items=calls(format, *uses))
    check(format, items=answer["items"])
    return answer


@pytest.fixture
def whoami(client):
    client.handlers["tool.invoke"] = lambda p: {"output": f"{p['namespace']} {p['name']}"}


@pytest.mark.parametrize("format", ["responses", *FLAT])
def test_a_menu_of_every_kind_is_valid_and_repeats_exactly(open_session, format):
    tools = [tool("a", "space"), tool("later", "space", exposure="deferred")]
    settings = {"code_mode": "on", "provider": {"web_search": True}, "web_search": "live"}
    session = open_session(dynamic_tools=tools, **settings)
    first = menu(session, format)
    assert {"exec", "apply_patch", "tool_search"} < set(names(first))
    assert ("web_search" in names(first)) == (format != "chat")
    menu(session, "chat"), menu(session, "responses")
    assert msgpack.packb(menu(session, format)) == msgpack.packb(first)
    assert menu(open_session(dynamic_tools=tools, **settings), format) == first


def test_a_cached_search_does_not_become_a_live_one(open_session):
    assert "web_search" not in names(menu(open_session(provider={"web_search": True}), "anthropic"))


@pytest.mark.parametrize("format", FLAT)
def test_awkward_names_are_distinct_and_reach_their_tools(open_session, whoami, format):
    keys = [(None, "a__b"), ("a", "b"), ("x__y", "z"), ("x", "y__z"), (None, "9lives")]
    keys += [("n" * 128, "t" * 127 + end) for end in "12"] + [("n" * 128, "read"), ("ok", "fine")]
    session = open_session(dynamic_tools=[tool(name, namespace) for namespace, name in keys])
    shown = names(menu(session, format))[-len(keys) :]
    assert (shown[0], shown[-1]) == ("a__b", "ok__fine") and "__read_" in shown[-2]
    results = dispatch(session, format, *(Use(name, {}) for name in shown))["results"]
    assert [result["output"] for result in results] == [f"{a} {b}" for a, b in keys]


PARTS = st.text("a_-1", min_size=1, max_size=4) | st.text("ab", min_size=60, max_size=128)


# Its first example may be the one that imports the provider's types.
@settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(st.lists(st.builds(Key, st.none() | PARTS, PARTS), unique=True))
def test_names_are_valid_distinct_and_free_of_order(keys):
    made = flat_names(keys, 64)
    check("chat", [{"type": "function", "function": {"name": made[key]}} for key in keys])
    assert flat_names(keys[::-1], 64) == made


@pytest.mark.parametrize("format", ["responses", *FLAT])
def test_freeform_tools_work_as_functions(open_session, workspace, format):
    provider = {"freeform": False} if format == "responses" else {}
    session = open_session(code_mode="on", provider=provider)
    tools = menu(session, format)
    assert "custom" not in [entry.get("type") for entry in tools]
    assert format == "responses" or 'start: \\"*** Begin Patch' in json.dumps(tools)
    uses = [Use("exec", {"code": "1"}), Use("exec", {"input": "text(6 * 7)"})]
    bad, script, patch = dispatch(session, format, *uses, Use("apply_patch", {"input": PATCH}))[
        "results"
    ]
    assert bad["status"] == "failed" and "`input`" in bad["output"] and "error" not in bad
    assert script["output"][-1]["text"] == "42"
    assert patch["status"] == "completed" and (workspace / "new.txt").read_text() == "hi\n"
    assert format != "responses" or script["item"]["type"] == "function_call_output"


@pytest.mark.parametrize("format", ["responses", *FLAT])
def test_found_tools_join_the_end_of_later_menus(open_session, whoami, format):
    tools = [tool(name, "sky", exposure="deferred") for name in ("rain", "weather", "stars")]
    session = open_session(dynamic_tools=tools, provider={"namespaces": format != "responses"})
    before = menu(session, format)
    for query in ("weather", "rain", "weather"):
        [result] = dispatch(session, format, Use("tool_search", {"query": query}))["results"]
        assert [found["name"] for found in json.loads(result["output"])] == [f"sky__{query}"]
    after = menu(session, format)
    assert after[:-2] == before and names(after[-2:]) == ["sky__weather", "sky__rain"]
    assert dispatch(session, format, Use("sky__rain", {}))["results"][0]["output"] == "sky rain"
    session.call("session.update", dynamic_tools=[tools[1], {**tools[0], "exposure": "hidden"}])
    assert names(menu(session, format)[len(before) :]) == ["sky__weather"]
    assert dispatch(session, format, Use("sky__rain", {}))["results"][0]["status"] == "failed"


def test_a_search_that_is_listed_as_a_function_answers_as_one(open_session):
    tools = [tool("rain", exposure="deferred")]
    session = open_session(dynamic_tools=tools, provider={"namespaces": False})
    step = session.call("step.open")["step"]
    item = session.tool("tool_search", {"query": "rain"}, step=step)["item"]
    assert item["type"] == "function_call_output" and "rain" in item["output"]


def test_searches_never_overfill_a_menu(open_session):
    tools = [tool(f"cat_{n}", exposure="deferred") for n in range(200)]
    session = open_session(dynamic_tools=[*tools, tool("dog", exposure="deferred")])
    for query in ("cat", "dog"):
        dispatch(session, "chat", Use("tool_search", {"query": query, "limit": 500}))
    listed = names(menu(session, "chat"))
    assert len(listed) == 128 and "cat_0" in listed and listed[-1] == "dog"


def test_a_union_leaves_the_top_of_a_schema_and_is_still_enforced(open_session, whoami):
    branches = [{"properties": {name: {"type": "string"}}, "required": [name]} for name in "ab"]
    session = open_session(dynamic_tools=[tool("either", parameters={"oneOf": branches})])
    entry = menu(session, "anthropic")[-1]
    assert list(entry["input_schema"]) == ["type", "properties"] and "oneOf" in entry["description"]
    assert list(entry["input_schema"]["properties"]) == ["a", "b"]
    results = dispatch(session, "anthropic", Use("either", {"a": ""}), Use("either", {}))["results"]
    assert [result["status"] for result in results] == ["completed", "failed"]


@pytest.fixture
def answering(open_session, client):
    """A session whose tool answers with its own arguments."""
    client.handlers["tool.invoke"] = lambda request: request["arguments"]
    return open_session(dynamic_tools=[tool("say")])


def test_chat_images_follow_all_the_tool_messages(answering):
    uses = Use("say", {"output": [IMAGE]}), Use("say", {"output": "plain"})
    first, second, shown = dispatch(answering, "chat", *uses)["items"]
    assert (first["role"], second["content"], shown["role"]) == ("tool", "plain", "user")
    caption, image = shown["content"]
    assert first["tool_call_id"] in caption["text"]
    assert image["image_url"] == {"url": IMAGE["image_url"], "detail": "high"}


def test_anthropic_gets_no_block_that_it_refuses(answering):
    huge = {**IMAGE, "image_url": "data:image/png;base64," + "A" * (6 << 20)}
    odd = {**IMAGE, "image_url": "data:image/svg+xml;base64,AAAA"}
    uses = [Use("say", {"output": output}) for output in ([IMAGE], [huge, odd], " ")]
    uses.append(Use("say", {"output": [IMAGE], "success": False}))
    [message] = dispatch(answering, "anthropic", *uses)["items"]
    fine, refused, blank, failed, _, moved = message["content"]
    assert fine["content"] == [moved]
    assert moved["source"] == {"type": "base64", "media_type": "image/png", "data": DATA}
    assert all("left out" in block["text"] for block in refused["content"])
    assert blank["content"][0]["text"].strip() and failed["content"][0]["type"] == "text"
    assert [block["is_error"] for block in message["content"][:4]] == [False] * 3 + [True]


@pytest.mark.parametrize("format", FLAT)
def test_hook_context_comes_after_the_results(hooked, format):
    items = dispatch(hooked.session(), format, Use("exec_command", {"cmd": "true"}))["items"]
    assert items[-1]["role"] == "user" and len(items) == (2 if format == "chat" else 1)
    note = items[-1]["content"]
    assert (note if format == "chat" else note[1]["text"]) == "mind the gap"


def test_a_chat_call_may_lack_its_type_and_keeps_the_providers_fields(open_session, client):
    client.handlers["tool.invoke"] = lambda request: {"output": json.dumps(request["extra"])}
    session = open_session(dynamic_tools=[tool("say")])
    call = {"id": "c", "function": {"name": "say"}, "extra_content": {"signature": "s"}}
    step = session.call("step.open", format="chat")["step"]
    answer = session.call("step.dispatch", step=step, items=[{"tool_calls": [call]}])
    assert json.loads(answer["items"][0]["content"]) == {"extra_content": {"signature": "s"}}


def test_half_a_call_is_not_run(session, workspace):
    [call] = calls("responses", Use("exec_command", {"cmd": "touch ran"}))
    step = session.call("step.open")["step"]
    answer = session.call("step.dispatch", step=step, items=[{**call, "status": "incomplete"}])
    assert answer["results"][0]["status"] == "failed" and not (workspace / "ran").exists()


def test_mistakes_of_format_are_named(session):
    with pytest.raises(RpcError, match="format is one of responses, chat, anthropic"):
        session.call("step.open", format="gemini")
    step = session.call("step.open")["step"]
    for format in FLAT:
        with pytest.raises(RpcError, match=rf"items\[0\].*'{format}'.*'responses'"):
            session.call("step.dispatch", step=step, items=calls(format, Use("x", {})))
