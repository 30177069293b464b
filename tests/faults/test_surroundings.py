"""The workspace goes, a client stops reading, a hook hangs, or the daemon is told to stop."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

from authority.tools import ESCALATED
from faults.tools import (
    add_hook,
    add_mcp_server,
    assert_works_and_is_confined,
    begin_script,
    begin_tree,
)
from harness import INSTALLED_IN_TMP, is_alive, until
from patch.helpers import add, apply


@pytest.mark.parametrize("then", ["nothing", "a link"])
def test_a_deleted_workspace(census, daemon, then):
    workspace, elsewhere = daemon.workspace, daemon.root / "elsewhere"
    session = daemon.session()
    elsewhere.mkdir()
    id = session.live(f"read; touch here {workspace}/there", stdin=True)
    shutil.rmtree(workspace)
    if then == "a link":
        workspace.symlink_to(elsewhere)
    assert session.write(id, "\n", yield_time_ms=30_000)["exec"]["exit_code"] == 1
    for result in (session.exec("touch new"), apply(session, add("new", "x"))):
        assert result["status"] == "failed" and str(workspace) in result["output"]
    assert not any(elsewhere.iterdir())
    workspace.unlink(missing_ok=True)
    workspace.mkdir()
    assert_works_and_is_confined(daemon, session)
    session.client.close()
    census.assert_at_baseline()


@pytest.mark.parametrize("tier", ["namespaces"])
def test_a_script_waits_for_a_client_that_never_reads(census, daemon):
    """Its calls send events, with no request of the client's to hold back."""
    deaf, other = daemon.session(code_mode="on"), daemon.session()
    plan = "{plan: [{step: 'x'.repeat(1 << 20), status: 'pending'}]}"
    request = begin_script(deaf, f"for (let n = 0; n < 100; n++) await tools.update_plan({plan})")

    def plans_once_stalled():
        before = plans()
        time.sleep(0.5)
        return before == plans() and before

    def plans():
        return other.client.call("daemon.status")["tools"].get("update_plan", {}).get("calls")

    assert until(plans_once_stalled) < 20
    assert_works_and_is_confined(daemon, other)
    assert deaf.client.answer(request)["script"]["state"] == "completed"
    assert plans() == 100
    for session in (deaf, other):
        session.client.close()
    census.assert_at_baseline()


@pytest.mark.parametrize("tier", ["namespaces"])
def test_a_result_that_was_never_sent_is_kept_for_a_resume(daemon):
    deaf = daemon.session(linger=600)
    deaf.send("process.start", argv=["yes", "7450"], stream=True)
    until(lambda: [p for p in daemon.descendants("yes") if p.io_counters().write_chars > 1 << 20])
    deaf.begin("exec_command", {"cmd": "echo kept"}, "plain")
    items = [{"type": "function_call", "call_id": "item", "name": "none"}]
    deaf.send("step.open")
    deaf.send("step.dispatch", step=1, items=items)
    other = daemon.connect()
    until(lambda: len(other.call("daemon.status")["tools"]) == 2)
    deaf.client.close()
    resumed = other.call("session.resume", session=deaf.id)
    results = {result["call_id"]: result for result in resumed["results"]}
    while len(results) < 2 and (event := other.event("call.result")):
        results[event["result"]["call_id"]] = event["result"]
        other.events.remove(event)
    assert results["plain"]["exec"]["output"] == "kept\n" and results["item"]["status"] == "failed"


@pytest.mark.parametrize("tier", ["namespaces"])
@pytest.mark.parametrize("event", ["PostToolUse", "PermissionRequest"])
def test_a_hook_that_hangs(census, daemon, event):
    hang = "grep -q hang || exit 0; trap '' TERM; setsid sleep 7460 & sleep 7460"
    add_hook(daemon, event, "Bash", hang, timeout=1)
    session, outside = daemon.session(approval="on-request"), daemon.root / "outside"
    extra = ESCALATED if event == "PermissionRequest" else {}
    arguments = {"cmd": f"echo hang | tr a-z A-Z; touch {outside}", "yield_time_ms": 30_000}
    request = session.begin("exec_command", arguments | extra)
    until(lambda: daemon.descendants("sleep", "7460"))
    assert session.output("echo meanwhile") == "meanwhile\n"
    result = session.client.answer(request)
    assert result["status"] in ("blocked", "rejected") and "timed out" in result["output"]
    assert "HANG" not in result["output"] and not outside.exists()
    assert not daemon.descendants("sleep", "7460") and not session.client.requests
    assert_works_and_is_confined(daemon, session)
    session.client.close()
    census.assert_at_baseline()


def test_a_second_sigterm_answers_every_call_and_leaves_nothing(census, daemon):
    argv = add_mcp_server(daemon)
    add_hook(daemon, "PreToolUse", "update_plan", "trap '' TERM; sleep 7470")
    settings = {"code_mode": "on", "approval": "on-request", "dynamic_tools": [{"name": "ask"}]}
    client = daemon.connect()
    sessions = [daemon.session(client, **settings) for _ in range(4)]
    calls = [
        begin_tree(daemon, sessions[0], 7471)[0],
        begin_tree(daemon, sessions[0], 7472, tty=True)[0],
        begin_script(sessions[0], "await tools.exec_command({cmd: 'sleep 7473'}); for (;;);"),
        sessions[0].begin("exec_command", {"cmd": "true", **ESCALATED}),
        sessions[1].begin("echo", {"wait": "never"}, namespace="mcp__mock"),
        sessions[2].begin("update_plan", {"plan": []}),
        sessions[3].begin("ask", {}),
        sessions[3].begin("exec_command", {"cmd": "touch behind-the-gate"}),
    ]
    wait = sessions[1].send("process.wait", process_id=sessions[1].start("sleep", "7474"))
    lingering = daemon.session(linger=600)
    lingering.start("sleep", "7475")
    lingering.client.close()
    for waited in (["sleep", "7470"], ["sleep", "7473"], argv):
        until(lambda waited=waited: daemon.descendants(*waited))
    assert {client.request()[1] for _ in range(2)} == {"approval.request", "tool.invoke"}
    everything = census.processes()

    with census.keeping("/tmp") as tmp:
        daemon.process.terminate()
        until(lambda: client.call("daemon.status")["stopping"])
        daemon.process.terminate()
        client.answer(wait)
        with pytest.raises(EOFError):
            client.event("none")
        assert not any(map(is_alive, everything))
        assert set(os.listdir(tmp)) == {Path(folder).parts[2] for folder in INSTALLED_IN_TMP}
    assert [client.answer(call)["status"] for call in calls] == ["aborted"] * len(calls)
    assert census.exit_code() == 0
    assert not daemon.socket.exists() and not any(daemon.workspace.iterdir())
    lines = (daemon.state / "audit.jsonl").read_text().splitlines()
    types = [json.loads(line)["type"] for line in lines]
    assert types.count("call") == types.count("outcome")
