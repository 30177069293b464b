"""After SIGKILL in the middle of a patch, the next daemon rolls it back or finishes it."""

import itertools
import random
import re
import shutil
import stat
import time
from pathlib import Path

import psutil
import pytest

from corral_daemon.local.workspace.journal.rollback import is_half_written
from harness import NO_USER_NAMESPACES, UNPRIVILEGED, RpcError, until
from patch.fuse import Fuse, journals
from patch.helpers import add, applied, apply, begin, contents, delete, fill, move, update

FILES = {
    "gone": "deleted\n",
    "sub/longer": "one\ntwo\n",
    "shorter": "first\nsecond\nthird\n",
    "from": "moved\n",
    "run": "old script\n",
    "file": "becomes a folder\n",
}
PATCH = (
    delete("gone"),
    delete("link"),
    update("sub/longer", "-one", "+ONE", "+and a half"),
    update("shorter", "-first"),
    move("from", "new/er/to", "+more"),
    *(delete("run"), add("run", "old script", "and more")),
    *(delete("file"), add("file/inside", "added", "twice")),
)
TIERS = {"namespaces": UNPRIVILEGED, "brokered": NO_USER_NAMESPACES}
DIED = (EOFError, ConnectionError)
ROLLED_BACK, FINISHED = "Corral has rolled it back", "Corral has finished it"

both_tiers = pytest.mark.parametrize("tier", TIERS)


@pytest.fixture
def tier():
    return "namespaces"


@pytest.fixture
def fuse(root):
    return Fuse(root)


@pytest.fixture
def start(start_daemon, fuse, tier):
    return lambda **variables: start_daemon(TIERS[tier], **fuse.variables, **variables)


def prepare(workspace):
    for path in workspace.iterdir():
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    fill(workspace, FILES)
    (workspace / "link").symlink_to("shorter")
    (workspace / "run").chmod(0o750)
    (workspace / "sub/longer").chmod(0o4751)
    return picture(workspace)


def picture(workspace):
    return contents(workspace), {path: path.lstat().st_mode for path in workspace.rglob("*")}


def inodes(workspace):
    return {name: (workspace / name).stat().st_ino for name in FILES}


def dies(daemon, action):
    with pytest.raises(DIED):
        action()
    daemon.process.wait(30)


def interrupt(daemon, fuse, *lines, steps=0, only=("ftruncate",), **settings):
    """By default, when all but the last step is done: a file that has yet to shrink."""
    session = daemon.session(**settings)
    fuse.set(steps, only=only)
    dies(daemon, lambda: apply(session, *(lines or PATCH)))
    assert fuse.has_blown()


def make_way(daemon):
    """For another daemon with the same home. This one goes on serving the clients that it has."""
    daemon.socket.unlink()
    daemon.socket.with_suffix(".sock.lock").unlink()


def notice_of(session):
    [notice] = session.run("true")["notices"]
    return notice


def kept_as(notice, path):
    pattern = rf"{re.escape(str(path))} was left alone; its original is kept as (\S+)\.( |$)"
    return Path(re.search(pattern, notice)[1])


@both_tiers
def test_a_kill_at_every_step(start, fuse, workspace):
    session = (daemon := start()).session()
    prepare(workspace)
    applied(session, *PATCH)
    after, outcomes = picture(workspace), []
    for step in itertools.count():
        before, numbers = prepare(workspace), inodes(workspace)
        fuse.set(step)
        try:
            applied(session, *PATCH)
            break
        except DIED:
            assert fuse.has_blown()
        daemon.process.wait(30)
        session = (daemon := start()).session()
        said = " ".join(session.run("true")["notices"])
        assert "left alone" not in said and not journals(daemon), step
        if FINISHED in said:
            assert picture(workspace) == after, step
        else:
            assert (picture(workspace), inodes(workspace)) == (before, numbers), step
            assert ROLLED_BACK in said or step == 0  # Which comes before the journal is whole.
        outcomes.append(FINISHED in said)
    assert not fuse.has_blown() and not list(daemon.state.glob("patch-*"))
    assert outcomes == sorted(outcomes) and outcomes.count(False) > 20 and outcomes.count(True) > 3


def test_a_kill_at_every_step_of_the_recovery(start, fuse, workspace):
    daemon = start()
    for step in itertools.count():
        expected = prepare(workspace)
        interrupt(daemon, fuse)
        fill(workspace, {"gone": "the user's own\n"})
        expected[0]["gone"] = b"the user's own\n"
        daemon = start()
        fuse.set(step)
        try:
            session = daemon.session()
        except DIED:
            daemon.process.wait(30)
        was_killed = fuse.has_blown()
        if was_killed:
            session = (daemon := start()).session()
        notice = notice_of(session)
        assert picture(workspace) == expected, step
        assert notice.count("left alone") == 1 and not journals(daemon), step
        assert kept_as(notice, workspace / "gone").read_text() == FILES["gone"]
        if not was_killed:
            break
    assert step > 15


@both_tiers
def test_kills_from_outside_at_seeded_moments(start_daemon, workspace, tier):
    choose, filler = random.Random(10), "".join(f"line {n}\n" for n in range(150_000))
    old = {f"big/{n}": f"head\n{filler}" for n in range(4)} | {f"old/{n}": "x\n" for n in range(40)}
    lines = [update(f"big/{n}", "-head", *["+new head"] * (n % 2)) for n in range(4)]
    lines += (delete(f"old/{n}") if n % 2 else move(f"old/{n}", f"to/{n}", "+y") for n in range(40))
    lines += (add(f"new/{n}/file", "z") for n in range(20))
    session = (daemon := start_daemon(TIERS[tier])).session()
    fill(workspace, old)
    before, id = contents(workspace), begin(session, *lines)
    until(lambda: journals(daemon) or session.client.answered(id))
    began = time.monotonic()
    assert session.client.answer(id)["status"] == "completed"
    seconds, after, recovered = time.monotonic() - began, contents(workspace), 0
    for _ in range(8):
        for path in workspace.iterdir():
            shutil.rmtree(path)
        fill(workspace, old)
        id = begin(session, *lines)
        until(lambda d=daemon, s=session, id=id: journals(d) or s.client.answered(id))
        time.sleep(choose.random() * seconds)
        daemon.process.kill()
        daemon.process.wait(30)
        session = (daemon := start_daemon(TIERS[tier])).session()
        said = " ".join(session.run("true")["notices"])
        allowed = [before] if ROLLED_BACK in said else [after] if said else [before, after]
        assert contents(workspace) in allowed and "left alone" not in said
        recovered += bool(said)
        if not said and contents(workspace) == after:
            seconds /= 2  # Too late: the patch that was timed met a busier machine.
    assert recovered


def test_every_state_of_a_rewrite_is_known_and_an_edit_is_not():
    for old, new in itertools.permutations([b"", b"abc\n", b"xbz\n", b"1\nabc\nlonger\n"], 2):
        grown = old + new[len(old) :]
        states = {grown[:n] for n in range(len(old), len(grown) + 1)} | {new}
        states |= {new[:n] + grown[n:] for n in range(len(new) + 1)}
        states |= {old[:n] + s[n : len(old)] for s in states for n in range(len(old) + 1)}
        assert all(is_half_written(data, old, new) for data in states)
        assert not any(is_half_written(data + b"edit", old, new) for data in states)
        assert not any(is_half_written(b"#" + data[1:], old, new) for data in states)


@both_tiers
def test_what_the_user_has_changed_since_is_left_alone(start, fuse, workspace):
    expected = prepare(workspace)[0]
    interrupt(start(), fuse)
    own = {
        "shorter": b"second\nthird\nmine\n",
        "new/er/to": b"mine\n",
        "run": b"mine\n",
        "file/inside": b"added\n",  # The start of what the patch wrote.
    }
    fill(workspace, own)
    (workspace / "sub/longer").chmod(0o600)
    notice = notice_of((daemon := start()).session())
    del expected["from"], expected["file"]
    assert contents(workspace) == expected | own
    assert stat.S_IMODE((workspace / "sub/longer").stat().st_mode) == 0o600
    for name in ("shorter", "from", "run", "file"):
        assert kept_as(notice, workspace / name).read_text() == FILES[name]
    assert f"{workspace}/file/inside was left alone." in notice
    assert notice in daemon.log() and daemon.records(type="notice", text=notice)


def test_a_long_list_is_in_a_file(start, fuse, workspace):
    names = [f"file-{n}" for n in range(20)]
    fill(workspace, dict.fromkeys(names, "a\nb\n"))
    interrupt(start(), fuse, *(update(name, "-a") for name in names))
    fill(workspace, dict.fromkeys(names, "mine\n"))
    notice = notice_of(start().session())
    listed = Path(re.search(r"(\S+) lists all 20", notice)[1]).read_text()
    assert all(kept_as(listed.replace("\n", " "), workspace / n).read_text() for n in names)


def test_a_deleted_file_outlasts_a_cleaning(start, fuse, workspace):
    prepare(workspace)
    interrupt(start(), fuse)
    for path in workspace.glob(".corral-*"):
        path.unlink()
    assert kept_as(notice_of(start().session()), workspace / "gone").read_text() == FILES["gone"]


def test_a_large_file_whose_middle_was_changed(start, fuse, workspace):
    old = "".join(f"line {n}\n" for n in range(100_000))
    fill(workspace, {"big": old, "last": "a\nb\n"})
    lines = update("big", "-line 50000", "+longer than it was"), update("last", "-a")
    interrupt(daemon := start(), fuse, *lines)
    assert (workspace / "big").read_text() != old
    assert journals(daemon)[0].stat().st_size < 1.3 * len(old)
    assert "left alone" not in notice_of(start().session())
    assert (workspace / "big").read_text() == old


def test_an_original_that_cannot_be_kept_holds_everything_back(start, fuse, workspace):
    prepare(workspace)
    interrupt(start(), fuse)
    fill(workspace, {"shorter": "mine\n"})
    daemon = start()
    daemon.state.chmod(0o500)
    with pytest.raises(RpcError, match="cannot be rolled back yet: Permission denied"):
        daemon.session()
    daemon.state.chmod(0o700)
    notice = notice_of(daemon.session())
    assert kept_as(notice, workspace / "shorter").read_text() == FILES["shorter"]


@pytest.mark.parametrize(
    "way", ["patch", "heredoc", "script", "run", "unsandboxed", "above", "below"]
)
def test_it_comes_before_anything_runs(start, fuse, root, workspace, way):
    prepare(workspace)
    interrupt(start(), fuse)
    daemon, look = start(), f"cat {workspace}/sub/longer"
    if way == "patch":
        result = applied(daemon.session(), update("sub/longer", "-one", "+1"))
        assert result["output"].startswith(result["patch"]["notices"][0])
        assert ROLLED_BACK in result["output"] and daemon.records(type="notice")
    elif way == "heredoc":
        cmd = "apply_patch <<'EOF'\n*** Begin Patch\n*** Delete File: gone\n*** End Patch\nEOF"
        assert ROLLED_BACK in daemon.session().run(cmd)["notices"][0]
    elif way == "script":
        script = "await tools.exec_command({cmd: 'true'})"
        result = daemon.session(code_mode="on").call(
            "tool.call", call_id="s", name="exec", input=script
        )
        assert ROLLED_BACK in str(result["item"])
    elif way == "run":
        assert daemon.cli("run", "--", *look.split()).stdout == FILES["sub/longer"]
    else:
        settings = {
            "unsandboxed": {"profile": "danger-full-access"},
            "above": {"cwd": str(root), "profile": "read-only"},
            "below": {"cwd": str(workspace / "sub")},
        }
        session = daemon.session(**settings[way])
        result = session.exec(look)
        assert result["exec"]["output"] == FILES["sub/longer"] and ROLLED_BACK in result["output"]
        assert not session.run("true")["notices"]
    assert not journals(daemon) and not daemon.session().run("true")["notices"]


def test_the_notice_waits_for_a_session_in_that_workspace_to_show_it(start, fuse, root, workspace):
    before = prepare(workspace)
    interrupt(start(), fuse)
    (root / "other").mkdir()
    elsewhere = (daemon := start()).session(cwd=str(root / "other"))
    assert not elsewhere.run("true")["notices"] and picture(workspace) != before
    daemon.session().call("session.close")
    assert picture(workspace) == before and not elsewhere.run("true")["notices"]
    daemon.stop()
    assert f"A patch in {workspace} was interrupted (gone, link, " in notice_of(start().session())


def test_a_live_daemons_patch_is_left_to_it_until_it_dies(start, fuse, workspace):
    before = prepare(workspace)
    first = start()
    patching = first.session()
    make_way(first)
    watching = (second := start()).session()
    assert second.process != first.process
    for ending in ("resume", "kill"):
        prepare(workspace)
        fuse.set(0, "stop", only=("ftruncate",))
        id = begin(patching, *PATCH)
        until(lambda: first.process.status() == psutil.STATUS_STOPPED)
        try:
            midway = picture(workspace)
            assert not watching.run("true")["notices"] and second.session()
            assert picture(workspace) == midway != before
        finally:
            getattr(first.process, ending)()
        if ending == "resume":
            assert patching.client.answer(id)["status"] == "completed"
    first.process.wait(30)
    ran = watching.run("cat sub/longer")
    assert ran["output"] == FILES["sub/longer"] and ROLLED_BACK in ran["notices"][0]
    assert picture(workspace) == before


def test_sessions_that_open_at_once_all_wait_for_one_recovery(start, fuse, workspace):
    prepare(workspace)
    interrupt(start(), fuse, *PATCH, *(add(f"many/{n}") for n in range(500)))
    daemon = start()
    clients = [daemon.connect() for _ in range(4)]
    ids = [client.send("session.open", cwd=str(workspace), env=daemon.env) for client in clients]
    while not any(client.answered(id, 0.001) for client, id in zip(clients, ids, strict=True)):
        continue
    assert contents(workspace).keys() == {*FILES, "link"}
    assert all(client.answer(id) for client, id in zip(clients, ids, strict=True))
    assert daemon.log().count(ROLLED_BACK) == 1


@both_tiers
def test_no_link_that_was_planted_since_is_followed(start, fuse, root, workspace):
    prepare(workspace)
    interrupt(start(), fuse)
    # The very files that the patch was writing, but where it was not allowed to write.
    (outside := root / "outside").mkdir()
    for name in ("sub", "new", "file", "shorter", "run"):
        (workspace / name).rename(outside / name)
        (workspace / name).symlink_to(outside / name)
    before = picture(outside)
    notice = notice_of(start().session())
    assert picture(outside) == before and (workspace / "gone").read_text() == FILES["gone"]
    for name in ("sub/longer", "shorter", "from", "run", "file"):
        assert kept_as(notice, workspace / name).read_text() == FILES[name]


def test_a_granted_path_is_rolled_back_with_no_grant(start, fuse, root, workspace):
    fill(root, {"outside/f": "a\nb\n", "ws/tool": "a\n"})
    session = (daemon := start()).session(approval="on-request")
    session.client.handlers["approval.request"] = lambda _: {"decision": "approved"}
    fuse.set(0, only=("ftruncate",))
    lines = move("tool", root / "outside/bin/tool", "+b"), update(root / "outside/f", "-a")
    dies(daemon, lambda: apply(session, *lines))
    assert "left alone" not in notice_of(start().session(profile="read-only"))
    assert (contents(root / "outside"), contents(workspace)) == ({"f": b"a\nb\n"}, {"tool": b"a\n"})


@both_tiers
def test_a_file_that_was_moved_to_the_sessions_own_tmp_comes_back(start, fuse, workspace):
    before = prepare(workspace)
    session = (daemon := start()).session()
    tmp = session.output("echo $TMPDIR").strip()
    fuse.set(0, only=("ftruncate",))
    lines = move("from", f"{tmp}/to", "+more"), update("shorter", "-first")
    dies(daemon, lambda: apply(session, *lines))
    assert "left alone" not in notice_of(start().session()) and picture(workspace) == before


def test_a_deleted_workspace_is_not_made_again(start, fuse, root, workspace):
    prepare(workspace)
    interrupt(start(), fuse)
    daemon = start()
    shutil.rmtree(workspace)
    notice = notice_of(daemon.session(cwd=str(root), profile="read-only"))
    assert not workspace.exists()
    assert all(kept_as(notice, workspace / name).read_text() == FILES[name] for name in FILES)


def test_a_full_disk_holds_everything_back_until_there_is_room(start_daemon, fuse, workspace):
    holder = start_daemon([*UNPRIVILEGED, "--size", str(256 << 10), "--tmpfs", str(workspace)])
    disk = Path(f"/proc/{holder.process.pid}/root{workspace}")
    make_way(holder)
    # The daemons that come and go share the small disk of one that stays.
    enter = ["nsenter", "--preserve-credentials", "-U", "-m", "-t", str(holder.process.pid)]
    old = {"big": "x" * 100_000 + "\nend\n", "last": "a\nb\n"}
    fill(disk, old)
    lines = update("big", "-" + "x" * 100_000), update("last", "-a")
    interrupt(start_daemon(enter, **fuse.variables), fuse, *lines, steps=1)
    with open(disk / "filler", "wb", buffering=0) as filler, pytest.raises(OSError, match="space"):
        while True:
            filler.write(bytes(4096))
    daemon = start_daemon(enter)
    for _ in range(2):
        with pytest.raises(RpcError, match="cannot be rolled back yet: No space left on device"):
            daemon.session()
    (disk / "filler").unlink()
    assert "left alone" not in notice_of(daemon.session())
    assert contents(disk) == {name: text.encode() for name, text in old.items()}


DAMAGE = {
    "cut short": lambda data: data[:-3],
    "an original": lambda data: data.replace(b"first\n", b"\0\0\0\0\0\0"),
    "a path": lambda data: data.replace(b"/gone", b"/mine"),
    "noise": lambda data: random.Random(0).randbytes(len(data)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_journal_is_kept_and_not_acted_on(start, fuse, workspace, damage):
    prepare(workspace)
    interrupt(daemon := start(), fuse)
    [journal], midway = journals(daemon), picture(workspace)
    journal.write_bytes(data := DAMAGE[damage](journal.read_bytes()))
    notice = notice_of(start().session())
    [kept] = daemon.state.glob("patch-*/journal")
    assert "damaged" in notice and str(kept) in notice and kept.read_bytes() == data
    assert picture(workspace) == midway and not journals(daemon)


def test_a_later_versions_journal_is_left_for_that_version(start, fuse, workspace):
    prepare(workspace)
    interrupt(daemon := start(), fuse)
    [journal], midway = journals(daemon), picture(workspace)
    journal.write_bytes(data := journal.read_bytes().replace(b"journal 1\n", b"journal 2\n", 1))
    session = start().session()
    assert f"{journal}: another version of Corral wrote it" in notice_of(session)
    assert not session.run("true")["notices"]
    assert picture(workspace) == midway and journal.read_bytes() == data


def test_copies_that_the_first_release_left_are_named_once(start, root, workspace):
    state, name = root / "home/.local/state/corral", f"1{workspace}/f".replace("/", "%")
    fill(state, {f"patch-k3_x9q2m/{name}": "old\n", f"patch-a1b2c3d4.unfinished/{name}": "o"})
    fill(workspace, {"f": "half\n"})
    daemon = start()
    assert f"originals are in {state}/patch-k3_x9q2m," in notice_of(daemon.session())
    daemon.stop()
    assert not start().session().run("true")["notices"]
    assert contents(workspace) == {"f": b"half\n"}
    assert (state / "patch-k3_x9q2m" / name).read_text() == "old\n"
