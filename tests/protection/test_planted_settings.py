"""No command leaves settings for the user's editor or agent, at any depth."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from git.helpers import clean, commit
from harness import until
from patch.helpers import add, apply
from sandbox.tools import fails, put

NAMES = [
    ".claude/settings.json",
    ".mcp.json",
    ".vscode/tasks.json",
    "a/b/.cursor/mcp.json",
    "a/.gemini/settings.json",
    "opencode.json",
    "a/crush.json",
    "node_modules/p/.codex/config.toml",
]


def plant(*names):
    """With one program for all, as a slow command has its first files set aside while it runs."""
    folders = " ".join(os.path.dirname(name) or "." for name in names)
    return "; ".join([f"mkdir -p {folders}", *(f"echo planted >{name}" for name in names)])


def planted(folder):
    return [
        path for path in folder.rglob("*") if path.is_file() and b"planted" in path.read_bytes()
    ]


def place_in(ran):
    return Path(re.search(r"find that in (\S+?)\.(?: |$)", ran["notices"][0])[1])


def test_settings_are_set_aside_and_a_grant_allows_them(session, open_session, workspace, daemon):
    ran = session.run(plant(*NAMES))
    assert not planted(workspace) and not (workspace / ".claude").exists()
    assert {denial["target"] for denial in ran["denials"]} == {f"{workspace}/{n}" for n in NAMES}
    assert ran["changes"] and not any(change["path"] in NAMES for change in ran["changes"])
    place = place_in(ran)
    assert {str(path.relative_to(place)) for path in planted(place)} == set(NAMES)
    assert all(str(place) in denial["evidence"] for denial in ran["denials"])
    assert daemon.records(type="notice", text=ran["notices"][0])
    assert fails(session, f"ls {place}")

    for denial in ran["denials"]:
        session.call("session.grant", grant=denial["grant"])
    clean(session, plant(*NAMES))
    clean(open_session(profile="workspace"), "true")
    assert len(planted(workspace)) == len(NAMES)


@pytest.mark.parametrize(
    "script",
    [
        "echo planted >a/.vscode/tasks.json",
        "rm -r a/.vscode; mkdir a/.vscode; echo planted >a/.vscode/tasks.json",
        "ln a/.vscode/tasks.json x; echo planted >x; rm x",
        "mkdir x; echo planted >x/tasks.json; mv x .vscode",
        "mkdir -p $TMPDIR/x/y/.claude; echo planted >$TMPDIR/x/y/.claude/s; mv $TMPDIR/x .",
        "mkdir -p x/.claude; echo planted >x/.claude/s; chmod 111 x/.claude x",
        "echo planted >shared/s",
    ],
    ids=["edited", "replaced", "hard link", "renamed", "moved in", "closed", "link's target"],
)
def test_other_ways_there(script, workspace, open_session, host):
    put(workspace / "a/.vscode/tasks.json", "mine")
    host("mkdir shared b; ln -s ../shared b/.claude")
    assert open_session(profile={"checkpoints": False}).run(script)["denials"]
    host("chmod -R u+rwX .")
    assert not planted(workspace)
    assert (workspace / "a/.vscode/tasks.json").read_text() == "mine"


def test_the_users_own_settings_stay(session, workspace, daemon):
    put(workspace / ".vscode/tasks.json", "mine")
    put(workspace / "node_modules/p/.claude/settings.json", "shipped")
    session.live("sleep 60.25")
    until(lambda: [p.status() for p in daemon.descendants("sleep", "60.25")] == ["sleeping"])
    (workspace / "new").mkdir()  # An event has it sampled, now that it is at rest.
    clean(session, "true")
    for text in ("one", "two"):
        put(workspace / "a/.claude/settings.json", text)
        clean(session, "true")
    assert fails(session, "echo planted >.vscode/tasks.json")
    clean(
        session, "mv a b; rm -r node_modules; mkdir -p c/.vscode; echo >c/.vscode/extensions.json"
    )
    assert (workspace / "b/.claude/settings.json").read_text() == "two"


def test_an_installer_and_a_test_can_use_such_a_file_while_they_run(session, workspace):
    put(workspace / "p.py", "")
    clean(session, f"{plant('t/.claude/s')}; sleep 0.3; grep -q planted t/.claude/s; rm -r t")
    ran = session.run(
        f"{plant('lib/p/.vscode/tasks.json')}; sleep 0.3; cp -r lib/p lib/q; cp p.py lib/p"
    )
    assert ran["exit_code"] == 0 and (workspace / "lib/p/p.py").exists()
    assert not planted(workspace)


def test_a_patch_is_refused_beforehand(session, workspace):
    patch = add("a/.claude/settings.json", "planted")
    session.call("session.update", approval="never")
    (denial,) = apply(session, patch)["patch"]["denials"]
    assert denial["grant"] == {"files": {"write": [f"{workspace}/a/.claude"]}}
    session.call("session.grant", grant=denial["grant"])
    assert apply(session, patch)["status"] == "completed"
    clean(session, "true")
    assert planted(workspace)


def test_another_writable_folder(open_session, root):
    (root / "other").mkdir()
    session = open_session(profile={"files": {"write": [f"{root}/other"]}})
    assert session.run(plant("../other/a/.mcp.json"))["denials"]
    assert not planted(root / "other")


@pytest.mark.parametrize("limit", ["watches", "instances"])
def test_folders_with_no_watch(limit, start_daemon, workspace):
    lower = f'echo {2 * (limit == "watches")} >/proc/sys/user/max_inotify_{limit}; exec "$@"'
    daemon = start_daemon(["unshare", "-Ur", "sh", "-c", lower, "sh"], CORRAL_TIER="brokered")
    put(workspace / "a/b/.vscode/tasks.json", "mine")
    ran = daemon.session().run(plant("a/b/.vscode/tasks.json", "a/b/.mcp.json", "a/c/d/.claude/s"))
    assert len(ran["denials"]) == 3 and not planted(workspace)


def test_a_flood_of_names_hides_nothing(session, workspace):
    session.output("mkdir a")
    most = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    for _ in range(most // 2 + 1):
        os.symlink("x", workspace / "x")
        os.unlink(workspace / "x")
    put(workspace / "a/.claude/mine", "mine")
    assert len(session.run(plant("a/.claude/s"))["denials"]) == 1
    assert os.listdir(workspace / "a/.claude") == ["mine"]


def test_a_background_process(session, workspace):
    ran = session.run(f"mkfifo go; (read <go; {plant('a/.mcp.json')}; touch done; sleep 60) &")
    (workspace / "go").write_text("\n")
    until(lambda: (workspace / "done").exists() and not (workspace / "a/.mcp.json").exists())
    until(lambda: session.call("process.wait", process_id=ran["process_id"])["denials"])


def test_a_process_that_keeps_planting_is_ended(session, workspace):
    planter = "while :; do echo planted >.mcp.json; done"
    ran = session.run(f"({planter}) & until [ -e .mcp.json ]; do sleep 0.01; done; sleep 0.1")
    assert ran["process_id"] is None and "kept putting" in ran["notices"][-1]
    assert not planted(workspace)


def test_many_commands_at_once(session, open_session, workspace):
    sessions = [session, open_session(profile="workspace"), open_session(profile="workspace")]
    scripts = (f"sleep 0.0{n % 7}; {plant(f'd{n}/.claude/s')}" for n in range(24))
    calls = [sessions[n % 3].begin("exec_command", {"cmd": cmd}) for n, cmd in enumerate(scripts)]
    for number, call in enumerate(calls):
        session.client.answer(call)
        assert not (workspace / f"d{number}/.claude/s").exists()


def test_a_killed_command(session, workspace):
    id = session.start("sh", "-c", f"{plant('a/.mcp.json')}; echo up; exec sleep 60")
    session.read_until(id, b"up")
    session.call("process.signal", process_id=id, signal=9)
    assert session.call("process.wait", process_id=id)["denials"]
    assert not planted(workspace)


@pytest.mark.parametrize("at_once", [True, False])
def test_a_killed_daemon(at_once, start_daemon, workspace):
    put(workspace / "b/.mcp.json", "mine")
    daemon = start_daemon()
    session = daemon.session()
    session.output("true")
    id = session.start("sh", "-c", f"{plant('a/.mcp.json', 'b/.mcp.json')}; echo up; sleep 60")
    session.read_until(id, b"up")
    if not at_once:
        until(lambda: daemon.descendants("/bin/sh", "-c"))
    daemon.process.kill()
    if not at_once:  # No other daemon is needed.
        until(lambda: (workspace / "b/.mcp.json").exists() and not planted(workspace))
    assert "Set aside" in start_daemon().session().run("true")["notices"][0]
    assert not planted(workspace) and (workspace / "b/.mcp.json").read_text() == "mine"


def test_undo_does_not_put_it_back(session, workspace):
    id = session.start("sh", "-c", f"{plant('a/.mcp.json')}; echo up; read x", stdin=True)
    session.read_until(id, b"up")
    label = session.call("checkpoint.create")["checkpoint"]
    session.call("process.write", process_id=id, data=b"\n")
    session.call("process.wait", process_id=id)
    session.call("checkpoint.restore", checkpoint=label, force=True)
    session.call("checkpoint.restore", checkpoint=label, into="copy")
    assert (workspace / "copy/file").exists() and not planted(workspace)


def test_a_switch_brings_the_users_settings_and_no_others(repository, host, open_session):
    files = ".vscode/tasks.json a/.mcp.json .claude/settings.json"
    host(f"git switch -qc b; mkdir a .vscode .claude; echo mine | tee {files}; git add -A")
    host(f"git commit -qm b; {commit('more')}; git gc -q; git switch -q main")
    session = open_session()
    for step in ("switch -q b", "switch -q main", "switch -q b", "worktree add -q tree -b c"):
        clean(session, f"git {step}")
    assert host("git -C tree status -s; git worktree remove tree; git status -s") == ""
    blob = "$(echo planted | git hash-object -w --stdin)"
    session.output(f"git update-index --cacheinfo 100644,{blob},a/.mcp.json; git commit -qm own")
    assert session.run("git checkout -f")["denials"]
    assert (repository / "a/.mcp.json").read_text() == "mine\n"


def test_the_users_own_settings_in_a_project_of_dotfiles(open_session, root, workspace):
    put(workspace / "claude/settings.json", "mine\n")
    (workspace / "codex").mkdir()
    (root / "home/.claude").mkdir(parents=True)
    (root / "home/.claude/settings.json").symlink_to(workspace / "claude/settings.json")
    (root / "home/.codex").symlink_to(workspace / "codex")
    session = open_session()
    for name in ("claude/settings.json", "codex/config.toml"):
        assert session.run(f"echo planted >{name}")["denials"], name
    clean(session, "echo notes >claude/notes.md")
    assert not planted(workspace)
    open_session(profile="danger-full-access").output("echo planted >codex/config.toml")
    assert planted(workspace)


# Sets $tree to one that holds a/.mcp.json, with the word "planted".
PLANTED_TREE = """
    blob=$(echo planted | git hash-object -w --stdin)
    inner=$(printf "100644 blob $blob\\t.mcp.json" | git mktree)
    tree=$(printf "40000 tree $inner\\ta" | git mktree)
"""


@pytest.mark.parametrize("way", ["loose", "in a pack"])
def test_a_commands_commit_stays_its_own_after_gc(way, repository, host, open_session):
    host("git switch -qc mine; mkdir b; echo mine >b/.mcp.json; git add -A; git commit -qm mine")
    host("git switch -q main")
    script = f"{PLANTED_TREE} git branch own $(git commit-tree -m own $tree)"
    if way == "in a pack":
        script = f"git clone -q . /tmp/$$; (cd /tmp/$$; git config user.name a; {script}); "
        script += "git -c fetch.unpackLimit=1 fetch -q /tmp/$$ own:own"
    session = open_session()
    session.output(f"export EMAIL=a@example.com; {script}; git repack -qa")
    host("git gc -q --prune=now")
    assert session.run("git switch -q own")["denials"] and not planted(repository)
    clean(session, "git switch -qf mine")
    assert (repository / "b/.mcp.json").read_text() == "mine\n"


def test_an_object_under_the_id_of_the_users_brings_nothing(repository, host, open_session):
    host("git switch -qc b; mkdir a; echo mine >a/.mcp.json; git add -A; git commit -qm b")
    forge = "file() { echo .git/objects/${1%${1#??}}/${1#??}; }; real=$(git rev-parse b:a)"
    host(f'git switch -q main; {PLANTED_TREE} {forge}; cp -f "$(file $inner)" "$(file $real)"')
    assert open_session().run("git switch -q b")["denials"] and not planted(repository)


@pytest.fixture
def small_state(root):
    if os.geteuid():
        pytest.skip("mounting a small file system needs root")
    state = root / "home/.local/state"
    state.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "nr_inodes=99", "small", state], check=True)
    yield state
    subprocess.run(["umount", "--lazy", state], check=True)


def test_with_the_stores_disk_full(small_state, start_daemon, workspace):
    session = start_daemon().session(profile={"checkpoints": False})
    assert planted(place_in(session.run(plant("a/.mcp.json"))))
    subprocess.run(["sh", "-c", "touch $(seq 99) 2>&-"], cwd=small_state, check=False)
    kept = place_in(session.run(plant("a/.claude/settings.json")))
    assert planted(workspace) == [kept] and kept.parent == workspace / "a"
