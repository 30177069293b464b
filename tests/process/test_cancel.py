"""A cancelled call has one outcome, and it comes after teardown."""

import re
import time
from collections import Counter

import msgpack
import pytest

from harness import PYTHON, RpcError, until

LONG = {"yield_time_ms": 30_000}


def test_the_result_comes_once_the_tree_is_dead(open_session, profile, tty, tree):
    session = open_session(profile=profile)
    call = session.begin("exec_command", {"cmd": tree.script, "tty": tty, **LONG}, "c")
    tree.grown()
    cancels = [session.send("tool.cancel", call_id="c") for _ in range(2)]
    result = session.client.answer(call)
    assert not tree.survivors()
    assert result["status"] == "aborted"
    layout = r"Wall time: \d+\.\d seconds\naborted by user\nOutput:\nplanted\r?\n"
    assert re.fullmatch(layout, result["output"])
    assert result["exec"]["process_id"] is None
    assert [session.client.answer(cancel) for cancel in cancels] == [{}, {}]
    assert session.call("process.list")["processes"] == []


def test_the_script_does_not_go_on_to_its_next_command(session, daemon, workspace, tty):
    session.begin("exec_command", {"cmd": "sleep 602; touch late", "tty": tty, **LONG}, "c")
    until(lambda: daemon.descendants("sleep", "602"))
    session.call("tool.cancel", call_id="c")
    assert not daemon.descendants("sleep", "602")
    assert not (workspace / "late").exists()


def test_what_a_command_says_as_it_dies_is_kept(session, daemon):
    script = "trap 'echo tidied; exit' TERM; sleep 603 & wait"
    call = session.begin("exec_command", {"cmd": script, **LONG}, "c")
    until(lambda: daemon.descendants("sleep", "603"))
    session.call("tool.cancel", call_id="c")
    assert session.client.answer(call)["exec"]["output"] == "tidied\n"


def test_the_child_of_any_thread_gets_its_sigterm(session, daemon, workspace):
    (workspace / "threads.py").write_text("""import signal, subprocess, threading
signal.signal(signal.SIGTERM, lambda *_: None)
script = "trap 'echo tidied; exit' TERM; sleep 605 & wait"
threading.Thread(target=subprocess.run, args=[["setsid", "sh", "-c", script]]).start()
""")
    call = session.begin("exec_command", {"cmd": f"{PYTHON} threads.py", **LONG}, "c")
    until(lambda: daemon.descendants("sleep", "605"))
    session.call("tool.cancel", call_id="c")
    assert "tidied" in session.client.answer(call)["exec"]["output"]


def test_a_command_that_keeps_forking_is_ended(open_session, daemon, profile):
    session = open_session(profile=profile)
    script = "trap '' TERM; while :; do setsid sleep 604 & sleep .01; done"
    session.begin("exec_command", {"cmd": script, **LONG}, "c")
    until(lambda: daemon.descendants("sleep", "604"))
    session.call("tool.cancel", call_id="c")
    assert not daemon.descendants("sleep", "604")


def test_a_command_that_stopped_its_parent_is_ended(open_session, profile, tree):
    session = open_session(profile=profile)
    call = session.begin("exec_command", {"cmd": f"kill -STOP $PPID; {tree.script}", **LONG}, "c")
    tree.grown()
    session.call("tool.cancel", call_id="c")
    assert not tree.survivors()
    assert session.client.answer(call)["status"] == "aborted"
    session.output("true")


def test_other_commands_are_left_alone(session, tree):
    bystander = session.live("cat", stdin=True)
    session.begin("exec_command", {"cmd": tree.script, **LONG}, "c")
    tree.grown()
    session.call("tool.cancel", call_id="c")
    assert session.write(bystander, "here", close_stdin=True, **LONG)["exec"]["output"] == "here"


def test_a_cancel_in_the_same_packet_as_its_call(session, daemon, tty):
    for n in range(20):
        named = {"session": session.id, "call_id": f"c{n}"}
        call = {**named, "name": "exec_command", "arguments": {"cmd": "sleep 605", "tty": tty}}
        session.client.socket.sendall(
            msgpack.packb([0, f"call{n}", "tool.call", [call]])
            + msgpack.packb([0, f"cancel{n}", "tool.cancel", [named]])
        )
        assert session.client.answer(f"cancel{n}") == {}
        assert session.client.answer(f"call{n}")["status"] == "aborted"
        session.output("true")
    assert not daemon.descendants("sleep", "605")


def test_a_cancel_that_races_with_the_exit(session, tty):
    client = session.client
    for n in range(90):
        call = session.begin("exec_command", {"cmd": "printf done", "tty": tty, **LONG}, f"c{n}")
        time.sleep(n % 30 / 10_000)
        assert session.call("tool.cancel", call_id=f"c{n}") == {}
        result = client.answer(call)
        if result["status"] != "aborted":
            assert (result["exec"]["exit_code"], result["exec"]["output"]) == (0, "done")
        assert session.output("printf next") == "next"  # No stray SIGTERM.
        events = [event for event in client.events if event["call_id"] == f"c{n}"]
        assert [e["status"] for e in events if e["type"] == "call.finish"] == [result["status"]]
        counts = Counter(event["type"] for event in events)
        assert counts["exec.begin"] == counts["exec.end"] <= 1
    assert session.call("process.list")["processes"] == []


def test_cancelling_a_finished_call_leaves_its_process(session):
    result = session.exec("sleep 600", yield_time_ms=0)
    assert session.call("tool.cancel", call_id=result["call_id"]) == {}
    assert [p["state"] for p in session.call("process.list")["processes"]] == ["running"]
    with pytest.raises(RpcError, match="unknown_call"):
        session.call("tool.cancel", call_id="never-made")


@pytest.mark.parametrize("chars", ["", "x" * 1_000_000], ids=["poll", "stuck-write"])
def test_cancelling_write_stdin_keeps_the_process_and_its_output(session, workspace, chars):
    script = "read; echo before; until [ -e go ]; do sleep .01; done; cat >/dev/null; echo after"
    id = session.live(script, stdin=True)
    session.call("process.write", process_id=id, data=b"\n")
    call = session.begin("write_stdin", {"session_id": id, "chars": chars, **LONG}, "w")
    session.read_until(id, b"before\n")
    session.call("tool.cancel", call_id="w")
    result = session.client.answer(call)
    assert result["status"] == "aborted"
    assert re.fullmatch(r"aborted by user after \d+\.\ds", result["output"])
    (workspace / "go").touch()
    assert session.write(id, close_stdin=True, **LONG)["exec"]["output"] == "before\nafter\n"
