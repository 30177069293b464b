"""`client.workspace` gives a folder of its own, its diff, and leaves nothing behind."""

import os
import subprocess
import sys

import pytest

import corral
from docs.pages import examples


@pytest.fixture
def sdk_client(daemon):
    with corral.connect(daemon.socket, start=False) as client:
        yield client


def test_each_has_its_own_copy_and_diff(daemon, sdk_client, workspace):
    (workspace / "file").write_text("old\n")
    with (
        sdk_client.workspace(workspace, env=daemon.env) as one,
        sdk_client.workspace(lambda path: os.mkdir(f"{path}/made"), env=daemon.env) as other,
    ):
        one.session.exec("echo new >file; mkdir -p closed/inner; chmod 0 closed")
        assert one.diff().diff.endswith(b"-old\n+new\n") and other.diff().diff == b""
        assert [each.name for each in other.session.files.list()] == ["made"]
        assert other.session.run(["cat", f"{one.path}/file"]).exit_code == 1
        one.mark()
        assert one.diff().changes == []
    assert (workspace / "file").read_text() == "old\n"
    assert not os.path.exists(os.path.dirname(one.path))


async def test_one_that_is_not_recorded_works_and_has_no_diff(daemon):
    profile = {"extends": "workspace", "checkpoints": False}
    async with corral.aio.connect(daemon.socket) as client:
        async with client.workspace(env=daemon.env, profile=profile) as workspace:
            await workspace.session.files.write("file", "")
            with pytest.raises(corral.CorralError, match="checkpoints = false"):
                await workspace.diff()
        made = []
        with pytest.raises(corral.CorralError):
            await client.workspace(made.append, profile="no-such-profile")
    assert not os.path.exists(made[0]) and not os.path.exists(workspace.path)


def test_the_next_process_removes_what_a_killed_one_left(daemon, sdk_client, workspace):
    def run(code):
        argv = [sys.executable, "-c", f"import corral, os\nclient = corral.connect()\n{code}"]
        ran = subprocess.run(argv, env=daemon.env, cwd=workspace, capture_output=True, text=True)
        assert not ran.stderr
        return ran.stdout

    (workspace / "add.py").write_text("print(1 - 1)\n")
    with sdk_client.workspace(env=daemon.env) as live:
        left = run("print(client.workspace().path, end='', flush=True); os._exit(0)")
        assert "+print(1 + 1)" in run(dict(examples("python"))["guide/frameworks python 4"])
        assert left and not os.path.exists(left) and os.path.exists(live.path)
