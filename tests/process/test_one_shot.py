"""Sessions whose exec_command has a timeout, and no write_stdin."""

import pytest


@pytest.fixture
def session(open_session):
    return open_session(one_shot=True)


def test_the_menu(session):
    [tool] = [t for t in session.call("step.open")["tools"] if "exec" in t["name"]]
    offered = tool["parameters"]["properties"].keys()
    assert "timeout_ms" in offered
    assert not offered & {"tty", "stdin", "yield_time_ms"}
    assert session.write(1234)["output"] == "unsupported call: write_stdin"


def test_it_waits_for_the_end_and_keeps_no_input_open(session):
    script = "cat; sleep .4; [ -t 1 ] || echo piped"
    ran = session.run(script, yield_time_ms=0, tty=True, stdin=True)
    assert (ran["exit_code"], ran["output"], ran["timed_out"]) == (0, "piped\n", False)


def test_a_timeout_ends_the_tree_and_keeps_the_output(session, tree, steady):
    call = session.begin("exec_command", {"cmd": tree.script, "timeout_ms": 1500})
    tree.grown()
    result = session.client.answer(call)
    assert not tree.survivors()
    assert steady(result) == (
        "Process exited with code 124\nOriginal token count: 2\nOutput:\nplanted\n"
    )
    assert result["exec"]["timed_out"]


def test_exit_124_is_no_timeout(session):
    assert not session.run("exit 124")["timed_out"]


def test_a_background_child_does_not_hold_the_call(session):
    ran = session.run("sleep 600 & echo up", timeout_ms=100_000)
    assert (ran["exit_code"], ran["output"]) == (0, "up\n")


def test_a_step_keeps_the_setting_that_it_was_opened_with(session):
    step = session.call("step.open")["step"]
    session.call("session.update", one_shot=False)
    arguments = {"cmd": "sleep 600", "timeout_ms": 0, "yield_time_ms": 0}
    assert session.tool("exec_command", arguments, step=step)["exec"]["exit_code"] == 124
    assert session.tool("exec_command", arguments)["exec"]["exit_code"] is None
