"""What a restore brings back, and what it leaves alone."""

import os
import subprocess

import pytest

from harness import RpcError
from undo.tools import changes, fill, history, mark, restore, tree

PATCH = "*** Begin Patch\n*** Update File: a\n-one\n+two\n*** Add File: d/b\n+new\n*** End Patch\n"


def test_a_restore_is_exact_and_can_be_undone(session, workspace):
    odd = os.fsdecode(b"odd \n\xff*")
    fill(workspace, {"src/a": "a", "src/deep/b": b"\0\xff", ".env": "KEY=1", "f": "f", odd: "odd"})
    fill(workspace, {"locked/c": "c", "tool": "#!/bin/sh"})
    (workspace / "empty").mkdir(0o750)
    (workspace / "link").symlink_to("src/a")
    (workspace / "tool").chmod(0o751)
    (workspace / "locked").chmod(0o555)
    before = tree(workspace)
    ran = session.run(
        "rm -rf src .env f empty odd* link; mkdir f; echo x >f/x; echo y >src; chmod 0 tool;"
        "ln -s f link; chmod u+w locked; echo d >locked/c; touch locked/d; chmod 500 locked"
    )
    assert ran["exit_code"] == 0 and ran["notices"] == []
    expected = {".env": "delete", "src/deep/b": "delete", "f/x": "add", "tool": "update"}
    assert expected.items() <= changes(ran).items()
    after = tree(workspace)

    undone = restore(session)
    assert tree(workspace) == before
    assert undone["conflicts"] == undone["unrecorded"] == [] and ".env" in undone["restored"]
    restore(session, undone["checkpoint"])
    assert tree(workspace) == after


def test_a_folder_that_a_command_closed_is_opened_again(session, workspace):
    fill(workspace, {"d/e/f": "f"})
    before = tree(workspace)
    session.output("chmod 0 d/e d")
    restore(session)
    assert tree(workspace)["d"] == before["d"] and tree(workspace)["d/e/f"] == before["d/e/f"]


def test_no_planted_link_is_followed(session, workspace, root):
    fill(root, {"outside/a": "theirs", "outside/secret": "a fake secret"})
    fill(workspace, {"d/a": "ours", "f": "ours"})
    before, outside, start = tree(workspace), tree(root / "outside"), mark(session)
    session.output(f"rm -r d f; ln -s {root}/outside d; ln -s {root}/outside/a f")
    assert b"fake secret" not in session.call("checkpoint.diff", since=start)["diff"]
    with pytest.raises(RpcError, match="cannot make the new folder"):
        restore(session, start, into="d/copy")
    restore(session)
    assert tree(workspace) == before and tree(root / "outside") == outside


def test_the_users_edits_stay(session, workspace):
    fill(workspace, {"a": "a", "mine": "1", "both": "1"})
    start = mark(session)
    session.output("echo x >a; mkdir new; touch new/theirs")
    fill(workspace, {"mine": "2", "new/mine": "2", "both": "2"})
    assert changes(session.run("echo 3 >both")) == {"both": "update"}
    assert restore(session, start)["conflicts"] == []
    files = {path: data for path, (_, data) in tree(workspace).items()}
    assert files == {"a": b"a", "mine": b"2", "both": b"2", "new": None, "new/mine": b"2"}


@pytest.mark.parametrize("afterwards", ["true", "echo more >>a"])
def test_a_file_changed_again_is_a_conflict(session, workspace, afterwards):
    fill(workspace, {"a": "a", "b": "b"})
    original, start = tree(workspace), mark(session)
    session.output("echo x >a; rm b")
    fill(workspace, {"a": "the user's"})
    session.output(afterwards)
    before = tree(workspace)
    refused = restore(session, start)
    assert (refused["restored"], refused["conflicts"], tree(workspace)) == ([], ["a"], before)

    forced = restore(session, start, force=True)
    assert tree(workspace) == original
    restore(session, forced["checkpoint"])
    assert tree(workspace) == before


def test_only_some_paths(session, workspace):
    fill(workspace, {"d/a": "a", "d/b": "b", "c": "c"})
    session.output("rm -r d c")
    session.output("touch later")
    assert restore(session, paths=["d/a"], dry_run=True)["restored"] == ["d/a"]
    assert sorted(tree(workspace)) == ["later"]
    restore(session, paths=[str(workspace / "d/a")])
    assert sorted(tree(workspace)) == ["d", "d/a", "later"]
    with pytest.raises(RpcError, match="outside the workspace"):
        restore(session, paths=["../x"])
    with pytest.raises(RpcError, match="unknown_checkpoint"):
        restore(session, "nothing")


def test_a_patch_is_undone_and_the_model_is_told_once(session, open_session, workspace):
    fill(workspace, {"a": "one\n"})
    before = tree(workspace)
    session.call("tool.call", call_id="p", name="apply_patch", input=PATCH)
    [entry] = history(session)
    assert (entry["kind"], changes(entry)) == ("patch", {"a": "update", "d/b": "add"})
    restore(open_session())
    assert tree(workspace) == before
    told = session.exec("true")
    assert "Changed back: a. Removed: d/b." in told["output"] and told["exec"]["changes"] == []
    assert session.run("true")["notices"] == []


def test_a_checkpoint_restores_into_a_new_folder_and_its_diff_applies(session, workspace, root):
    fill(workspace, {"a": "1\n2\n", "d/b": "b\n", "bin": b"\0\1"})
    before, start = tree(workspace), mark(session, label="start")
    session.output(r"echo 3 >>a; rm -r d; printf '\0\2' >bin; ln -s a l; chmod +x a")
    middle, between = mark(session), tree(workspace)
    session.output("touch last")
    restore(session, "start", into=str(root / "copy"))
    assert tree(root / "copy") == before and "last" in tree(workspace)
    with pytest.raises(RpcError, match="File exists"):
        restore(session, start, into=str(root / "copy"))

    for since, until, expected in ((start, middle, between), (middle, start, before)):
        diff = session.call("checkpoint.diff", since=since, until=until)["diff"]
        subprocess.run(["git", "apply"], input=diff, cwd=root / "copy", check=True)
        assert tree(root / "copy") == expected


def test_git_is_left_alone_and_a_commit_is_mentioned(open_session, workspace):
    git = "git -c user.name=n -c user.email=n@example.invalid"
    fill(workspace, {"a": "a", ".gitignore": ".env\n", ".env": "KEY=1"})
    subprocess.run(f"git init -q; git add .; {git} commit -qm 1", shell=True, cwd=workspace)
    session = open_session(profile={"git": "commit"})
    assert changes(session.run("git clean -xdf")) == {".env": "delete"}
    assert restore(session)["notices"] == []
    session.output(f"echo b >a; {git} commit -qam 2")
    committed = tree(workspace / ".git")
    [notice] = restore(session)["notices"]
    assert "commit" in notice and tree(workspace / ".git") == committed
    assert (workspace / "a").read_text() == "a" and (workspace / ".env").exists()


def test_what_is_left_out_is_named_when_it_is_destroyed(session, workspace):
    left_out = ["node_modules/x", "env/pyvenv.cfg", "cache/CACHEDIR.TAG", "build/x"]
    fill(workspace, dict.fromkeys([*left_out, "dist/kept", "big"], "x") | {".gitignore": "/build/"})
    os.truncate(workspace / "big", 33 << 20)
    assert session.run("touch node_modules/y build/y")["changes"] == []
    [notice] = session.run("mv big moved; rm -r node_modules env cache build dist")["notices"]
    lost = ["big", "build", "cache", "env", "node_modules"]
    assert notice.endswith(", ".join(lost)) and history(session)[-1]["unrecorded"] == lost
    # All that is left of the large file must not go too.
    assert restore(session)["unrecorded"] == sorted([*lost, "moved"])
    assert sorted(tree(workspace)) == [".gitignore", "dist", "dist/kept", "moved"]
    assert restore(session, paths=["moved"], force=True)["restored"] == ["moved"]


def test_a_call_that_only_made_a_cache_is_passed_over(session, workspace):
    fill(workspace, {"a": "a"})
    session.output("rm a")
    assert session.run("mkdir __pycache__; touch __pycache__/x")["changes"] == []
    assert len(history(session)) == 1 and restore(session)["restored"] == ["a"]


def test_a_planted_marker_hides_nothing(session, workspace):
    fill(workspace, {"src/a": "a"})
    session.output("touch src/CACHEDIR.TAG; chmod 700 src")
    assert changes(session.run("rm src/a")) == {"src/a": "delete"}


def test_nothing_shows_what_the_profile_denies(session, open_session, workspace, root):
    fill(workspace, {".env": "fake secret 1\n", "keys/k": "fake secret 2\n", "a": "a\n"})
    narrow = open_session(profile={"files": {"deny": [".env", "keys"]}})
    start = mark(narrow)
    session.output("echo more >>.env; rm -r keys; echo b >a")
    shown = narrow.call("checkpoint.diff", since=start)
    assert b"secret" not in shown["diff"] and changes(shown) == {"a": "update"}
    assert {each["reason"] for each in shown["omitted"]} == {"denied"}
    restore(narrow, start, into=str(root / "copy"))
    assert sorted(tree(root / "copy")) == ["a"]
    assert session.call("checkpoint.diff", since=start)["diff"].count(b"secret") == 2


def test_nothing_shows_what_a_denied_name_led_to_before(open_session, workspace, root):
    fill(workspace, dict.fromkeys(["keys/k", "env", "real/key", "pem"], "fake secret\n"))
    links = {".env": "env", "config": "real", "a.pem": "pem"}
    for name, target in links.items():
        (workspace / name).symlink_to(target)
    narrow = open_session(profile={"files": {"deny": ["keys", ".env", "config/key", "*.pem"]}})
    start = mark(narrow)
    subprocess.run("rm -r * .env; ln -s elsewhere keys", shell=True, check=True, cwd=workspace)
    assert b"secret" not in narrow.call("checkpoint.diff", since=start)["diff"]
    restore(narrow, start, into=str(root / "copy"))
    assert b"fake secret\n" not in [data for _, data in tree(root / "copy").values()]


def test_a_denied_file_cannot_be_moved_into_a_diff(open_session, workspace):
    fill(workspace, {"config/deep/key": "fake secret\n"})
    session = open_session(profile={"files": {"deny": ["config/deep/key"]}})
    start = mark(session)
    session.run("ln config/deep/key linked; mv config/deep moved; mv config renamed")
    assert b"secret" not in session.call("checkpoint.diff", since=start)["diff"]


def test_the_store_is_private_and_closed_to_commands(daemon, session, open_session):
    session.output("touch a")
    store = daemon.state / "checkpoints"
    assert not any(path.stat().st_mode & 0o077 for path in [store, *store.rglob("*")])
    assert session.run(f"head -c 6 {store}/store.db")["exit_code"] != 0
    free = open_session(profile="danger-full-access")
    assert free.output(f"head -c 6 {store}/store.db") == "SQLite"


@pytest.mark.parametrize("settings", [{"profile": "read-only"}, {"restricted": True}])
def test_a_session_that_cannot_write_cannot_restore(session, open_session, workspace, settings):
    session.output("touch a")
    with pytest.raises(RpcError, match="forbidden"):
        restore(open_session(**settings))
    assert (workspace / "a").exists()


def test_a_forced_rm_runs_only_where_undo_covers_it(session, open_session, workspace, root):
    fill(root, {"ws/a": "a", "other/b": "b"})
    wider = {"files": {"write": [str(root / "other")]}}
    for profile in ({"checkpoints": False}, wider, "danger-full-access"):
        assert open_session(profile=profile).exec("rm -rf a")["status"] == "rejected"
    assert changes(session.run("rm -rf a")) == {"a": "delete"}


def test_checkpoints_can_be_turned_off(open_session):
    session = open_session(profile={"checkpoints": False})
    ran = session.run("touch a")
    assert ran["changes"] == ran["notices"] == []
    with pytest.raises(RpcError, match="checkpoints = false"):
        mark(session)


def test_what_is_taken_out_of_a_left_out_folder_is_named(session, workspace):
    fill(workspace, dict.fromkeys(["node_modules/a/x", "node_modules/b", "__pycache__/c"], "x"))
    ran = session.run("touch node_modules/t; rm node_modules/t __pycache__/c")
    assert ran["changes"] == ran["notices"] == []
    [notice] = session.run("rm -r node_modules/a")["notices"]
    assert notice.endswith(": node_modules/a")
    assert (
        history(session)[-1]["unrecorded"] == restore(session)["unrecorded"] == ["node_modules/a"]
    )


def test_a_project_that_is_built_in_place_is_recorded(session, workspace):
    markers = ["c/CMakeCache.txt", "c/CMakeLists.txt", "py/pyvenv.cfg", "py/pyproject.toml"]
    fill(workspace, dict.fromkeys([*markers, "c/main.c", "py/main.py"], "x"))
    session.output("rm c/main.c py/main.py")
    assert restore(session)["restored"] == ["c/main.c", "py/main.py"]


def test_what_a_command_changed_and_then_closed_is_restored(session, workspace):
    fill(workspace, {"d/a": "a", "d/e/b": "b", "f": "f"})
    before = tree(workspace)
    session.output("echo x | tee d/a d/e/new f g; rm d/e/b; chmod 0 d/a d/e f g; chmod 600 d")
    undone = restore(session)
    assert tree(workspace) == before and undone["unrecorded"] == []
    restore(session, undone["checkpoint"])
    assert (workspace / "d").stat().st_mode & 0o777 == 0o600
    session.output("chmod -R u+rwx .")
    assert session.output("cat d/a d/e/* f g") == "x\n" * 4


def test_a_file_that_grew_past_the_limit_is_restored(session, workspace):
    fill(workspace, {"db": "rows"})
    start = mark(session)
    session.output("truncate -s 33M db")
    undone = restore(session)
    assert (workspace / "db").read_text() == "rows"
    restore(session, undone["checkpoint"])
    assert (workspace / "db").read_bytes() == b"rows".ljust(33 << 20, b"\0")
    assert restore(session, start)["restored"] == ["db"]


def test_a_name_that_is_not_utf_8_is_given_as_bytes(session):
    assert changes(session.run("touch $'\\xff' b")) == {b"\xff": "add", "b": "add"}
    assert b"\xff" in changes(history(session)[-1])
    assert restore(session, paths=[b"\xff"])["restored"] == [b"\xff"]


@pytest.mark.parametrize("logs", ["true", "false"])
def test_a_commit_in_an_inner_repository_is_mentioned(session, workspace, logs):
    git = f"git -c user.name=n -c user.email=n@example.invalid -c core.logAllRefUpdates={logs}"
    fill(workspace, {"inner/a": "a"})
    subprocess.run(f"{git} init -q", shell=True, check=True, cwd=workspace / "inner")
    start = mark(session)
    session.output("echo b >inner/a")
    assert restore(session, start, dry_run=True)["notices"] == []
    subprocess.run(
        f"git add .; {git} commit -qm 1", shell=True, check=True, cwd=workspace / "inner"
    )
    [notice] = restore(session, start)["notices"]
    assert "commit" in notice


def test_a_new_folder_goes_with_its_pipes(session, workspace):
    session.output("mkdir run; mkfifo run/pipe")
    restore(session)
    assert tree(workspace) == {}


def test_no_file_is_in_the_way_of_a_restore(session, workspace):
    fill(workspace, {"a": "a", ".corral-restoring": "the user's"})
    before = tree(workspace)
    session.output("rm a")
    restore(session)
    assert tree(workspace) == before
