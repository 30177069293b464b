"""Returning as soon as a pattern appears or output goes quiet."""

import pytest

import corral
from harness import PYTHON, RpcError, until

GATE = "until [ -e go ]; do sleep .01; done"


@pytest.mark.parametrize("tty", [False, True])
def test_a_pattern_ends_the_wait(session, tty):
    script = r"printf '\e[1mrea'; sleep .05; printf '\e[0mdy\n'; while read x; do echo =$x; done"
    ran = session.run(script, tty=tty, stdin=True, wait_for="^ready$")
    assert (ran["waited_until"], ran["exit_code"], ran["output"].strip()) == (
        "match",
        None,
        "ready",
    )
    ran = session.write(ran["process_id"], "é\n", wait_for="^=é$")["exec"]
    assert ran["waited_until"] == "match" and ran["output"].strip().endswith("=é")


def test_which_output_counts(session, workspace):
    id = session.live(f"{GATE}; echo early; exec cat", stdin=True)
    (workspace / "go").touch()
    session.read_until(id, b"early")
    unread = session.write(id, wait_for="early")["exec"]
    assert (unread["waited_until"], unread["output"]) == ("match", "early\n")
    read = session.write(id, wait_for="early", yield_time_ms=250)
    assert read["exec"]["waited_until"] == "timeout" and "did not match" in read["output"]

    session.call("process.write", process_id=id, data="prompt\n")
    session.read_until(id, b"prompt")
    stale = session.write(id, "other\n", wait_for="prompt", yield_time_ms=250)["exec"]
    session.read_until(id, b"other\n")
    late = session.write(id, quiet_ms=1)["exec"]["output"]
    assert (stale["waited_until"], stale["output"] + late) == ("timeout", "prompt\nother\n")


def test_a_match_in_the_middle_of_a_flood_is_seen(session):
    ran = session.run("seq 500000; sleep 600", wait_for="^250000$")
    assert ran["waited_until"] == "match"


def test_a_long_text_gains_no_line_ends(session, workspace):
    id = session.live(f"{GATE}; yes xaaaaaaaaaaaaaaaaaaaax | head -5000")
    (workspace / "go").touch()
    session.call("process.wait", process_id=id)
    ran = session.write(id, wait_for="^a|a$")["exec"]
    assert (ran["waited_until"], ran["exit_code"]) == ("exit", 0)


def test_a_pattern_waits_for_a_server_in_the_background(session):
    ran = session.run("(sleep .2; echo listening; sleep 600) &", wait_for="listening")
    assert (ran["waited_until"], ran["exit_code"], ran["output"]) == ("match", 0, "listening\n")


def test_quiet_counts_from_the_last_output(session):
    id = session.live("read _; for n in $(seq 20); do echo $n; sleep .03; done; cat", stdin=True)
    ran = session.write(id, "\n", quiet_ms=500)["exec"]
    assert ran["waited_until"] == "quiet" and ran["output"].endswith("\n20\n")


def test_endless_output_ends_with_the_yield(session):
    ran = session.run("yes", tty=True, wait_for="never", quiet_ms=5000, yield_time_ms=250)
    assert ran["waited_until"] == "timeout"


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [("(", "missing )"), ("(?=a)", "lookaround"), ("a" * 257, "256"), (".{999}", "too large")],
)
def test_a_bad_pattern_sends_and_starts_nothing(session, workspace, pattern, cause):
    id = session.live("cat", stdin=True)
    for result in (
        session.write(id, "lost\n", wait_for=pattern),
        session.exec(">f", wait_for=pattern),
    ):
        assert result["status"] == "failed" and cause in result["output"]
    assert session.write(id, "next\n", wait_for="next")["exec"]["output"] == "next\n"
    assert not (workspace / "f").exists()


@pytest.mark.parametrize("pattern", ["([ab]+)+c", "[ab]*a[ab]{999}c"])
def test_a_slow_pattern_stalls_nobody_and_can_be_cancelled(session, daemon, pattern):
    script = "import random\nwhile 1: print(*random.choices('ab', k=9999), sep='', end='')"
    arguments = {"cmd": f'{PYTHON} -c "{script}"', "wait_for": pattern, "yield_time_ms": 30_000}
    call = session.begin("exec_command", arguments, "slow")
    id = session.client.event("exec.begin", call_id="slow")["process_id"]
    until(lambda: session.call("process.list")["processes"])
    session.call("process.read", process_id=id, wait=30)
    for _ in range(20):
        assert session.output("printf fine") == "fine"
    session.call("tool.cancel", call_id="slow")
    assert session.client.answer(call)["status"] == "aborted"


def test_expect_needs_something_to_wait_for(session):
    with pytest.raises(RpcError, match=r"pattern.*quiet"):
        session.call("process.expect", process_id=session.start("true"))


def test_the_sdk(daemon, workspace):
    with (
        corral.connect(daemon.socket, start=False) as client,
        client.session(cwd=workspace, env=daemon.env) as session,
        session.start(["python", "-q"], tty=True, env={"PYTHON_BASIC_REPL": "1"}) as repl,
    ):
        assert repl.expect(">>> $").output.endswith(">>> ")
        reply = repl.expect("^42\n>>> $", send="6 * 7\n")
        assert (reply.waited_until, reply.accepted_bytes) == ("match", 6)
        assert reply.output.endswith("\r\n42\r\n>>> ")
        assert repl.expect(quiet=0.01).output == ""
        assert repl.expect("never", timeout=0).waited_until == "timeout"
        assert repl.screen() == corral.Screen(24, 80, (2, 4), [">>> 6 * 7", "42", ">>> "])
        assert repl.expect("^42$", screen=True).output == repl.screen().text
        assert repl.expect("never", send="exit(3)\n").exit_code == 3
