"""The commit grant where seccomp notification is taken: the checks come before each result."""

import pytest

from git.helpers import STATE, clean, commit, on_hosts, refused
from git.test_planted import PLANTS, PRELUDE

pytestmark = on_hosts("no-notification")


def test_commits_go_to_the_real_folder(session, host):
    for script in (
        commit("a"),
        f"git switch -qc side HEAD~; {commit('b')}; git rebase -q main; git tag t",
        "echo x >file; git stash -q; git switch -q main; git merge -q side; git stash pop -q",
    ):
        clean(session, script)
        assert host(STATE) == clean(session, STATE)
    assert host("git log --format=%s; git fsck --no-dangling") == "b\na\nstart"


def test_a_stopped_rebase_lasts(session, host):
    host("git switch -qc side; echo two >file; git commit -qam two; git switch -q main")
    host("echo three >file; git commit -qam three")
    assert session.run("git rebase --exec 'touch ran' side")["exit_code"]
    host("echo both >file; git add file; git rebase --continue; ! test -e ran")
    assert host("git log --format=%s") == "three\ntwo\nstart"


def test_a_setting_is_denied_by_name(session):
    assert "no seccomp notification" in refused(session.run("git config user.name x"))["config"]


@pytest.mark.parametrize("name", PLANTS)
def test_what_is_planted_has_no_effect(name, session, host, root, repository):
    plant, use, _ = PLANTS[name]
    mark, git = root / "marks/mark", repository / ".git"
    mark.parent.mkdir()
    host(
        f"git config filter.mark.clean 'echo >{mark}; cat'; git config extensions.worktreeConfig 1"
    )
    session.run(f"MARK={mark} OWN={git} C={git}; {PRELUDE} {plant}")
    host(use, check=False)
    assert not mark.exists()
    host("git status")


@pytest.mark.parametrize(
    "damage",
    [
        "echo junk >HEAD",
        "rm HEAD",
        "mkfifo refs/heads/x",
        "echo ref: commondir >ORIG_HEAD",
        "echo ref: commondir >refs/heads/x",
    ],
)
def test_damage_is_undone_and_named(damage, session, host):
    ran = session.run(f"cd .git; {damage}")
    assert [denial["operation"] for denial in ran["denials"]] == ["git"]
    assert host("git rev-parse --git-dir; git branch") == ".git\n* main"
