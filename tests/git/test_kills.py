"""Kills and full disks lose no work, and leave no lock."""

import contextlib
import os

import psutil
import pytest

from git.helpers import clean, commit, held, on_both_tiers
from harness import is_alive, until
from sandbox.tools import HOSTS

pytestmark = on_both_tiers

LOCKS = "find .git -name '*.lock' -o -name 'corral-*.*'"
# Each holds its locks until it is killed.
HOLDING = "echo two >file; GIT_EDITOR='touch waits; sleep 60 #' git commit -a"
HOLDING_A_REF = (
    "(echo start; echo create refs/x/y HEAD; echo prepare; sleep 60) | git update-ref --stdin"
)


@pytest.fixture
def daemon(kind_of_host, start_daemon):
    wrapper, variables = HOSTS[kind_of_host]
    return start_daemon(wrapper, **variables)


@pytest.fixture
def hold_locks(session, repository):
    def hold(prefix=""):
        # The call must outlast a git that is killed, or a cancel would find nothing to end.
        script = f"{prefix} {HOLDING_A_REF} & {HOLDING}; sleep 60"
        session.begin("exec_command", {"cmd": script, "yield_time_ms": 30_000}, "doomed")
        until((repository / "waits").exists)
        until((repository / ".git/refs/x/y.lock").exists)
        assert (repository / ".git/index.lock").exists()

    return hold


def test_a_git_that_its_command_kills(session, host):
    session.run("echo two >file; GIT_EDITOR='kill -9 $PPID #' git commit -a")
    assert host(LOCKS) == ""
    clean(session, "git commit -qam two")


@pytest.mark.parametrize("prefix", ["", "trap '' TERM; (sleep 60 &);"])
def test_a_cancel(prefix, session, hold_locks, host, daemon):
    hold_locks(prefix)
    for git in daemon.descendants("git"):
        if prefix:
            git.kill()
    session.call("tool.cancel", call_id="doomed")
    assert host(LOCKS) == ""


def test_another_commands_lock_stays(session, hold_locks, host):
    hold_locks()
    clean(session, "git branch other")
    assert ".git/index.lock" in host(LOCKS)


def test_killing_the_daemon(session, hold_locks, host, daemon):
    clean(session, "echo mine >file; git stash -q")
    hold_locks()
    host("touch .git/HEAD.lock")
    cell = daemon.descendants()
    daemon.process.kill()
    until(lambda: not any(map(is_alive, cell)))
    assert host(LOCKS) == ".git/HEAD.lock"
    assert host("git show stash:file") == "mine"


def test_killing_the_daemon_and_its_cell(
    session, hold_locks, host, daemon, kind_of_host, start_daemon, env
):
    hold_locks()
    everything = [daemon.process, *daemon.descendants()]
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for process in filter(is_alive, everything):
            with contextlib.suppress(psutil.NoSuchProcess):  # It went with its PID namespace.
                act(process)
    until(lambda: not any(map(is_alive, everything)))
    host("rm .git/refs/x/y.lock; touch .git/refs/x/y.lock; test -e .git/index.lock")
    wrapper, variables = HOSTS[kind_of_host]
    ran = start_daemon(wrapper, **variables).session(env=env).run("true")
    assert host(LOCKS) == ".git/refs/x/y.lock"
    assert [notice for notice in ran["notices"] if ".git/index.lock" in notice]


def test_a_live_commands_lock_is_not_taken_for_a_leftover(session, open_session, host):
    finish = held(session, "touch .git/index.lock", "rm .git/index.lock")
    host("printf 'index.lock\\0' >.git/corral-0.locks")
    clean(open_session(), "true")
    host("test -e .git/index.lock; ! test -e .git/corral-0.locks")
    finish()


@pytest.mark.parametrize("script", ["git stash", "git rebase -f --autostash HEAD~"])
def test_a_disk_that_fills_at_any_step(script, small_disk, session, host):
    host(commit("a"))
    outcomes = set()
    for pages in range(200):
        host(f"echo edit {pages} >file")
        free = os.statvfs(small_disk)
        host(f"fallocate -l {(free.f_bavail - pages) * free.f_bsize} .git/full")
        code = session.run(script)["exit_code"]
        outcomes.add(bool(code))
        host("rm .git/full")
        assert host(LOCKS) == ""
        stashes = "for s in stash $(cat .git/*/autostash); do git show $s:file; done"
        kept = host(f"cat file; {stashes}", check=False)
        assert f"edit {pages}" in kept
        host("git fsck; rm -rf .git/rebase-merge; git checkout -qf main")
        if not code:
            break
    assert outcomes == {True, False}
