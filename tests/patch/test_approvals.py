"""Patches to paths that the profile forbids, and the policies that ask."""

import json
import subprocess

import pytest

from harness import NO_USER_NAMESPACES
from patch.helpers import add, applied, apply, begin, contents, delete, fill, move, state, update


@pytest.fixture(params=[(), NO_USER_NAMESPACES], ids=["namespaces", "brokered"])
def daemon(request, shared_daemons):
    return shared_daemons(request.param)


@pytest.fixture
def outside(root):
    fill(root / "out", {"f": "a\n", "other": "a\n"})
    return root / "out"


@pytest.fixture
def asked(client):
    """The questions so far. Each is answered with `asked.decision`."""

    class Asked(list):
        decision = "approved"

    questions = Asked()
    client.handlers["approval.request"] = lambda params: (
        questions.append(params) or {"decision": questions.decision}
    )
    return questions


def writing(*paths):
    return {"files": {"write": list(map(str, paths))}}


def test_a_denial_names_the_smallest_grant(open_session, workspace, outside):
    (workspace / "link").symlink_to(outside / "f")
    (workspace / "door").symlink_to(outside)
    before, session = (state(outside), state(workspace)), open_session()
    for line, target, grant in [
        (update("link", "+b"), "f", outside / "f"),
        (update("../out/f", "+b"), "f", outside / "f"),
        (add("door/new/g"), "new/g", outside),
        (delete(outside / "f"), "f", outside),
    ]:
        result = apply(session, add("inside"), line)
        assert result["status"] == "rejected"
        assert result["output"].startswith("patch rejected: writing outside of the project; ")
        assert json.dumps(writing(grant)) in result["output"]
        (denial,) = result["patch"]["denials"]
        assert (denial["target"], denial["grant"]) == (str(outside / target), writing(grant))
        assert (state(outside), state(workspace)) == before
    applied(open_session(profile="danger-full-access"), update("link", "+b"))
    assert contents(outside)["f"] == b"a\nb\n"


def test_the_whole_home_is_neither_proposed_nor_kept(open_session, root, asked):
    (root / "home").mkdir(exist_ok=True)
    env = {"HOME": str(root / "home"), "PATH": "/usr/bin:/bin"}
    refused = apply(open_session(env=env), add(root / "home/new"))
    assert [denial["grant"] for denial in refused["patch"]["denials"]] == [None]
    assert "only an approval of this one call" in refused["output"]
    session, asked.decision = open_session(approval="on-request", env=env), "approved_for_session"
    applied(session, add(root / "home/new"))
    assert asked[0]["decisions"] == ["approved", "denied", "abort"]
    assert session.run(f"touch {root}/home/other")["exit_code"]


def test_a_read_only_profile(open_session, workspace):
    result = apply(open_session(profile="read-only"), add("a"))
    assert "writing is blocked by read-only sandbox" in result["output"]
    assert contents(workspace) == {}


def test_what_no_grant_allows_is_neither_asked_about_nor_shown(open_session, workspace, asked):
    fill(workspace, {".git/config": "a\n", ".env": "key=canary\n"})
    profile = {"extends": "workspace", "files": {"deny": [".env"]}}
    before, session = state(workspace), open_session(approval="on-request", profile=profile)
    for line in (update(".git/config", "+b"), add(".git/hooks/x"), update(".env", "-key=x")):
        result = apply(session, line)
        assert result["status"] == "rejected" and "No grant can allow it" in result["output"]
        assert "canary" not in str(result)
    assert not asked and state(workspace) == before


@pytest.mark.parametrize("git", ["read", "commit"])
def test_the_commit_grant_is_not_for_patches(open_session, workspace, asked, git):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    session = open_session(approval="on-request", profile={"extends": "workspace", "git": git})
    assert "No grant can allow it" in apply(session, add(".git/refs/heads/x", "y"))["output"]
    assert not asked
    applied(session, add("beside"))


def test_one_approval_adds_just_its_grant(start_daemon, workspace, outside):
    daemon = start_daemon()
    session = daemon.session(approval="on-request")
    lines = (update(outside / "f", "-a", "+\x1b[2Jb"), add("inside"))
    id = begin(session, *lines, call_id="p")
    request, _, question = session.client.request()
    assert (question["kind"], question["grant"]) == ("grant", writing(outside / "f"))
    assert question["paths"] == [str(outside / "f"), str(workspace / "inside")]
    assert question["patch"][2] == "-a" and "\n  -a\n" in question["summary"]
    assert "\x1b" not in question["summary"] + "".join(question["patch"])
    assert session.output("echo others go by") == "others go by\n"
    session.client.reply(request, {"decision": "approved"})
    assert session.client.answer(id)["status"] == "completed"
    assert contents(outside) == {"f": b"\x1b[2Jb\n", "other": b"a\n"}
    assert session.run(f"echo c > {outside}/f")["exit_code"]
    records = {record["type"]: record for record in daemon.records(call_id="p")}
    assert list(records) == ["call", "denial", "approval", "patch", "changes", "outcome"]
    assert records["patch"]["paths"] == question["paths"]
    assert records["patch"]["grant"] == question["grant"]


@pytest.mark.parametrize(("decision", "status"), [("denied", "rejected"), ("abort", "aborted")])
def test_a_no_changes_nothing(open_session, client, workspace, outside, asked, decision, status):
    asked.decision = decision
    result = apply(open_session(approval="on-request"), add("a"), delete(outside / "f"))
    assert result["status"] == client.event("patch.end")["status"] == status
    assert decision == "abort" or result["output"].startswith("patch rejected by user")
    assert contents(workspace) == {} and "f" in contents(outside)


def test_a_patch_that_does_not_fit_is_not_asked_about(open_session, outside, asked):
    result = apply(open_session(approval="on-request"), update(outside / "f", "-z"))
    assert "Failed to find expected lines" in result["output"] and not asked


def test_a_move_out_of_the_workspace(open_session, workspace, outside, asked):
    fill(workspace, {"tool": "a\n"})
    (workspace / "tool").chmod(0o755)
    asked.decision = "approved_for_session"
    session = open_session(approval="on-request")
    applied(session, move("tool", outside / "bin/tool", "+b"))
    applied(session, delete(outside / "f"))
    assert [question["grant"] for question in asked] == [writing(outside)]
    assert contents(outside) == {"bin/tool": b"a\nb\n", "other": b"a\n"}
    assert (outside / "bin/tool").stat().st_mode & 0o777 == 0o755 and contents(workspace) == {}


def test_a_credential_is_read_only_after_the_yes(start_daemon):
    daemon = start_daemon()
    fill(daemon.home, {".ssh/config": "Host canary\n"})
    session, line = daemon.session(approval="on-request"), update(daemon.home / ".ssh/config", "+x")
    for decision, after in (("denied", b""), ("approved", b"x\n")):
        session.client.handlers["approval.request"] = lambda _, d=decision: {"decision": d}
        assert "canary" not in str(apply(session, line))
        assert (daemon.home / ".ssh/config").read_bytes() == b"Host canary\n" + after


def test_a_link_that_appears_during_the_question(open_session, client, workspace):
    (workspace / "other").mkdir()
    id = begin(open_session(approval="untrusted"), add("new/f"))
    request, _, _ = client.request()
    (workspace / "new").symlink_to("other")
    client.reply(request, {"decision": "approved"})
    assert client.answer(id)["status"] == "failed" and contents(workspace)["other"] is None


def test_untrusted_remembers_each_path(open_session, asked):
    session = open_session(approval="untrusted")
    applied(session, add("a"))
    asked.decision = "approved_for_session"
    applied(session, update("a", "+x"), add("b"))
    applied(session, update("b", "+x"))
    assert [(question["kind"], question["grant"]) for question in asked] == [("patch", None)] * 2
    applied(session, update("b", "+y"), add("c"))
    assert len(asked) == 3


def test_protected_names(open_session, workspace, asked):
    session = open_session(approval="on-request")
    applied(session, add(".mcp.json", "{}"))
    applied(session, update(".mcp.json", "-{}", "+[]"))
    assert [question["grant"] for question in asked] == [writing(workspace / ".mcp.json")] * 2
    assert contents(workspace) == {".mcp.json": b"[]\n"}
