"""What a session does with a remote environment. The far side is this host, over a pipe."""

import json
import shlex
import subprocess
import sys

import msgpack
import pytest

from corral.version import VERSION
from corral_daemon.remote.wire import ToFar
from executor.tools import FAR_SIDE
from harness import RpcError, Session, is_alive, until
from sandbox.tools import put

FAR = {"id": "far", "via": FAR_SIDE}
PATCH = "*** Begin Patch\n*** Environment ID: far\n*** Add File: a\n+there\n*** End Patch"


def calls_in(data):
    """The methods in all that the near side has sent."""
    unpacker = msgpack.Unpacker()
    unpacker.feed(data)
    next(unpacker)
    data, names = data[unpacker.tell() :], []
    while len(data) >= (end := 4 + int.from_bytes(data[:4])):
        kind, *rest = msgpack.unpackb(data[4:end])
        if kind != ToFar.BEAT:
            names.append(rest[2] if kind == ToFar.CALL else ToFar(kind).name)
        data = data[end:]
    return names


def test_a_warm_command_takes_one_round_trip(open_session, root):
    via = ["sh", "-c", f"tee {root}/sent | {shlex.join(FAR_SIDE)}"]
    session = open_session(environments=[{"id": "far", "via": via}])
    session.output("true")
    until(lambda: "Executor.start" in calls_in((root / "sent").read_bytes()))
    for script in ("true", "echo text", "touch file", "sleep 0.1", "exit 1"):
        session.run(script)
    session.call("session.close")
    # tee passes data on before it writes its copy.
    until(lambda: "Far.aclose" in calls_in((root / "sent").read_bytes()))
    names = calls_in((root / "sent").read_bytes())
    assert names[names.index("Executor.start") :] == [*["Executor.start"] * 6, "Far.aclose"]


def test_a_local_session_imports_none_of_it():
    code = "import sys, corral_daemon.__main__; print('corral_daemon.remote' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_the_same_folder_on_two_hosts_is_two_places(start_daemon, root):
    daemon = start_daemon()
    handler = {"type": "command", "command": f"cat >{root}/hooked"}
    put(daemon.config / "hooks.json", json.dumps({"hooks": {"PreToolUse": [{"hooks": [handler]}]}}))
    settings = {"environments": [{"id": "near"}, FAR], "approval": "on-request"}
    session = daemon.session(env=daemon.env | {"COLOUR": "red"}, **settings)
    assert session.output("echo $COLOUR") == "red\n"
    assert session.output("echo $COLOUR", environment_id="far") == "\n"
    hooked = json.loads((root / "hooked").read_text())
    assert [each["via"] for each in hooked["environments"]] == [None, list(FAR_SIDE)]
    assert [record.get("via") for record in daemon.records(type="attempt")] == [None, [*FAR_SIDE]]

    session.call("tool.call", call_id="patch", name="apply_patch", input=PATCH)
    assert b"+there" in session.call("patch.diff", mark=0, environment_id="far")["diff"]
    assert session.call("patch.diff", mark=0)["diff"] == b""

    (root / "out").mkdir()
    session.client.handlers["approval.request"] = lambda _: {"decision": "approved_always"}
    asked = {
        "sandbox_permissions": "with_additional_permissions",
        "additional_permissions": {"files": {"write": [f"{root}/out"]}},
    }
    session.output("true", environment_id="far", **asked)
    later = daemon.session(environments=settings["environments"])
    assert later.run(f"touch {root}/out/a", environment_id="far")["exit_code"] == 0
    assert later.run(f"touch {root}/out/b")["exit_code"] == 1


def test_this_hosts_requirements_hold_before_a_variable_is_sent(start_daemon, root):
    required = put(root / "required.toml", 'profiles = ["workspace"]\ndeny = ["kept"]\n')
    daemon = start_daemon(CORRAL_REQUIREMENTS=str(required))
    unused = [{"id": "far", "via": ["touch", f"{root}/ran"]}]
    for profile in ({"env": {"pass": ["A_TOKEN"]}}, "danger-full-access"):
        with pytest.raises(RpcError, match="the administrator does not allow"):
            daemon.session(environments=unused, profile=profile)
    assert not (root / "ran").exists()
    put(daemon.workspace / "kept", "kept")
    assert daemon.session(environments=[FAR]).run("cat kept")["exit_code"] == 1


def test_a_program_that_commands_could_have_planted_is_not_run(open_session, daemon, workspace):
    put(workspace / "bin/carrier", "#!/bin/sh\nexit 7").chmod(0o700)
    env = daemon.env | {"PATH": f"{workspace}/bin:/usr/bin"}
    with pytest.raises(RpcError, match="cannot run `carrier`: No such file"):
        open_session(env=env, environments=[{"id": "far", "via": ["carrier"]}])


def test_a_child_has_its_parents_via_and_loses_it_with_the_parent(open_session, client):
    parent = open_session(environments=[FAR], features={"collaboration": True})
    children = []
    client.handlers["agent.run"] = lambda params: children.append(params["agent"]) or {}
    task = {"task_name": "child", "message": "Go."}
    assert parent.tool("spawn_agent", task, namespace="collaboration")["status"] == "completed"
    child = Session(client, children[0])
    parent.output("touch /tmp/parents")
    assert child.output("echo $CORRAL_SESSION_ID; ls /tmp/parents 2>&- || :") == f"{child.id}\n"
    with pytest.raises(RpcError, match="inherited"):
        child.call("session.update", environments=[{"id": "far", "via": ["true"]}])
    id = child.start("sleep", "999")
    parent.call("session.update", environments=[{"id": "far"}])
    assert child.call("process.wait", process_id=id, timeout=0)["exit_code"] == 143


@pytest.mark.parametrize("victim", ["far", "near"])
def test_nothing_survives_the_death_of_either_side(start_daemon, victim):
    daemon = start_daemon()
    session = daemon.session(environments=[FAR])
    id = session.start("sleep", "987")
    [sleep], [far] = (
        until(lambda: daemon.descendants("sleep", "987")),
        daemon.descendants(*FAR_SIDE),
    )
    (far if victim == "far" else daemon.process).kill()
    until(lambda: not (is_alive(sleep) or is_alive(far)))
    if victim == "far":
        ended = session.call("process.wait", process_id=id)
        assert ended["exit_code"] == 255 and "killed by signal 9" in ended["notices"][0]
        assert session.output("echo again") == "again\n"


def test_an_ordinary_client_can_speak_the_protocol_on_stdio(daemon, workspace):
    argv = [sys.executable, "-m", "corral", "serve", "--stdio"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(argv, env=daemon.env, **pipes) as served:
        answers = (frame for frame in msgpack.Unpacker(served.stdout) if frame[0] == 1)

        def call(method, **params):
            served.stdin.write(msgpack.packb([0, 0, method, [params]]))
            return next(answers)[3]

        assert call("hello")["version"] == VERSION
        session = call("session.open", cwd=str(workspace))["session"]
        command = {"call_id": "a", "name": "exec_command", "arguments": {"cmd": "echo hi"}}
        assert call("tool.call", session=session, **command)["exec"]["output"] == "hi\n"
        served.stdin.close()
        assert served.wait(30) == 0
