"""The disk is full, or the daemon has no descriptors left."""

import contextlib
import errno
import json
import os
import shutil

import psutil
import pytest

from authority.tools import ESCALATED, answer
from corral_daemon.local.profiles.resolve import resolve
from corral_daemon.local.sandbox.resolution import resolve_paths
from corral_daemon.policy.paths import PathContext
from corral_native.watch import Watch
from faults.census import small_disk
from faults.tools import add_hook, add_mcp_server, assert_works_and_is_confined, begin_script
from harness import RpcError, until
from patch.helpers import add, applied, apply, begin, fill, state, update

NO_SPACE = "No space left on device"


def fill_up(file):
    with open(file, "wb", buffering=0) as filler, pytest.raises(OSError, match=NO_SPACE):
        while True:
            filler.write(bytes(4096))
    return file


def test_a_full_disk_under_the_audit_log(start_census, root):
    (folder := root / "home/.local/state/corral").mkdir(parents=True)
    census = start_census(*small_disk(folder))
    daemon, outside = census.daemon, root / "outside"
    session = daemon.session(approval="on-request")
    arguments = {"cmd": f"touch {outside}", "yield_time_ms": 30_000, **ESCALATED}
    waiting = session.begin("exec_command", arguments)
    asked, _, _ = session.client.request()
    filler = fill_up(census.inside(folder) / "filler")
    # Its record tears at the end of the log's last page.
    assert NO_SPACE in session.exec(f"touch torn # {'x' * 5000}")["output"]
    assert not (daemon.workspace / "torn").exists()
    session.client.reply(asked, {"decision": "approved"})
    result = session.client.answer(waiting)
    assert result["status"] == "failed" and "audit log" in result["output"]
    assert NO_SPACE in result["output"] and not outside.exists()

    filler.unlink()
    assert_works_and_is_confined(daemon, session)
    answer(session, "approved")
    session.output(f"touch {outside}", **ESCALATED)
    assert outside.exists()
    session.client.call("hello")  # A call is in the log by the next answer.
    types, torn = [], 0
    for line in (census.inside(folder) / "audit.jsonl").read_text().splitlines():
        try:
            types.append(json.loads(line)["type"])
        except ValueError:
            torn += 1
    assert torn <= 1 and "lost" in types
    assert types[-5:] == ["approval", "rights", "attempt", "exit", "outcome"]
    session.client.close()
    census.assert_at_baseline()
    shutil.copy(census.inside(folder) / "daemon.log", folder)  # For the harness to check.


def test_a_full_disk_under_the_spill_file(start_census):
    census = start_census(*small_disk("/tmp", 4 << 20))
    daemon = census.daemon
    session = daemon.session(code_mode="on")
    whole = "".join(f"{n}\n" for n in range(1, 1_000_001))

    # It fills in the middle of the output. What the notice says of the file must hold.
    ran = session.run("seq 1000000")
    assert ran["exit_code"] == 0
    assert "\n1\n2\n" in ran["output"] and ran["output"].endswith("999999\n1000000\n")
    [spill] = (path for path in census.temporary_files() if path.suffix == ".log")
    assert whole.startswith(kept := spill.read_text())
    assert f"First {len(kept)} bytes of output" in ran["output"]

    # Now it is full from the start, also for a new session.
    for each in (session, daemon.session(session.client)):
        output = each.output("seq 100000")
        assert output.endswith("100000\n") and "Full output" not in output
    script = session.client.answer(begin_script(session, "text('line\\n'.repeat(1e5) + 'end')"))
    assert script["output"][-1]["text"].endswith("line\nend")
    id = session.start("seq", "1000000")
    session.call("process.wait", process_id=id)
    read = session.call("process.read", process_id=id)
    assert read["data"] and read["data"].decode() == whole[read["offset"] : read["next_offset"]]
    assert_works_and_is_confined(daemon, session)

    session.client.close()
    census.assert_at_baseline()
    assert "Full output" in daemon.session().output("seq 100000")


def test_a_full_disk_under_a_patch(start_census, workspace):
    census = start_census(*small_disk(workspace))
    disk, session = census.inside(workspace), census.daemon.session()
    fill(disk, {"old": "a\n"})
    filler = fill_up(disk / "filler")
    before, much = state(disk), "x" * 10_000
    for change in (add("folder/new", "x"), update("old", "-a", f"+{much}")):
        result = apply(session, change)
        assert result["output"].endswith(f": {NO_SPACE}\nNo file was changed.\n")
        assert state(disk) == before
    filler.unlink()
    applied(session, add("folder/new", "x"), update("old", "-a", f"+{much}"))
    assert_works_and_is_confined(census.daemon, session)
    session.client.close()
    census.assert_at_baseline()


def test_a_config_folder_that_a_full_disk_keeps_from_being_masked(root, workspace, monkeypatch):
    """A command could make it once there is room. A full tmpfs still takes folders."""
    (home := root / "home").mkdir()
    where = PathContext(str(workspace), {"HOME": str(home)}, (), ())
    profile = resolve({"files": {"write": [str(home)]}}, where)

    def no_room(*arguments):
        raise OSError(errno.ENOSPC, NO_SPACE)

    with contextlib.closing(Watch()) as watch:
        with monkeypatch.context() as patched, pytest.raises(OSError, match=NO_SPACE):
            patched.setattr(os, "makedirs", no_room)
            resolve_paths(profile, None, watch)
        assert str(home / ".config/corral") in resolve_paths(profile, None, watch).masks


@contextlib.contextmanager
def spare_descriptors(daemon, spare):
    """The limit is on their numbers, and there may be gaps among those in use."""
    used = set(map(int, os.listdir(f"/proc/{daemon.process.pid}/fd")))
    free = [number for number in range(max(used) + spare + 2) if number not in used]
    plenty = daemon.process.rlimit(psutil.RLIMIT_NOFILE)
    daemon.process.rlimit(psutil.RLIMIT_NOFILE, (free[spare], plenty[1]))
    try:
        yield
    finally:
        daemon.process.rlimit(psutil.RLIMIT_NOFILE, plenty)


def assert_names_the_cause(text):
    assert "Too many open files" in text or "no descriptors left" in text, text


def test_no_descriptors_at_each_step_of_opening_a_session(census, daemon):
    client = daemon.connect()
    client.call("hello")
    for spare in range(200):
        try:
            with spare_descriptors(daemon, spare):
                session = daemon.session(client)
        except RpcError as error:
            assert error.code != "internal"
            assert_names_the_cause(error.message)
        else:
            break
    # The first that opens had the least to spare, and must have missed none of its rules.
    assert_works_and_is_confined(daemon, session)
    client.close()
    census.assert_at_baseline()


CALLS = {
    "command": lambda session: session.begin("exec_command", {"cmd": "true"}),
    "terminal": lambda session: session.begin("exec_command", {"cmd": "true", "tty": True}),
    "patch": lambda session: begin(session, add(f"{session.id}/file", "x")),
    "script": lambda session: begin_script(session, "text('x')"),
    "hook": lambda session: session.begin("update_plan", {"plan": []}),
    "mcp": lambda session: session.begin("echo", {}, namespace="mcp__mock"),
}


@pytest.mark.parametrize("kind", CALLS)
def test_no_descriptors_at_each_step_of_a_call(census, daemon, kind):
    """The host has replaced a credential, so the call must also build a new view."""
    add_mcp_server(daemon)
    add_hook(daemon, "PreToolUse", "update_plan", "true")
    session = daemon.session(code_mode="on")
    (daemon.home / ".ssh").rename(daemon.home / "old")
    fill(daemon.home, {".ssh/id_test": "new"})
    for spare in range(200):
        with spare_descriptors(daemon, spare):
            result = session.client.answer(CALLS[kind](session))
        if result["status"] == "completed" and "Script failed" not in str(result["output"]):
            break
        assert_names_the_cause(str(result["output"]))
    assert 0 < spare < 199
    assert_works_and_is_confined(daemon, session)
    session.client.close()
    census.assert_at_baseline()


def test_no_descriptors_for_a_new_client_or_for_ending_work(census, daemon):
    session = daemon.session()
    session.start("sh", "-c", "trap '' TERM; sleep 7440")
    until(lambda: daemon.descendants("sleep", "7440"))
    for spare in (0, 1):
        with spare_descriptors(daemon, spare):
            for _ in range(2):
                with pytest.raises(RpcError, match=r"exhausted.*Too many open files"):
                    daemon.connect().answer(None)
    with spare_descriptors(daemon, 0):
        session.call("session.close")
    session.client.close()
    (session := daemon.session()).output("true")
    session.client.close()
    census.assert_at_baseline()
