"""Undo beside builds, servers and databases."""

import subprocess

import pytest

from harness import PYTHON
from undo.tools import changes, fill, history, restore, tree


def in_steps(session, name):
    """Starts a call. Gives its process, and a function that has it run a line and be recorded."""
    process = session.start("sh", stdin=True)
    done = []

    def step(line):
        done.append(f"{name} {len(done)}.")
        session.call(
            "process.write", process_id=process, data=f"{line}; echo {done[-1]}\n".encode()
        )
        session.read_until(process, done[-1].encode())
        history(session)

    return process, step


def end(session, process):
    session.call("process.write", process_id=process, data=b"exit\n")
    return session.call("process.wait", process_id=process)


@pytest.mark.parametrize(
    "lines",
    [
        ["touch build/temporary", "rm build/temporary"],
        ["rm build/old", "touch build/new"],
        ["mv build/old build/aside", "touch build/old", "rm build/aside"],
        ["true", "true", "rm -r build; mkdir build; sleep 0.02; touch build/new"],
    ],
)
def test_a_build_is_no_news(session, workspace, lines):
    fill(workspace, {"a": "a", "build/old": "", ".gitignore": "build\n"})
    session.output("rm a")
    process, step = in_steps(session, "build")
    for line in lines:
        step(line)
    assert end(session, process)["changes"] == []
    assert len(history(session)) == 1 and restore(session)["restored"] == ["a"]


def test_a_slow_removal_is_named_and_so_is_the_call_before_it(session, workspace):
    fill(workspace, {"a": "a", "node_modules/old": ""})
    session.output("rm a")
    process, step = in_steps(session, "clean")
    step("rm node_modules/old")
    assert changes(end(session, process)) == {"node_modules/old": "delete"}
    assert restore(session)["notices"][-1].endswith(f": {history(session)[0]['checkpoint']}")


def test_the_latest_call_is_undone_whole_beside_a_server(session, workspace):
    fill(workspace, {"a": "a", "b": "b"})
    server, serve = in_steps(session, "server")
    serve("echo 1 >>log")
    command, work = in_steps(session, "command")
    for name in "ab":
        work(f"rm {name}")
        serve("echo 1 >>log")
    end(session, command)
    serve("echo 1 >>log")
    deleted = {"a": "delete", "b": "delete"}
    assert [changes(each) for each in history(session)] == [
        {"log": "add"},
        deleted,
        {"log": "update"},
    ]
    assert changes(session.call("checkpoint.diff")) == deleted
    assert restore(session)["restored"] == ["a", "b"]
    assert (workspace / "log").read_text() == "1\n" * 4
    end(session, server)


def test_a_shell_that_stays_open_is_undone_entry_by_entry(session, workspace):
    shell, step = in_steps(session, "shell")
    step("echo 1 >a")
    session.output("touch b")
    step("echo two >a")
    end(session, shell)
    assert restore(session)["restored"] == ["a"]
    assert (workspace / "a").read_text() == "1\n"


@pytest.mark.parametrize("version", [2, 4])
def test_build_output_that_git_tracks_is_recorded(session, workspace, version):
    names = ["dist.txt", "dist/index.js", "build/.gitkeep", "build/x"]
    fill(workspace, dict.fromkeys(names, "x") | {".gitignore": "dist/\nbuild/\n"})
    script = f"git init -q; git -c index.version={version} add -f dist* build/.gitkeep"
    subprocess.run(script, shell=True, check=True, cwd=workspace)
    assert changes(session.run("echo y | tee dist/index.js build/x")) == {"dist/index.js": "update"}
    restore(session)
    assert (workspace / "dist/index.js").read_text() == "x"


def test_a_database_goes_back_together_with_its_log(session, workspace):
    def run(statement, then="db.close()"):
        script = "import os, sqlite3; db = sqlite3.connect('db', isolation_level=None)"
        return f'{PYTHON} -c "{script}; db.executescript({statement!r}); {then}"'

    def as_the_user(command):
        subprocess.run(command, shell=True, check=True, cwd=workspace)

    as_the_user(run("PRAGMA journal_mode = WAL; CREATE TABLE t (n); INSERT INTO t VALUES (1)"))
    before = tree(workspace)
    session.output(run("DROP TABLE t; CREATE TABLE u (n)"))
    as_the_user(run("INSERT INTO u VALUES (2)", then="os._exit(0)"))
    assert restore(session)["conflicts"] == ["db-shm", "db-wal"]
    restore(session, paths=["db"], force=True)
    assert tree(workspace) == before
