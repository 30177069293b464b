import contextlib
import os
import signal
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from harness import UNPRIVILEGED, RpcError, is_alive, until
from mcp_client.helpers import begin, call, explained, listed, menu, seen, text


def test_nothing_is_paid_until_tools_are_wanted(start_daemon, configure, mock):
    daemon, server, other = start_daemon(), mock(), mock(name="other")
    configure({"m": server.table(), "other": other.table()}, daemon)

    def sdk_loaded():
        return "pydantic" in Path(f"/proc/{daemon.process.pid}/maps").read_text()

    session, restricted = daemon.session(), daemon.session(restricted=True)
    assert session.output("echo hi") == "hi\n"
    assert session.tool("nonsense", {})["status"] == "failed"
    assert menu(restricted) == {}
    assert call(restricted)["output"].startswith("unsupported call")
    assert restricted.tool("list_mcp_resources", {})["output"].startswith("unsupported call")
    assert explained(restricted, "mcp__m")["state"] == "not_allowed"
    assert not sdk_loaded() and not server.heard("started")

    assert seen(session)["name"] == "echo"
    assert sdk_loaded() and not other.heard("started")


def test_a_slow_server_delays_only_its_own_tools(connect, mock):
    slow, quick = mock(hold=True), mock(name="quick")
    session = connect({"m": slow.table(), "quick": quick.table()})
    assert "mcp__m" not in menu(session)
    assert explained(session, "mcp__m")["state"] == "starting"
    waiting = begin(session)
    reading = session.begin("list_mcp_resources", {"server": "m"})
    assert seen(session, server="quick")["folder"] == "quick"
    assert session.output("echo hi") == "hi\n"
    everything = session.tool("list_mcp_resources", {})["mcp"]
    assert len(everything["resources"]) == 2 and "still starting" in everything["errors"]["m"]
    slow.release()
    assert text(session.client.answer(waiting))
    assert session.client.answer(reading)["status"] == "completed"
    assert "echo" in menu(session)["mcp__m"]


def test_a_later_session_has_the_list_at_once_and_calls_keep_their_order(connect, mock):
    server = mock()
    listed(connect({"m": server.table()}))
    server.order(hold=True)
    session = connect({"m": server.table()})
    step = session.call("step.open")
    assert "echo" in menu(session)["mcp__m"]
    item = {"type": "function_call", "namespace": "mcp__m", "name": "echo"}
    items = [item | {"call_id": f"c{n}", "arguments": {"n": n}} for n in range(12)]
    waiting = session.send("step.dispatch", step=step["step"], items=items)
    assert session.output("echo hi") == "hi\n"
    assert not session.client.answered(waiting)
    server.release()
    session.client.answer(waiting)
    assert [c["params"]["arguments"]["n"] for c in server.heard("tools/call")] == list(range(12))
    assert session.call("step.open")["tools"] == step["tools"]


def test_a_server_that_dies_says_why_and_is_restarted(connect, mock, daemon):
    server = mock(child=True)
    session = connect({"m": server.table()})
    listed(session)
    [child] = until(lambda: daemon.descendants("sleep", "600"))
    result = call(session, "echo", {"die": "x" * 100_000 + "out of cheese"})
    assert result["status"] == "failed" and len(result["output"]) < 3000
    assert "exited with code 3" in result["output"] and result["output"].endswith("out of cheese")
    assert not is_alive(child)
    assert seen(session) and len(server.heard("started")) == 2
    assert len(server.heard("tools/call")) == 2, "a call that may have run was sent again"
    session.call("session.close")


def test_an_endless_line_ends_the_server(connect, mock):
    session = connect({"m": mock().table()})
    assert "larger than 32 MiB" in call(session, "echo", {"flood": 33})["output"]
    assert seen(session)


def test_an_endless_http_body_is_refused(connect):
    class Flood(BaseHTTPRequestHandler):
        def do_POST(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n")
            with contextlib.suppress(OSError):
                for _ in range(100):
                    self.wfile.write(b" " * 2**20)

    with HTTPServer(("127.0.0.1", 0), Flood) as server:
        session = connect({"m": {"url": f"http://127.0.0.1:{server.server_port}/"}})
        waiting = begin(session)
        server.handle_request()
        assert "larger than 32 MiB" in session.client.answer(waiting)["output"]


def test_servers_that_cannot_start(connect, mock):
    failing, silent, endless = (
        mock(fail="no licence"),
        mock(name="s", hold=True),
        mock(name="e", endless=True),
    )
    session = connect(
        {
            "m": failing.table(),
            "silent": silent.table(startup_timeout_sec=0.2),
            "endless": endless.table(),
            "absent": {"command": "no-such-program"},
        }
    )
    for server, why in [
        ("m", "no licence"),
        ("silent", "startup_timeout_sec"),
        ("endless", "never end"),
        ("absent", "no-such-program: command not found"),
    ]:
        until(lambda name=f"mcp__{server}": explained(session, name)["state"] == "unavailable")
        assert why in explained(session, f"mcp__{server}")["reason"]
    unknown, *silent_ones = session.call("tool.explain", name="mcp__m.echo")["tools"]
    assert unknown["state"] == "unknown" and any("no licence" in e["reason"] for e in silent_ones)
    assert len(failing.heard("started")) == 1
    assert "no licence" in call(session)["output"]
    failing.order(fail=None)
    assert seen(session)
    assert explained(session, "mcp__m")["state"] == "listed"


def test_a_required_server_is_an_error_of_the_step(connect, mock):
    server = mock(fail="no licence")
    session = connect({"m": server.table(required=True)})
    with pytest.raises(RpcError, match="no licence"):
        menu(session)
    assert session.output("echo hi") == "hi\n"
    server.order(fail=None)
    assert "mcp__m" in menu(session)
    with pytest.raises(RpcError, match="either `command` or `url`"):
        menu(connect({"m": {"required": True}}))


@pytest.mark.parametrize("how", ["cancel", "timeout"])
def test_the_server_hears_of_a_call_that_is_given_up(connect, mock, how):
    server = mock()
    session = connect({"m": server.table(tool_timeout_sec=1 if how == "timeout" else 60)})
    waiting = begin(session, "echo", {"wait": "late"}, call_id="slow")
    request = server.wait("tools/call")
    if how == "cancel":
        session.call("tool.cancel", call_id="slow")
    result = session.client.answer(waiting)
    assert ("aborted" if how == "cancel" else "tool_timeout_sec") in result["output"]
    assert server.wait("notifications/cancelled")["params"]["requestId"] == request["id"]
    server.release("late")
    server.wait("answered")
    assert seen(session, "echo", {"n": 2})["arguments"] == {"n": 2}
    assert len(server.heard("started")) == 1


def test_closing_ends_calls_and_servers_that_are_still_starting(connect, mock, daemon):
    busy, slow = mock(), mock(name="slow", hold=True)
    session = connect({"m": busy.table(), "slow": slow.table()})
    calls = [begin(session, "echo", {"wait": "never"}), begin(session, server="slow")]
    busy.wait("tools/call")
    slow.wait("started")
    session.call("session.close")
    assert [session.client.answer(id)["status"] for id in calls] == ["aborted"] * 2
    assert not daemon.descendants(*busy.argv) and not daemon.descendants(*slow.argv)
    assert busy.heard("input ended")


def test_no_server_outlives_its_session_or_the_daemon(start_daemon, configure, mock):
    daemon, server = start_daemon(), mock()
    configure({"m": server.table()}, daemon)
    client = daemon.connect()
    descriptors = set()
    for _ in range(30):
        session = daemon.session(client)
        assert seen(session)
        session.call("session.close")
        assert daemon.process.children(recursive=True) == []
        descriptors.add(daemon.process.num_fds())
    assert len(descriptors) == 1

    server.order(child=True)
    assert seen(daemon.session(client))
    until(lambda: daemon.descendants("sleep", "600"))
    tree = daemon.descendants()
    daemon.process.send_signal(signal.SIGKILL)
    until(lambda: not any(map(is_alive, tree)))


def test_commands_do_not_see_the_server(connect, mock, daemon):
    server = mock()
    session = connect({"m": server.table(profile={"files": {"write": [str(server.folder)]}})})
    assert seen(session)
    assert "mock_server" not in session.output("cat /proc/[0-9]*/cmdline")
    assert session.call("process.list")["processes"] == []
    assert daemon.descendants(*server.argv)


@pytest.mark.parametrize("wrapper", [(), UNPRIVILEGED], ids=["as is", "unprivileged"])
def test_a_profile_confines_a_server(shared_daemons, configure, mock, root, workspace, wrapper):
    daemon, server = shared_daemons(wrapper, CORRAL_TEST_FOLDER="mcp_client"), mock()
    profile = {"files": {"write": [str(server.folder)]}}
    tables = {
        "free": server.table(),
        "m": server.table(profile=profile, env={"API_KEY": "given"}),
        "unknown": server.table(profile="no-such-profile"),
    }
    configure(tables, daemon)
    session = daemon.session(cwd=str(workspace))
    outside = {"write": str(root / "outside")}
    assert call(session, "echo", outside)["status"] == "failed"
    assert "no-such-profile" in call(session, "echo", outside, server="unknown")["output"]
    assert not (root / "outside").exists()
    assert text(call(session, "echo", {"write": str(workspace / "inside")}))
    assert seen(session)["env"]["API_KEY"] == "given"
    assert text(call(session, "echo", outside, server="free")) and (root / "outside").exists()
    session.call("session.close")


def test_the_workspace_has_no_say_in_a_start(connect, mock, daemon, root, workspace):
    server = mock()
    (workspace / "bin").mkdir()
    (root / "link").symlink_to(workspace / "bin")
    (workspace / "out").symlink_to("/usr/bin")
    (workspace / "bin/serve").write_text(f"#!/bin/sh\nexec {' '.join(server.argv)}\n")
    os.chmod(workspace / "bin/serve", 0o755)
    planted = [workspace / "bin", root / "link", workspace / "out", "bin", ""]
    env = daemon.env | {"PATH": ":".join(map(str, [*planted, "/usr/bin"]))}
    env |= {"PYTHONPATH": str(workspace), "WANTED": "yes"}
    tables = {
        "m": server.table(env_vars=["WANTED", "UNSET"]),
        "bare": {"command": "serve"},
        "relative": {"command": "bin/serve"},
        "by_cwd": {"command": "bin/serve", "cwd": "."},
        "by_path": {"command": "serve", "env_vars": ["PATH"]},
    }
    session = connect(tables, env=env)
    found = seen(session)
    assert (found["cwd"], found["env"]["PATH"], found["env"]["WANTED"]) == ("/", "/usr/bin", "yes")
    assert "PYTHONPATH" not in found["env"]
    for name in ("bare", "relative"):
        assert "command not found" in call(session, server=name)["output"]
    assert seen(session, server="by_cwd")["cwd"] == str(workspace)
    assert seen(session, server="by_path")


def test_a_step_keeps_its_server_across_a_new_config(connect, configure, mock, daemon):
    old, new, same = mock(name="old"), mock(name="new"), mock(name="same")
    session = connect({"m": old.table(required=True), "same": same.table(required=True)})
    step = session.call("step.open")["step"]
    configure({"m": new.table(), "same": same.table(tool_timeout_sec=9)})
    session.call("session.update")
    listed(session)
    assert seen(session, step=step)["folder"] == "old"
    assert seen(session)["folder"] == "new"
    session.call("step.close", step=step)
    until(lambda: menu(session) and not daemon.descendants(*old.argv))
    assert len(same.heard("started")) == 1


def test_requirements_cap_a_server(start_daemon, configure, mock, root):
    (root / "requirements.toml").write_text(f'deny = ["{root}/secret"]')
    daemon, server = start_daemon(CORRAL_REQUIREMENTS=str(root / "requirements.toml")), mock()
    profile = {"files": {"write": [str(server.folder)]}}
    configure({"free": server.table(), "m": server.table(profile=profile)}, daemon)
    session = daemon.session()
    assert "administrator" in call(session, "echo", {}, server="free")["output"]
    assert call(session, "echo", {})["status"] == "completed"
