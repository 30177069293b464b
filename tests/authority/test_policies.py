"""The policy table cell by cell, and the rules that answer its questions."""

import re
from pathlib import Path

import pytest

from authority.tools import ESCALATED, adding, answer, put_rules, writing
from corral_daemon.base.settings import Granular, Switches
from corral_daemon.policy import approval as policy
from harness import RpcError
from sandbox.tools import put

RULES = """
prefix_rule(pattern=["mkdir"], decision="prompt", justification="Folders need a look.")
prefix_rule(pattern=["mkfifo"], decision="forbidden", justification="Use a file.")
prefix_rule(pattern=["make", "check"])
prefix_rule(pattern=["cp"])
unsandboxed_rule(pattern=["ln"])
"""
PATCH = "*** Begin Patch\n*** Add File: new\n+\n*** End Patch\n"
POLICIES = [
    *("never", "on-request", "on-failure", "untrusted"),
    {"granular": {}},
    {"granular": {"rules": True}},
    {"granular": {"sandbox_approval": True}},
]
TABLE = {
    "command": "run run run ask run run run",
    "patch": "run run run ask run run run",
    "dangerous": "refuse ask ask ask ask ask ask",
    "rule": "refuse ask ask ask refuse ask refuse",
    "escalation": "refuse ask ask ask refuse refuse ask",
    "grant": "refuse ask ask ask refuse refuse ask",
    "retry": "refuse refuse ask ask refuse refuse ask",
    "input": "refuse ask ask ask refuse refuse ask",
}


@pytest.fixture
def daemon(shared_daemons):
    daemon = shared_daemons(WITH="rules")
    put_rules(daemon, RULES)
    return daemon


@pytest.mark.parametrize(
    ("kind", "approval", "action"),
    [(k, *cell) for k, row in TABLE.items() for cell in zip(POLICIES, row.split(), strict=True)],
    ids=str,
)
def test_the_table(kind, approval, action, open_session, workspace, outside):
    # Where undo covers it, a forced removal is not dangerous.
    session = open_session(approval="on-request", profile={"checkpoints": kind != "dangerous"})
    answer(session, "approved")
    shell = kind == "input" and session.live("sh", stdin=True, **ESCALATED)
    session.call("session.update", approval=approval)
    asked = answer(session, "approved")
    copy = f"cp {outside}/old {outside}/new"
    result = {
        "command": lambda: session.exec("touch new"),
        "patch": lambda: session.call("tool.call", call_id="p", name="apply_patch", input=PATCH),
        "dangerous": lambda: session.exec("rm -f old; touch new"),
        "rule": lambda: session.exec("mkdir new"),
        "escalation": lambda: session.exec(copy, **ESCALATED),
        "grant": lambda: session.exec(copy, **adding(writing(outside))),
        "retry": lambda: session.exec(copy),
        "input": lambda: session.write(shell, f"{copy}; exit\n", yield_time_ms=30_000),
    }[kind]()
    assert [request["kind"] for request in asked] == [kind] * (action == "ask")
    assert ((workspace / "new").exists() or (outside / "new").exists()) == (action != "refuse")
    rejected = action == "refuse" and kind != "retry"
    assert result["status"] == ("rejected" if rejected else "completed")


def test_the_documented_table_is_the_real_one():
    text = (Path(__file__).parents[2] / "docs/reference/approvals.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \|[^|]+\|((?: [\w`]+ \|){5})$", text, re.M)
    assert [kind for kind, _ in rows] == list(policy.Situation)
    for kind, row in rows:
        *cells, last = re.findall(r"\w+", row)
        assert cells == [policy.actions(name)[kind].value for name in POLICIES[:4]]
        for switch in ("rules", "sandbox_approval"):
            wanted = last if last in ("run", "ask") else "ask" if last == switch else "refuse"
            assert policy.actions(Granular(Switches(**{switch: True})))[kind].value == wanted


def test_what_a_model_reads_under_never(open_session, workspace):
    session = open_session(profile={"checkpoints": False})
    escalation = session.exec("echo x", **ESCALATED)
    assert escalation["output"].startswith("approval policy is Never; reject command — ")
    put(workspace / "a")
    removal = session.exec("rm -f a")
    assert re.match(r"exec_command failed: .*rejected: `rm -f a`.*force flag", removal["output"])
    assert (escalation["status"], removal["status"]) == ("rejected", "rejected")
    assert (workspace / "a").exists()


def test_a_program_may_force_a_removal_but_obeys_rules(session, workspace):
    put(workspace / "a")
    assert session.call("process.wait", process_id=session.start("rm", "-f", "a"))["exit_code"] == 0
    assert not (workspace / "a").exists()
    with pytest.raises(RpcError, match=r"rejected.*Use a file"):
        session.start("mkfifo", "f")


def test_only_a_session_that_can_ask_is_told_how(open_session):
    for approval, offered in [("never", False), ("on-request", True)]:
        tool = open_session(approval=approval).call("step.open")["tools"][0]
        assert ("sandbox_permissions" in tool["parameters"]["properties"]) == offered


def test_full_access_has_nothing_to_escalate(open_session):
    session = open_session(profile="danger-full-access")
    assert session.output("echo x", **ESCALATED) == "x\n"
    assert session.exec("rm -rf a")["status"] == "rejected"


def test_an_allowed_command_needs_no_prompt_and_stays_confined(open_session, workspace, outside):
    put(workspace / "sub/Makefile", "check:\n\t@echo fine\n")
    session = open_session(approval="untrusted")
    asked = answer(session, "denied")
    session.output("cd sub && make check >log 2>&1")
    assert (asked, (workspace / "sub/log").read_text()) == ([], "fine\n")
    assert session.run(f"cd sub && make check >{outside}/log")["exit_code"] == 1
    assert [request["kind"] for request in asked] == ["retry"]
    assert not (outside / "log").exists()


def test_an_allow_rule_does_not_answer_where_there_is_no_sandbox(open_session, outside):
    session = open_session(approval="untrusted", profile="danger-full-access")
    asked = answer(session, "denied")
    assert session.exec(f"cp {outside}/old {outside}/new")["status"] == "rejected"
    assert [(request["kind"], request["sandboxed"]) for request in asked] == [("command", False)]


@pytest.mark.parametrize("approval", POLICIES, ids=str)
def test_an_unsandboxed_rule_answers_only_an_escalation(approval, open_session, outside):
    session = open_session(approval=approval)
    asked = answer(session, "denied")
    session.exec(f"ln -s old {outside}/link")
    assert not (outside / "link").exists()
    asked.clear()
    session.exec(f"ln -s old {outside}/link", **ESCALATED)
    asks = TABLE["escalation"].split()[POLICIES.index(approval)] == "ask"
    assert (asked, (outside / "link").exists()) == ([], asks)


def test_nothing_approves_what_is_forbidden(open_session, workspace):
    session = open_session(approval="on-request")
    asked = answer(session, "approved")
    result = session.exec("echo $(env bash -c 'mkfifo f') >log", **ESCALATED)
    assert (result["status"], asked, list(workspace.iterdir())) == ("rejected", [], [])
    assert "Use a file." in result["output"]


def test_a_restricted_session_gets_nothing_more(open_session, outside):
    session = open_session(approval="on-request", restricted=True)
    asked = answer(session, "approved")
    for more in (ESCALATED, adding(writing(outside))):
        assert session.exec(f"touch {outside}/new", **more)["status"] == "rejected"
    with pytest.raises(RpcError, match="forbidden"):
        session.call("session.grant", grant=writing(outside))
    assert (asked, (outside / "new").exists()) == ([], False)
