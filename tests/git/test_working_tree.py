"""Tracked files that the profile denies or protects, and those that Git LFS keeps."""

import pytest

from git.helpers import clean, commit, on_both_tiers, refused
from sandbox.tools import SECRET

DENYING = {"files": {"deny": ["key", "vault"]}}


@pytest.mark.parametrize("version", [2, 4])
def test_a_denied_file_is_no_change(version, repository, open_session, host):
    host(f"mkdir vault; echo {SECRET} | tee key vault/a keyring >vault/b; git add .; {commit('z')}")
    host(f"git update-index --index-version {version}; git update-index --skip-worktree vault/b")
    assert clean(open_session(profile=DENYING), "git status -s 2>/dev/null; git diff") == ""
    session = open_session(profile={"git": "commit", **DENYING})
    clean(session, "echo 2 >keyring; git stash -q; git stash pop -q; git commit -qam two")
    clean(session, "touch new; git add -A; git commit -qm new; git rebase -qf HEAD~2")
    clean(session, "git reset -q --hard; git switch -qc side")
    assert SECRET not in session.run("cat key vault/a")["output"]
    assert host("git diff --name-only HEAD~2; git status -s; git fsck --no-dangling").split() == [
        "keyring",
        "new",
    ]
    assert host("git ls-files -t key vault") == "H key\nH vault/a\nS vault/b"


@pytest.mark.parametrize("change", ["echo new >.claude/n.md", "rm .claude/n.md", "touch .claude/m"])
def test_a_switch_that_cannot_update_a_protected_file(change, repository, open_session, host):
    host(f"mkdir .claude; touch .claude/k; {commit('.claude/n.md')}; git switch -qc side")
    host(f"{change}; git add -A; git commit -qm side; git switch -q main")
    result = open_session().exec("git switch -q side")
    grant = {"files": {"write": [f"{repository}/.claude"]}}
    assert grant in [denial["grant"] for denial in result["exec"]["denials"]]
    assert "git could not update it" in result["output"]
    host("git switch -qf main")
    clean(open_session(profile={"git": "commit", **grant}), "git switch -q side")
    assert host("git status -s") == ""


@pytest.fixture
def lfs(repository, host):
    host("git lfs install; git lfs track '*.bin'; echo one >a.bin; git add .; git commit -qm lfs")


def test_lfs_with_no_grant(lfs, open_session, host):
    session = open_session(profile="workspace")
    assert clean(session, "touch a.bin; git status -s; git diff") == ""
    assert clean(session, "echo two >a.bin; git status -s") == "M a.bin"
    assert "+oid sha256:" in clean(session, "git diff")
    assert [d["grant"] for d in session.run("git add a.bin")["denials"]] == [{"git": "commit"}]
    host("git lfs fsck")


def test_committing_an_lfs_file(lfs, session, host):
    clean(session, "head -c 20M /dev/urandom >a.bin; cp a.bin copy; git commit -qam big")
    clean(session, "git checkout -q HEAD~; test $(cat a.bin) = one")
    host("git checkout -q main; git lfs fsck; cmp a.bin copy")


@on_both_tiers
@pytest.mark.parametrize("profile", ["workspace", {"git": "commit"}])
def test_an_lfs_object_cannot_be_forged_or_removed(profile, lfs, open_session, host):
    path = host("find .git/lfs/objects -type f")
    script = f"echo x >.git/lfs/tmp/x; mv .git/lfs/tmp/x {path}; rm {path}; echo x >{path}"
    assert refused(open_session(profile=profile).run(script))
    assert host(f"cat {path}") == "one"
    open_session(profile="danger-full-access").run(script)
    assert host(f"cat {path}") == "x"
