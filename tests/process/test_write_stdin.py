"""write_stdin: input, polls and interrupts."""

import sys

import pytest

from harness import PYTHON, until

LONG = {"yield_time_ms": 30_000}
GATE = "until [ -e go ]; do sleep .01; done"


def test_a_terminal_echoes(session, steady):
    id = session.live("head -1", tty=True)
    assert steady(session.write(id, "ping\n", **LONG)) == (
        "Process exited with code 0\nOriginal token count: 3\nOutput:\nping\r\nping\r\n"
    )


def test_a_poll_gives_only_what_is_new_and_the_exit_once(session, workspace):
    first = session.run(f"echo old; {GATE}; echo new; exit 5", yield_time_ms=0)
    id = first["process_id"]
    poll = session.begin("write_stdin", {"session_id": id, "yield_time_ms": 1})
    assert not session.client.answered(poll, within=0.4)  # A poll waits for at least 5 s.
    (workspace / "go").touch()
    last = session.client.answer(poll)["exec"]
    assert first["output"] + last["output"] == "old\nnew\n"
    assert (last["exit_code"], last["process_id"]) == (5, None)
    again = session.write(id)
    assert again["status"] == "failed"
    assert again["output"] == f"write_stdin failed: Unknown process id {id}"


def test_input_after_the_exit_gets_the_exit(session, workspace, tty):
    id = session.live(f"{GATE}; printf last; exit 2", tty=tty, stdin=True)
    (workspace / "go").touch()
    session.call("process.wait", process_id=id)
    ran = session.write(id, "late\n")["exec"]
    assert (ran["exit_code"], ran["output"], ran["accepted_bytes"]) == (2, "last", 0)


def test_pipes_take_no_input_by_default(session):
    id = session.live("sleep 600")
    assert session.write(id, "text\n")["output"] == (
        "write_stdin failed: stdin is closed for this session; "
        "rerun exec_command with tty=true to keep stdin open"
    )
    assert session.call("process.wait", process_id=id, timeout=0)["exit_code"] is None


@pytest.mark.parametrize(
    ("arguments", "echo"), [({}, ""), ({"stdin": True}, ""), ({"tty": True}, "^C")]
)
def test_ctrl_c_interrupts(session, daemon, arguments, echo):
    id = session.live("sleep 601", **arguments)
    until(lambda: daemon.descendants("sleep", "601"))
    ran = session.write(id, "\x03", **LONG)["exec"]
    assert (ran["exit_code"], ran["output"]) == (130, echo)


def test_ctrl_z_leaves_no_stopped_command(session):
    id = session.live("head -1", tty=True)
    session.write(id, "\x1a")
    assert session.write(id, "on\n", **LONG)["exec"]["exit_code"] == 0


@pytest.mark.parametrize("ending", ["", "\n"])
def test_close_stdin(session, workspace, tty, ending):
    id = session.live("cat >got", stdin=True, tty=tty)
    assert session.write(id, f"año{ending}")["exec"]["accepted_bytes"] == 4 + len(ending)
    assert session.write(id, close_stdin=True, **LONG)["exec"]["exit_code"] == 0
    assert (workspace / "got").read_text() == f"año{ending}"


def test_input_after_close_stdin_is_refused(session):
    id = session.live("sleep 600", stdin=True)
    session.write(id, "x", close_stdin=True)
    assert session.write(id, "y")["output"] == "write_stdin failed: stdin is closed"


def test_a_write_that_nobody_reads_says_what_was_accepted(session, workspace):
    id = session.live(f"{GATE}; wc -c", stdin=True)
    result = session.write(id, "x" * 3_000_000, close_stdin=True)
    accepted = result["exec"]["accepted_bytes"]
    assert 0 < accepted < 3_000_000
    assert f"Only {accepted} of 3000000 bytes" in result["output"]
    (workspace / "go").touch()
    last = session.write(id, "yy", close_stdin=True, **LONG)["exec"]
    assert last["output"] == f"{accepted + 2}\n"


def test_a_python_prompt(session):
    id = session.live(f"{PYTHON} -q", tty=True)
    session.read_until(id, b">>> ")
    text = session.write(id, "n = 6 * 7\n")["exec"]["output"]
    last = session.write(id, "print(n); exit(3)\n", **LONG)["exec"]
    assert "42\r\n" in text + last["output"]
    assert last["exit_code"] == 3


def test_only_the_sessions_own_commands_are_reachable(open_session):
    ours, theirs = open_session(), open_session()
    programs = ours.start(sys.executable, stdin=True)
    for id in (1, -1, programs, theirs.live("cat", stdin=True)):
        assert ours.write(id, "x")["output"] == f"write_stdin failed: Unknown process id {id}"
