"""Bad input gets an error that names the cause, and nobody else notices."""

import contextlib

import msgpack
import pytest

from harness import RpcError

MIB = 1 << 20


def with_id(packed):
    params = msgpack.packb([{"session": "none"}])
    return b"\x94\x00" + packed + msgpack.packb("session.close") + params


FRAMES = {
    "reserved byte": (b"\xc1", "MessagePack"),
    "JSON": (b'{"method": "hello"}\n', "must be"),
    "map": (msgpack.packb({"method": "hello"}), "must be"),
    "empty array": (b"\x90", "must be"),
    "short": (msgpack.packb([0, 1, "hello"]), "must be"),
    "unknown kind": (msgpack.packb([3, 1, "hello", []]), "must be"),
    "kind as a list": (msgpack.packb([[], 1, "hello", []]), "must be"),
    "not UTF-8": (b"\x94\x00\x01\xa1\xff\x90", "utf-8"),
    "number as a key": (msgpack.packb([0, 1, "hello", [{1: 2}]]), "key"),
    "too deep": (b"\x91" * 2000, "nested"),
    "too many items": (b"\xdd\x00\x10\x00\x00", "max_array_len"),
    "list as an id": (with_id(b"\x91" * 1023 + b"\x01"), "id"),
}


@pytest.mark.parametrize("name", FRAMES)
def test_a_bad_frame_closes_only_its_connection(daemon, session, name):
    frame, cause = FRAMES[name]
    id = session.start("cat", stdin=True)
    bad = daemon.connect()
    bad.socket.sendall(frame)
    with pytest.raises(RpcError, match=f"bad_frame.*{cause}"):
        bad.answer(None)
    with pytest.raises(EOFError):
        bad.pump()
    session.call("process.write", process_id=id, data=b"fine")
    assert session.read_until(id, b"fine") == b"fine"


def test_the_largest_frame(session, daemon):
    id = session.start("wc", "-c", stdin=True)
    size = 32 * MIB - 200
    session.call("process.write", process_id=id, data=bytes(size), close_stdin=True)
    assert session.read_until(id, b"\n") == b"%d\n" % size

    bad = daemon.connect()
    with contextlib.suppress(ConnectionError):
        bad.send("hello", padding=bytes(33 * MIB))
    with pytest.raises(RpcError, match=r"bad_frame.*32 MiB"):
        bad.answer(None)


def test_half_a_frame_holds_nobody_up(daemon, session):
    stuck = daemon.connect()
    stuck.socket.sendall(msgpack.packb([0, 1, "hello", [{}]])[:-3])
    session.output("true")
    stuck.close()
    session.output("true")


@pytest.mark.parametrize(
    ("method", "params", "code"),
    [
        ("nothing", [], "unknown_method"),
        (["hello"], [], "unknown_method"),
        ("hello", {}, "invalid_params"),
        ("hello", None, "invalid_params"),
        ("hello", [{}, {}], "invalid_params"),
        ("hello", [3], "invalid_params"),
        ("session.open", [{b"cwd": "/"}], "invalid_params"),
        ("session.update", [{}], "invalid_params"),
        ("process.kill", [{"process_id": 1}], "unknown_process"),
    ],
)
def test_a_bad_request_leaves_the_connection_open(client, method, params, code):
    client.socket.sendall(msgpack.packb([0, "bad", method, params]))
    with pytest.raises(RpcError, match=code):
        client.answer("bad")
    assert client.call("hello")["protocol"] == 1


TRUE = {"argv": ["true"]}
CALL = {"call_id": "c", "name": "exec_command"}


@pytest.mark.parametrize(
    ("method", "params", "error"),
    [
        ("process.start", {}, "invalid_params.*argv"),
        ("process.start", {"argv": []}, "invalid_params.*argv"),
        ("process.start", {"argv": "true"}, "invalid_params.*argv"),
        ("process.start", {"argv": [1]}, "invalid_params.*argv"),
        ("process.start", {"argv": ["a\0b"]}, "invalid_params.*NUL"),
        ("process.start", {**TRUE, "cwd": b"\0"}, "invalid_params.*NUL"),
        ("process.start", {**TRUE, "env": {"A": "\0"}}, "invalid_params.*NUL"),
        ("process.start", {**TRUE, "env": {"A=B": ""}}, "invalid_params.*A=B"),
        ("process.start", {**TRUE, "call_id": "\0"}, "invalid_params.*call_id"),
        ("process.start", {**TRUE, "rows": 65_536}, "invalid_params.*rows"),
        ("process.start", {**TRUE, "timeout": -1}, "invalid_params.*timeout"),
        ("process.start", {**TRUE, "timeout": float("nan")}, "invalid_params.*timeout"),
        ("process.start", {**TRUE, "ttty": True}, "invalid_params.*ttty"),
        ("process.start", {"argv": ["true", *["x" * 100_000] * 200]}, "limit"),
        ("process.write", {"process_id": 1, "data": 5}, "invalid_params.*data"),
        ("process.read", {"process_id": "1"}, "invalid_params.*process_id"),
        ("process.read", {"process_id": 1, "offset": -1}, "invalid_params.*offset"),
        ("process.read", {"process_id": 1, "stream": "stdin"}, "invalid_params.*stream"),
        ("process.signal", {"process_id": 1, "signal": 99}, "invalid_params.*signal"),
        ("process.signal", {"process_id": 1, "signal": 9}, "unknown_process"),
        ("process.resize", {"process_id": 1, "rows": 1, "cols": 1}, "unknown_process"),
        ("process.read", {"process_id": 2**64 - 1}, "unknown_process"),
        ("process.write", {"process_id": 1}, "unknown_process"),
        ("process.wait", {"process_id": 1}, "unknown_process"),
        ("process.kill", {"process_id": 1}, "unknown_process"),
        ("tool.call", {**CALL, "call_id": ""}, "invalid_params.*call_id"),
        ("tool.call", {**CALL, "call_id": "x" * 257}, "invalid_params.*256"),
        ("tool.call", {**CALL, "arguments": 5}, "invalid_params.*arguments"),
        ("tool.call", {**CALL, "arguments": {}, "input": ""}, "invalid_params.*not both"),
        ("tool.call", {**CALL, "input": "true"}, "fatal"),
        ("tool.call", {**CALL, "step": 99}, "unknown_step"),
        ("session.update", {"cwd": "/absent"}, "invalid_params.*/absent"),
        ("session.update", {"linger": 86_401}, "invalid_params.*linger"),
    ],
)
def test_bad_params_leave_the_session_working(session, workspace, method, params, error):
    with pytest.raises(RpcError, match=error):
        session.call(method, **params)
    assert session.output("pwd") == f"{workspace}\n"


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"cwd": "relative"}, "invalid_params.*absolute"),
        ({"cwd": "/absent"}, "invalid_params.*/absent does not exist"),
        ({"cwd": "/etc/passwd"}, "invalid_params.*not a folder"),
        ({"cwd": "/\0"}, "invalid_params.*NUL"),
        ({"env": {"A": 1}}, "invalid_params.*env"),
        ({"umask": 0o1000}, "invalid_params.*umask"),
        ({"lingre": 1}, "invalid_params.*lingre"),
        ({"profile": "lax"}, "invalid_profile.*lax"),
    ],
)
def test_bad_settings(open_session, settings, error):
    with pytest.raises(RpcError, match=error):
        open_session(**settings)


@pytest.mark.parametrize("method", ["step.open", "session.resume", "session.close", "process.list"])
def test_an_unknown_session(client, method):
    for id in ("absent", ""):
        with pytest.raises(RpcError, match="unknown_session"):
            client.call(method, session=id)


def test_a_workspace_that_was_removed_and_made_again(session, workspace):
    workspace.rmdir()
    result = session.exec("true")
    assert result["status"] == "failed"
    assert str(workspace) in result["output"]
    workspace.mkdir()
    session.output("touch new")
    assert (workspace / "new").exists()
