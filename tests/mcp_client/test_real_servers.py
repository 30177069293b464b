import json
import re
import shutil
import socket
from pathlib import Path

import pytest

from harness import until
from mcp_client.helpers import begin, call, explained, listed, menu, text
from pictures import URL

VERSIONS = ["2025-11-25", "2026-07-28"]
PROJECT = Path(__file__).parents[2]


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_a_server_on_the_python_sdk(connect, sdk_server, daemon, root, transport, version):
    table, _ = sdk_server(transport, version)
    session = connect({"m": table}, env=daemon.env | {"SAMPLE_TOKEN": "sesame"})
    assert text(call(session, "version")) == version
    assert "$defs" in listed(session)["mirror"]["parameters"]

    result = call(session, "mirror", {"point": {"x": 2, "y": None}})
    assert result["output"].endswith('\nOutput:\n{"x":-2,"y":null}')
    assert result["mcp"]["structuredContent"] == {"x": -2, "y": None}
    image = call(session, "picture")["output"][1]
    assert image["image_url"] == URL
    assert call(session, "broken")["status"] == "failed"

    def resource(tool, **arguments):
        return json.loads(session.tool(tool, arguments)["output"])

    [found] = resource("list_mcp_resources")["resources"]
    assert (found["server"], found["uri"]) == ("m", "note://plain")
    [found] = resource("list_mcp_resource_templates")["resourceTemplates"]
    assert found["uriTemplate"] == "note://about/{topic}"
    read = resource("read_mcp_resource", server="m", uri="note://about/cats")
    assert read["contents"][0]["text"] == "about cats"

    hanging = begin(session, "hang", call_id="hang")
    until((root / "hanging").exists)
    session.call("tool.cancel", call_id="hang")
    assert session.client.answer(hanging)["status"] == "aborted"
    until((root / "cancelled").exists)

    assert text(call(session, "grow", {"name": "added"})) == "grown"
    until(lambda: "added" in listed(session))
    assert text(call(session, "added")) == "new"


def test_an_http_server_that_restarts_or_refuses(connect, sdk_server, daemon):
    table, child = sdk_server("http", VERSIONS[0])
    session = connect({"m": table}, env=daemon.env | {"SAMPLE_TOKEN": "sesame"})
    assert text(call(session, "version"))
    child.kill()
    child.wait()
    sdk_server("http", VERSIONS[0])
    assert text(call(session, "version"))

    wrong = connect({"m": table}, env=daemon.env | {"SAMPLE_TOKEN": "guess"})
    assert "401 Unauthorized" in call(wrong, "version")["output"]
    assert "no variable SAMPLE_TOKEN" in explained(connect({"m": table}), "mcp__m")["reason"]

    table = {"url": table["url"], "env_http_headers": {"Authorization": "A", "X-Team": "B"}}
    by_variables = connect({"m": table}, env=daemon.env | {"A": "Bearer sesame", "B": "blue"})
    assert text(call(by_variables, "version"))
    spoilt = connect({"m": table}, env=daemon.env | {"A": "Bearer se\nsame"})
    reason = explained(spoilt, "mcp__m")["reason"]
    assert "'authorization'" in reason and "Bearer" not in reason


def test_an_http_server_that_is_down(connect):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        session = connect({"m": {"url": f"http://127.0.0.1:{bound.getsockname()[1]}/?key=secret"}})
        output = call(session)["output"]
        assert "cannot be reached" in output and "secret" not in output
        assert menu(session) == {}


def test_the_reference_server(connect):
    version = re.search(r"EVERYTHING_VERSION := (\S+)", (PROJECT / "Makefile").read_text())[1]
    program = PROJECT / f"build/server-everything-{version}/node_modules/.bin/mcp-server-everything"
    if not (program.exists() and shutil.which("node")):
        pytest.skip("needs npm, and `make test-servers`")
    session = connect({"m": {"command": str(program), "args": ["stdio"], "required": True}})
    assert {"echo", "get_sum", "get_tiny_image"} <= menu(session)["mcp__m"].keys()
    tools = session.call("tool.explain", name="mcp__m")["tools"]
    assert {tool["state"] for tool in tools} == {"listed"}

    assert "5" in text(call(session, "get_sum", {"a": 2, "b": 3}))
    assert "failed to parse" in call(session, "get_sum", {"a": "two", "b": 3})["output"]
    assert "input_image" in [item["type"] for item in call(session, "get_tiny_image")["output"]]
    weather = call(session, "get_structured_content", {"location": "Chicago"})
    assert json.loads(weather["output"].split("\n", 2)[2]) == weather["mcp"]["structuredContent"]
    assert "resource_link" in call(session, "get_resource_links", {"count": 1})["output"][2]["text"]

    first = json.loads(session.tool("list_mcp_resources", {})["output"])["resources"][0]
    read = session.tool("read_mcp_resource", {"server": "m", "uri": first["uri"]})
    assert read["mcp"]["contents"][0]["uri"] == first["uri"]
