"""Every change is seen, and is put down to whoever made it."""

import mmap
import os
from pathlib import Path

import pytest

from harness import PYTHON, UNPRIVILEGED, until
from undo.tools import changes, fill, history, mark, restore, tree


def test_the_audit_log_and_a_programs_exit_have_the_changes(daemon, session):
    ended = session.call("process.wait", process_id=session.start("touch", "a"))
    assert changes(ended) == {"a": "add"}
    [record] = daemon.records(type="changes", session=session.id)
    assert changes(record) == {"a": "add"}


def test_a_command_that_changes_nothing_writes_nothing(own_daemon, workspace):
    daemon = own_daemon()
    session = daemon.session()
    session.output("true")
    store = daemon.state / "checkpoints"
    claims = [path.stat().st_mtime_ns for path in store.glob("running/*")]
    assert [session.run("ls")["changes"] for _ in range(5)] == [[]] * 5
    assert claims and claims == [path.stat().st_mtime_ns for path in store.glob("running/*")]
    assert history(session) == []


def test_an_edit_that_keeps_size_and_time_is_seen(session, workspace):
    fill(workspace, {"a": "0"})
    for number in range(1, 6):
        ran = session.run(f"touch -r a /tmp/t; printf {number} >a; touch -r /tmp/t a")
        assert changes(ran) == {"a": "update"}
    assert session.run("touch a; printf 5 >a")["changes"] == []


def test_writes_through_mappings_are_seen(session, workspace):
    fill(workspace, {"a": "0"})
    script = "import mmap; f = open('a', 'r+b'); mmap.mmap(f.fileno(), 0)[:] = b'1'"
    assert changes(session.run(f'{PYTHON} -c "{script}"')) == {"a": "update"}
    with open(workspace / "a", "r+b") as file, mmap.mmap(file.fileno(), 0) as still_open:
        still_open[:] = b"2"
        assert restore(session)["conflicts"] == ["a"]


def test_writes_through_hard_links_are_seen(session, workspace, root):
    fill(workspace, {"a": "0", "shared": "0"})
    os.link(workspace / "shared", root / "outside")
    assert changes(session.run("ln a b; echo 1 >b")) == {"a": "update", "b": "add"}
    (root / "outside").write_text("the user's")
    session.output("rm shared")
    restore(session)
    assert (workspace / "shared").read_text() == "the user's"


def test_a_moved_folder_is_still_watched(session, workspace):
    fill(workspace, {"z/d/f": "z", "a/d/f": "a"})
    before, start = tree(workspace), mark(session)
    session.output("mv a t; mv z a; mv t z")
    assert changes(session.run("echo 1 >a/d/f")) == {"a/d/f": "update"}
    session.output("mv z b")
    assert changes(session.run("echo 1 >b/d/f")) == {"b/d/f": "update"}
    restore(session, start)
    assert tree(workspace) == before


def test_an_overflow_of_events_loses_nothing(session, workspace):
    fill(workspace, {"a": "", "b": "", "d/mine": "1"})
    session.output("true")
    for number in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) + 1):
        os.utime(workspace / "ab"[number % 2])
    fill(workspace, {"d/mine": "2"})
    assert changes(session.run("rm d/mine")) == {"d/mine": "delete"}
    restore(session)
    assert (workspace / "d/mine").read_text() == "2"


@pytest.mark.parametrize("limit", ["watches", "instances"])
def test_folders_with_no_watch_are_looked_at(start_daemon, workspace, limit):
    lower = f'echo {2 * (limit == "watches")} >/proc/sys/user/max_inotify_{limit}; exec "$@"'
    daemon = start_daemon(["unshare", "-Ur", "sh", "-c", lower, "sh"], CORRAL_TIER="brokered")
    fill(workspace, {f"{name}/d/f": "0" for name in "abc"})
    session = daemon.session()
    start = mark(session)
    fill(workspace, {"a/d/f": "the user's"})
    before = tree(workspace)
    ran = session.run("echo 1 | tee */d/f; mkdir c/d/e; touch c/d/e/g")
    assert sorted(changes(ran)) == ["a/d/f", "b/d/f", "c/d/e/g", "c/d/f"]
    restore(session, start)
    assert tree(workspace) == before


@pytest.mark.parametrize("idle", ["sleep 600", "while sleep 0.05; do :; done"])
def test_edits_beside_an_idle_process_are_the_users(session, workspace, idle):
    start = mark(session)
    ran = session.run(f"touch theirs; ({idle}) &")
    fill(workspace, {"first": "the user's"})
    assert session.run("true")["changes"] == []
    fill(workspace, {"second": "the user's"})
    session.call("process.kill", process_id=ran["process_id"])
    restore(session, start)
    assert sorted(tree(workspace)) == ["first", "second"]


def test_edits_beside_a_process_that_only_prints_are_the_users(daemon, session, workspace):
    def have_printed(line):
        lines.write(line)
        session.read_until(printer, line)
        until(lambda: [p.status() for p in daemon.descendants("cat", "lines")] == ["sleeping"])

    names = ("first", "second", "third")
    fill(workspace, dict.fromkeys(names, ""))
    os.mkfifo(workspace / "lines")
    with open(workspace / "lines", "r+b", buffering=0) as lines:
        printer = session.start("cat", "lines")
        have_printed(b"ready")
        for _ in range(3):  # Each event has it sampled.
            os.utime(workspace / "lines")
            history(session)
        for name in names:
            have_printed(name.encode())
            with open(workspace / name, "a") as file:  # In one step, so that no pause splits it.
                file.write("the user's")
            assert history(session) == []
        session.call("process.kill", process_id=printer)


@pytest.mark.parametrize("size", [2, 100, 33 << 20])
def test_a_live_command_that_only_resizes_a_file_has_changed_it(session, workspace, size):
    fill(workspace, {"a": "text"})
    os.mkfifo(workspace / "go")
    ran = session.run(f"(read <go; truncate -s {size} a; sleep 600) &")
    (workspace / "go").write_text("\n")
    assert changes(until(lambda: history(session))[0]) == {"a": "update"}
    session.call("process.kill", process_id=ran["process_id"])


def test_what_a_background_process_changes_is_its_calls(session, workspace):
    fill(workspace, {"a": "a"})
    os.mkfifo(workspace / "go")
    ran = session.run("(read <go; rm a; echo x >b; sleep 600) &")
    fill(workspace, {"mine": "the user's"})
    session.output("true")
    (workspace / "go").write_text("\n")
    until(lambda: (workspace / "b").exists() and (workspace / "b").read_text())
    [entry] = history(session)
    assert changes(entry) == {"a": "delete", "b": "add"}
    assert changes(session.write(ran["process_id"], "\x03")["exec"]) == changes(entry)
    restore(session)
    assert sorted(tree(workspace)) == ["a", "go", "mine"]


def test_a_servers_log_is_not_the_work_of_other_commands(session):
    server = session.live("while :; do echo line >>log; sleep 0.005; done")
    until(lambda: history(session))  # From then on the log is known to be the server's.
    assert changes(session.run("sleep 0.1; touch a")).keys() <= {"a"}
    assert session.run("true")["changes"] == []
    session.call("process.kill", process_id=server)


def test_a_restore_is_told_in_the_next_result_whichever_it_is(session):
    reader, sleeper = session.live("read line", stdin=True), session.live("sleep 600")
    session.output("touch a")
    restore(session)
    session.call("process.kill", process_id=sleeper)
    assert "Removed: a." in session.write(reader, "\n")["output"]


def test_a_cancelled_command_is_recorded(session, workspace):
    fill(workspace, {"a": "a"})
    call = session.begin("exec_command", {"cmd": "rm a; sleep 600"}, call_id="slow")
    until(lambda: not (workspace / "a").exists())
    session.call("tool.cancel", call_id="slow")
    assert changes(session.client.answer(call)["exec"]) == {"a": "delete"}


def test_a_nested_workspace_has_its_own_history(session, open_session, workspace):
    fill(workspace, {"inner/a": "a", "b": "b"})
    inner, start = open_session(cwd=str(workspace / "inner")), mark(session)
    inner.output("rm a")
    assert changes(session.run("rm b")) == {"b": "delete"}
    assert restore(session, start)["restored"] == ["b"]
    assert restore(inner)["restored"] == ["a"]


def test_a_workspace_that_was_replaced_is_read_again(open_session, root):
    fill(root, {"above/ws/a": "old"})
    open_session(cwd=str(root / "above/ws")).output("true")
    (root / "above").rename(root / "moved")
    fill(root, {"above/ws/a": "new"})
    session = open_session(cwd=str(root / "above/ws"))
    session.output("rm a")
    restore(session)
    assert (root / "above/ws/a").read_text() == "new"


def test_two_daemons_share_a_workspace(start_daemon, workspace, root):
    fill(workspace, {"a": "a", "b": "b"})
    before = tree(workspace)
    first = start_daemon(UNPRIVILEGED).session()
    (root / "run").rename(root / "run-of-the-first")
    second = start_daemon(UNPRIVILEGED).session()
    start = mark(second)
    first.output("rm a")
    assert changes(second.run("rm b")) == {"b": "delete"}
    assert [each["summary"] for each in history(first)] == ["", "rm a", "rm b"]
    restore(second, start)
    assert tree(workspace) == before
    told = first.run("true")
    assert "Brought back: a, b." in told["notices"][0] and told["changes"] == []
