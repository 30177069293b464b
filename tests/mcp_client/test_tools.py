import hashlib
import json
import re

import pytest

from harness import RpcError, until
from mcp_client.helpers import begin, call, explained, listed, menu, seen, text
from pictures import DATA, URL

RESOURCE_TOOLS = ["list_mcp_resources", "list_mcp_resource_templates", "read_mcp_resource"]
PNG = {"type": "image", "mimeType": "image/png", "data": DATA}


def tool(name, schema=None, **fields):
    return {"name": name, "inputSchema": schema or {"type": "object"}, **fields}


def returning(session, result):
    return call(session, "echo", {"result": json.dumps(result)})


def test_one_bad_entry_costs_only_its_server(connect, mock, daemon):
    server = mock()
    bad = {
        "typo": (server.table(comand="x"), "`comand`"),
        "kind": (server.table(args="x"), "$.args"),
        "both": (server.table(url="http://127.0.0.1/"), "either `command` or `url`"),
        "scheme": ({"url": "file:///x"}, "$.url"),
        "unconfinable": ({"url": "http://127.0.0.1/", "profile": "read-only"}, "`profile`"),
        "surface": (server.table(omit_tools_from=["menu"]), "$.omit_tools_from[0]"),
        "seconds": (server.table(tool_timeout_sec=0), "$.tool_timeout_sec"),
        "variable": (server.table(env={"A=B": "c"}), "'A=B'"),
    }
    tables = {name: table for name, (table, _) in bad.items()}
    session = connect(tables | {"m": server.table(), "off": server.table(enabled=False)})
    assert listed(session) and list(menu(session)) == ["mcp__m"]
    for name, (_, key) in bad.items():
        entry = explained(session, f"mcp__{name}")
        assert entry["state"] == "invalid" and key in entry["reason"]
        assert entry["reason"].startswith(f"{daemon.config}/config.toml: mcp_servers.{name}: ")
    assert "`comand`" in call(session, server="typo")["output"]
    assert explained(session, "mcp__off")["state"] == "off"
    assert len(server.heard("started")) == 1


@pytest.mark.parametrize("modern", [False, True])
def test_schemas_keep_their_meaning_and_a_bad_tool_costs_only_itself(connect, mock, modern):
    schema = {
        "type": "object",
        "$defs": {"size": {"type": "integer", "minimum": 1}},
        "properties": {
            "size": {"$ref": "#/$defs/size"},
            "maybe": {"type": ["integer", "null"], "default": None},
            "untyped": {},
            "anything": True,
        },
    }
    huge = {"type": "object", "properties": {"n": {"maximum": 2**70}}}
    bad = [
        tool("list", {"type": "array"}),
        tool("dangling", {"type": "object", "properties": {"a": {"$ref": "#/nowhere"}}}),
        {"name": "bare"},
    ]
    server = mock(*bad, tool("good", schema), 7, tool("huge", huge), page=2, modern=modern)
    session = connect({"m": server.table()})
    tools = listed(session)
    assert list(tools) == ["good", "huge"] and tools["good"]["parameters"] == schema
    assert {explained(session, entry["name"])["state"] for entry in bad} == {"invalid"}
    arguments = {"size": 1, "maybe": None, "untyped": [{"a": None}], "anything": "é\u2028"}
    assert seen(session, "good", arguments)["arguments"] == arguments
    assert "failed to parse" in call(session, "good", {"size": 0})["output"]


def test_names_are_valid_distinct_and_stable(connect, mock):
    raw = ["a.b", "a-b", "a_b", "get-sum", "é", "x" * 200, "x" * 201, "b__c", "c"]
    server = mock(*raw)
    table = server.table(required=True)
    servers = dict.fromkeys(("m", "m__b", "my.server", "my-server", "s" * 150), table)
    session = connect(servers)
    found = menu(session)
    flat = {f"{namespace}__{name}" for namespace, tools in found.items() for name in tools}
    assert len(flat) == len(servers) * len(raw)
    assert all(re.fullmatch(r"\w{1,128}", name, re.ASCII) for name in flat)
    digest = hashlib.sha1(b"m\0m\0\0a.b\0a.b").hexdigest()[:12]
    assert {"get_sum", f"a_b_{digest}"} <= found["mcp__m"].keys()
    assert sorted(seen(session, name)["name"] for name in found["mcp__m"]) == sorted(raw)
    server.order(raw[::-1])
    assert menu(connect(dict(reversed(servers.items())))) == found


@pytest.mark.parametrize(
    ("search", "keys", "exposure"),
    [
        (True, {}, "deferred"),
        (False, {}, "direct"),
        (True, {"omit_tools_from": ["direct"]}, "deferred"),
        (False, {"omit_tools_from": ["direct"]}, "code_mode_only"),
        (True, {"omit_tools_from": ["deferred"]}, "direct"),
        (True, {"omit_tools_from": ["code_mode"]}, "deferred_model_only"),
        (True, {"omit_tools_from": ["direct", "deferred", "code_mode"]}, "hidden"),
        (True, {"direct_only": True}, "direct_model_only"),
    ],
)
def test_exposure(connect, mock, search, keys, exposure):
    session = connect({"m": mock().table(required=True, **keys)}, provider={"tool_search": search})
    assert explained(session, "echo")["exposure"] == exposure
    assert bool(menu(session)) == exposure.startswith("direct")
    assert (call(session)["status"] == "completed") == exposure.startswith(("direct", "deferred"))


def test_search_finds_a_deferred_tool_before_any_step(connect, mock):
    session = connect({"m": mock("get_weather_now", "other").table(required=True)}, provider={})
    [found] = session.tool("tool_search", {"query": "weather"})["item"]["tools"]
    assert (found["name"], found["description"]) == ("mcp__m", "A mock.")
    assert [tool["name"] for tool in found["tools"]] == ["get_weather_now"]


def test_enabled_and_disabled_tools(connect, mock):
    table = mock("a-1", "b", "c").table(enabled_tools=["a-1", "b"], disabled_tools=["b"])
    session = connect({"m": table})
    assert list(listed(session)) == ["a_1"]
    assert "disabled_tools" in explained(session, "b")["reason"]
    assert call(session, "c")["output"].startswith("unsupported call")


@pytest.mark.parametrize(
    ("hint", "switch", "parallel"),
    [(True, False, True), (False, True, True), (False, False, False)],
)
def test_which_tools_run_side_by_side(connect, mock, hint, switch, parallel):
    server = mock(tool("echo", annotations={"readOnlyHint": hint}))
    session = connect({"m": server.table(supports_parallel_tool_calls=switch)})
    first = begin(session, "echo", {"wait": "go"})
    server.wait("tools/call")
    second = begin(session)
    assert session.client.answered(second, within=20 if parallel else 0.3) == parallel
    server.release()
    assert text(session.client.answer(first)) and text(session.client.answer(second))


def test_a_changed_list_reaches_only_later_steps(connect, mock):
    server = mock("echo", "old")
    session = connect({"m": server.table(required=True)})
    before = session.call("step.open")
    server.order(["old", "echo"])
    call(session, "echo", {"announce": True})
    server.wait("tools/list", 2)
    assert session.call("step.open")["tools"] == before["tools"]
    server.order(["echo", "new"])
    call(session, "echo", {"announce": True})
    until(lambda: list(listed(session)) == ["echo", "new"])
    assert seen(session, "old", step=before["step"])["name"] == "old"
    assert call(session, "new", step=before["step"])["output"].startswith("unsupported call")


def test_a_collision_that_comes_with_a_list(connect, mock):
    server = mock()
    tables = {"m": server.table(required=True)}
    rival = [{"name": "echo", "namespace": "mcp__m"}]
    lenient = connect(tables, dynamic_tools=rival)
    states = [entry["state"] for entry in lenient.call("tool.explain", name="echo")["tools"]]
    assert states == ["listed", "collision"] and seen(lenient)

    session = connect(tables, dynamic_tools=rival, strict_collisions=True)
    for _ in range(2):
        with pytest.raises(RpcError, match=r"tool_collision: .*MCP server 'm' and the client"):
            menu(session)
        assert session.output("echo hi") == "hi\n"
    session.call("session.update", dynamic_tools=[])
    assert listed(session) and seen(session)


def test_a_strict_session_survives_a_change_that_collides(connect, mock):
    server = mock()
    rival = [{"name": "new", "namespace": "mcp__m"}]
    tables = {"m": server.table(required=True)}
    session = connect(tables, dynamic_tools=rival, strict_collisions=True)

    def collides():
        try:
            return not menu(session)
        except RpcError as error:
            return error.code == "tool_collision"

    assert not collides()
    server.order(["echo", "new"])
    call(session, "echo", {"announce": True})
    until(collides)
    server.order(["echo"])
    assert seen(session, "echo", {"announce": True})
    until(lambda: not collides())


def test_results(connect, mock):
    session = connect({"m": mock().table()}, provider={"image_details": ["low"]})
    words = {"type": "text", "text": "a\r\nb"}
    link = {"type": "resource_link", "uri": "mock://x", "name": "x"}
    raw = {"content": [words, PNG, link], "_meta": {"k": None}}
    result = returning(session, raw)
    header, *items = result["item"]["output"]
    assert re.fullmatch(r"Wall time: \d+\.\d{4} seconds\nOutput:", header["text"])
    image = {"type": "input_image", "image_url": URL}
    assert items[:2] == [{"type": "input_text", "text": "a\r\nb"}, image]
    assert json.loads(items[2]["text"]) == link and result["mcp"] == raw

    structured = {"content": [words], "structuredContent": {"é": [2**70, None]}}
    assert returning(session, structured)["output"].endswith(f'Output:\n{{"é":[{2**70},null]}}')
    assert returning(session, structured | {"content": [PNG]})["output"][1] == image

    failed = returning(session, {"content": [words], "isError": True})
    assert (failed["status"], failed["output"][1]["text"]) == ("failed", "a\r\nb")
    for extra in ({}, {"retry": 5}):
        error = {"content": [words], "structuredContent": extra, "isError": True}
        said = [item["text"] for item in returning(session, error)["output"][1:]]
        assert said == ["a\r\nb", *(['{"retry":5}'] if extra else [])]
    assert "bad idea" in call(session, "echo", {"error": "bad idea"})["output"]
    assert "not valid MCP" in returning(session, {"content": "words"})["output"]
    assert returning(session, {"content": [PNG | {"mimeType": "image/jpg"}]})["output"][1] == image
    for odd in ({"data": "PHN2Zz4="}, {"data": "?"}, {"type": "audio", "data": "SUQz"}):
        assert "left out" in text(returning(session, {"content": [PNG | odd]}))
    deep = json.loads("[" * 150 + "]" * 150)
    assert returning(session, {"content": [], "structuredContent": {"a": deep}})["mcp"]["truncated"]
    half_an_emoji = {"content": [{"type": "text", "text": "cut \ud83d"}]}
    assert text(returning(session, half_an_emoji)).startswith("cut ")


def test_a_long_result_is_cut_and_kept_in_a_file(connect, mock):
    session = connect({"m": mock().table()})
    result = call(session, "echo", {"repeat": 20_000})
    assert "tokens truncated…" in text(result) and len(text(result)) < 41_000
    assert len(result["mcp"]["content"][0]["text"]) == 100_000
    path = re.search(r"Full output: (\S+)", text(result))[1]
    assert session.output(f"wc -l < {path}") == "20000\n"
    raw = call(session, "echo", {"repeat": 1_000_000})["mcp"]
    assert raw["truncated"] and len(json.dumps(raw)) < 100_000


def test_a_server_that_wants_another_round(connect, mock):
    session = connect({"m": mock(modern=True).table()})
    assert seen(session, "echo", {"state": "ticket"})["requestState"] == "ticket"
    asks = {"resultType": "input_required", "inputRequests": {"a": {"method": "roots/list"}}}
    assert "asks the user for input" in returning(session, asks)["output"]


def test_the_resource_tools_are_there_only_with_a_server(connect, mock):
    def names(session):
        return [entry.get("name") for entry in session.call("step.open")["tools"]]

    server = mock()
    found = names(connect({"m": server.table()}))
    after_patch = found.index("apply_patch") + 1
    assert found[after_patch : after_patch + 3] == RESOURCE_TOOLS
    for session in (
        connect({}),
        connect({"m": server.table(enabled=False)}),
        connect({"m": server.table()}, features={"mcp_resources": False}),
    ):
        assert not set(RESOURCE_TOOLS) & set(names(session))
        assert explained(session, "read_mcp_resource")["state"] == "off"


def test_resources_are_paged(connect, mock):
    session = connect({"m": mock().table(), "dead": mock(name="dead", fail="no").table()})

    def listing(**arguments):
        return json.loads(session.tool("list_mcp_resources", arguments)["output"])

    one, two = ({"server": "m", "name": name, "uri": f"mock://{name}"} for name in ("one", "two"))
    assert listing(server="m") == {"server": "m", "resources": [one], "nextCursor": "two"}
    assert listing(server="m", cursor="two") == {"server": "m", "resources": [two]}
    everything = listing()
    assert everything["resources"] == [one, two] and list(everything["errors"]) == ["dead"]
    assert "needs the `server`" in session.tool("list_mcp_resources", {"cursor": "two"})["output"]
    for server, why in [("nobody", "there are: m, dead"), ("m", "no such method")]:
        result = session.tool("read_mcp_resource", {"server": server, "uri": "mock://one"})
        assert result["status"] == "failed" and why in result["output"]


@pytest.mark.parametrize(("modern", "pages"), [(False, ["one"]), (True, ["one", ""])])
def test_an_empty_cursor_ends_a_list_only_in_the_older_protocol(connect, mock, modern, pages):
    session = connect({"m": mock(cursor="", modern=modern).table()})
    listing = json.loads(session.tool("list_mcp_resources", {"server": "m"})["output"])
    assert [resource["name"] for resource in listing["resources"]] == pages
