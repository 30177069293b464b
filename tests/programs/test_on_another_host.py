"""A program's calls in a remote environment, whose far side is a daemon on a pipe."""

import random
import sys

import pytest

import corral

FAR = {"id": "far", "via": [sys.executable, "-m", "corral", "serve", "--stdio"]}


def test_files_and_run(shared_daemons, workspace, outside):
    daemon, data = shared_daemons(), random.randbytes(1 << 20) * 17
    with corral.connect(daemon.socket) as client:
        environments = [{"id": "near", "cwd": str(outside)}, FAR]
        session = client.session(workspace, env=daemon.env, environments=environments)
        files = session.files.of("far")
        files.write("a/large", data)
        files.move("a", "b")
        assert files.read("b/large") == data and files.list("b")[0].size == len(data)
        ran = session.run(["cat", "b/large", "-"], input="end", environment_id="far")
        assert ran.stdout == data + b"end"
        ran = session.run(["sh", "-c", "echo out; echo err >&2"], environment_id="far")
        assert (ran.stdout, ran.stderr) == (b"out\n", b"err\n")
        with pytest.raises(FileNotFoundError, match="missing"):
            files.stat("missing")
        with pytest.raises(corral.FileDenied):
            files.write(outside / "new", "")
        files.remove("b", recursive=True)
        assert files.list() == []
