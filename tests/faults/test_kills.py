"""Each of Corral's own processes is killed in the middle of a call."""

import contextlib
import itertools
import time

import psutil
import pytest

import corral
from faults.tools import (
    add_mcp_server,
    assert_works_and_is_confined,
    begin_script,
    begin_tree,
    those,
)
from harness import is_alive, until

# The parts of an idle cell that end a moment after another.
ENDED_WITH = {"builder": ["reaper", "keeper"], "reaper": ["keeper"], "view": ["broker"]}


def cell_of(command):
    """The processes of the cell that runs `command`, by their parts."""
    above = list(itertools.takewhile(lambda p: p.name() == "corral-cell", command.parents()))
    keeper, view, *rest = above
    [second] = [p for p in rest[-1].children() if p not in above] or [None]
    if second:
        parts = {"builder": rest.pop(), "reaper": second}
    else:
        parts = {"reaper": rest.pop(), "builder": rest.pop()}
    return {"keeper": keeper, "view": view, **parts, **({"broker": rest[0]} if rest else {})}


def kill_together(processes):
    """As `pkill -9` would, but none has the time to act on another's end."""
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                act(process)


def parts_named(parts, name):
    return list(parts.values()) if name == "all" else [parts[name]]


@pytest.mark.parametrize("profile", ["workspace", "danger-full-access"])
def test_each_part_of_a_cell(census, daemon, tier, profile):
    bystander = daemon.session()
    echo = bystander.start("cat", stdin=True)
    names = ["keeper", "view", "builder", "reaper", "all"]
    names += ["broker"] * (tier == "brokered" and profile == "workspace")
    for seconds, name in enumerate(names, 7400):
        session = daemon.session(bystander.client, profile=profile)
        request, tree = begin_tree(daemon, session, seconds, tty=seconds % 2 == 0)
        kill_together(parts_named(cell_of(tree[0]), name))
        if name == "view" and not session.client.answered(request, within=0.2):
            # A command that has begun does not need it, and can still be ended.
            session.call("tool.cancel", call_id=f"tree-{seconds}")
            assert session.client.answer(request)["status"] == "aborted", name
        else:
            result = session.client.answer(request)
            assert result["exec"]["exit_code"] == 137, name
            assert "a process of its sandbox was killed" in result["output"], name
        assert session.client.answer(request)["exec"]["output"].split() == ["began"], name
        assert not any(map(is_alive, tree)), name
        if profile == "workspace":
            assert_works_and_is_confined(daemon, session)
        else:
            assert session.output("echo fine") == "fine\n"
    bystander.call("process.write", process_id=echo, data=b"untouched")
    bystander.read_until(echo, b"untouched")
    session.client.close()
    census.assert_at_baseline()


def test_an_idle_cell(census, daemon, tier):
    for name in ["keeper", "view", "builder", "reaper", "all"] + ["broker"] * (tier == "brokered"):
        session = daemon.session()
        session.output("touch /tmp/left /dev/shm/left")
        id = session.start("sed", "-n", "7410q", stdin=True)
        parts = cell_of(*until(lambda: daemon.descendants("sed", "-n", "7410q")))
        session.call("process.write", process_id=id, close_stdin=True)
        session.call("process.wait", process_id=id)
        kill_together(victims := parts_named(parts, name))
        victims += [parts[each] for each in ENDED_WITH.get(name, ()) if each in parts]
        until(lambda victims=victims: not any(map(is_alive, victims)))
        time.sleep(0.1)  # A command that starts in the very instant is lost with the rest.
        assert_works_and_is_confined(daemon, session)
        session.client.close()
    census.assert_at_baseline()


def test_a_script_host_or_its_cell(census, daemon):
    session = daemon.session(code_mode="on")
    for seconds, name in enumerate(["host", "keeper", "reaper", "all"], 7420):
        call = f"tools.exec_command({{cmd: 'sleep {seconds}', yield_time_ms: 30000}})"
        request = begin_script(session, f"await {call}")
        [sleeper] = until(lambda seconds=seconds: daemon.descendants("sleep", str(seconds)))
        [host] = those(daemon.descendants(), lambda p: p.name().startswith("python"))
        kill_together(parts_named({"host": host} if name == "host" else cell_of(host), name))
        result = session.client.answer(request)
        assert "the script's process ended unexpectedly" in result["output"][-1]["text"], name
        assert not is_alive(sleeper) and not is_alive(host)
        again = session.client.answer(begin_script(session, "text(6 * 7)"))
        assert again["output"][-1]["text"] == "42"
    assert_works_and_is_confined(daemon, session)
    session.client.close()
    census.assert_at_baseline()


def test_an_mcp_server_or_its_cell(census, daemon):
    argv = add_mcp_server(daemon)
    session = daemon.session()

    def in_a_call():
        return those(daemon.descendants(*argv), lambda p: p.num_threads() > 1)

    for name in ["server", "keeper", "reaper", "all"]:
        until(lambda: not in_a_call())  # The last call's thread outlives its answer.
        request = session.begin("echo", {"wait": "never"}, namespace="mcp__mock")
        [server] = until(in_a_call)
        parts = {"server": server} if name == "server" else cell_of(server)
        kill_together(parts_named(parts, name))
        result = session.client.answer(request)
        assert result["status"] == "failed" and "exited with code 137" in result["output"], name
        assert not is_alive(server)
        assert session.tool("echo", {}, namespace="mcp__mock")["status"] == "completed"
    session.client.close()
    census.assert_at_baseline()


def test_the_daemon(census, start_census, monkeypatch):
    daemon = census.daemon
    monkeypatch.setenv("CORRAL_SOCKET", str(daemon.socket))
    argv = add_mcp_server(daemon)
    busy = daemon.session(code_mode="on")
    begin_tree(daemon, busy, 7430, tty=True)
    begin_script(busy, "await tools.mcp__mock__echo({wait: 'never'})")
    until(lambda: daemon.descendants(*argv))
    with corral.connect() as client:
        process = client.session(cwd=daemon.workspace).start(["sleep", "7431"])
        everything = census.processes()
        daemon.process.kill()
        with pytest.raises(corral.CorralError, match="daemon"):
            process.wait()
    until(lambda: not any(map(is_alive, everything)))
    assert daemon.socket.exists()
    successor = start_census().daemon
    assert_works_and_is_confined(successor, successor.session())
