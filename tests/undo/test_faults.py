"""Kills, a full disk, a damaged store, and the store's bounds."""

import contextlib
import os
import shutil
import sqlite3
import sys
import time
from pathlib import Path

import pytest

from faults.census import small_disk
from harness import RpcError, until
from undo.tools import changes, fill, history, kill, mark, restore, tree


def with_limits(setup="", **values):
    """A wrapper for a daemon with lower bounds, as the real ones take gigabytes to reach."""
    script = f"""
import runpy, sys
from corral_daemon.base import limits
vars(limits).update({values})
{setup}
del sys.argv[1:4]
runpy.run_module("corral_daemon", run_name="__main__")
"""
    return [sys.executable, "-c", script]


def test_a_command_that_the_daemon_died_in_can_be_undone(own_daemon, workspace):
    fill(workspace, {"src/a": "a", "b": "b", "mine": "1"})
    daemon = own_daemon()
    session = daemon.session()
    session.begin("exec_command", {"cmd": "rm -r src; echo x >b; while :; do :; done"})
    until(lambda: (workspace / "b").read_text() == "x\n")
    session.client.call("hello")
    kill(daemon)
    time.sleep(0.35)  # An edit at the very moment of the kill cannot be told from the command's.
    fill(workspace, {"mine": "2"})
    assert own_daemon().cli("undo").returncode == 0
    files = {path: data for path, (_, data) in tree(workspace).items()}
    assert files == {"src": None, "src/a": b"a", "b": b"b", "mine": b"2"}


def test_a_restore_that_is_killed_is_finished_but_spares_a_later_edit(own_daemon, workspace):
    fill(workspace, {f"d/{number:04}": str(number) for number in range(1500)} | {"z": "z"})
    before = tree(workspace)
    daemon = own_daemon()
    session = daemon.session()
    session.output("rm -r d z")
    session.send("checkpoint.restore")
    while not (workspace / "d/0010").exists():
        pass
    daemon.process.suspend()  # Listing its processes can take longer than the rest of the restore.
    kill(daemon)
    assert not (workspace / "z").exists()
    fill(workspace, {"z": "the user's"})

    session = own_daemon().session()
    ran = session.run("ls d | wc -l")
    assert (ran["output"], ran["changes"]) == ("1500\n", []) and "undone" in ran["notices"][0]
    assert tree(workspace) == before | {"z": (before["z"][0], b"the user's")}
    restore(session)
    assert sorted(tree(workspace)) == ["z"]


def test_a_full_store_stops_no_command_and_loses_no_checkpoint(own_daemon, workspace, root):
    store = root / "home/.local/state/corral/checkpoints"
    store.mkdir(parents=True)
    fill(workspace, {"a": "a"})
    daemon = own_daemon(*small_disk(store, 4 << 20))
    session = daemon.session()
    start = mark(session)
    session.output("rm a")
    filler = Path(f"/proc/{daemon.process.pid}/root{store}/filler")
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(5 << 20))

    results = [session.run(f"head -c 100000 /dev/urandom >{name}") for name in "bcd"]
    assert [ran["exit_code"] for ran in results] == [0, 0, 0]
    [notice] = [notice for ran in results for notice in ran["notices"]]
    assert "full" in notice
    assert [each["summary"] for each in history(session)][:2] == ["", "rm a"]
    filler.unlink()
    assert "a" in restore(session, start)["restored"] and (workspace / "a").read_text() == "a"
    assert changes(session.run("rm a")) == {"a": "delete"}


def test_a_restore_that_does_not_fit_changes_nothing(own_daemon, workspace):
    session = own_daemon(*small_disk(workspace, 1 << 20)).session()
    session.output("head -c 600000 /dev/urandom >a; echo 1 >b")
    session.output("rm a; echo 2 >b")
    undone = history(session)[-1]["checkpoint"]
    session.output("mkdir node_modules; head -c 600000 /dev/zero >node_modules/x")
    with pytest.raises(RpcError, match="nothing was restored"):
        restore(session, undone)
    assert session.output("cat b; rm -r node_modules") == "2\n"
    assert restore(session, undone)["restored"] == ["a", "b"]


def test_a_damaged_store_is_set_aside(start_daemon, root):
    fill(root, {"home/.local/state/corral/checkpoints/store.db": "not a database" * 100})
    session = start_daemon().session()
    [notice] = session.run("true")["notices"]
    assert "cannot be undone" in notice
    assert changes(session.run("touch a")) == {"a": "add"}


def test_a_later_versions_store_is_left_alone(start_daemon, root):
    path = root / "home/.local/state/corral/checkpoints/store.db"
    path.parent.mkdir(parents=True)
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 2")
    stored = path.read_bytes()
    [notice] = start_daemon().session().run("touch a")["notices"]
    assert "version 2" in notice and path.read_bytes() == stored


@pytest.mark.parametrize("limit", [{"RECORDED_FILES": 5}, {"RECORDED_BYTES": 5}])
def test_a_workspace_past_the_limits_runs_with_one_notice(start_daemon, workspace, limit):
    fill(workspace, dict.fromkeys("abcdef", "x"))
    session = start_daemon(with_limits(**limit)).session()
    [notice] = session.run("touch g")["notices"]
    assert "cannot be undone" in notice and "more than" in notice
    assert session.run("touch h")["notices"] == [] and (workspace / "h").exists()
    assert session.exec("rm -f h")["status"] == "rejected"


def test_what_came_before_a_flood_of_files_can_be_undone(start_daemon, workspace):
    fill(workspace, {"a": "a"})
    session = start_daemon(with_limits(RECORDED_FILES=20)).session()
    [notice] = session.run("rm a; mkdir flood; touch flood/{1..50}")["notices"]
    assert "more than 20 files" in notice
    restore(session, paths=["a"])
    assert (workspace / "a").read_text() == "a"


def stored_bytes(daemon):
    with contextlib.closing(sqlite3.connect(daemon.state / "checkpoints/store.db")) as db:
        return db.execute("SELECT coalesce(sum(length(data)), 0) FROM packs").fetchone()[0]


def test_a_flood_evicts_neither_the_start_nor_another_workspace(start_daemon, workspace, root):
    fill(root, {"ws/a": "the start", "other/b": "b"})
    # Only the first write would be followed by a trim, which a slow flood outlasts.
    setup = "from corral_daemon.local.workspace.checkpoints import tracker; tracker._TRIM_BYTES = 0"
    daemon = start_daemon(with_limits(setup, HISTORY_BYTES=250_000, HISTORY_CHECKPOINTS=5))
    other, session = daemon.session(cwd=str(root / "other")), daemon.session()
    other.output("rm b")
    for _ in range(12):
        session.output("head -c 100000 /dev/urandom >a")
    until(lambda: stored_bytes(daemon) < 400_000 and len(history(session)) == 5)
    kept = history(session)
    assert restore(session, kept[1]["checkpoint"])["unrecorded"] == ["a"]
    restore(session, kept[0]["checkpoint"])
    restore(other)
    assert (workspace / "a").read_text() == "the start" and (root / "other/b").exists()


def test_contents_are_shared_and_old_histories_expire(start_daemon, workspace, root):
    data = os.urandom(100_000)
    fill(root, {"ws/a": data, "ws/b": data, "other/a": data, "other/own": os.urandom(50_000)})
    daemon = start_daemon()
    daemon.session(cwd=str(root / "other")).output("rm own")
    daemon.session().output("rm b")
    assert stored_bytes(daemon) == 150_000
    daemon.stop()
    shutil.rmtree(root / "other")
    with contextlib.closing(sqlite3.connect(daemon.state / "checkpoints/store.db")) as db, db:
        db.execute("UPDATE workspaces SET used = used - 15 * 86400")
        db.execute("UPDATE checkpoints SET time = time - 15 * 86400")

    daemon = start_daemon()
    session = daemon.session()
    session.output("touch new")
    until(lambda: stored_bytes(daemon) == 100_000)
    assert [each["summary"] for each in history(session)] == ["touch new"]


def test_only_a_few_workspaces_stay_warm_and_not_for_ever(start_daemon, root):
    daemon = start_daemon(with_limits(WARM_WORKSPACES=2, WARM_SECONDS=2))

    def held(kind):
        with contextlib.suppress(FileNotFoundError):
            fds = Path(f"/proc/{daemon.process.pid}/fd").iterdir()
            return sum(kind in os.readlink(fd) for fd in fds)

    for name in "abcd":
        (root / name).mkdir()
        session = daemon.session(cwd=str(root / name))
        session.output("touch f")
        session.call("session.close")
    until(lambda: held("inotify") in (2, 4))
    until(lambda: held("inotify") == held("/checkpoints/") == 0)
