"""The blocking SDK against the real daemon. It shares its logic with the async one."""

import json
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from queue import Queue

import pytest

import corral
from corral._core.shell_command import ARGUMENTS
from corral_daemon.handlers.shell.specs import ExecArguments

STUBBORN = "echo begun; setsid sleep 600 & touch begun; wait"
# With `on_yield` as the listener, a command gets past this once `exec` has had to wait for it.
OUTLAST_YIELD = "until [ -e yielded ]; do sleep 0.02; done"


def on_yield(event):
    if event.type == "call.finish":
        Path("yielded").touch()


@contextmanager
def fails_with(code):
    with pytest.raises(corral.CorralError) as caught:
        yield
    assert caught.value.code == code


def function_call(call_id, cmd):
    arguments = json.dumps({"cmd": cmd})
    return {
        "type": "function_call",
        "call_id": call_id,
        "name": "exec_command",
        "arguments": arguments,
    }


def test_exec(session):
    result = session.exec("echo out; echo err >&2; exit 3")
    assert (result.output, result.exit_code, result.process_id) == ("out\nerr\n", 3, None)
    assert result.sandbox.profile == "workspace"


@pytest.mark.parametrize("one_shot", [False, True])
def test_exec_waits_for_the_exit_or_the_timeout(user, client, one_shot):
    with client.session(one_shot=one_shot, on_event=on_yield) as session:
        result = session.exec(f"echo a; {':' if one_shot else OUTLAST_YIELD}; echo b; exit 5")
        assert (result.output, result.exit_code) == ("a\nb\n", 5)
        result = session.exec(STUBBORN, timeout=1.5)
        assert (result.output, result.exit_code) == ("begun\n", 124)
        assert result.wall_time >= 1.4
        assert not user.processes("sleep")


def test_exec_leaves_background_children(client):
    session = client.session(on_event=on_yield)
    result = session.exec(f"{OUTLAST_YIELD}; sleep 600 & echo up")
    assert (result.output, result.exit_code) == ("up\n", 0)
    assert [each.state for each in session.processes()] == ["background"]
    session.process(result.process_id).kill()


def test_exec_raises_if_nothing_ran(session):
    with pytest.raises(corral.CorralError, match="missing") as caught:
        session.exec("true", workdir="missing")
    assert caught.value.code == "failed"


@pytest.mark.parametrize("wrong", [{"cwd": "sub"}, {"env": {"A": "1"}}, {"timeout_ms": 5}])
def test_exec_refuses_an_argument_that_would_have_no_effect(user, session, wrong):
    with pytest.raises(TypeError, match=f"no argument '{next(iter(wrong))}'.*workdir"):
        session.exec("touch ran", **wrong)
    assert not (user.workspace / "ran").exists()


def test_exec_takes_the_other_arguments_of_the_tool():
    refused = {"cmd", "screen", "wait_for", "quiet_ms", "yield_time_ms", "timeout_ms"}
    derived = {"may_patch", "programs"}
    assert set(ARGUMENTS) == set(ExecArguments.__struct_fields__) - refused - derived


def test_a_session_takes_the_clients_variables_and_umask(client, monkeypatch):
    monkeypatch.setitem(os.environb, b"LATE", b"\xff")
    previous = os.umask(0o037)
    try:
        session = client.session()
    finally:
        os.umask(previous)
    assert session.exec("umask; printf $LATE | od -An -tx1").output == "0037\n ff\n"


def test_update_counts_from_the_next_step(user, session):
    before = session.step()
    session.update(profile="read-only")
    before.dispatch([function_call("a", "touch a")])
    session.step().dispatch([function_call("b", "touch b")])
    assert os.listdir(user.workspace) == ["a"]


def test_errors_leave_the_connection_working(client, session):
    with fails_with("invalid_params"):
        client.session(no_such_setting=1)
    with fails_with("invalid_params"):
        session.call("exec_command", {"cmd": object()})
    with fails_with("limit"):
        session.exec("#" * (33 << 20))
    with fails_with("unknown_method"):
        client.request("no.such")
    with fails_with("command_not_found"):
        session.start(["no-such-program"])
    assert session.call("no_such_tool").status == "failed"
    assert session.exec("echo fine").output == "fine\n"
    client.close()
    with fails_with("disconnected"):
        session.exec("true")


def test_dispatch_takes_dicts_and_models(session):
    class Model:
        def model_dump(self, **options):
            return function_call("b", "echo two")

    with session.step() as step:
        assert "exec_command" in [tool["name"] for tool in step.tools]
        items = step.dispatch([{"type": "message"}, function_call("a", "echo one"), Model()])
    assert [(item["call_id"], item["output"][-4:]) for item in items] == [
        ("a", "one\n"),
        ("b", "two\n"),
    ]
    assert [result.exec.exit_code for result in step.results] == [0, 0]
    with fails_with("unknown_step"):
        step.dispatch([])


def test_old_steps_are_released(session):
    steps = [session.step() for _ in range(40)]
    assert steps[-1].dispatch([]) == []
    with fails_with("unknown_step"):
        steps[0].dispatch([])


def test_a_live_process(session):
    process = session.start(["sh", "-c", "cat; echo $WORD >&2; exit 2"], env={"WORD": "bye"})
    assert process.write(b"\xff\0") == 2
    assert process.read().data == b"\xff\0"
    assert process.read(timeout=0).data == b""
    assert process.wait(0.01).exit_code is None
    process.close_stdin()
    assert process.wait().exit_code == 2
    assert process.read("stderr").data == b"bye\n"
    assert process.read(offset=1).data == b"\0"


def test_large_writes(session):
    data = random.Random(1).randbytes(5_000_000)
    counter = session.start(["wc", "-c"])
    assert counter.write(data) == len(data)
    counter.close_stdin()
    assert int(counter.read().data) == len(data)
    with session.start(["sleep", "600"]) as deaf:
        assert 0 < deaf.write(data, timeout=0.2) < len(data)


def test_a_terminal(user, session):
    with session.start(["sh", "-c", "read _; stty size; exec sleep 600"], tty=True) as process:
        process.resize(33, 99)
        process.write("\n")
        seen = b""
        while b"33 99" not in seen:
            chunk = process.read()
            assert chunk.exit_code is None
            seen += chunk.data
        process.signal(signal.SIGUSR1)
        assert process.wait().exit_code == 128 + signal.SIGUSR1


@pytest.mark.parametrize("listening", [False, True])
def test_threads_each_get_their_own_answers(client, listening):
    session = client.session(on_event=(lambda event: None) if listening else None)
    with ThreadPoolExecutor(8) as pool:
        waiting = pool.submit(session.exec, "until [ -e go ]; do sleep 0.02; done; echo last")
        outputs = pool.map(lambda number: session.exec(f"echo {number}").output, range(200))
        assert list(outputs) == [f"{number}\n" for number in range(200)]
        session.exec("touch go")
        assert waiting.result().output == "last\n"


def test_another_thread_cancels_a_call(user, session, until):
    with ThreadPoolExecutor() as pool:
        call = pool.submit(session.call, "exec_command", {"cmd": STUBBORN}, call_id="slow")
        until((user.workspace / "begun").exists)
        session.cancel("slow")
        assert not user.processes("sleep")
        assert call.result().status == "aborted"


@pytest.mark.parametrize("first", [":", OUTLAST_YIELD], ids=["at once", "after yielding"])
def test_another_thread_cancels_exec(user, client, until, first):
    session = client.session(on_event=None if first == ":" else on_yield)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(session.exec, f"{first}; {STUBBORN}", call_id="slow")
        until((user.workspace / "begun").exists)
        session.cancel("slow")
        assert not user.processes("sleep")
        assert (call.exception().code, "begun" in call.exception().message) == ("aborted", True)


@pytest.mark.parametrize("first", [":", OUTLAST_YIELD], ids=["at once", "after yielding"])
def test_ctrl_c_cancels_the_command(user, client, until, first):
    session = client.session(on_event=None if first == ":" else on_yield)

    def interrupt():
        until((user.workspace / "begun").exists)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(interrupt)
        session.exec(f"{first}; {STUBBORN}")
    assert not user.processes("sleep")
    assert session.exec("echo fine").output == "fine\n"


def test_interruptions_at_any_moment_leave_the_stream_whole(user):
    script = """
import corral, random, signal
signal.signal(signal.SIGALRM, signal.default_int_handler)
random.seed(1)
session = corral.connect().session()
sink = session.start(["sh", "-c", "head -c 500000 /dev/zero; cat >/dev/null"])
for _ in range(200):
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0001, 0.005))
        while True:
            sink.write(bytes(500_000))
            sink.read(offset=0)
    except KeyboardInterrupt:
        pass
print(session.exec("echo whole").output, end="")
"""
    with user.spawn(sys.executable, "-c", script) as process:
        assert process.communicate()[0] == b"whole\n"


def test_closing_wakes_a_waiting_thread(user, client, session, until):
    with ThreadPoolExecutor() as pool:
        call = pool.submit(session.exec, STUBBORN)
        until((user.workspace / "begun").exists)
        client.close()
        assert call.exception().code == "disconnected"
    until(lambda: not user.processes("sleep"))


def test_events_come_in_order_before_the_result(client):
    events = []
    session = client.session(on_event=events.append)
    client.session().exec("echo another session")
    session.call("exec_command", {"cmd": "echo hi"}, stream=True)
    types = ["call.start", "exec.begin", "exec.output", "exec.end", "call.finish"]
    assert [event.type for event in events] == types
    assert events[2].data == b"hi\n"


def test_events_come_while_no_call_waits(user, client):
    events = Queue()
    session = client.session(on_event=events.put)
    session.start(["sh", "-c", "until [ -e go ]; do sleep 0.02; done; exit 6"])
    (user.workspace / "go").touch()
    while (event := events.get(timeout=30)).type != "exec.end":
        pass
    assert event.exit_code == 6


def test_a_listener_may_make_calls_and_may_fail(client, caplog):
    def listen(event):
        if event.type == "exec.output":
            session.cancel(event.call_id)
            raise ValueError("the listener's own fault")

    session = client.session(on_event=listen)
    assert session.call("exec_command", {"cmd": STUBBORN}, stream=True).status == "aborted"
    assert "the listener's own fault" in caplog.text


def test_resume(user, client, until):
    with corral.connect() as crashed:
        first = crashed.session(linger=60)
        cat = first.start(["cat"])
    until(lambda: not any(each.connected for each in client.status().sessions))
    with client.resume(first.id, on_event=on_yield) as session:
        assert [each.command for each in session.resumed.processes] == [["cat"]]
        session.process(cat.id).write("still here")
        assert session.process(cat.id).read().data == b"still here"
        assert session.exec(f"{OUTLAST_YIELD}; echo done").output == "done\n"
    assert not user.processes("cat")
