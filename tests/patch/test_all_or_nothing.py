"""A patch that cannot finish leaves no trace."""

import itertools
import os
from pathlib import Path

import pytest

from harness import UNPRIVILEGED, until
from patch.fuse import Fuse, journals
from patch.helpers import add, applied, apply, begin, contents, delete, fill, move, state, update

FILES = {"gone": "x\n", "longer": "a\n", "shorter": "a\nb\n", "from": "a\n"}
EARLIER = (
    delete("gone"),
    update("longer", "-a", "+b", "+c"),
    update("shorter", "-a"),
    move("from", "new/to", "+b"),
    add("new/er/file", "x"),
)
MANY = [add(f"many/{n}", "x") for n in range(3000)]


@pytest.mark.parametrize("late", [add("ro/b", "x"), delete("ro/f"), update("fixed", "+x")])
def test_an_ordinary_user_meets_a_read_only_path(shared_daemons, workspace, late):
    fill(workspace, {**FILES, "ro/f": "", "fixed": ""})
    (workspace / "ro").chmod(0o555)
    (workspace / "fixed").chmod(0o444)
    before = state(workspace)
    session = shared_daemons(UNPRIVILEGED).session(cwd=str(workspace))
    result = apply(session, *EARLIER, late)
    assert result["status"] == "failed" and result["output"].startswith("Exit code: 1\n")
    assert result["output"].endswith(": Permission denied\nNo file was changed.\n")
    assert f"Failed to write file {workspace}/{late.split()[3]}" in result["output"]
    assert state(workspace) == before
    applied(session, *EARLIER, update("ro/f", "+the file itself is writable"))


def test_a_full_disk(start_daemon, workspace):
    daemon = start_daemon([*UNPRIVILEGED, "--size", str(256 << 10), "--tmpfs", str(workspace)])
    disk = Path(f"/proc/{daemon.process.pid}/root{workspace}")
    fill(disk, {**FILES, "last": "a\n"})
    before, session, much = state(disk), daemon.session(), "x" * (1 << 20)
    for late in (add("big", much), update("last", "-a", f"+{much}")):
        result = apply(session, *EARLIER, late)
        assert result["output"].endswith(": No space left on device\nNo file was changed.\n")
        assert state(disk) == before
    applied(session, *EARLIER)


def test_any_one_write_may_fail(start_daemon, root, workspace):
    fuse = Fuse(root)
    session = (daemon := start_daemon(**fuse.variables)).session()
    fill(workspace, FILES)
    before = state(workspace)
    for step in itertools.count():
        fuse.set(step, "fail", only=("pwrite", "ftruncate"))
        result = apply(session, *EARLIER)
        if not fuse.has_blown():
            break
        assert result["output"].endswith(": Input/output error\nNo file was changed.\n")
        assert state(workspace) == before
    assert step > 10 and result["status"] == "completed"
    assert not list(daemon.state.glob("patch-*")) and not journals(daemon)


def test_an_undo_that_fails_names_the_copies(start_daemon, root, workspace):
    fill(workspace, {"d/f": "old\n"})
    fuse = Fuse(root)
    session = (daemon := start_daemon(**fuse.variables)).session()
    fuse.set(1, "keep failing", only=("pwrite",))
    result = apply(session, update("d/f", "-old", "+new"))
    [copy] = daemon.state.glob("patch-*/*")
    assert result["patch"]["left"] == [f"{workspace}/d/f"] and copy.read_text() == "old\n"
    assert copy.name == f"1{workspace}/d/f".replace("/", "%")
    assert f"the old contents in {copy.parent}\n" in result["output"]
    assert "Permission denied" in session.run(f"cat {copy}")["output"]


def test_a_patch_whose_originals_do_not_fit_does_not_go_ahead(start_daemon, root, workspace):
    long_name = f"{'é' * 120}/{'é' * 120}"
    fill(workspace, {"big": "x" * (1 << 20) + "\n", long_name: "a\n"})
    (root / "small").mkdir()
    daemon = start_daemon(
        [*UNPRIVILEGED, "--size", str(256 << 10), "--tmpfs", str(root / "small")],
        XDG_STATE_HOME=str(root / "small"),
    )
    fill(daemon.state, {"daemon.log": ""})  # Where the harness looks for it.
    before, session = state(workspace), daemon.session()
    result = apply(session, add("new"), update("big", "+b"))
    assert result["status"] == "failed" and state(workspace) == before
    assert f"cannot be saved in {root}/small/corral/journal (No space left" in result["output"]
    applied(session, update(long_name, "+b"))
    assert not os.listdir(f"/proc/{daemon.process.pid}/root{root}/small/corral/journal")


def test_nor_does_one_with_a_state_folder_that_cannot_be_written(start_daemon, workspace):
    fill(workspace, FILES)
    session = (daemon := start_daemon(UNPRIVILEGED)).session()
    before = state(workspace)
    daemon.state.chmod(0o500)
    result = apply(session, *EARLIER)
    assert "(Permission denied)" in result["output"] and "XDG_STATE_HOME" in result["output"]
    assert result["output"].endswith("No file was changed.\n") and state(workspace) == before
    daemon.state.chmod(0o700)
    applied(session, *EARLIER)


def halfway(daemon, session, workspace, interfere):
    """The result of a patch that is interfered with once it has begun to write."""
    for attempt in range(10):
        fill(folder := workspace / str(attempt), FILES)
        before = state(folder)
        session.call("session.update", cwd=str(folder))
        id = begin(session, *EARLIER, *MANY, call_id="slow")
        until((folder / "many").exists)
        daemon.process.suspend()
        try:
            if in_time := len(os.listdir(folder / "many")) < len(MANY) - 500:
                interfere(folder)
        finally:
            daemon.process.resume()
        result = session.client.answer(id)
        if in_time:
            return result, folder, before
    raise AssertionError("the patch always finished first")


def test_a_cancel(start_daemon, workspace):
    session = (daemon := start_daemon()).session()
    result, folder, before = halfway(
        daemon, session, workspace, lambda _: session.send("tool.cancel", call_id="slow")
    )
    assert result["status"] == "aborted" and state(folder) == before
    assert session.client.event("patch.end", status="aborted")
    assert session.call("patch.diff")["diff"] == b""


def test_a_killed_file_server(start_daemon, workspace):
    session = (daemon := start_daemon()).session()

    def kill(_):
        max(daemon.descendants(), key=lambda p: p.num_ctx_switches().voluntary).kill()

    result, folder, before = halfway(daemon, session, workspace, kill)
    assert result["output"].endswith("stopped or killed\nNo file was changed.\n")
    assert state(folder) == before


def test_a_file_that_changes_while_others_are_written(start_daemon, workspace):
    session = (daemon := start_daemon()).session()
    result, folder, _ = halfway(daemon, session, workspace, lambda at: fill(at, {"longer": "z\n"}))
    assert "longer: it changed while" in result["output"]
    assert contents(folder) == {n: text.encode() for n, text in (FILES | {"longer": "z\n"}).items()}


@pytest.mark.parametrize("name", [*FILES, "new/er/file", "new/to"])
@pytest.mark.parametrize("how", ["write", "replace"])
def test_a_file_that_changes_after_the_check(open_session, client, workspace, name, how):
    fill(workspace, FILES)
    id = begin(open_session(approval="untrusted"), *EARLIER)
    request, _, _ = client.request()
    if how == "replace":
        (workspace / name).unlink(missing_ok=True)
    fill(workspace, {name: "a\nthe user's own\n"})
    before = state(workspace)
    client.reply(request, {"decision": "approved"})
    assert client.answer(id)["output"].endswith("No file was changed.\n")
    assert state(workspace) == before


def test_sessions_that_share_a_file_lose_no_patch(open_session, client, workspace):
    fill(workspace, {"f": "filler\n" * 100_000})
    sessions = [open_session() for _ in range(4)]
    ids = {
        f"{n} {s.id}": begin(s, update("f", f"+{n} {s.id}", " filler"))
        for n in range(5)
        for s in sessions
    }
    done = {line for line, id in ids.items() if client.answer(id)["status"] == "completed"}
    lines = (workspace / "f").read_text().splitlines()
    assert done and sorted(lines) == sorted([*done, *["filler"] * 100_000])
