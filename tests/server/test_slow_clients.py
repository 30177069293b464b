"""A client that does not read holds up only itself, and costs bounded memory."""

import time

import pytest

from harness import is_alive, until

MIB = 1 << 20


@pytest.fixture(scope="module")
def daemon(shared_daemons):
    return shared_daemons(ONLY_FOR="slow clients")


def stalled(process):
    """Waits until the process has stopped writing, and gives how much it wrote."""

    def unchanged():
        before = process.io_counters().write_chars
        time.sleep(0.1)
        return before == process.io_counters().write_chars and before

    return until(unchanged)


def test_a_stream_waits_for_its_client_and_loses_nothing(daemon, session):
    slow = daemon.session()
    slow.send("process.start", argv=["seq", "3000000"], stream=True)
    [writer] = until(lambda: daemon.descendants("seq", "3000000"))
    assert stalled(writer) < 8 * MIB
    assert session.run("seq 1000000")["exit_code"] == 0
    assert slow.client.event("exec.end")["exit_code"] == 0
    data = b"".join(event.get("data", b"") for event in slow.client.events)
    assert data == b"".join(b"%d\n" % n for n in range(1, 3_000_001))
    slow.call("session.close")


@pytest.mark.parametrize("ending", ["kill", "cancel", "disconnect"])
def test_a_held_up_stream_can_be_ended(daemon, client, ending):
    slow = daemon.session()
    slow.begin("exec_command", {"cmd": f"yes {ending}", "yield_time_ms": 30_000}, "c", stream=True)
    [writer] = until(lambda: daemon.descendants("yes", ending))
    stalled(writer)
    if ending == "kill":
        [listed] = client.call("process.list", session=slow.id)["processes"]
        client.call("process.kill", process_id=listed["process_id"])
    elif ending == "cancel":
        slow.send("tool.cancel", call_id="c")
    else:
        slow.client.close()
    until(lambda: not is_alive(writer))
    slow.client.close()


def test_unread_answers_do_not_pile_up(daemon, session):
    slow = daemon.session()
    id = slow.start("head", "-c", str(MIB), "/dev/zero")
    slow.call("process.wait", process_id=id)
    before = daemon.process.memory_info().rss
    reads = [slow.send("process.read", process_id=id) for _ in range(100)]
    for _ in range(50):
        session.output("true")
    assert daemon.process.memory_info().rss - before < 40 * MIB
    assert {len(slow.client.answer(read)["data"]) for read in reads} == {MIB}
    slow.client.close()


def test_a_client_that_leaves_with_its_requests_held_up(daemon, client):
    slow = daemon.session()
    id = slow.start("sh", "-c", f"head -c {MIB} /dev/zero; printf end >&2; exec sleep 606")
    [sleeper] = until(lambda: daemon.descendants("sleep", "606"))
    for _ in range(50):
        slow.send("process.read", process_id=id)
    for _ in range(50):  # Each takes a turn of the daemon's loop, in which it starts a read.
        client.call("hello")
    slow.client.close()
    until(lambda: not is_alive(sleeper))


def test_a_client_that_never_reads_cannot_keep_the_daemon_from_stopping(start_daemon):
    daemon = start_daemon(CORRAL_DRAIN_SECONDS="0.1")
    daemon.session().send("process.start", argv=["yes"], stream=True)
    [writer] = until(lambda: daemon.descendants("yes"))
    stalled(writer)
    daemon.process.terminate()
    until(lambda: not is_alive(daemon.process))
    assert not is_alive(writer)
