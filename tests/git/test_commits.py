"""Everyday git works under the grant, and the host sees the same repository."""

import pytest

from git.helpers import STATE, clean, commit, refused, with_a_current_git
from sandbox.tools import folder_in

WORK = [
    commit("a"),
    "git switch -qc topic/x; " + commit("b"),
    "git tag light; git tag -am note heavy; git switch -q main; " + commit("c"),
    "echo dirty >>file; git stash -q; echo more >new; git stash -qu",
    "git stash pop -q; git stash drop -q; git add -A; git commit -q --amend -m c2",
    "git switch -q topic/x; git rebase -q main",
    "git switch -q main; git merge -q --no-ff topic/x -m merged",
    "git branch -qd topic/x; git branch topic; git tag -d light",
    "git reset -q --hard HEAD~; git switch -q --detach; git cherry-pick heavy",
    "git switch -q main; git branch -m topic renamed; git pack-refs --all; git repack -qa",
    "git branch -qD renamed; git revert --no-edit HEAD",
]


@pytest.fixture(
    params=[
        "plain",
        "packed",
        "sha256",
        "index 4",
        "split index",
        "shared",
        "worktree",
        "submodule",
    ]
)
def place(request, host, workspace):
    options = "--object-format=sha256" if request.param == "sha256" else ""
    start = f"git init -q {options}; echo one >file; git add file; git commit -qm start"
    split = "git config core.splitIndex true; touch file; git add ."
    outside = f"mkdir ../main; cd ../main; {start}"
    host(
        {
            "packed": f"{start}; git gc -q",
            "index 4": f"{start}; git update-index --index-version 4; git config index.threads 2",
            "shared": f"{start}; git init -q --shared=group; git config core.fsync all",
            "split index": f"{start}; {split}",
            "worktree": f"{outside}; git switch -qc other; git worktree add -q ../ws main",
            "submodule": f"{outside}; cd ../ws; git init -q; git submodule -q add ../main a/sub",
        }.get(request.param, start)
    )
    return workspace / "a/sub" if request.param == "submodule" else workspace


def test_everyday_work(place, open_session, host):
    session = open_session(place)
    for script in WORK:
        clean(session, script)
        assert host(STATE, place) == clean(session, STATE), script
    assert host("git log --format=%s", place).split("\n") == ['Revert "c2"', "c2", "a", "start"]
    host("git fsck --strict", place)
    left = (
        "find $(git rev-parse --git-common-dir) -name '*.lock' -o -name 'corral-*.*'"
        " -o -perm -1000 -not -path '*/objects/*'"  # An object may keep the mark of its draft.
    )
    assert host(left, place) == ""


@pytest.mark.parametrize(
    "script",
    [
        "git add new; git commit -qm new",
        "git branch b",
        "git tag t",
        "git switch -c b",
        "git reset --hard",
        "git merge side",
        "git cherry-pick side",
        "git tag -am note t",
        "git stash -u",
    ],
)
def test_one_approval_is_enough(script, repository, open_session, client, host):
    host(f"git switch -qc side; {commit('s')}; git switch -q main; {commit('m')}; touch new")
    asked = []
    client.handlers["approval.request"] = lambda r: asked.append(r) or {"decision": "approved"}
    clean(open_session(profile="workspace", approval="on-failure"), script)
    assert [request["grant"] for request in asked] == [{"git": "commit"}]
    assert host("git reflog; git for-each-ref").count("\n") > 5 or "reset" in script


def test_without_the_grant_the_denial_names_it(repository, open_session, host):
    ran = open_session(profile="workspace").run(commit("a"))
    assert [denial["grant"] for denial in ran["denials"]] == [{"git": "commit"}]
    assert host("git log --format=%s") == "start"


def test_a_rebase_names_the_grant_whatever_git_exits_with(repository, open_session, host):
    host(f"git switch -qc side; {commit('s')}; git switch -q main; {commit('m')}")
    ran = open_session(profile="workspace").run("git rebase side")
    assert {"git": "commit"} in [denial["grant"] for denial in ran["denials"]]


def test_an_ordinary_failure_is_no_denial(repository, open_session):
    session = open_session(profile="workspace")
    for script in ("git stash list | grep x", "false && git stash", "git stash show"):
        ran = session.run(script)
        assert ran["exit_code"] and not ran["denials"]


def test_init_and_then_an_approved_commit(open_session, client, host):
    client.handlers["approval.request"] = lambda _: {"decision": "approved"}
    session = open_session(profile="workspace", approval="on-failure")
    clean(session, "git init -q")
    clean(session, commit("a"))
    assert host("git log --format=%s; git status -s") == "a"


def test_a_rebase_goes_on_under_the_next_approval(repository, open_session, client, host):
    host("git switch -qc side; echo two >file; git commit -qam two; git switch -q main")
    host("echo three >file; git commit -qam three")
    client.handlers["approval.request"] = lambda _: {"decision": "approved"}
    session = open_session(profile="workspace", approval="on-request")
    grant = {
        "sandbox_permissions": "with_additional_permissions",
        "additional_permissions": {"git": "commit"},
    }
    assert "CONFLICT" in session.run("git rebase side", **grant)["output"]
    clean(session, "echo both >file")
    clean(session, "git add file; git rebase --continue", **grant)
    assert host("git log --format=%s main; git status -sb").split() == [
        "three",
        "two",
        "start",
        "##",
        "main",
    ]


@pytest.mark.parametrize("operation", ["merge", "rebase"])
def test_finishing_what_the_host_began(operation, session, host):
    host("git switch -qc side; echo two >file; git commit -qam two; git switch -q main")
    host(f"echo three >file; git commit -qam three; ! git {operation} side")
    clean(session, f"echo both >file; git add file; git {operation} --continue")
    assert host("git status") == "On branch main\nnothing to commit, working tree clean"


def test_the_host_finishes_a_merge(session, host):
    host("git switch -qc side; echo two >file; git commit -qam two; git switch -q main")
    clean(session, "echo three >file; git commit -qam three; ! git merge side")
    host("echo both >file; git commit -qa --no-edit")
    assert (
        clean(session, "git log -1 --format=%p | wc -w; ls .git | grep -c MERGE_HEAD || :")
        == "2\n0"
    )


def test_submodules(session, host):
    host(f"git init -q ../lib; cd ../lib; {commit('lib')}")
    host("git branch before; git submodule -q add ../lib deps/lib; git commit -qm added")
    clean(session, f"cd deps/lib; {commit('inner')}; cd ../..; git commit -qam bumped")
    assert host("git log -1 --format=%s; git -C deps/lib log -1 --format=%s") == "bumped\ninner"
    clean(session, "git switch -q before")
    clean(session, "git switch -q main")
    assert host("git status -s") == ""


def test_a_subfolder(repository, open_session, host):
    (repository / "part").mkdir()
    session = open_session(repository / "part")
    clean(session, commit("a"))
    assert host("git show --format= --name-only; git status -s") == "part/a"
    assert session.run("touch ../outside")["exit_code"]


def test_a_worktree_of_a_repository_in_tmp(open_session, host, workspace):
    with folder_in("/tmp") as main:
        host(f"git init -q; {commit('a')}; git worktree add -q {workspace}", main)
        clean(open_session(), commit("b"))
        assert host("git log -1 --format=%s ws", main) == "b"


def test_the_hosts_hooks_run_in_the_sandbox(session, host, root):
    host(f"printf '#!/bin/sh\ntouch ran; ! touch {root}/escaped 2>/dev/null' >hook; chmod +x hook")
    host("ln -s ../../hook .git/hooks/pre-commit")
    clean(session, commit("a"))
    assert (root / "ws/ran").exists() and not (root / "escaped").exists()


@with_a_current_git
def test_a_reftable_repository(open_session, host):
    host(f"git init -q --ref-format=reftable; {commit('file')}")
    session = open_session()
    for script in (*WORK, "git worktree add -q inner; cd inner; git commit -qm x --allow-empty"):
        clean(session, script)
        assert host(STATE) == clean(session, STATE), script
    assert host("git fsck --strict --no-dangling; git log -1 --format=%s inner --") == "x"
    ran = session.run("cd .git/reftable; echo ../config >tables.list.lock; mv tables.list{.lock,}")
    assert "reftable/tables.list" in refused(ran)
    assert session.run("rm .git/reftable/*.ref")["exit_code"]
    assert host("git log -1 --format=%s inner --") == "x"


def test_fetching_and_a_push_from_a_clone(session, host):
    host(f"git clone -q . ../other; cd ../other; seq 200 | split -l1 - n; git add .; {commit('a')}")
    clean(session, "git pull -q ../other; git clone -q . $TMPDIR/c")
    clean(session, f"cd $TMPDIR/c; {commit('b')}; git push -q origin HEAD:pushed")
    assert host("git fsck --strict; git log --format=%s pushed") == "b\na\nstart"


def test_a_partial_clone_fetches_what_it_lacks(repository, open_session, host):
    host("git config uploadpack.allowFilter true; git clone -q --filter=blob:none file://$PWD part")
    host(commit("a"))
    part = repository / "part"
    session = open_session(part, {"git": "commit", "files": {"also_read": [str(repository)]}})
    assert clean(session, "git pull -q; cat a") == "a"
    assert session.run("rm -f .git/objects/pack/*.promisor")["exit_code"]
    host("git fsck --strict; git gc -q", part)


def test_another_tools_folder_can_be_granted(repository, open_session, host):
    host("mkdir .git/annex")
    assert open_session().run("touch .git/annex/a")["exit_code"]
    clean(
        open_session(profile={"git": "commit", "files": {"write": [".git/annex"]}}),
        f"touch .git/annex/b; {commit('a')}",
    )
    assert host("ls .git/annex; git log -1 --format=%s") == "b\na"


def test_a_conflict_after_an_autostash_is_no_denial(session, host):
    host("git switch -qc topic; echo a >file; git commit -qam a; git switch -q main")
    host("echo b >file; echo b >other; git add .; git commit -qm b; echo edit >other")
    result = session.run("git rebase --autostash topic")
    assert "CONFLICT" in result["output"]
    assert result["denials"] == []


def test_one_grant_lets_a_push_into_a_bare_repository(session, open_session, host, root):
    host(f"git init -q --bare {root}/remote.git; git remote add origin {root}/remote.git")
    denials = session.run("git push origin main")["denials"]
    [grant] = {str(each["grant"]): each["grant"] for each in denials}.values()
    assert grant == {"files": {"write": [f"{root}/remote.git"]}}
    clean(open_session(profile={"git": "commit", **grant}), "git push -q origin main")
    assert host(f"git -C {root}/remote.git log --format=%s main") == "start"
