"""What Corral has done to a workspace reaches the next command's result, once."""

import json

import pytest

from patch.fuse import Fuse
from patch.helpers import apply, update
from sandbox.tools import put


@pytest.fixture
def daemon(start_daemon, root, workspace):
    """One that finds a patch which its predecessor was killed in the middle of."""
    fuse = Fuse(root)
    (workspace / "file").write_text("first\nsecond\n")
    killed = start_daemon(**fuse.variables)
    session = killed.session()
    fuse.set(0, only=("ftruncate",))
    with pytest.raises((EOFError, ConnectionError)):
        apply(session, update("file", "-first"))
    killed.process.wait(30)
    return start_daemon()


def test_a_model_reads_it_and_a_hook_does_not_use_it_up(daemon, open_session, client):
    hook = {"hooks": [{"type": "command", "command": "true"}]}
    put(daemon.config / "hooks.json", json.dumps({"hooks": {"PreToolUse": [hook]}}))
    session = open_session()
    result = session.exec("true")
    [notice] = result["exec"]["notices"]
    assert "rolled it back" in notice
    assert notice in result["output"].splitlines()
    assert client.event("exec.end")["notices"] == [notice]
    [record] = daemon.records(type="notice")
    assert (record["text"], record["call_id"]) == (notice, result["call_id"])
    assert session.run("true")["notices"] == []


def test_a_running_command_tells_it_at_its_first_yield(session):
    first = session.run("cat", stdin=True, yield_time_ms=0)
    assert len(first["notices"]) == 1
    assert session.write(first["process_id"], close_stdin=True)["exec"]["notices"] == []


def test_a_program_gets_it_with_the_exit(session):
    [notice] = session.call("process.wait", process_id=session.start("true"))["notices"]
    assert "rolled it back" in notice
