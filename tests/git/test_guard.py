"""The commit grant lets commands work in the real git folder, and guards what is in it."""

import pytest

from git.helpers import clean, commit, held, on_hosts, refused
from sandbox.tools import snapshot

pytestmark = on_hosts("user", "abi2", "brokered", "brokered-abi2")

# The host's git would rename what is then under the lock's name into place, unchecked.
MEDDLING = [
    "echo junk >.git/$LOCK",
    "truncate -s0 .git/$LOCK",
    "rm .git/$LOCK; echo junk >.git/$LOCK",
    "mv .git/$LOCK .git/MERGE_MSG; echo junk >.git/$LOCK",
    "echo junk >.git/ORIG_HEAD.lock; mv .git/ORIG_HEAD.lock .git/$LOCK",
    "ln .git/$LOCK .git/SQUASH_MSG; echo junk >.git/SQUASH_MSG",
]


@pytest.mark.parametrize("lock", ["HEAD.lock", "index.lock", "refs/heads/main.lock"])
def test_a_lock_of_the_hosts_cannot_be_touched(lock, session, open_session, repository):
    path = repository / ".git" / lock
    for each, changes in ((session, False), (open_session(profile="danger-full-access"), True)):
        for script in MEDDLING:
            path.write_text("the host's")
            each.run(f"rm .git/ORIG_HEAD.lock .git/SQUASH_MSG; LOCK={lock}; {script}")
            assert (path.read_text() != "the host's") == changes, script


def test_git_heeds_the_hosts_lock_and_may_remove_its_own(session, host):
    host("touch .git/index.lock")
    assert "File exists" in session.run(commit("a"))["output"]
    host("rm .git/index.lock")
    clean(session, f"touch .git/index.lock; rm .git/index.lock; {commit('a')}")


def test_a_draft_that_is_kept_open_changes_nothing_later(session, host):
    before = "exec 5>.git/HEAD.lock; echo 'ref: refs/heads/main' >&5; mv .git/HEAD.lock .git/HEAD"
    held(session, before, "echo junk >&5")()
    assert host("cat .git/HEAD") == "ref: refs/heads/main"


def test_a_refused_draft_leaves_no_lock(session, host):
    assert session.run("echo junk >.git/HEAD.lock; mv .git/HEAD.lock .git/HEAD")["exit_code"]
    host("git switch -qc side")


def test_removing_the_git_folder_loses_no_commit(session, host):
    state = "git for-each-ref; git log; git ls-files; git fsck; git stash list; git reflog"
    before = host(f"git branch b; for n in 1 2; do echo $n >file; git stash -q; done; {state}")
    assert session.run("rm -r .git")["exit_code"]
    assert host(state) == before


def test_a_hook_can_stage_during_a_commit(session, host):
    host("printf '#!/bin/sh\ntouch made; git add made' >.git/hooks/pre-commit")
    host("chmod +x .git/hooks/pre-commit")
    clean(session, "echo two >file; git commit -qam two")
    assert host("git show --format= --name-only; git status -s") == "file\nmade"


def test_gc_says_why_it_fails_and_changes_nothing(session, repository):
    before = snapshot(repository / ".git")
    ran = session.run("git gc")
    [denial] = ran["denials"]
    assert ran["exit_code"] and not denial["grant"]
    assert denial["evidence"].endswith("only adds them. Run that outside the sandbox")
    assert snapshot(repository / ".git") == before


def test_a_descriptor_from_the_guard_leads_nowhere_else(session, host):
    script = """exec 5>.git/ORIG_HEAD.lock; cd /proc/self/fd
        ! echo x >5/../config && ! ln -L 5 $OLDPWD/alias && ! echo >$OLDPWD/.git/refs"""
    before = host("cat .git/config")
    session.output(script)
    assert host("cat .git/config; ls -A") == f"{before}\n.git\nfile"


def test_no_call_costs_more_with_many_refs(session, host, daemon):
    host("seq 3000 | sed 's|.*|create refs/heads/b& HEAD|' | git update-ref --stdin")
    clean(session, "true")
    before = daemon.process.io_counters().read_count
    clean(session, f"true; {commit('a')}")
    assert daemon.process.io_counters().read_count - before < 1000
    clean(session, "seq 2000 | sed 's|.*|delete refs/heads/b&|' | git update-ref --stdin")
    assert host("git branch | wc -l") == "1001"


def test_a_lock_of_the_hosts_in_a_worktree_stays(session, host):
    host("git worktree add -q inner; touch .git/worktrees/inner/index.lock")
    assert session.run("rm .git/worktrees/inner/index.lock")["exit_code"]
    host("test -e .git/worktrees/inner/index.lock")


def test_a_branch_that_some_file_systems_would_take_for_a_lock(session):
    assert session.run("git branch Cargo.LOCK")["exit_code"]


def test_a_file_of_a_rebase_that_is_unknown_is_not_dropped_in_silence(session, host):
    ran = session.run("mkdir .git/rebase-merge; echo x >.git/rebase-merge/new")
    assert "does not last" in refused(ran)["rebase-merge/new"]
    assert host("ls .git/rebase-merge") == ""
