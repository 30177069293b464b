"""However a session ends, it leaves no process, file or descriptor behind."""

import contextlib
import os
import re
import time

import pytest

from harness import UNPRIVILEGED, RpcError, is_alive, until


@pytest.fixture
def busy(plant):
    """Gives a session a call in flight, a program on a terminal, and background children."""

    def busy(daemon, session):
        trees = [plant(daemon) for _ in range(3)]
        call = session.begin("exec_command", {"cmd": trees[0].script, "yield_time_ms": 30_000})
        session.start("bash", "-c", trees[1].script, tty=True)
        session.run(trees[2].detached)
        for tree in trees:
            tree.grown()
        return call, lambda: [process for tree in trees for process in tree.survivors()]

    return busy


@pytest.fixture(scope="module")
def alone(shared_daemons):
    """A daemon that only this file uses, so that all beneath it can be counted."""
    return shared_daemons(ONLY_FOR="teardown")


def is_empty(daemon):
    return not daemon.process.children(recursive=True)  # Zombies count.


def spill_of(session):
    return re.search(r"Full output: (\S+)", session.output("seq 99", max_output_tokens=1))[1]


def test_closing_a_session(alone, profile, busy):
    session = alone.session(profile=profile)
    call, survivors = busy(alone, session)
    spill = spill_of(session)
    session.call("session.close")
    assert not survivors()
    assert is_empty(alone)
    assert not os.path.exists(os.path.dirname(spill))
    result = session.client.answer(call)
    assert (result["status"], result["exec"]["output"]) == ("aborted", "planted\n")
    with pytest.raises(RpcError, match="unknown_session"):
        session.exec("true")


@pytest.mark.parametrize("linger", [0, 0.2])
def test_losing_the_client(alone, profile, busy, linger):
    session = alone.session(profile=profile, linger=linger)
    _, survivors = busy(alone, session)
    session.client.close()
    until(lambda: is_empty(alone))
    assert not survivors()


@pytest.mark.parametrize("wrapper", [(), UNPRIVILEGED], ids=["as-is", "unprivileged"])
def test_sigkill_of_the_daemon(start_daemon, busy, wrapper):
    daemon = start_daemon(wrapper)
    for profile in ("workspace", "danger-full-access"):
        session = daemon.session(profile=profile)
        busy(daemon, session)
    spill, everything = spill_of(session), daemon.descendants()
    daemon.process.kill()
    until(lambda: not any(map(is_alive, everything)))
    start_daemon(wrapper)
    until(lambda: not os.path.exists(spill))


def test_stopping_the_daemon(start_daemon, profile, busy):
    daemon = start_daemon()
    session = daemon.session(profile=profile, linger=600)
    call, _ = busy(daemon, session)
    spill, everything = spill_of(session), daemon.descendants()
    assert session.client.call("daemon.stop") == {"stopping": True}
    with pytest.raises(EOFError):
        session.client.event("none")
    assert not any(map(is_alive, everything))
    assert not os.path.exists(spill)
    assert session.client.answer(call)["status"] == "aborted"


def test_closing_just_after_a_command_has_begun_aborts_its_call(alone, workspace):
    os.mkfifo(workspace / "begun")
    for _ in range(5):
        session = alone.session(cwd=str(workspace))
        call = session.begin("exec_command", {"cmd": ": >begun; sleep 600"})
        (workspace / "begun").read_bytes()
        session.call("session.close")
        assert session.client.answer(call)["status"] == "aborted"
        session.client.close()


def test_closing_while_commands_start(alone, profile):
    for n in range(25):
        session = alone.session(profile=profile)
        client = session.client
        requests = [session.send("process.start", argv=["sleep", "600"]) for _ in range(3)]
        requests.append(session.begin("exec_command", {"cmd": "sleep 600"}))
        time.sleep(n % 5 / 2000)
        session.call("session.close")
        assert is_empty(alone)
        for request in requests:
            try:
                client.answer(request)
            except RpcError as error:
                assert error.code in ("unknown_session", "launch_failed", "aborted")
        for begun in [event for event in client.events if event["type"] == "exec.begin"]:
            client.event("exec.end", process_id=begun["process_id"])
            with pytest.raises(RpcError, match="unknown_process"):
                client.call("process.kill", process_id=begun["process_id"])
        client.close()


def test_descriptors_return_to_the_baseline(start_daemon):
    daemon = start_daemon()
    client = daemon.connect()
    client.call("hello")
    baseline = len(daemon.descriptors())
    session = daemon.session(client)
    warm = len(daemon.descriptors())
    for _ in range(10):
        calls = [
            session.begin(
                "exec_command",
                {"cmd": f"seq 99; sleep {n % 2 * 600}", "tty": True, "max_output_tokens": 1},
                f"c{n}",
            )
            for n in range(30)
        ]
        for call in calls[::2]:
            client.answer(call)
        for n in range(1, 30, 2):
            session.send("tool.cancel", call_id=f"c{n}")
        assert {client.answer(call)["status"] for call in calls[1::2]} == {"aborted"}
        for tty in (False, True):
            with contextlib.suppress(RpcError):
                session.start("no-such-program", stdin=True, tty=tty)
    until(lambda: len(daemon.descriptors()) <= warm + 6)  # Three more keepers may stay idle.
    assert session.output("ls /dev/pts") == "ptmx\n"
    session.start("sh", "-c", "seq 300000; cat", stdin=True, stream=True)
    session.call("session.close")
    until(lambda: len(daemon.descriptors()) == baseline)
    assert is_empty(daemon)
