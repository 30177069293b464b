"""What a server's table and the hooks restrict, under the names that people give its tools."""

import json

import pytest

from harness import until
from mcp_client.helpers import call, explained, listed, menu, seen


def hinted(name, **hints):
    return {"name": name, "inputSchema": {"type": "object"}, "annotations": hints}


def warnings(session):
    entries = session.call("tool.explain")["tools"]
    return [entry["reason"] for entry in entries if entry["state"] == "warning"]


@pytest.fixture
def hook(daemon, configure):
    def write(*groups):
        path.write_text(json.dumps({"hooks": {"PreToolUse": groups}}))

    path = daemon.config / "hooks.json"
    yield write
    path.unlink()


def test_disabled_tools_under_other_spellings(connect, mock):
    entries = {
        "wipe": "Wipe",
        "drop": "mcp__m__drop",
        "cut-off": "m.cut_off",
        "purge": "purge\u200b ",
        "delete_all": "delete_*",
        "destroy": "destory",
        "one": "one, two",
        "Twin": "Twin",
    }
    server = mock(*entries, "two", "twin", "echo", "tool1", "get_page")
    unmatched = ["tool2", "Later", "set_page"]
    session = connect({"m": server.table(disabled_tools=[*entries.values(), *unmatched])})
    assert sorted(listed(session)) == ["echo", "get_page", "tool1", "twin"]
    assert call(session, "wipe")["output"].startswith("unsupported call")
    assert "'Wipe'" in explained(session, "wipe")["reason"]
    assert [text.split("'")[1] for text in warnings(session)] == sorted(unmatched)
    server.order(["echo", "later", "new"])
    call(session, arguments={"announce": True})
    until(lambda: "new" in listed(session))
    assert "later" not in listed(session)


def test_enabled_tools_is_exact_and_gives_the_spelling(connect, mock):
    session = connect({"m": mock("echo", "wipe").table(enabled_tools=["echo", "Wipe"])})
    assert list(listed(session)) == ["echo"]
    (warning,) = warnings(session)
    assert "the nearest is 'wipe'" in warning


def test_approval_modes(connect, mock):
    reads, tame = (
        hinted("reads", readOnlyHint=True),
        {"destructiveHint": False, "openWorldHint": False},
    )
    server = mock(
        "writes", "free", reads, hinted("peeks", readOnlyHint=True), hinted("tame", **tame)
    )
    modes = {"free": "approve", "Peeks": "prompt", "Writes": "approve", "tame": "auto"}
    tools = {name: {"approval_mode": mode} for name, mode in modes.items()}
    session = connect({"m": server.table(default_tools_approval_mode="writes", tools=tools)})
    refused = [name for name in listed(session) if call(session, name)["status"] == "rejected"]
    assert refused == ["peeks", "writes"]
    assert len(server.heard("tools/call")) == 3

    asked, decisions = [], iter(["denied", "approved_for_session"])
    session.client.handlers["approval.request"] = lambda request: (
        asked.append(request) or {"decision": next(decisions)}
    )
    session.call("session.update", approval="on-request")
    statuses = [call(session, "writes", {"a": 1})["status"] for _ in range(3)]
    assert statuses == ["rejected", "completed", "completed"]
    assert [request["kind"] for request in asked] == ["tool", "tool"]
    assert "'writes'" in asked[0]["summary"] and '{"a": 1}' in asked[0]["summary"]


def test_a_table_of_codex_loads(connect, mock):
    server = mock()
    table = server.table(
        name="Mock",
        startup_timeout_ms=20_000,
        env_vars=[{"name": "SAMPLE", "source": "local"}],
        auth="oauth",
        tools={"echo": {"output_token_limit": 50}},
    )
    servers = {"m": table, "far": server.table(environment_id="remote")}
    session = connect(servers, env={"SAMPLE": "yes"})
    assert listed(session) and list(menu(session)) == ["mcp__m"]
    assert "environment_id" in explained(session, "mcp__far")["reason"]
    assert "OAuth" in warnings(session)[0]
    assert len(call(session, arguments={"repeat": 1000})["output"][1]["text"]) < 600
    del table["tools"]
    assert seen(connect({"m": table}, env={"SAMPLE": "yes"}))["env"]["SAMPLE"] == "yes"


def test_matchers_for_a_servers_tools(connect, mock, hook):
    names = ["do-it", "mcp__my-docs__do-it", "mcp__my-docs", "mcp__my-docs__.*", "mcp__*__do_it"]
    names += ["mcp__My_Docs__do_it", "mcp__my_docs__do_ti", "mcp__my_docs.do_it", "mcp__other__.*"]
    names[:0] = ["mcp__(a|(my-docs|b))__do.*"]
    notes = [json.dumps({"hookSpecificOutput": {"additionalContext": name}}) for name in names]
    handlers = [{"type": "command", "command": f"echo '{note}'"} for note in notes]
    hook(*({"matcher": n, "hooks": [h]} for n, h in zip(names, handlers, strict=True)))
    session = connect({"my-docs": mock("do-it").table()})
    assert call(session, "do_it", server="my_docs")["context"] == names[:-1]
    (warning,) = warnings(session)
    assert "mcp__other__.*" in warning


def test_a_hook_that_is_an_mcp_tool(connect, mock, hook):
    server = mock()
    answer = {"content": [{"type": "text", "text": '{"decision": "block", "reason": "no"}'}]}
    given = {"result": "${tool_input.command}", "about": ["${tool_input}", "a ${tool_name}"]}
    handler = {"type": "mcp_tool", "server": "m", "tool": "echo", "input": given}
    hook({"matcher": "Bash", "hooks": [handler]})
    session = connect({"m": server.table(disabled_tools=["echo"])})
    assert "hook: no." in session.exec(json.dumps(answer))["output"]
    about = server.wait("tools/call")["params"]["arguments"]["about"]
    assert about == [{"command": json.dumps(answer)}, "a Bash"]
    assert session.exec('{"content": []}')["status"] == "completed"
    assert session.exec('{"content": [], "isError": true}')["status"] == "blocked"
    assert "there is no MCP server 'm'" in connect({}).exec("true")["output"]
