"""process.write."""

import os

import pytest

from harness import RpcError

GATE = "until [ -e go ]; do sleep .01; done"


def write(session, id, data=b"", **params):
    return session.call("process.write", process_id=id, data=data, **params)["accepted_bytes"]


def test_large_writes_arrive_whole_and_in_order(session, workspace):
    id = session.start("sh", "-c", "cat >got", stdin=True)
    pieces = [os.urandom(size) for size in (3_000_000, 1, 200_000, 1, 1, 70_000)]
    writes = [session.send("process.write", process_id=id, data=piece) for piece in pieces]
    write(session, id, close_stdin=True)
    assert [session.client.answer(w)["accepted_bytes"] for w in writes] == list(map(len, pieces))
    session.call("process.wait", process_id=id)
    assert (workspace / "got").read_bytes() == b"".join(pieces)


@pytest.mark.parametrize("timeout", [0, 0.1])
def test_a_write_stops_at_its_deadline_and_can_be_continued(session, workspace, tty, timeout):
    data = b"".join(b"%d\n" % n for n in range(50_000))
    id = session.start("sh", "-c", f"{GATE}; cat >got", stdin=True, tty=tty)
    accepted = write(session, id, data, timeout=timeout, close_stdin=True)
    assert 0 < accepted < len(data)
    (workspace / "go").touch()
    assert write(session, id, data[accepted:], close_stdin=True) == len(data) - accepted
    session.call("process.wait", process_id=id)
    assert (workspace / "got").read_bytes() == data


def test_a_write_behind_a_stuck_one_keeps_its_own_deadline(session, tty):
    id = session.start("sleep", "600", stdin=True, tty=tty)
    stuck = session.send("process.write", process_id=id, data=b"x\n" * 1_000_000)
    assert write(session, id, b"more", timeout=0.05) == 0
    session.call("process.kill", process_id=id)
    assert 0 < session.client.answer(stuck)["accepted_bytes"] < 2_000_000


def test_a_close_that_misses_its_deadline_is_not_lost(session, workspace, tty):
    id = session.start("sh", "-c", f"{GATE}; cat >got", stdin=True, tty=tty)
    data = b"x\n" * 100_000
    session.send("process.write", process_id=id, data=data)
    assert write(session, id, close_stdin=True, timeout=0) == 0
    (workspace / "go").touch()
    assert session.call("process.wait", process_id=id, timeout=10)["exit_code"] == 0
    assert (workspace / "got").read_bytes() == data


@pytest.mark.parametrize("length", [3999, 4000, 4096, 100_000])
def test_a_terminal_loses_nothing_of_a_long_line(session, workspace, length):
    id = session.start("sh", "-c", "cat >got", tty=True)
    pieces = [b"a" * length, b"\n", b"b" * 3000, b"c" * 3000, b"\n" + b"d" * length]
    for piece in pieces:
        assert write(session, id, piece) == len(piece)
    write(session, id, close_stdin=True)
    session.call("process.wait", process_id=id)
    assert (workspace / "got").read_bytes() == b"".join(pieces)


def test_a_raw_terminal_gets_exactly_what_was_written(session, workspace):
    data = b"x" * 20_000 + os.urandom(20_000)
    id = session.start("sh", "-c", "stty raw -echo; echo ready; head -c 40000 >got", tty=True)
    session.read_until(id, b"ready")
    write(session, id, data)
    session.call("process.wait", process_id=id)
    assert (workspace / "got").read_bytes() == data


def test_a_reader_that_leaves_ends_the_write(session):
    id = session.start("sh", "-c", "head -c 10 >/dev/null; exec sleep 600 <&-", stdin=True)
    assert 10 <= write(session, id, bytes(2_000_000)) < 2_000_000
    with pytest.raises(RpcError, match="stdin_closed"):
        write(session, id, b"x")


def test_text_is_written_as_utf8(session):
    id = session.start("cat", stdin=True)
    assert write(session, id, "abcd") + write(session, id, "é\n") == 7
    assert session.read_until(id, b"\n") == "abcdé\n".encode()


def test_writes_with_nowhere_to_go(session):
    closed, ended = session.start("sleep", "600", stdin=True), session.start("true", tty=True)
    write(session, closed, close_stdin=True)
    session.call("process.wait", process_id=ended)
    for id in (closed, ended, session.start("sleep", "600")):
        with pytest.raises(RpcError, match="stdin_closed"):
            write(session, id, b"x")
