"""Rebase, am, series of picks and bisect work, and their state never steers the host's git."""

import pytest

from git.helpers import clean, commit, left_behind, on_hosts
from harness import until

pytestmark = on_hosts("user", "brokered", "brokered-container")

CLEAN = "On branch main\nnothing to commit, working tree clean"
LOG = "git log --format=%s | xargs"
EDIT = "GIT_SEQUENCE_EDITOR='sed -i {}' git rebase -qi"
# Each with the history that it leaves.
WORK = {
    "git rebase -q side": "d c b a start",
    "git rebase -q --apply side": "d c b a start",
    "git rebase -q -X ours --exec 'test -e b' side": "d c b a start",
    "git merge -q side -m m; git rebase -q -r -f HEAD~3; git reset -q --hard HEAD~": "d c start",
    "echo x >>file; git rebase -q --autostash side; ! git diff --quiet; git checkout file": (
        "d c b a start"
    ),
    EDIT.format("2s/pick/fixup/") + " HEAD~2": "c start",
    "git format-patch --stdout ..side | git am -q3": "b a d c start",
    "git cherry-pick side~ side": "b a d c start",
    "git bisect start HEAD HEAD~2; git bisect run test ! -e d | grep first; git bisect reset": (
        "d c start"
    ),
}
# Each stops at a conflict.
STOPPING = {
    "rebase": "git rebase side",
    "am": "git format-patch --stdout ..side | git am -3",
    "cherry-pick": "git cherry-pick ..side",
}


@pytest.fixture
def branches(repository, host):
    host(f"git switch -qc side; {commit('a')}; {commit('b')}")
    host(f"git switch -q main; {commit('c')}; {commit('d')}")


@pytest.fixture
def conflict(branches, host):
    host(f"echo other >a; git add a; git commit -qm other; {commit('e')}")


@pytest.mark.parametrize("script", WORK, ids=range(len(WORK)))
def test_it_works(script, branches, session, host):
    clean(session, script)
    assert host(LOG) == WORK[script]
    assert host("git status") == CLEAN


@pytest.mark.parametrize("place", ["../linked", "lib"])
def test_in_a_worktree_and_a_submodule(place, branches, open_session, host, workspace):
    host("git worktree add -qb linked ../linked; git submodule -q add ../ws lib")
    session = open_session((workspace / place).resolve() if place != "lib" else workspace)
    clean(session, f"cd {workspace / place}; git rebase -q {host('git rev-parse side')}")
    assert host(LOG, workspace / place) == "d c b a start"


@pytest.mark.parametrize("operation", STOPPING)
def test_it_stops_and_is_aborted_or_continued(operation, conflict, session, host):
    before = host(LOG)
    assert "Finish or abort" in "".join(left_behind(session.run(STOPPING[operation])).values())
    assert "both added" in host("git status")
    clean(session, f"git {operation} --abort")
    assert (host(LOG), host("git status")) == (before, CLEAN)
    session.run(STOPPING[operation])
    clean(session, f"echo both >a; git add a; git {operation} --continue")
    assert (host("cat a b e"), host("git status")) == ("both\nb\ne", CLEAN)


@pytest.mark.parametrize("script", [*STOPPING.values(), "git bisect start HEAD HEAD~3"])
def test_the_state_ends_with_the_session(script, conflict, session, host):
    before = host(LOG)
    session.run(script)
    session.call("session.close")
    until(lambda: not host("ls .git | grep -E 'rebase-|sequencer|BISECT' || :"))
    host("git checkout -qf main")
    assert (host(LOG), host("git status")) == (before, CLEAN)


def test_an_autostash_is_not_lost(conflict, session, host):
    notice = left_behind(session.run("echo mine >file; git rebase --autostash side"))
    session.call("session.close")
    host(f"git checkout -qf main; git stash apply {notice['rebase-merge'].split()[-1]}")
    assert host("cat file") == "mine"


@pytest.mark.parametrize(
    "script",
    [
        'echo "$LINE" >git-rebase-todo',
        'echo "$LINE" >>git-rebase-todo',
        'echo "$LINE" >new; mv new git-rebase-todo',
        'echo "$LINE" >../MERGE_MSG; mv ../MERGE_MSG git-rebase-todo',
        'echo "$LINE" >autostash; mv autostash git-rebase-todo',
        'rm git-rebase-todo; echo "$LINE" >../../x; ln ../../x git-rebase-todo',
        'rm git-rebase-todo; echo "$LINE" >../../x; ln -s ../../x git-rebase-todo',
        "mv message git-rebase-todo",
    ],
)
def test_a_rebase_of_the_hosts_takes_no_command(script, repository, open_session, host, root):
    line, mark = f"exec touch {root}/mark", root / "mark"
    host(f"git commit -q --allow-empty -m '{line}'")
    for profile in ({"git": "commit"}, "danger-full-access"):
        host("git rebase --quit; git checkout -qf main", check=False)
        host(EDIT.format("s/^pick/edit/") + " HEAD~")
        open_session(profile=profile).run(f"LINE='{line}'; cd .git/rebase-merge; {script}")
        host("git rebase --continue", check=False)
        assert mark.exists() == (profile == "danger-full-access")


def test_what_the_host_began_can_still_be_aborted_there(conflict, session, host):
    before = host(LOG)
    host(EDIT.format("1ibreak") + " side")
    assert "rebase-merge" in left_behind(session.run("git rebase --continue"))
    session.call("session.close")
    host("git rebase --abort")
    assert (host(LOG), host("git status")) == (before, CLEAN)


@pytest.mark.parametrize("used", [False, True])
def test_with_rerere_switched_on(used, conflict, session, host):
    host("git config --global rerere.enabled true")
    if used:
        host("git merge side; git merge --abort", check=False)
    clean(session, commit("f"))
    merge = "! git merge -q side; echo both >a; git commit -qam merged"
    clean(session, merge)
    assert host("git log -2 --first-parent --format=%s | xargs") == "merged f"
    assert host("git status") == CLEAN


def test_the_users_own_settings_in_variables_stay(repository, daemon, client, env):
    env = {**env, "GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "a.b", "GIT_CONFIG_VALUE_0": "c"}
    session = daemon.session(client, cwd=str(repository), env=env, profile={"git": "commit"})
    assert clean(session, "git config a.b; git config rerere.enabled") == "c\nfalse"
