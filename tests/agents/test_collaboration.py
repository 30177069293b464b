"""Spawned agents on the wire: messages, turns, rights, limits and lifetimes."""

import json

import pytest

from corral_daemon.base import limits
from harness import RpcError, Session, until

ON = {"collaboration": True}


@pytest.fixture
def runs(client):
    """The `agent.run` requests, each of which is accepted."""
    runs = []
    client.handlers["agent.run"] = lambda request: runs.append(request) or {}
    return runs


@pytest.fixture
def parent(open_session, runs):
    return open_session(features=ON)


@pytest.fixture
def spawn(runs):
    def spawn(parent, name="kid", **params):
        use(parent, "spawn_agent", {"task_name": name, "message": f"be {name}"}, **params)
        return Session(parent.client, runs[-1]["agent"])

    return spawn


def attempt(session, name, arguments=None, **params):
    return session.tool(name, arguments or {}, namespace="collaboration", **params)


def use(session, name, arguments=None, **params):
    result = attempt(session, name, arguments, **params)
    assert result["status"] == "completed", result["output"]
    return json.loads(result["output"])


def refusal(session, name, **arguments):
    result = attempt(session, name, arguments)
    assert result["status"] == "failed"
    return result["output"]


def mail(session):
    return [tuple(each.values()) for each in session.call("agent.receive")["messages"]]


def states(session):
    return {each["path"]: each["state"] for each in session.call("agent.list")["agents"]}


def can_write(session, path="file"):
    return session.run(f"touch {path}")["exit_code"] == 0


def begin_sleeping(session):
    request = session.begin("exec_command", {"cmd": "sleep 6001", "yield_time_ms": 30_000})
    session.client.event("exec.begin", session=session.id)
    return request


def test_the_namespace_needs_the_feature(open_session, parent):
    names = [tool.get("name") for tool in parent.call("step.open")["tools"]]
    assert names.index("collaboration") > names.index("view_image")
    assert "unsupported" in refusal(open_session(), "list_agents")


def test_a_task_goes_out_and_its_answer_comes_back(parent, runs):
    arguments = {"task_name": "kid", "message": "count", "model": "small", "fork_turns": "all"}
    assert use(parent, "spawn_agent", arguments) == {"task_name": "/root/kid"}
    [run] = runs
    assert (run["session"], run["model"], run["fork_turns"]) == (parent.id, "small", "all")
    child = Session(parent.client, run["agent"])
    assert mail(child) == [("/root", "task", "count")]
    assert child.output("echo $CORRAL_SESSION_ID") == f"{child.id}\n"
    assert use(parent, "wait_agent", {"timeout_ms": 1}) == {"messages": [], "timed_out": True}

    waiting = parent.begin("wait_agent", {"timeout_ms": 1e6}, namespace="collaboration")
    use(parent, "send_message", {"target": "kid", "message": "hurry"})  # It needs the gate alone.
    assert mail(child) == [("/root", "message", "hurry")]
    assert not parent.client.answered(waiting)
    child.call("agent.finish", message="three")
    assert json.loads(parent.client.answer(waiting)["output"])["messages"] == [
        {"sender": "/root/kid", "kind": "completed", "text": "three"}
    ]
    assert "No other agent" in use(parent, "wait_agent", {"timeout_ms": 1e6})["note"]


def test_paths_and_who_may_direct_whom(parent, spawn):
    a, ab = spawn(parent, "a"), spawn(parent, "ab")
    use(spawn(a, "x"), "send_message", {"target": "/root/ab", "message": "psst"})
    assert mail(ab)[-1] == ("/root/a/x", "message", "psst")
    listed = use(parent, "list_agents", {"path_prefix": "/root/a"})["agents"]
    assert [(each["path"], each["task"]) for each in listed] == [
        ("/root/a", "be a"),
        ("/root/a/x", "be x"),
    ]
    for target in ("/root", "/root/a", "/root/ab"):
        assert "not beneath" in refusal(a, "followup_task", target=target, message="do")
        assert "not beneath" in refusal(a, "interrupt_agent", target=target)
    assert "/root/a/x" in refusal(parent, "send_message", target="nobody", message="hi")
    assert "exists" in refusal(parent, "spawn_agent", task_name="a", message="again")
    assert "task_name" in refusal(parent, "spawn_agent", task_name="a/y", message="hi")


def test_a_follow_up_wakes_a_child_and_is_never_left_unread(parent, spawn, client):
    child = spawn(parent)
    child.call("agent.finish", error="broke")
    with pytest.raises(RpcError, match="middle of a turn"):
        child.call("agent.finish")
    use(parent, "send_message", {"target": "kid", "message": "note"})
    assert states(parent)["/root/kid"] == "failed"
    use(parent, "followup_task", {"target": "kid", "message": "retry"})
    client.event("agent.followup", agent=child.id, task="retry")
    assert [text for _, _, text in mail(child)] == ["be kid", "note", "retry"]

    use(parent, "followup_task", {"target": "kid", "message": "late"})
    child.call("agent.finish", message="done")
    client.event("agent.followup", agent=child.id, task="late")
    child.call("agent.finish")
    assert states(parent)["/root/kid"] == "completed"
    assert [kind for _, kind, _ in mail(parent)] == ["failed", "completed", "completed"]


def test_an_interrupt_ends_calls_and_holds_until_the_turn_ends(daemon, parent, spawn, client):
    child = spawn(parent)
    sleeping = begin_sleeping(child)
    until(lambda: daemon.descendants("sleep", "6001"))
    assert use(parent, "interrupt_agent", {"target": "kid"})["previous_state"] == "running"
    assert not daemon.descendants("sleep", "6001")
    assert client.answer(sleeping)["status"] == "aborted"
    client.event("agent.interrupt", agent=child.id)

    use(parent, "followup_task", {"target": "kid", "message": "next"})
    assert child.exec("touch late")["status"] == "aborted"
    assert mail(child) == []
    child.call("agent.finish")
    assert mail(parent) == [("/root/kid", "interrupted", "")]
    assert mail(child)[-1] == ("/root", "task", "next")
    assert child.output("ls") == ""


def test_a_spawn_that_is_declined_or_cancelled_leaves_no_child(open_session, client):
    parent = open_session(features=ON)
    for status in ("failed", "aborted"):
        arguments = {"task_name": "kid", "message": "go"}
        call = parent.begin("spawn_agent", arguments, "c", namespace="collaboration")
        id, _, run = client.request()
        if status == "failed":
            client.reply(id, error={"code": "busy", "message": "no room"})
        else:
            parent.call("tool.cancel", call_id="c")
        assert client.answer(call)["status"] == status
        assert (list(states(parent)), mail(parent)) == (["/root"], [])
        with pytest.raises(RpcError, match="unknown_session"):
            client.call("step.open", session=run["agent"])


@pytest.mark.parametrize(
    "change",
    [
        {"profile": "workspace"},
        {"cwd": "/var/tmp"},
        {"env": {}},
        {"environments": [{"id": "x", "profile": "danger-full-access"}]},
        {"restricted": False},
        {"allowed_tools": None},
        {"features": {"shell": True}},
        {"linger": 60},
        {"provider": {"web_search": True}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_child_cannot_be_widened(open_session, spawn, change):
    child = spawn(open_session(features=ON, profile="read-only"))
    with pytest.raises(RpcError, match="inherited"):
        child.call("session.update", **change)
    child.call("session.update", provider={"model": "small", "images": False})
    assert not can_write(child)


@pytest.mark.parametrize("profiles", [("read-only", "workspace"), ("workspace", "read-only")])
def test_a_child_has_the_narrower_of_the_step_and_the_present(open_session, spawn, profiles):
    parent = open_session(features=ON, profile=profiles[0])
    step = parent.call("step.open")["step"]
    assert can_write(spawn(parent, "before")) == (profiles[0] == "workspace")
    parent.call("session.update", profile=profiles[1])
    assert not can_write(spawn(parent, "stale", step=step))
    assert can_write(spawn(parent, "after")) == (profiles[1] == "workspace")


def test_a_step_that_is_neither_wider_nor_narrower_cannot_spawn(parent):
    step = parent.call("step.open")["step"]
    parent.call("session.update", umask=0o027)
    result = attempt(parent, "spawn_agent", {"task_name": "a", "message": "go"}, step=step)
    assert "settings have changed" in result["output"]


def test_a_childs_paths_are_not_resolved_again(open_session, spawn, root):
    for name in ("granted", "other"):
        (root / name).mkdir()
    (root / "out").symlink_to(root / "granted")
    settings = {"features": ON, "profile": {"files": {"write": [str(root / "out")]}}}
    parent = open_session(**settings)
    (root / "out").unlink()
    (root / "out").symlink_to(root / "other")
    child = spawn(parent)
    child.call("session.update", provider={"model": "small"})
    assert can_write(child, root / "granted/file") and not can_write(child, root / "other/file")
    assert can_write(open_session(**settings), root / "other/file")


def test_narrowing_reaches_every_descendant_at_once(parent, spawn, client):
    child = spawn(parent)
    grandchild = spawn(child)
    step = grandchild.call("step.open")["step"]
    sleeping, process = begin_sleeping(child), grandchild.live("sleep 600")
    parent.call("session.update", linger=0, provider={"model": "other"})
    assert can_write(grandchild) and not client.answered(sleeping)
    assert grandchild.call("process.wait", process_id=process, timeout=0)["exit_code"] is None

    parent.call("session.update", profile="read-only")
    assert client.answer(sleeping)["status"] == "aborted"
    assert grandchild.call("process.wait", process_id=process, timeout=0)["exit_code"] == 143
    assert grandchild.tool("exec_command", {"cmd": "touch x"}, step=step)["status"] == "aborted"
    parent.call("session.update", profile="workspace")
    assert not can_write(child) and not can_write(grandchild)


def test_a_tool_that_the_parent_loses_is_lost_to_its_child(parent, spawn):
    child = spawn(parent)
    step = child.call("step.open")["step"]
    parent.call("session.update", allowed_tools=["update_plan"])
    assert child.exec("true")["status"] == "failed"
    assert child.tool("exec_command", {"cmd": "true"}, step=step)["status"] == "aborted"
    assert child.tool("update_plan", {"plan": []}, step=step)["status"] == "completed"


def test_depth_is_limited(parent, spawn):
    for _ in range(limits.AGENT_DEPTH):
        parent = spawn(parent)
    assert "unsupported" in refusal(parent, "spawn_agent", task_name="a", message="go")
    assert "nest" in parent.call("tool.explain", name="spawn_agent")["tools"][0]["reason"]


def test_the_number_of_agents_is_limited(open_session, spawn):
    parent = open_session(features=ON, environments=[])
    running = [spawn(parent, f"a{n}") for n in range(limits.RUNNING_AGENTS)]
    assert "are running" in refusal(parent, "spawn_agent", task_name="x", message="go")
    running[0].call("agent.finish")
    for n in range(limits.RUNNING_AGENTS, limits.AGENTS):
        spawn(parent, f"a{n}").call("agent.finish")
    assert f"are {limits.AGENTS}" in refusal(parent, "spawn_agent", task_name="x", message="go")
    running[0].call("session.close")
    spawn(parent, "x")
    assert "are running" in refusal(parent, "followup_task", target="a20", message="go")


def test_a_full_mailbox_refuses_messages_but_not_an_answer(parent, spawn):
    child = spawn(parent)
    for n in range(limits.MAILBOX_MESSAGES):
        use(child, "send_message", {"target": "/root", "message": str(n)})
    assert "unread" in refusal(child, "send_message", target="/root", message="more")
    long = "x" * (limits.AGENT_MESSAGE_CHARACTERS + 1)
    assert "length" in refusal(parent, "send_message", target="kid", message=long)
    child.call("agent.finish", message="done")
    assert "wait_agent" in refusal(parent, "followup_task", target="kid", message="go")
    assert len(mail(parent)) == limits.MAILBOX_MESSAGES + 1


def test_children_end_with_their_parent(daemon, parent, spawn, client):
    child, other = spawn(parent), spawn(parent, "other")
    grandchild = spawn(child)
    grandchild.live("sleep 6002")
    other.live("sleep 6003")
    until(lambda: daemon.descendants("sleep", "6002") and daemon.descendants("sleep", "6003"))
    child.call("session.close")
    assert not daemon.descendants("sleep", "6002") and daemon.descendants("sleep", "6003")
    assert mail(parent)[0][:2] == ("/root/kid", "closed")
    parent.call("session.close")
    assert not daemon.descendants("sleep", "6003")
    closed = [event["agent"] for event in client.events if event["type"] == "agent.close"]
    assert closed == [grandchild.id, child.id, other.id]


def test_children_linger_and_resume_with_their_parent(daemon, parent, spawn, client):
    child, stopping = spawn(parent), spawn(parent, "stopping")
    grandchild = spawn(child)
    grandchild.live("sleep 6004")
    until(lambda: daemon.descendants("sleep", "6004"))
    use(parent, "interrupt_agent", {"target": "stopping"})
    parent.call("session.update", linger=60)
    client.close()

    second = daemon.connect()
    with pytest.raises(RpcError, match=parent.id):
        second.call("session.resume", session=child.id)
    second.call("session.resume", session=parent.id)
    resumed = [event["agent"] for event in second.events if event["type"] == "agent.resume"]
    assert resumed == [child.id, grandchild.id, stopping.id]
    parent.client = grandchild.client = second
    assert states(parent)["/root/stopping"] == "interrupted"
    assert can_write(grandchild) and daemon.descendants("sleep", "6004")
    listed = second.call("daemon.status")["sessions"]
    assert [each["parent"] for each in listed if each["session"] == child.id] == [parent.id]

    parent.call("session.update", linger=0.05)
    second.close()
    until(lambda: not daemon.descendants("sleep", "6004"))
