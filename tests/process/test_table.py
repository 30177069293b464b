"""A session's 64 places for processes."""

import pytest

from harness import RpcError


def listed(session):
    return {p["process_id"]: p["state"] for p in session.call("process.list")["processes"]}


def test_the_65th_evicts_only_a_finished_process(session):
    background = session.run("sleep 600 &")["process_id"]
    ids = [session.start("sleep", "600") for _ in range(63)]
    result = session.exec("true")
    assert result["status"] == "failed"
    assert "64 live processes" in result["output"]
    assert "64 live" in session.client.event("exec.end", call_id=result["call_id"])["error"]
    with pytest.raises(RpcError, match="limit"):
        session.start("true")
    assert listed(session) == {background: "background", **dict.fromkeys(ids, "running")}

    session.call("process.kill", process_id=ids[30])
    new = session.start("sleep", "600")
    assert listed(session).keys() == {background, new, *ids} - {ids[30]}


def test_starts_at_once_fill_exactly_the_places(session):
    starts = [session.send("process.start", argv=["sleep", "600"]) for _ in range(80)]
    refusals = []
    for start in starts:
        try:
            session.client.answer(start)
        except RpcError as error:
            refusals.append(error.code)
    assert refusals == ["limit"] * 16
    assert len(listed(session)) == 64


def test_the_process_that_ended_first_is_evicted_first(session):
    build = session.live("read; echo built", stdin=True)
    for _ in range(63):
        session.call("process.wait", process_id=session.start("true"))
    session.call("process.write", process_id=build, close_stdin=True)
    session.call("process.wait", process_id=build)
    session.output("true")
    assert session.write(build)["output"].endswith("built\n")


def test_finished_calls_take_no_place(session):
    for _ in range(70):
        session.output("true")
    assert listed(session) == {}
