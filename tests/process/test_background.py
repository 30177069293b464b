"""What a command leaves running neither holds its call open nor dies with it."""

import subprocess

import pytest

from harness import until

GATE = "until [ -e go ]; do sleep .01; done"


def test_survivors_are_named_and_live_until_killed(session, tree, tty):
    result = session.exec(tree.detached, tty=tty)
    ran, id = result["exec"], result["exec"]["process_id"]
    assert (ran["exit_code"], ran["output"].strip()) == (0, "planted")
    assert f"Background processes are still running with session ID {id}\n" in result["output"]
    tree.grown()
    assert session.client.event("exec.end", process_id=id)["background"]
    assert [p["state"] for p in session.call("process.list")["processes"]] == ["background"]
    session.output("true", tty=tty)
    assert len(tree.survivors()) == 3
    assert session.call("process.kill", process_id=id) == {"exit_code": 0}
    assert not tree.survivors()


def test_a_poll_gets_what_a_survivor_writes_later(session, workspace, tty):
    id = session.run(f"({GATE}; printf later) & exit 3", tty=tty)["process_id"]
    (workspace / "go").touch()
    ran = session.write(id, yield_time_ms=30_000)["exec"]
    assert (ran["exit_code"], ran["output"], ran["process_id"]) == (3, "later", None)


def test_a_survivor_that_floods_does_not_hold_the_call(session, tty):
    ran = session.run("yes & sleep .05", tty=tty)
    assert ran["exit_code"] == 0
    session.call("process.kill", process_id=ran["process_id"])


def test_a_later_command_can_kill_a_survivor_by_pid(session):
    ran = session.run("sleep 600 & echo $!")
    session.output(f"kill {ran['output']}")
    assert session.write(ran["process_id"])["exec"]["process_id"] is None


def test_a_command_that_closes_its_output_still_runs(session, tty):
    assert session.run("exec <&- >&- 2>&-; sleep .1; exit 6", tty=tty)["exit_code"] == 6


def test_a_long_command_outlives_short_calls_and_sessions(session, open_session, workspace):
    id = session.live(f"{GATE}; echo alive")
    for _ in range(5):
        other = open_session()
        for call in [s.begin("exec_command", {"cmd": "true"}) for s in (session, other) * 6]:
            assert session.client.answer(call)["exec"]["exit_code"] == 0
        other.call("session.close")
        session.call("process.kill", process_id=session.start("sleep", "600"))
        session.call("session.update", umask=0o22)
    (workspace / "go").touch()
    assert session.write(id, yield_time_ms=30_000)["exec"]["output"] == "alive\n"


@pytest.mark.parametrize("command", ["git log -p", "git commit --amend --allow-empty"])
def test_git_waits_for_no_pager_or_editor(open_session, daemon, workspace, command):
    script = (
        "git init -q; git config user.name t; git config user.email t@example.invalid; "
        "seq 500 >f; git add f; git commit -qm first"
    )
    subprocess.run(["sh", "-ec", script], cwd=workspace, env=daemon.env, check=True)
    waits = dict.fromkeys(("PAGER", "GIT_PAGER", "EDITOR", "GIT_EDITOR"), "sleep 600 #")
    session = open_session(env=daemon.env | waits, profile="danger-full-access")
    assert "first" in session.output(command, tty=True)


def test_a_command_that_kills_its_parent_ends_and_harms_no_other(session, tree, workspace, tty):
    bystander = session.live("cat", stdin=True)
    call = session.begin(
        "exec_command",
        {"cmd": f"{tree.detached}; {GATE}; kill -KILL $PPID; wait", "tty": tty},
    )
    tree.grown()
    (workspace / "go").touch()
    assert session.client.answer(call)["exec"]["exit_code"] == 137
    until(lambda: not tree.survivors())
    ran = session.write(bystander, "still", close_stdin=True, yield_time_ms=30_000)["exec"]
    assert ran["output"] == "still"


@pytest.mark.parametrize(("relayed", "editor"), [(True, b"mine"), (False, b"true")])
def test_only_a_person_at_a_terminal_keeps_their_editor(open_session, relayed, editor):
    session = open_session(env={"EDITOR": "mine", "PATH": "/usr/bin:/bin"})
    id = session.start("sh", "-c", "echo $EDITOR end", tty=True, relayed=relayed)
    assert session.read_until(id, b"end").startswith(editor)
