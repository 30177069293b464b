"""process.start, read, wait, resize, signal, kill and list."""

import signal

import pytest

from harness import RpcError, until


def finish(session, id, stream="stdout"):
    session.call("process.wait", process_id=id)
    return session.call("process.read", process_id=id, stream=stream)["data"]


def test_arguments_and_output_are_exact_bytes(session):
    id = session.start("printf", r"%s|%s|%s|\0\033[1m\r", "$HOME *", "", b"\xff")
    assert finish(session, id) == b"$HOME *||\xff|\0\x1b[1m\r"


def test_streams_are_apart_except_on_a_terminal(session, tty):
    id = session.start("sh", "-c", "printf out; printf err >&2", tty=tty)
    expected = (b"outerr", b"") if tty else (b"out", b"err")
    assert (finish(session, id), finish(session, id, "stderr")) == expected


def test_cwd_and_env(open_session, daemon, workspace):
    (workspace / "sub").mkdir()
    session = open_session(env=daemon.env | {"TERM": "xterm", "KEPT": "1", "SWAPPED": "old"})
    env = {"API_KEY": "k", "SWAPPED": b"\xfe"}
    lines = finish(session, session.start("env", cwd="sub", env=env)).splitlines()
    assert {b"TERM=xterm", b"KEPT=1", b"API_KEY=k", b"SWAPPED=\xfe"} <= set(lines)
    assert f"PWD={workspace}/sub".encode() in lines
    assert b"NO_COLOR=1" not in lines
    assert b"API_KEY" not in finish(session, session.start("env"))


def test_the_program_is_found_on_its_own_path(session, workspace):
    (workspace / "tool").write_text("#!/bin/sh\nprintf found")
    (workspace / "tool").chmod(0o755)
    assert finish(session, session.start("tool", env={"PATH": str(workspace)})) == b"found"


@pytest.mark.parametrize(
    ("params", "code"),
    [
        ({"argv": ["no-such-program"]}, "command_not_found"),
        ({"argv": ["/etc/passwd"]}, "not_executable"),
        ({"argv": ["/etc"]}, "not_executable"),
        ({"argv": ["true"], "cwd": "absent"}, "launch_failed"),
    ],
)
def test_a_failed_start(session, tty, params, code):
    with pytest.raises(RpcError) as caught:
        session.call("process.start", tty=tty, **params)
    assert caught.value.code == code
    assert params.get("cwd", params["argv"][0]) in caught.value.message


def test_reads_from_an_offset_consume_nothing(session):
    id = session.start("printf", "0123456789")
    finish(session, id)
    for offset, data, eof in [(2, b"2345", False), (2, b"2345", False), (8, b"89", True)]:
        assert session.call("process.read", process_id=id, offset=offset, max_bytes=4) == {
            "data": data,
            "offset": offset,
            "next_offset": offset + len(data),
            "exit_code": 0,
            "eof": eof,
        }
    with pytest.raises(RpcError, match=r"invalid_params.*past the end"):
        session.call("process.read", process_id=id, offset=11)


def test_a_read_waits_for_data_or_the_exit(session):
    id = session.start("cat", stdin=True)
    for wait in (0, 0.05):
        read = session.call("process.read", process_id=id, wait=wait)
        assert (read["data"], read["exit_code"], read["eof"]) == (b"", None, False)
    out = session.send("process.read", process_id=id, wait=600)
    err = session.send("process.read", process_id=id, wait=600, stream="stderr")
    session.call("process.write", process_id=id, data=b"x")
    assert session.client.answer(out)["data"] == b"x"
    assert not session.client.answered(err)
    session.call("process.write", process_id=id, close_stdin=True)
    assert session.client.answer(err)["eof"]


def test_there_is_no_eof_while_a_child_could_write(session):
    id = session.start("sh", "-c", "sleep 600 & exit 4")
    ending = session.call("process.wait", process_id=id)
    assert (ending["exit_code"], ending["background"]) == (4, True)
    assert not session.call("process.read", process_id=id)["eof"]
    session.call("process.kill", process_id=id)
    assert session.call("process.read", process_id=id)["eof"]


def test_reading_a_models_command_takes_nothing_from_the_model(session):
    id = session.live("read; printf '\\033[1ma'; printf b >&2; sleep 600", stdin=True)
    session.call("process.write", process_id=id, data=b"\n")
    assert session.read_until(id, b"b") == b"\x1b[1mab"
    session.call("process.kill", process_id=id)
    ran = session.write(id)["exec"]
    assert (ran["output"], ran["exit_code"]) == ("ab", 143)


def test_a_timeout_ends_the_tree_before_it_is_reported(session, tree):
    id = session.start("bash", "-c", tree.script, timeout=1.5)
    tree.grown()
    ending = session.call("process.wait", process_id=id)
    assert not tree.survivors()
    assert (ending["exit_code"], ending["timed_out"], ending["background"]) == (124, True, False)


def test_a_wait_that_times_out_leaves_the_process(session):
    id = session.start("sleep", "600")
    ending = session.call("process.wait", process_id=id, timeout=0.05)
    assert (ending["exit_code"], ending["timed_out"]) == (None, False)
    assert session.call("process.kill", process_id=id) == {"exit_code": 143}


def test_resize(session):
    script = "trap 'stty size; exit' WINCH; stty size; while :; do sleep .01; done"
    id = session.start("sh", "-c", script, tty=True, rows=10, cols=30)
    session.read_until(id, b"\n")
    session.call("process.resize", process_id=id, rows=50, cols=132)
    assert finish(session, id) == b"10 30\r\n50 132\r\n"
    assert session.call("process.resize", process_id=id, rows=1, cols=1) == {}
    with pytest.raises(RpcError, match="not_a_terminal"):
        session.call("process.resize", process_id=session.start("true"), rows=1, cols=1)


def test_a_signal_reaches_the_whole_group(session, tty):
    child = "trap 'printf child; exit' USR1; printf ready; while :; do sleep .01; done"
    id = session.start("sh", "-c", f'trap : USR1; sh -c "{child}" 2>/dev/null; exit 9', tty=tty)
    session.read_until(id, b"ready")
    session.call("process.signal", process_id=id, signal=signal.SIGUSR1)
    assert finish(session, id) == b"readychild"
    assert session.call("process.wait", process_id=id)["exit_code"] == 9


def test_a_late_signal_or_kill_does_not_hit_the_next_command(session):
    old = session.start("true")
    finish(session, old)
    new = session.start("cat", stdin=True)
    session.call("process.signal", process_id=old, signal=signal.SIGKILL)
    assert session.call("process.kill", process_id=old) == {"exit_code": 0}
    session.call("process.write", process_id=new, close_stdin=True)
    assert session.call("process.wait", process_id=new)["exit_code"] == 0


def test_kill_lets_even_a_stopped_command_clean_up(session, daemon, tty):
    script = "trap 'printf bye; exit 5' TERM; kill -STOP $$"
    id = session.start("sh", "-c", script, tty=tty)
    until(lambda: [p for p in daemon.descendants("sh", "-c", script) if p.status() == "stopped"])
    assert session.call("process.kill", process_id=id) == {"exit_code": 5}
    assert finish(session, id) == b"bye"


def test_another_client_can_list_and_kill(session, daemon, workspace, tree):
    argv = ["bash", "-c", f"trap '' TERM; {tree.script}"]
    id = session.start(*argv, call_id="mine")
    tree.grown()
    other = daemon.connect()
    [entry] = [p for p in other.call("process.list")["processes"] if p["process_id"] == id]
    assert entry.pop("wall_time") > 0
    assert entry == {
        "process_id": id,
        "session": session.id,
        "call_id": "mine",
        "command": argv,
        "cwd": str(workspace),
        "tty": False,
        "state": "running",
        "exit_code": None,
    }
    for kill in [other.send("process.kill", process_id=id) for _ in range(2)]:
        assert other.answer(kill) == {"exit_code": 137}
        assert not tree.survivors()
    assert [p["state"] for p in session.call("process.list")["processes"]] == ["exited"]
