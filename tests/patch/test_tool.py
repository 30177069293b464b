"""The tool's place in the menu, its events, the heredoc form, and hooks."""

import json
import shlex

import pytest

from patch.helpers import add, apply, contents, fill, heredoc, patch, update


def entry(session):
    return next((e for e in session.call("step.open")["tools"] if e["name"] == "apply_patch"), None)


def command(call_id, cmd):
    arguments = json.dumps({"cmd": cmd})
    return {"type": "function_call", "call_id": call_id, "name": "exec_command"} | {
        "arguments": arguments
    }


def test_both_forms(open_session, workspace):
    assert entry(open_session())["format"]["syntax"] == "lark"
    session = open_session(provider={"freeform": False})
    assert entry(session)["parameters"]["required"] == ["input"]
    result = session.tool("apply_patch", {"input": patch(add("a", "x"))})
    assert result["item"]["type"] == "function_call_output"
    assert contents(workspace) == {"a": b"x\n"}
    assert "failed to parse function arguments" in session.tool("apply_patch", {})["output"]


@pytest.mark.parametrize(
    "settings",
    [
        {"features": {"apply_patch": False}},
        {"restricted": True},
        {"allowed_tools": ["exec_command"]},
    ],
)
def test_a_heredoc_is_no_way_to_a_tool_that_is_off(open_session, workspace, settings):
    session = open_session(**settings)
    assert entry(session) is None
    assert session.run(heredoc(add("a")))["exit_code"] and contents(workspace) == {}


def test_several_environments(open_session, root):
    fill(root, {"one/k": "", "two/k": ""})
    environments = [{"id": name, "cwd": str(root / name)} for name in ("one", "two")]
    session = open_session(environments=environments)
    assert "Environment ID" in entry(session)["description"]
    apply(session, add("a"))
    apply(session, "*** Environment ID: two", add("b"))
    session.exec(heredoc(add("c")), environment_id="two")
    assert "no environment 'x'" in apply(session, "*** Environment ID: x", add("e"))["output"]
    session.call("session.update", provider={"freeform": False})
    session.tool("apply_patch", {"input": patch(add("d")), "environment_id": "two"})
    assert [sorted(contents(root / name)) for name in ("one", "two")] == [list("ak"), list("bcdk")]
    assert b"b/d" in session.call("patch.diff", environment_id="two")["diff"]


@pytest.mark.parametrize(
    ("line", "status"), [(add("a"), "completed"), (update("a", "+x"), "failed"), ("?", "failed")]
)
def test_events(session, client, line, status):
    apply(session, line)
    client.event("call.finish")
    types = [event["type"] for event in client.events]
    assert types == ["call.start", "patch.begin", "patch.end", "call.finish"]
    assert client.event("patch.end")["status"] == status
    paths = [change["path"] for change in client.event("patch.begin")["changes"]]
    assert paths == ([] if line == "?" else ["a"])


def test_a_heredoc_runs_no_shell(session, client, workspace):
    fill(workspace, {"w/sub/k": ""})
    result = session.exec(heredoc(add("h", "$(x)"), before="cd sub && "), workdir="w")
    assert result["output"].startswith("Wall time: 0.0000 seconds\nOutput:\nExit code: 0\n")
    assert result["output"].endswith("Success. Updated the following files:\nA h\n")
    assert result["exec"]["exit_code"] == 0
    for cmd in (
        heredoc(update("no", "+x")),
        heredoc(add("x"), before="cd no && "),
        patch(add("x")),
    ):
        assert session.exec(cmd)["output"].startswith("apply_patch verification failed: ")
    assert contents(workspace) == {"w/sub/k": b"", "w/sub/h": b"$(x)\n"}
    assert "exec.begin" not in [event["type"] for event in client.events]


def test_a_heredoc_runs_alone_and_in_order(session):
    items = [
        command("1", "sleep 0.2; echo a > f"),
        command("2", heredoc(update("f", "-a", "+b"))),
        command("3", heredoc(update("f", "-b", "+c"))),
        command("4", "cat f"),
    ]
    results = session.call("step.dispatch", step=session.call("step.open")["step"], items=items)
    assert results["results"][3]["exec"]["output"] == "c\n"


@pytest.fixture
def hooked(start_daemon):
    daemon = start_daemon()

    def open_session(*hooks, **settings):
        table = {}
        for event, matcher, script in hooks:
            group = {"matcher": matcher, "hooks": [{"type": "command", "command": script}]}
            table.setdefault(event, []).append(group)
        fill(daemon.config, {"hooks.json": json.dumps({"hooks": table})})
        return daemon.session(**settings)

    return open_session


def rewrites(text):
    answer = {"hookEventName": "PreToolUse", "permissionDecision": "allow"}
    answer["updatedInput"] = {"command": text}
    return f"printf %s {shlex.quote(json.dumps({'hookSpecificOutput': answer}))}"


@pytest.mark.parametrize("matcher", ["apply_patch", "Edit"])
def test_no_form_dodges_a_hook(hooked, workspace, matcher):
    fill(workspace, {"vault/k": ""})
    session = hooked(
        ("PreToolUse", matcher, "! grep -q 'File: vault/' || { echo no >&2; exit 2; }")
    )
    results = [
        apply(session, add("vault/x")),
        session.exec(heredoc(add("vault/x"))),
        session.exec(heredoc(add("x"), before="cd vault && ")),
        session.exec(heredoc(add("x")), workdir="vault"),
        session.exec(heredoc(add("x"), before="true; cd vault\n") + "\necho"),
        session.exec(heredoc(add("fine"))),
        session.exec(heredoc(add("too")) + "\necho"),
    ]
    assert [result["status"] for result in results] == ["blocked"] * 5 + ["completed"] * 2
    assert sorted(contents(workspace)) == ["fine", "too", "vault/k"]


def test_hooks_see_a_heredoc_as_both_tools(hooked, root):
    events = ("PreToolUse", "PermissionRequest", "PostToolUse")
    session = hooked(*((e, "", "(cat; echo) >> ../seen") for e in events), approval="untrusted")
    session.client.handlers["approval.request"] = lambda _: {"decision": "approved"}
    session.run(heredoc(add("a")))
    seen = [json.loads(line) for line in (root / "seen").read_text().splitlines()]
    assert [(each["hook_event_name"], each["tool_name"]) for each in seen] == [
        ("PreToolUse", "Bash"),
        *((event, "apply_patch") for event in events),
        ("PostToolUse", "Bash"),
    ]
    assert seen[1]["tool_input"] == {"command": patch(add("a"))}


def test_commands_that_a_hook_turns_into_patches(hooked, workspace):
    fill(workspace, {"f": ""})
    session = hooked(
        ("PreToolUse", "Bash", rewrites(heredoc(add("never")))),
        ("PreToolUse", "Edit", rewrites(patch(update("f", "+x")))),
    )
    items = [command(str(n), "true") for n in range(4)]
    session.call("step.dispatch", step=session.call("step.open")["step"], items=items)
    assert contents(workspace) == {"f": b"x\n" * 4}
    types = [event["type"] for event in session.client.events if event["type"].startswith("patch")]
    assert types == ["patch.begin", "patch.end"] * 4
