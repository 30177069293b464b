"""Hooks and settings that restrict: each works as meant, is refused, or is said to do nothing."""

import json

import pytest

import corral
from harness import RpcError

BLOCK = {"type": "command", "command": "echo guarded >&2; exit 2"}
PATCH = "*** Begin Patch\n*** Add File: new\n+\n*** End Patch\n"


def saying(**fields):
    return {"type": "command", "command": f"echo '{json.dumps({'hookSpecificOutput': fields})}'"}


@pytest.fixture
def guarded(configured, workspace):
    def open_session(matcher, *handlers, event="PreToolUse", others=None, **settings):
        groups = [{"matcher": matcher, "hooks": handlers or [BLOCK]}]
        document = {"hooks": {event: groups, **(others or {})}}
        (configured.config / "hooks.json").write_text(json.dumps(document))
        return configured.session(cwd=str(workspace), **settings)

    return open_session


@pytest.mark.parametrize("matcher", ["Write", "^Write$", "MultiEdit", "apply-patch", "write_file"])
def test_the_names_of_a_patch(guarded, workspace, matcher):
    session = guarded(matcher)
    patched = session.call("tool.call", call_id="p", name="apply_patch", input=PATCH)
    assert patched["status"] == "blocked"
    assert session.exec(f"apply_patch <<'EOF'\n{PATCH}EOF")["status"] == "blocked"
    assert not (workspace / "new").exists()
    assert session.exec("true")["status"] == "completed"


def test_a_tool_that_really_has_the_name_takes_the_hook(guarded, kit):
    session = guarded("shell|deploy")
    assert session.exec("true")["status"] == "blocked"
    session.call("session.update", dynamic_tools=[kit.tool("shell"), kit.tool("deploy")])
    assert session.exec("true")["status"] == "completed"
    assert {session.tool(name, {})["status"] for name in ("shell", "deploy")} == {"blocked"}
    assert (
        guarded("Edits", dynamic_tools=[kit.tool("Edits")]).tool("Edits", {})["status"] == "blocked"
    )


@pytest.mark.parametrize(("matcher", "status"), [("write_stdin", "blocked"), ("x|.*", "failed")])
def test_input_is_checked_by_a_hook_that_names_it(guarded, matcher, status):
    assert guarded(matcher).tool("write_stdin", {"session_id": 1})["status"] == status


def test_spawning_has_the_names_that_codex_gives_it(guarded):
    session = guarded("Agent", features={"collaboration": True})
    arguments = {"task_name": "a", "message": "b"}
    assert session.tool("spawn_agent", arguments, namespace="collaboration")["status"] == "blocked"


@pytest.mark.parametrize(("matcher", "status"), [("Bash", "completed"), ("shell", "rejected")])
def test_a_loose_match_approves_nothing(guarded, matcher, status):
    allow = saying(decision={"behavior": "allow"})
    session = guarded(matcher, allow, event="PermissionRequest", approval="untrusted")
    session.client.handlers["approval.request"] = lambda _: {"decision": "denied"}
    assert session.exec("true")["status"] == status


def test_the_keys_of_codex_work(guarded):
    windows = {"command_windows": "a", "commandWindows": "a", "timeout": None}
    talks = saying(additionalContext="x" * 100) | windows | {"additionalContextLimit": 2}
    breaks = {"type": "command", "command": "exit 1"}
    result = guarded("Bash", talks, breaks | {"onFailure": "continue"}).exec("true")
    assert result["status"] == "completed"
    assert result["context"] == ["xxxxxxxx\n(cut at additionalContextLimit)"]
    assert guarded("Bash", breaks | {"onFailure": "block"}).exec("true")["status"] == "blocked"
    assert guarded("Bash", BLOCK | {"onFailure": "continue"}).exec("true")["status"] == "blocked"


def test_what_has_no_effect_is_said(guarded, kit, configured, workspace, caplog):
    handlers = [{"type": "prompt", "prompt": "Is it safe?"}, BLOCK | {"id": 7}]
    allowed = ["exec_command", "view-image"]
    session = guarded("Bash|Read|deploy", *handlers, others={"Stop": [{}]}, allowed_tools=allowed)
    assert session.exec("true")["status"] == "blocked"
    warnings = session.call("session.update")["warnings"]
    said = (
        "prompt hook",
        "'id' is ignored",
        "for Stop",
        "Read matches only",
        "'deploy'",
        "view_image",
    )
    assert all(part in text for part, text in zip(said, warnings, strict=True))
    listed = kit.explain(session, None)
    assert [entry["reason"] for entry in listed if entry["state"] == "warning"] == warnings
    with corral.connect(str(configured.socket)) as client, client.session(cwd=workspace):
        assert "prompt hook" in caplog.text
    assert guarded("Bash|Edit|Write|shell|view_.*").call("session.update") == {}


@pytest.mark.parametrize("entry", ["$TOKEN", "A=1", "A, B", "^AWS", "AWS_.*", "A\u200b", "A ", ""])
def test_a_variable_to_drop_is_a_name(open_session, entry):
    with pytest.raises(RpcError, match="would match no variable"):
        open_session(profile={"env": {"drop": [entry]}})


def test_a_variable_is_dropped_in_any_case(open_session):
    env = {"CLOUD_REGION": "north", "KEPT": "yes", "PATH": "/usr/bin:/bin"}
    session = open_session(env=env, profile={"env": {"drop": ["cloud_*"]}})
    assert session.exec("echo [$CLOUD_REGION$KEPT]")["output"].endswith("[yes]\n")


@pytest.mark.parametrize("key", ["deny", "read_only"])
def test_a_path_that_restricts_is_one_plain_path(open_session, workspace, key):
    for entry in ("key\u200b", "my\xa0key", "'key'", "a, b", "Read(./key)", "file:///key"):
        with pytest.raises(RpcError, match=r"holds the character|one plain path"):
            open_session(profile={"files": {key: [entry]}})
    (workspace / "a, b").touch()
    assert open_session(profile={"files": {key: ["a, b"]}}).run("echo >'a, b'")["exit_code"]


def test_a_network_rule_that_cannot_hold_is_said_to(configured):
    (configured.config / "rules").mkdir()
    path = configured.config / "rules/a.rules"
    path.write_text('network_rule("a.example", "https", "prompt")')
    wide, none, narrow = (
        configured.session(profile=profile).call("session.update")
        for profile in ({"network": {"allow": ["*.example"]}}, "danger-full-access", "workspace")
    )
    path.unlink()
    assert "the profile allows it" in wide["warnings"][0] and "no sandbox" in none["warnings"][0]
    assert narrow == {}


@pytest.mark.parametrize(
    ("settings", "meant"),
    [
        ({"allowedTools": []}, "allowed_tools"),
        ({"features": {"apply-patch": False}}, "apply_patch"),
        ({"approval": "on_request"}, "on-request"),
    ],
)
def test_a_misspelt_setting_gets_the_right_spelling(open_session, settings, meant):
    with pytest.raises(RpcError, match=f"Did you mean `{meant}`"):
        open_session(**settings)
