"""The audit log."""

import json
import os
import stat

import msgspec
import pytest

from authority.tools import ESCALATED, adding, answer, put_rules, writing
from corral_daemon.audit.rights import rights_of
from corral_daemon.base import limits
from corral_daemon.policy.profile import ProfileTable, unconfined
from harness import RpcError
from sandbox.tools import SECRET, put


def test_every_step_of_a_call_is_recorded(own, outside):
    put_rules(own, 'prefix_rule(pattern=["touch"])')
    session = own.session(approval="on-failure")
    answer(session, "approved")
    arguments = {"cmd": f"touch {outside}/new", "yield_time_ms": 30_000}
    session.tool("exec_command", arguments, call_id="c")
    session.call("session.grant", grant=writing(outside))
    found = own.records()
    assert [record["type"] for record in found] == [
        *("daemon", "rights", "session", "call", "rule", "attempt", "denial", "exit"),
        *("approval", "rights", "attempt", "exit", "outcome", "grant"),
    ]
    assert all(record["v"] == 2 and record["time"].endswith("Z") for record in found)
    found = [record for record in found if record["type"] != "rights"]
    assert {(record["session"], record["call_id"]) for record in found[2:-1]} == {(session.id, "c")}
    assert [record["grant"] for record in found[7:9]] == [writing(outside)] * 2
    assert (found[7]["decision"], found[7]["by"], found[8]["attempt"]) == ("approved", "user", 2)


def test_refusals_and_programs_have_outcomes(own):
    session = own.session(approval="untrusted")
    session.send("process.start", argv=["true"], call_id="aborted")
    session.client.request()
    session.call("tool.cancel", call_id="aborted")
    answer(session, "denied")
    with pytest.raises(RpcError):
        session.start("true", call_id="rejected")
    answer(session, "approved")
    with pytest.raises(RpcError):
        session.start("no-such-program", call_id="failed")
    session.start("printf", b"\xff", call_id="completed")
    statuses = ["aborted", "rejected", "failed", "completed"]
    assert [record["call_id"] for record in own.records(type="call")] == statuses
    assert [record["status"] for record in own.records(type="outcome")] == statuses
    decisions = [record["decision"] for record in own.records(type="approval")]
    assert decisions == ["cancelled", "denied", "approved", "approved"]


def test_no_variable_input_or_output_is_in_it(own, outside):
    profile = {"env": {"pass": ["A_TOKEN"], "set": {"B": SECRET}}}
    session = own.session(approval="on-failure", profile=profile, env=own.env | {"A_TOKEN": SECRET})
    answer(session, "approved")
    assert SECRET in session.output(f"printf $B; touch {outside}/new")
    session.write(session.live("cat", stdin=True, **ESCALATED), SECRET)
    session.start("true", env={"C": SECRET})
    assert len(own.records(type="approval")) == 3
    assert SECRET not in json.dumps(own.records())


@pytest.mark.parametrize("profile", ["workspace", "danger-full-access"])
def test_an_unsandboxed_command_finds_its_own_record(profile, own):
    session = own.session(approval="on-request", profile=profile)
    answer(session, "approved")
    seen = session.output(f"cat {own.state}/audit.jsonl", **ESCALATED).splitlines()
    *_, before, last = (r for r in map(json.loads, seen) if r["type"] != "rights")
    assert (last["type"], last["sandboxed"]) == ("attempt", False)
    assert before["type"] == ("approval" if profile == "workspace" else "call")


def test_what_needs_a_record_does_not_run_without_one(own, outside):
    session = own.session(approval="on-failure")
    free = own.session(profile="danger-full-access")
    answer(session, "approved_for_session")
    log, touch = own.state / "audit.jsonl", f"touch {outside}/new"
    own.records()
    log.unlink()
    log.mkdir()
    results = [session.exec(touch, **more) for more in ({}, ESCALATED, adding(writing(outside)))]
    for result in (*results, free.exec(touch)):
        assert f"audit log {log} cannot be written" in result["output"]
    with pytest.raises(RpcError, match="audit_failed"):
        session.call("session.grant", grant=writing(outside))
    assert "XDG_STATE_HOME" in session.exec("touch inside")["output"]
    assert not (own.workspace / "inside").exists()
    assert not (outside / "new").exists()
    log.rmdir()
    session.output("true")
    assert own.records(type="lost")[0]["records"] > 0


def test_it_is_private_and_survives_a_torn_line(start_daemon, root):
    log = put(root / "home/.local/state/corral/audit.jsonl", '{"v": 1, "ty')
    log.chmod(0o644)
    session = start_daemon().session()
    assert session.run(f"cat {log}")["exit_code"] == 1
    session.client.call("hello")  # A call is in the log by the next answer.
    assert stat.S_IMODE(log.stat().st_mode) == 0o600
    assert json.loads(log.read_text().splitlines()[1])["type"] == "daemon"


def test_it_is_rotated(own):
    session, log = own.session(), own.state / "audit.jsonl"
    for _ in range(limits.AUDIT_FILES + 1):
        own.records()
        os.truncate(log, limits.AUDIT_BYTES)
        session.output("true")
    assert [record["type"] for record in own.records()] == [
        *("rotation", "session", "rights", "call", "attempt", "exit", "outcome")
    ]
    files = list(own.state.glob("audit.jsonl*"))
    assert [stat.S_IMODE(f.stat().st_mode) for f in files] == [0o600] * (limits.AUDIT_FILES + 1)
    log.rename(own.state / "taken-away")
    session.output("true")
    assert len(own.records(type="attempt")) == 1


def test_hooks_and_servers_are_on_record_before_they_start(own):
    log = own.state / "audit.jsonl"
    hook = {"type": "command", "command": f"cp {log} seen-by-hook"}
    put(own.config / "hooks.json", json.dumps({"hooks": {"PreToolUse": [{"hooks": [hook]}]}}))
    table = f"command = 'cp'\nargs = ['{log}', '{own.workspace}/seen-by-server']"
    put(own.config / "config.toml", f"[mcp_servers.docs]\n{table}")
    session = own.session()
    session.output("true")
    session.tool("any", {}, namespace="mcp__docs")
    for kind, name in (("hook", hook["command"]), ("server", "docs")):
        seen = map(json.loads, (own.workspace / f"seen-by-{kind}").read_text().splitlines())
        last = [record for record in seen if record["type"] == "external"][-1]
        assert (last["name"], last["sandboxed"]) == (name, False)
    assert "mcp_server docs" in own.cli("audit", "summary", "--unsandboxed").stdout


def test_secrets_that_corral_knows_stay_out(own):
    secrets = {
        name: f'{name.lower()} "é\\ value' for name in ("A_TOKEN", "PLAIN", "B_KEY", "C_KEY")
    }
    secrets |= {"URL": "password-in-a-url", ".env": "password-in-a-file"}
    put(own.workspace / ".env", f"DB_PASSWORD={secrets['.env']}\nMODE=development\n")
    env = {name: secrets[name] for name in ("A_TOKEN", "PLAIN")}
    env["URL"] = f"postgres://me:{secrets['URL']}@db.example.org/app"
    profile = {
        "env": {"set": {"B_KEY": secrets["B_KEY"]}},
        "credentials": [{"env": "PLAIN", "hosts": ["a.invalid"]}],
    }
    session = own.session(profile=profile, env=own.env | env, approval="untrusted")
    answer(session, "approved")
    words = [*secrets.values(), "development"]
    for more in ([], [b"\xff"], ["x" * 100_000]):
        session.start("true", *words, *more, env={"C_KEY": secrets["C_KEY"]})
    hidden = ["true", *(f"[secret {name}]" for name in secrets), "development"]
    found = [record["command"][: len(hidden)] for record in own.records() if "command" in record]
    assert found == [hidden] * 6


def test_what_was_set_aside_and_why_git_was_denied_are_recorded(own):
    session = own.session(profile="danger-full-access")
    session.output("git init -q")
    session = own.session(profile={"git": "commit"})
    session.run("mkdir -p a/.vscode; echo 1 >a/.vscode/tasks.json; git config core.fsmonitor x")
    [by_git] = own.records(type="denial", operation="git")
    assert "fsmonitor" in by_git["reason"]
    summary = own.cli("audit", "summary", "--session", session.id).stdout
    assert "a/.vscode" in summary and "set-aside" in summary and "fsmonitor" in summary


def test_the_rights_record_has_every_key_of_a_profile():
    def keys(table):
        return {field.encode_name for field in msgspec.structs.fields(table)}

    rights = rights_of(unconfined("/srv/app"))
    assert keys(ProfileTable) - rights.keys() == {"version", "description", "extends"}
    for section in ("files", "network", "env"):
        missing = keys(type(getattr(ProfileTable(), section))) - rights[section].keys()
        assert missing <= {"also_read"}  # Those are among `read`.
