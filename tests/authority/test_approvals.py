"""Requests, decisions and hooks."""

import json
import shlex

import pytest

from authority.tools import ESCALATED, adding, answer, put_rules, writing
from harness import RpcError
from sandbox.tools import fails, put


@pytest.fixture
def session(open_session):
    return open_session(approval="on-request")


def test_a_request_shows_command_folder_and_grant(session, workspace, outside):
    (workspace / "link").symlink_to(outside)
    asked = answer(session, "approved")
    session.output("touch link/new", justification="To save it", **adding(writing("link")))
    [request] = asked
    assert request["command"][1:] == ["-c", "touch link/new"]
    assert (request["cwd"], request["grant"]) == (str(workspace), writing(outside))
    assert (request["justification"], request["sandboxed"]) == ("To save it", True)
    for shown in ("'touch link/new'", f"Folder: {workspace}", json.dumps(writing(outside))):
        assert shown in request["summary"]


def test_an_escalation_shows_the_real_folder(session, workspace, outside):
    (workspace / "docs").symlink_to(outside)
    asked = answer(session, "denied")
    session.exec("touch new", workdir="docs", **ESCALATED)
    assert (asked[0]["cwd"], asked[0]["sandboxed"]) == (str(outside), False)


@pytest.mark.parametrize("text", ["a\rb\x1b[2K", "a\nb", "\u202eab\x9b", "it's\t\\", "$'a\\nb'"])
def test_control_characters_are_shown_exactly(text, session):
    asked = answer(session, "denied")
    session.exec(text, justification=text, **ESCALATED)
    shown = asked[0]["command"][-1]
    assert shown.isprintable() and asked[0]["justification"] == shown
    assert all(line.isprintable() for line in asked[0]["summary"].split("\n"))
    assert bytes.fromhex(session.output(f"printf %s {shown} | od -An -tx1")) == text.encode()


def test_approved_is_for_once_and_for_that_grant_alone(session, outside, root):
    asked = answer(session, "approved")
    ran = session.run(f"touch {outside}/new; touch {root}/new", **adding(writing(outside)))
    assert ((outside / "new").exists(), (root / "new").exists()) == (True, False)
    assert ran["sandbox"]["profile"] == "workspace"
    assert fails(session, f"touch {outside}/new")
    session.output("true", **adding(writing(outside)))
    assert len(asked) == 2


def test_a_remembered_grant_is_for_every_later_command(session, open_session, outside):
    asked = answer(session, "approved_for_session")
    session.output("true", **adding(writing(outside)))
    session.output(f"touch {outside}/a")
    session.output(f"touch {outside}/b", **adding(writing(outside)))
    program = session.start("touch", f"{outside}/c")
    assert session.call("process.wait", process_id=program)["exit_code"] == 0
    session.call("session.update", linger=0)
    session.output(f"touch {outside}/d")
    assert len(asked) == 1
    assert fails(open_session(), f"touch {outside}/e")
    session.call("session.update", profile="read-only")
    assert fails(session, f"touch {outside}/e")


def test_a_remembered_grant_on_a_protected_path_is_not_asked_again(open_session, workspace):
    for name in "ab":
        put(workspace / "vendor" / name)
    session = open_session(approval="on-request", profile={"files": {"read_only": ["vendor"]}})
    asked = answer(session, "approved_for_session")
    for name in "abab":
        session.output(f"echo >vendor/{name}", **adding(writing(f"vendor/{name}")))
    assert len(asked) == 2


def test_a_granted_path_that_has_gone_spoils_no_later_grant(session, outside, root):
    (root / "brief").mkdir()
    session.call("session.grant", grant=writing(root / "brief"))
    session.output(f"touch {root}/brief")
    (root / "brief").rmdir()
    session.call("session.grant", grant=writing(outside))
    session.output(f"touch {outside}/new")


def test_a_remembered_command_is_that_command_in_that_place(open_session, workspace):
    (workspace / "sub").mkdir()
    places = [{"id": "safe"}, {"id": "open", "profile": "danger-full-access"}]
    session = open_session(approval="untrusted", environments=places)
    asked = answer(session, "approved_for_session")
    for count, more in enumerate([{}, {"workdir": "sub"}, ESCALATED, {"environment_id": "open"}]):
        session.output("true", **more)
        session.output("true", **more)
        assert len(asked) == count + 1


@pytest.mark.parametrize("approval", ["never", {"granular": {}}], ids=str)
def test_an_old_yes_does_not_overrule_a_stricter_policy(approval, session):
    answer(session, "approved_for_session")
    session.output("true", **ESCALATED)
    session.call("session.update", approval=approval)
    assert session.exec("true", **ESCALATED)["status"] == "rejected"


def test_always_holds_in_a_new_daemon(start_daemon, outside, root):
    first = start_daemon()
    session = first.session(approval="untrusted")
    asked = answer(session, "approved_always")
    session.output("touch a", prefix_rule=["touch"], **adding(writing(outside)))
    session.output(f"mkdir {root}/b", prefix_rule=["mkdir"], **ESCALATED)
    assert "Always would allow: touch ..., in the sandbox" in asked[0]["summary"]
    assert "Always would allow: mkdir ..., with no sandbox" in asked[1]["summary"]
    first.stop()

    second = start_daemon()
    session = second.session(approval="untrusted")
    asked = answer(session, "denied")
    session.output(f"touch {outside}/new")
    session.output(f"mkdir {root}/c", **ESCALATED)
    assert asked == []
    assert session.exec("touch a", **ESCALATED)["status"] == "rejected"
    (root / "other").mkdir()
    assert fails(second.session(cwd=str(root / "other")), f"touch {outside}/new")


@pytest.mark.parametrize("prefix", [["bash"], ["bash", "-c"], ["python3"], ["env"], ["git"]])
def test_always_is_never_as_broad_as_an_interpreter(prefix, session):
    asked = answer(session, "denied")
    session.exec(shlex.join(prefix), prefix_rule=prefix, **ESCALATED)
    assert asked[0]["prefix_rule"] is None
    assert asked[0]["decisions"] == ["approved", "approved_for_session", "denied", "abort"]


def test_an_always_that_cannot_be_saved_holds_for_the_session(own, outside):
    session = own.session(approval="on-request")
    (own.config / "rules/default.rules").mkdir(parents=True)
    answer(session, "approved_always")
    session.output("true", **adding(writing(outside)))
    assert "default.rules" in session.client.event("approval.unsaved")["error"]
    session.output(f"touch {outside}/new")


@pytest.mark.parametrize(
    ("reply", "status", "said"),
    [
        ({"result": {"decision": "denied", "reason": "not now"}}, "rejected", "by user: not now"),
        ({"result": {"decision": "abort"}}, "aborted", "aborted by user"),
        ({"result": {"decision": "yes"}}, "rejected", "'yes'"),
        ({"result": "approved"}, "rejected", "decision"),
        ({"result": None}, "rejected", "decision"),
        ({"error": {"code": "unknown_method", "message": "no handler"}}, "rejected", "no handler"),
    ],
)
def test_anything_but_a_yes_runs_nothing(reply, status, said, session, client, workspace):
    call = session.begin("exec_command", {"cmd": "touch f", **ESCALATED})
    client.reply(client.request()[0], **reply)
    result = client.answer(call)
    assert (result["status"], list(workspace.iterdir())) == (status, [])
    assert said in result["output"]


@pytest.mark.parametrize(
    ("more", "said"),
    [
        (adding({"file_system": {}}), "unknown field `file_system`"),
        (adding(writing("/no/such/folder")), "name the folder above"),
        (adding(writing("~/.config/corral")), "no grant can open"),
        (adding(writing("/proc/sys")), "belongs to the kernel"),
        ({"additional_permissions": writing("/")}, "go together"),
        ({"justification": "why not"}, "needs sandbox_permissions"),
    ],
)
def test_a_bad_request_reaches_no_person(more, said, session):
    asked = answer(session, "approved")
    result = session.exec("true", **more)
    assert (result["status"], asked) == ("failed", [])
    assert said in result["output"]


def test_a_justification_beside_use_default_is_harmless(session):
    assert session.output("echo x", sandbox_permissions="use_default", justification="a") == "x\n"


def test_a_granted_folder_swapped_for_a_link_while_waiting(session, client, root, outside):
    (root / "shown").mkdir()
    arguments = {"cmd": f"touch {outside}/new", **adding(writing(root / "shown"))}
    call = session.begin("exec_command", arguments)
    request = client.request()[0]
    (root / "shown").rmdir()
    (root / "shown").symlink_to(outside)
    client.reply(request, {"decision": "approved"})
    assert "has become a link" in client.answer(call)["output"]
    assert not (outside / "new").exists()


def test_an_escalation_keeps_the_profiles_variables(open_session, daemon):
    profile = {"env": {"drop": ["PRIVATE"], "set": {"MODE": "ci"}}}
    session = open_session(
        approval="on-request", profile=profile, env=daemon.env | {"PRIVATE": "x"}
    )
    answer(session, "approved")
    assert session.output("echo $PRIVATE $MODE", **ESCALATED) == "ci\n"


def test_input_to_an_unsandboxed_terminal_asks_again(session, workspace):
    answer(session, "approved_for_session")
    # Until its first prompt, Ctrl-C would end the shell.
    free = session.run("sh", tty=True, wait_for="[#$] $", **ESCALATED)["process_id"]
    confined = session.live("sh", tty=True)
    asked = answer(session, "denied")
    assert session.write(confined, "true\n")["status"] == "completed"
    assert session.write(free, "\x03")["status"] == "completed"
    assert session.write(free, "touch no\n")["status"] == "rejected"
    assert [(r["kind"], r["input"]) for r in asked] == [("input", "$'touch no\\n'")]
    asked = answer(session, "approved_for_session")
    session.write(free, "touch yes\n")
    assert session.write(free, "exit 7\n", yield_time_ms=30_000)["exec"]["exit_code"] == 7
    assert (len(asked), [path.name for path in workspace.iterdir()]) == (1, ["yes"])


def test_a_program_is_asked_about_too(own):
    put_rules(own, 'prefix_rule(pattern=["touch"], decision="prompt")')
    session = own.session(approval="on-request")
    asked = answer(session, "denied")
    with pytest.raises(RpcError, match="rejected by user"):
        session.start("touch", "a b")
    assert asked[0]["command"] == ["touch", "a b"]
    assert "approved_always" not in asked[0]["decisions"]


def deciding(**decision):
    said = {"hookEventName": "PermissionRequest", "decision": decision}
    return f"echo {shlex.quote(json.dumps({'hookSpecificOutput': said}))}"


@pytest.mark.parametrize(
    ("commands", "runs", "asks"),
    [
        ([deciding(behavior="allow")], True, False),
        ([deciding(behavior="allow"), deciding(behavior="deny", message="no way")], False, False),
        (["echo no way >&2; exit 2"], False, False),
        (["exit 1"], False, False),
        (["true"], True, True),
    ],
)
def test_hooks_may_answer(commands, runs, asks, own, root):
    hooks = [{"type": "command", "command": c} for c in (f"cat >{root}/seen", *commands)]
    table = {"PermissionRequest": [{"matcher": "Bash", "hooks": hooks}]}
    put(own.config / "hooks.json", json.dumps({"hooks": table}))
    session = own.session(approval="on-request")
    asked = answer(session, "approved")
    session.output("true")
    assert not (root / "seen").exists()
    result = session.exec("touch f", justification="I must", **ESCALATED)
    assert ((own.workspace / "f").exists(), bool(asked)) == (runs, asks)
    assert ("no way" in result["output"]) == ("no way" in commands[-1])
    seen = json.loads((root / "seen").read_text())
    assert seen["tool_input"] == {"command": "touch f", "description": "I must"}
    assert (seen["approval"]["kind"], seen["approval"]["sandboxed"]) == ("escalation", False)
