"""The shortcuts that the daemon takes around trio's loop, and that none of them starves anyone."""

import json
import socket
from contextlib import ExitStack, closing

import pytest
import trio

from corral_daemon.audit.log import AuditLog
from corral_daemon.base import poller as poller_module
from corral_daemon.base.poller import Poller
from corral_daemon.rpc.writer import Outbox, Writer
from faults.tools import those
from harness import RpcError, until


@pytest.fixture
def socket_pair():
    with ExitStack() as stack:
        yield lambda: [stack.enter_context(end) for end in socket.socketpair()]


def test_the_writer_wakes_a_client_once_for_a_quick_command(session, client):
    def arrives_in_one_read():
        client.events.clear()
        call = session.begin("exec_command", {"cmd": "sleep 0.002"})
        client.pump()
        count = len(client.events)
        client.answer(call)
        return count == 4

    until(arrives_in_one_read)  # On a busy machine, not every command is quick.


def test_the_writer_holds_nothing_for_the_length_of_a_command(daemon, session, client):
    call = session.begin("exec_command", {"cmd": "sleep 600", "yield_time_ms": 30_000}, "long")
    client.event("exec.begin", call_id="long")

    def is_on_record():
        lines = (daemon.state / "audit.jsonl").read_text().split("\n")[:-1]
        return any(json.loads(line).get("call_id") == "long" for line in lines)

    until(is_on_record)
    assert not client.answered(call)


def test_the_writer_sends_an_exit_during_another_call(session, client, workspace):
    id = session.live("until [ -e go ]; do sleep .01; done")
    call = session.begin("exec_command", {"cmd": "touch go; sleep 600", "yield_time_ms": 30_000})
    client.event("exec.end", process_id=id)
    assert not client.answered(call)


async def test_the_writer_outlives_a_record_that_it_cannot_encode(nursery, socket_pair, root):
    audit = AuditLog(str(root / "audit.jsonl"))
    writer = Writer(audit)
    nursery.start_soon(writer.run)
    ours, theirs = socket_pair()
    outbox = Outbox(ours, Poller(), writer)
    endless = {}
    endless["self"] = endless
    for record in (endless, {"good": 1}):
        audit.add(record)
        outbox.put(b"frame")
        writer.flush_soon()
        await trio.lowlevel.wait_readable(theirs)
        assert theirs.recv(100) == b"frame"
    outbox.close()
    lost, good = map(json.loads, (root / "audit.jsonl").read_text().splitlines())
    assert (lost["records"], good["good"]) == (1, 1)


def test_a_reader_that_runs_a_call_is_relieved(session, client):
    for call_id in ("first", "second"):
        call = session.begin("exec_command", {"cmd": "sleep 600", "yield_time_ms": 30_000}, call_id)
        client.event("exec.begin", call_id=call_id)
        session.call("tool.cancel", call_id=call_id)
        assert client.answer(call)["status"] == "aborted"


async def test_the_poller_outlives_a_callback_that_raises(nursery, socket_pair, caplog):
    poller, called = Poller(), trio.Event()
    nursery.start_soon(poller.run)
    for callback in (lambda: 1 / 0, called.set):
        ours, theirs = socket_pair()
        theirs.send(b"ready")
        poller.watch(ours.fileno(), callback)
    await called.wait()
    assert caplog.text.count("ZeroDivisionError") == 1


def test_waiting_in_place_ends_with_its_descriptor_or_its_time(socket_pair):
    poller, (ours, theirs) = Poller(), socket_pair()
    assert not poller.wait_in_place(ours.fileno())
    theirs.send(b"done")
    assert poller.wait_in_place(ours.fileno())


@pytest.mark.parametrize("other", ["a client", "a watched descriptor", "another quick command"])
def test_waiting_in_place_gives_way(socket_pair, monkeypatch, other):
    monkeypatch.setattr(poller_module, "_IN_PLACE_MS", 600_000)  # Or the time would end it anyway.
    poller, (silent, _), (ready, writer) = Poller(), socket_pair(), socket_pair()
    writer.send(b"work")
    if other == "a client":
        poller.interrupt_waits_for(ready.fileno())
    elif other == "a watched descriptor":
        poller.watch(ready.fileno(), print)
    else:
        poller.brief_waits += 1
    assert not poller.wait_in_place(silent.fileno())


SLOW_RULES = """
def spin():
    for _ in range(1000000000):
        pass
spin()
"""


@pytest.mark.parametrize("method", ["session.open", "rules.check"])
def test_commands_run_while_a_rules_file_is_evaluated(start_daemon, workspace, method):
    daemon = start_daemon()
    with closing(daemon.connect()) as first, closing(daemon.connect()) as second:
        session = daemon.session(first, cwd=str(workspace))
        (daemon.config / "rules").mkdir(parents=True)
        (daemon.config / "rules/slow.rules").write_text(SLOW_RULES)
        params = {"cwd": str(workspace)} if method == "session.open" else {"script": "true"}
        waiting = second.send(method, **params)
        [evaluator] = until(
            lambda: those(daemon.descendants(), lambda p: "evaluate.py" in " ".join(p.cmdline()))
        )
        evaluator.suspend()
        assert session.output("echo meanwhile") == "meanwhile\n"
        assert not second.answered(waiting)
        evaluator.resume()
        with pytest.raises(RpcError, match="seconds to evaluate"):
            second.answer(waiting)


def test_a_long_script_is_judged_like_a_short_one(open_session):
    session = open_session(profile={"checkpoints": False})
    result = session.exec("echo filler\n" * 5000 + "rm -rf made")
    assert result["status"] == "rejected"
    assert "removes files by force" in result["output"]
