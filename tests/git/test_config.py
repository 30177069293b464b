"""Settings that are only data last, and any other gets a denial that names it."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral_daemon.local.workspace.git import config
from corral_daemon.local.workspace.git.config import Refused
from git.helpers import clean, commit, on_both_tiers, refused

URL = "https://example.invalid/a.git"


@pytest.fixture
def remote(repository, host, root):
    host("git init -q --bare ../remote.git")
    return root / "remote.git"


def test_the_same_config_as_with_no_sandbox(remote, open_session, host, root):
    script = f"""git remote add origin ../remote.git; git push -qu origin main
        git config user.name 'Zoë "Z" #1'; git config pull.rebase true
        git switch -qc topic; git push -qu origin topic; git branch -m topic better
        git remote add fork {URL}; git remote set-url fork git@example.invalid:me/a.git
        git config branch.main.pushRemote fork; git remote rename fork mine
        git branch --track old origin/topic; git branch -qD old
        git remote add gone ssh://example.invalid/a; git remote remove gone"""
    host("git config branch.topic.mergeOptions --no-ff; cp -a . ../plain; cp -a ../remote.git ../r")
    clean(open_session(profile={"git": "commit", "files": {"write": [str(remote)]}}), script)
    host(f"rm -r ../remote.git; mv ../r ../remote.git; {script}", root / "plain")
    state = "git config --local --list; git for-each-ref"
    assert host(state) == host(state, root / "plain")


@on_both_tiers
@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("config core.fsmonitor ./x", "core.fsmonitor"),
        ("config alias.st '!x'", "alias.st"),
        ("config include.path ../x", "include.path"),
        ("config remote.origin.uploadpack ./x", "remote.origin.uploadpack"),
        ("config --unset core.hooksPath", "core.hookspath"),
        ("config push.default zz", "push.default"),
        ("config remote.origin.mirror true", "remote.origin.mirror"),
        ("remote add a 'ext::sh -c x'", "ext::sh"),
        ("remote add a ssh://-oProxyCommand=x/a", "ProxyCommand"),
        ("remote add a mine", "mine"),
        ("remote add a ../ws/mine", "mine"),
        ("remote add a file://$PWD/mine", "mine"),
        ("remote add a ssh://localhost$PWD/mine", "mine"),
        ("remote add a out/repository", "out/repository"),
        ("remote add a /proc/self/cwd/mine", "mine"),
        ("config branch.main.remote mine", "mine"),
        ("config --remove-section remote.origin", "origin"),
        ("config --remove-section remote.up", "up"),
    ],
)
def test_any_other_is_denied_by_name(command, named, session, open_session, host):
    host(f"git remote add origin {URL}; git remote add up {URL}; git config branch.main.remote up")
    host("git config remote.up.mirror true")
    before = host("ln -s /usr out; git config core.hooksPath /dev/null; cat .git/config")
    result = session.exec(f"git {command}")
    assert result["exec"]["exit_code"] and named in refused(result["exec"])["config"]
    assert refused(result["exec"])["config"] in result["output"]
    assert host("cat .git/config; ls .git | grep lock || :") == before
    open_session(profile="danger-full-access").output(f"git {command}")
    assert host("cat .git/config") != before


@on_both_tiers
def test_with_no_grant_the_denial_names_it(repository, open_session):
    ran = open_session(profile="workspace").run(f"git remote add origin {URL}")
    assert [denial["grant"] for denial in ran["denials"]] == [{"git": "commit"}]


def test_a_worktree_in_the_workspace(repository, open_session, host):
    clean(open_session(), f"git worktree add -q trees/one; cd trees/one; {commit('a')}")
    assert host("git -C trees/one status -sb; git log -1 --format=%s one") == "## one\na"
    clean(open_session(), "git worktree move trees/one two; git -C two rebase -qf HEAD~")
    assert host("git worktree list | wc -l; git -C two log -1 --format=%s") == "2\na"
    clean(open_session(), "git worktree remove two")
    assert host("git worktree list | wc -l; git fsck --no-dangling") == "1"


def test_a_worktree_elsewhere_is_not_added_or_pruned(session, host, tmp_path):
    host(f"git worktree add -q {tmp_path}/hidden; cd {tmp_path}/hidden; touch new; git add new")
    session.run("git worktree prune; rm -r .git/worktrees")
    assert host("git status -s", tmp_path / "hidden") == "A  new"
    ran = session.run("git worktree add -q $TMPDIR/lost")
    assert ran["exit_code"] and "must lie in the workspace" in refused(ran)["worktrees/lost/gitdir"]
    assert "lost" not in host("git worktree list")


PIECES = ["[a]", '[a "b"]', '[a "b\\"]', "[a.B]", "key", "K-1", "=", " ", "\t", "\n", "\r\n", "\r"]
PIECES += ['"', "\\", "\\\n", "\\n", "#", ";", "[", "]", "x", "\ufeff", "\v", "\n[c]\nd = e\n"]


@settings(max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_git_reads_the_same_settings(text):
    text = f"[s]\nk = {text}"
    try:
        ours = config.parse(config.normalize(text))
    except Refused:
        return
    argv = ["git", "config", "--file", "-", "--list", "--null"]
    listed = subprocess.run(argv, input=text.encode(), capture_output=True, check=True).stdout
    theirs = [entry.partition("\n") for entry in listed.decode().split("\0")[:-1]]
    assert [(s.name, s.value.split()) for s in ours] == [(n, v.split()) for n, _, v in theirs]
