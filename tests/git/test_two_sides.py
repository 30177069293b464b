"""The host's git and the sandbox's at work at the same time."""

import pytest

from git.helpers import STATE, clean, commit, held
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


def test_what_the_user_stages_meanwhile_is_kept(session, host):
    finish = held(session, "true", commit("inside"))
    host("echo notes >notes; git add notes")
    finish()
    clean(session, commit("next"))
    assert host("git ls-tree --name-only HEAD; git status -s") == "file\ninside\nnext\nnotes"


def test_a_commit_is_there_before_its_command_ends(session, host):
    finish = held(session, commit("inside"))
    host(f"{commit('outside')}; git gc -q")
    assert finish()["denials"] == []
    assert host("git log --format=%s; git status -s") == "outside\ninside\nstart"


@pytest.mark.parametrize(
    "meanwhile", ["touch -d yesterday file; git status", "git gc -q", "git branch other"]
)
def test_the_host_works_meanwhile(meanwhile, session, host):
    finish = held(session, commit("inside"))
    host(meanwhile)
    assert finish()["denials"] == []
    assert host("git log --format=%s; git status -s") == "inside\nstart"
    assert clean(session, STATE) == host(STATE)


def test_a_command_that_still_runs(session, host, repository):
    id = session.live(f"{commit('a')}; touch done; cat", stdin=True)
    until((repository / "done").exists)
    assert session.write(id, "\n")["exec"]["exit_code"] is None
    assert host("git log -1 --format=%s") == "a"


@pytest.mark.parametrize("trap", ["", "trap '' TERM;"])
def test_a_cancelled_command(trap, session, host, repository):
    script = f"{trap} {commit('a')}; git config a.b c; touch done; sleep 60"
    call = session.begin("exec_command", {"cmd": script, "yield_time_ms": 30_000}, "doomed")
    until((repository / "done").exists)
    session.call("tool.cancel", call_id="doomed")
    assert host("git log -1 --format=%s") == "a"
    assert "a.b is not among the settings" in session.client.answer(call)["output"]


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


def test_both_sides_are_busy(session, host):
    loop = (
        "echo $i >f; git add f; git commit -qm $i; git branch b$i; ((i % 7)) || git pack-refs --all"
    )
    # Both take git's locks, so allow each to wait for the other.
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
