"""The host's git and the sandbox's at work at the same time."""

import pytest

from git.helpers import STATE, clean, commit, held, left_behind, with_a_copy
from harness import until


def test_the_hosts_changes_are_seen_by_the_next_command(session, host):
    for script in (
        commit("a") + "; git branch x/y",
        "git branch -qD x/y; git branch x; git gc -q",
        "git branch -qD x; git branch x/z; echo two >file; git stash -q",
        "git switch -q --detach HEAD~; git config user.name other",
    ):
        host(script)
        assert clean(session, STATE) == host(STATE)
    assert clean(session, "git config user.name") == "other"


@with_a_copy
@pytest.mark.parametrize("then", ["true", "git gc -q"])
def test_when_both_commit_the_hosts_stands_and_the_other_is_kept(then, session, host):
    host("git gc -q")
    finish = held(session, commit("inside"))
    host(f"{commit('outside')}; {then}")
    rescued = left_behind(finish())["refs/heads/main"].split()[-1]
    assert host("git log --format=%s") == "outside\nstart"
    assert host(f"git log --format=%s {rescued}") == "inside\nstart"
    clean(session, f"rm inside; git cherry-pick {rescued}")
    assert host("git log --format=%s; git status -s") == "inside\noutside\nstart"


@pytest.mark.parametrize(
    "meanwhile", ["touch -d yesterday file; git status", "git gc -q", "git branch other"]
)
def test_what_does_not_collide_is_merged(meanwhile, session, host):
    finish = held(session, commit("inside"))
    host(meanwhile)
    assert finish()["denials"] == []
    assert host("git log --format=%s; git status -s") == "inside\nstart"
    assert clean(session, STATE) == host(STATE)


@with_a_copy
def test_a_branch_that_the_host_moved_is_not_deleted(session, host):
    host("git branch side; git gc -q")
    finish = held(session, "git branch -qD side")
    host(f"{commit('a')}; git branch -f side")
    assert "refs/heads/side" in left_behind(finish())
    assert host("git log -1 --format=%s side") == "a"


@with_a_copy
def test_the_hosts_locks_are_respected(session, host):
    host("touch .git/index.lock .git/refs/heads/main.lock")
    notices = left_behind(session.run(commit("a")))
    assert "lock" in notices["index"] and "refs/corral/rescued" in notices["refs/heads/main"]
    assert host("git log --format=%s; git ls-files") == "start\nfile"
    host("rm .git/index.lock .git/refs/heads/main.lock")
    session.run("true")
    assert host("git log --format=%s; git status -s") == "a\nstart"


def test_a_command_that_still_runs(session, host, repository):
    id = session.live(f"{commit('a')}; touch done; cat", stdin=True)
    until((repository / "done").exists)
    assert session.write(id, "\n")["exec"]["exit_code"] is None
    assert host("git log -1 --format=%s") == "a"


@pytest.mark.parametrize("trap", ["", "trap '' TERM;"])
def test_a_cancelled_command(trap, session, host, repository, brokered):
    script = f"{trap} {commit('a')}; git config a.b c; touch done; sleep 60"
    call = session.begin("exec_command", {"cmd": script, "yield_time_ms": 30_000}, "doomed")
    until((repository / "done").exists)
    session.call("tool.cancel", call_id="doomed")
    assert host("git log -1 --format=%s") == "a"
    told = "Permission denied" if brokered else "Not carried to the host"
    assert told in session.client.answer(call)["output"]


@with_a_copy
def test_closing_the_session_carries_and_removes_the_copy(session, host, root):
    output = clean(session, "ls -d /tmp/corral-*/")  # The daemon's folder, with the saved output.
    find = f"ls -d {output}*/*/{root.name}"
    held(session, f"{commit('a')}; cd .git; mkdir -p {root.name}/a/b; chmod 0 {root.name}/a")
    assert host(find)
    session.call("session.close")
    assert host("git log -1 --format=%s") == "a"
    assert not host(find, check=False)


def test_sessions_in_worktrees_of_one_repository(repository, open_session, host, root):
    host("git worktree add -q ../one; git worktree add -q ../two")
    sessions = [open_session(root / name) for name in ("one", "two")]
    for number in range(5):
        arguments = {"cmd": commit(f"n{number}"), "yield_time_ms": 30_000}
        calls = [session.begin("exec_command", arguments) for session in sessions]
        assert [sessions[0].client.answer(call)["exec"]["denials"] for call in calls] == [[], []]
    assert host("git rev-list --count one; git rev-list --count two; git fsck") == "6\n6"


def test_a_repository_that_the_host_replaces(session, host):
    clean(session, commit("a"))
    host("rm -rf .git; git init -q")
    clean(session, commit("b"))
    assert host("git log --format=%s") == "b"


def test_carrying_while_both_sides_are_busy(session, host):
    loop = (
        "echo $i >f; git add f; git commit -qm $i; git branch b$i; ((i % 7)) || git pack-refs --all"
    )
    # The daemon takes git's locks too, so allow git to wait for them.
    host("git config core.filesRefLockTimeout 30000; git config core.packedRefsTimeout 30000")
    id = session.start("bash", "-ec", f"for i in $(seq 30); do {loop}; done")
    tags = 0
    while (code := session.call("process.wait", process_id=id, timeout=0)["exit_code"]) is None:
        tags += 1
        session.run("true")
        host(f"git tag t{tags}; (({tags} % 3)) || git pack-refs --all")
    assert code == 0
    counts = "git rev-list --count main; git branch | wc -l; git reflog | wc -l; git tag | wc -l"
    assert host(f"{counts}; git status -s; git for-each-ref refs/corral").split() == [
        "31",
        "31",
        "31",
        str(tags),
    ]
    assert clean(session, STATE) == host(STATE)
    host("git fsck")


@with_a_copy
def test_refs_that_are_half_way_through_being_packed(session, host):
    clean(session, "git branch kept; git branch dropped; git pack-refs --all --no-prune")
    clean(session, "rm .git/refs/heads/*")
    host("git branch -qD dropped")
    assert clean(session, "git branch") == host("git branch") == "kept\n* main"
