"""Rebase, am, series of picks and bisect work, and their state never steers the host's git."""

import pytest

from git.helpers import clean, commit, refused

CLEAN = "On branch main\nnothing to commit, working tree clean"
LOG = "git log --format=%s | xargs"
EDIT = "GIT_SEQUENCE_EDITOR='sed -i {}' git rebase -qi"
# Each with the history that it leaves.
WORK = {
    "git rebase -q side": "d c b a start",
    "git rebase -q --apply side": "d c b a start",
    "git rebase -q -X ours --exec 'echo >>.ran' side; rm .ran": "d c b a start",
    "git merge -q side -m m; git rebase -q -r -f HEAD~3; git reset -q --hard HEAD~": "d c start",
    "echo x >>file; git rebase -q --autostash side; ! git diff --quiet; git checkout file": (
        "d c b a start"
    ),
    EDIT.format("2s/pick/fixup/") + " HEAD~2": "c start",
    "git format-patch --stdout ..side | git am -q3": "b a d c start",
    "git rebase -q --apply --whitespace=fix -C1 side": "d c b a start",
    "git rebase -q --update-refs -s resolve side": "d c b a start",
    "git cherry-pick -X theirs side~ side": "b a d c start",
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


@pytest.fixture(params=["the next session", "the host"])
def afterwards(request, session, open_session, host):
    """Runs a script once the session has ended."""

    def run(script):
        session.call("session.close")
        return host(script) if request.param == "the host" else clean(open_session(), script)

    return run


@pytest.mark.parametrize("operation", STOPPING)
@pytest.mark.parametrize("step", ["abort", "continue"])
def test_what_stops_outlasts_the_session(operation, step, conflict, session, afterwards, host):
    before = host(LOG)
    ran = session.run(STOPPING[operation])
    assert ran["exit_code"] and not ran["denials"]
    assert "both added" in host("git status")
    afterwards(f"echo both >a; git add a; git {operation} --{step}")
    assert host("git status") == CLEAN
    if step == "abort":
        assert host(LOG) == before
    else:
        assert host("cat a b e") == "both\nb\ne"


def test_a_bisection_outlasts_the_session(branches, session, afterwards, host):
    clean(session, "git bisect start HEAD HEAD~2")
    assert "first" in afterwards("git bisect good; git bisect reset 2>&1")
    assert host("git status") == CLEAN


@pytest.mark.parametrize("operation", ["rebase", "merge"])
def test_an_autostash_comes_back(operation, conflict, session, afterwards, host):
    assert session.run(f"echo mine >file; git {operation} --autostash side")["exit_code"]
    afterwards(f"git status; git {operation} --abort")
    assert host("cat file") == "mine"


def test_an_exec_runs_only_in_the_sandbox(request, conflict, session, afterwards, host):
    session.run("git rebase --exec 'echo >>ran' side; rm ran")
    assert "exec" not in host("cut -d' ' -f1 .git/rebase-merge/git-rebase-todo")
    afterwards("echo both >a; git add a; git rebase --continue")
    on_the_host = "the host" in request.node.name
    assert host("cat ran | wc -l", check=False) == ("0" if on_the_host else "2")
    assert host("git branch --show-current") == "main"


def test_the_users_own_exec_stays(conflict, session, host):
    host(EDIT.format("1ibreak") + " --exec 'echo >>ran' side")
    assert "CONFLICT" in session.run("git rebase --continue")["output"]
    host("echo both >a; git add a; git rebase --continue")
    assert host("wc -l <ran") == "4"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rebase-merge/strategy", "x/../mark"),
        ("rebase-merge/strategy_opts", "--index-output=../mark"),
        ("rebase-merge/head-name", "refs/../../mark"),
        ("rebase-merge/refs-to-delete", "HEAD"),
        ("rebase-apply/apply-opt", "'--unsafe-paths'"),
        ("sequencer/opts", "[options]\nstrategy = mark"),
        ("BISECT_START", "--orphan"),
        ("BISECT_EXPECTED_REV", "ref: commondir"),
        ("AUTO_MERGE", "ref: commondir"),
    ],
)
def test_state_that_would_steer_the_hosts_git(name, text, session, open_session, repository):
    script = f'mkdir -p $(dirname .git/{name}); echo "{text}" >.git/{name}'
    assert name in refused(session.run(script))
    assert not (repository / ".git" / name).exists()
    open_session(profile="danger-full-access").output(script)
    assert text in (repository / ".git" / name).read_text()


def test_a_strategy_that_is_refused_stops_the_rebase(conflict, session, host):
    before = host(LOG)
    ran = session.run("git rebase -s mine side")
    assert ran["exit_code"] and "not git's own" in refused(ran)["rebase-merge/strategy"]
    assert host("git log --format=%s main | xargs") == before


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
    assert "CONFLICT" in session.run("git rebase --continue")["output"]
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
