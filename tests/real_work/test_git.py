"""Git through `corral run`, where each command has a session of its own."""

import subprocess

import pytest

from sandbox.tools import put


@pytest.fixture
def host(env, workspace):
    def host(script):
        return subprocess.check_output(["sh", "-ec", script], cwd=workspace, env=env, text=True)

    host("git init -q; echo one >file; git add file; git commit -qm start; echo two >>file")
    return host


def test_a_branch_from_start_to_merge(host, run, workspace):
    assert run("--", "git", "status", "--short") == " M file\n"
    assert "+two" in run("--", "git", "diff")
    put(workspace / "new")
    steps = "stash, switch -c side, stash pop, commit -am two, switch main, add new, commit -m new"
    for step in f"{steps}, merge --no-edit side".split(", "):
        run("--git-commit", "--", "git", *step.split())
    assert host("git fsck --no-dangling; git status --short; git stash list") == ""
    assert host("git show HEAD:file; git show -s --format=%s HEAD^1 HEAD^2") == (
        "one\ntwo\nnew\ntwo\n"
    )


def test_a_stash_that_fails_in_silence_names_the_grant(host, open_model):
    ended = open_model().session.start(["git", "stash"]).wait()
    assert ended.exit_code
    assert [denial.grant for denial in ended.denials] == [{"git": "commit"}]
    assert host("git status --short") == " M file\n"


def test_a_rebase_that_stops_goes_on_in_the_next_run(host, run):
    host("git branch side; git commit -qam two; git switch -q side")
    host("echo three >>file; touch other; git add .; git commit -qm three; echo dirty >other")
    assert "CONFLICT" in run("--git-commit", "--", "git", "rebase", "--autostash", "main", status=1)
    host("echo both >file")
    run("--git-commit", "--", "git", "add", "file")
    run("--git-commit", "--", "git", "rebase", "--continue")
    assert host("git log --format=%s; cat other") == "three\ntwo\nstart\ndirty\n"
