"""`corral status`, `ps` and `kill`."""

import json

from corral.version import VERSION


def test_version_and_usage(user):
    assert user.corral("--version").stdout == f"corral {VERSION}\n".encode()
    alone = user.corral()
    assert (alone.returncode, b"run a command in the sandbox" in alone.stderr) == (2, True)
    assert user.corral("kill", "abc").returncode == 2


def test_status(user, client, session):
    session.exec("true")
    report = json.loads(user.corral("status", "--json").stdout)
    assert (report["running"], report["pid"]) == (True, client.status().pid)
    assert session.id in [each["session"] for each in report["sessions"]]
    text = user.corral("status", text=True).stdout
    for fact in (VERSION, user.socket, user.workspace, session.id, "exec_command", "completed"):
        assert str(fact) in text


def test_ps_and_kill(user, session):
    process = session.start(["sh", "-c", "sleep 600", "[bold]\x1b[2J:smile:"])
    [listed] = json.loads(user.corral("ps", "--json").stdout)["processes"]
    assert (listed["process_id"], listed["state"]) == (process.id, "running")
    assert listed["command"][-1] == "[bold]\x1b[2J:smile:"
    _, row = user.corral("ps", text=True).stdout.splitlines()
    assert row.split()[:3] == [str(process.id), session.id, "running"]
    assert row.rstrip().endswith(r"sh -c 'sleep 600' '[bold]\x1b[2J:smile:'")

    killed = user.corral("kill", "--json", str(process.id))
    assert json.loads(killed.stdout) == {"process_id": process.id, "exit_code": 143}
    assert not user.processes("sleep")
    assert json.loads(user.corral("ps", "--json").stdout) == {"processes": []}


def test_ps_marks_what_has_a_terminal(user, session):
    plain, with_one = (session.start(["sleep", "600"], tty=tty) for tty in (False, True))
    headings, *rows = map(str.split, user.corral("ps", text=True).stdout.splitlines())
    marks = {int(row[0]): row[headings.index("TTY")] for row in rows}
    assert marks == {plain.id: "-", with_one.id: "yes"}


def test_killing_an_unknown_process_fails(user, client):
    result = user.corral("kill", "7")
    assert result.returncode == 1 and b"7" in result.stderr
