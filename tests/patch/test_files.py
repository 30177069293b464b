"""What a patch does to files, through the daemon and the sandbox."""

import os
import re
import stat

import pytest

from harness import NO_USER_NAMESPACES
from patch.helpers import add, applied, apply, contents, delete, fill, move, state, update
from sandbox.tools import HOSTS

FAILED = "apply_patch verification failed: "


@pytest.fixture(params=["root", "user", "abi2", "brokered"])
def daemon(request, shared_daemons):
    wrapper, variables = {**HOSTS, "brokered": (NO_USER_NAMESPACES, {})}[request.param]
    return shared_daemons(wrapper, **variables)


def test_each_kind_of_change(session, workspace):
    fill(workspace, {"keep": "one\ntwo\n", "gone": "x\n", "from": "old\n"})
    result = applied(
        session,
        delete("gone"),
        update("keep", "@@", " one", "-two", "+2"),
        move("from", "to/there", "-old", "+new"),
        add("deep/er/new", "hi"),
        add(workspace / "deep/empty"),
    )
    assert re.sub(r"time: [\d.]+", "time: 0", result["output"]) == (
        "Exit code: 0\nWall time: 0 seconds\nOutput:\nSuccess. Updated the following files:\n"
        f"A deep/er/new\nA {workspace}/deep/empty\nM keep\nM to/there\nD gone\n"
    )
    assert result["item"]["type"] == "custom_tool_call_output"
    assert contents(workspace) == {
        "keep": b"one\n2\n",
        "to/there": b"new\n",
        "deep/er/new": b"hi\n",
        "deep/empty": b"",
    }


def test_refusals_change_nothing(session, workspace):
    fill(workspace, {"a": "one\n", "b": "two\n", "dir/x": ""})
    (workspace / "link").symlink_to("a")
    (workspace / "loop").symlink_to("loop")
    (workspace / "dangling").symlink_to("nowhere")
    (workspace / "twin").hardlink_to(workspace / "a")
    os.mkfifo(workspace / "fifo")
    before, at = state(workspace), workspace
    missing = "No such file or directory (os error 2)"
    for lines, error in [
        ([update("a", "-nope", "+x")], f"Failed to find expected lines in {at}/a:\nnope\n\n"),
        ([update("no", "-a")], f"Failed to read file to update {at}/no: {missing}"),
        ([delete("no")], f"Failed to read {at}/no: {missing}"),
        ([delete("dir")], f"Failed to read {at}/dir: Is a directory"),
        ([update("fifo", "+x")], f"Failed to read file to update {at}/fifo: Not a regular file"),
        ([update("loop", "+x")], f"Failed to read file to update {at}/loop: Too many levels"),
        ([add("a", "x")], f"Failed to create {at}/a: it already exists"),
        ([add("dangling", "x")], f"Failed to create {at}/dangling: it already exists"),
        ([add("a/b", "x")], f"Failed to create {at}/a/b: {at}/a is not a folder"),
        ([add("x" * 300)], "Failed to create"),
        ([add("c/")], "invalid patch"),
        ([add("~/c")], "invalid patch: the ~ of ~/c is not expanded"),
        ([move("a", "b", "-one", "+1")], f"Failed to create {at}/b: it already exists"),
        ([move("link", "c", "-one", "+1")], f"Failed to move {at}/link: it is a symbolic link"),
        *(
            ([update("a", "+x"), second], "invalid patch: multiple operations target")
            for second in (delete("./a"), update("link", "+y"), update("twin", "+y"), add("new"))
        ),
    ]:
        result = apply(session, add("new/file", "x"), *lines)
        assert result["status"] == "failed"
        assert result["output"].startswith(FAILED + error)
        assert state(workspace) == before
    assert apply(session)["output"] == "patch rejected: empty patch"


def test_a_path_is_free_once_the_patch_has_vacated_it(session, workspace):
    fill(workspace, dict.fromkeys(["run", "a", "b", "file", "real/x"], "old\n"))
    (workspace / "run").chmod(0o750)
    (workspace / "link").symlink_to("real")
    applied(
        session,
        *(delete("run"), add("run", "new")),
        *(delete("b"), move("a", "b", "+more"), add("a", "again")),
        *(delete("file"), add("file/inside", "in")),
        *(delete("link"), add("link/x", "own")),
    )
    assert contents(workspace) == {
        "run": b"new\n",
        "a": b"again\n",
        "b": b"old\nmore\n",
        "file/inside": b"in\n",
        "link/x": b"own\n",
        "real/x": b"old\n",
    }
    assert stat.S_IMODE((workspace / "run").stat().st_mode) == 0o750


def test_modes_links_and_attributes_survive(open_session, workspace):
    fill(workspace, dict.fromkeys(["tool", "target", "one", "moved"], "a\r\nb"))
    (workspace / "tool").chmod(0o4751)
    (workspace / "moved").chmod(0o755)
    os.setxattr(workspace / "tool", "user.note", b"kept")
    (workspace / "link").symlink_to("target")
    (workspace / "two").hardlink_to(workspace / "one")
    changes = [update(name, "-a", "+c") for name in ("tool", "link", "one")]
    applied(open_session(umask=0o027), *changes, move("moved", "d/m", "-a", "+c"), add("new"))
    changed = dict.fromkeys(["tool", "target", "one", "two", "d/m"], b"c\r\nb")
    assert contents(workspace) == {**changed, "link": "target", "new": b""}
    modes = [
        stat.S_IMODE((workspace / name).stat().st_mode) for name in ("tool", "d/m", "d", "new")
    ]
    assert modes == [0o4751, 0o755, 0o750, 0o640]
    assert os.getxattr(workspace / "tool", "user.note") == b"kept"


def test_paths_are_the_sessions_own(session):
    name = session.output("mktemp -d").strip()
    session.output(f"echo a > {name}/f; chmod 700 {name}/f; ln -s {name} link")
    applied(session, move("link/f", "here", "+b"), add("link/g", "c"))
    assert (
        session.output(f"ls -A {name}; cat here {name}/g; stat -c %a here") == "g\na\nb\nc\n700\n"
    )
    session.output(f"rm -r {name}")


def test_a_large_file(session, workspace):
    middle = b"a line that repeats\r\n" * 200_000
    fill(workspace, {"big": b"first\r\n" + middle + b"last"})
    applied(session, update("big", "-first", "@@", " a line that repeats", "-last", "+end"))
    assert (workspace / "big").read_bytes() == middle + b"end"


def test_a_file_past_the_limit_is_refused_and_can_be_deleted(session, workspace):
    with open(workspace / "huge", "wb") as file:
        file.truncate(1 << 40)
    assert "256 MiB" in apply(session, update("huge", "+x"))["output"]
    applied(session, delete("huge"))
    assert contents(workspace) == {}
