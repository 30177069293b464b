"""Nothing left in the git folder makes the host's git run something, or write elsewhere."""

import hashlib
import struct

import pytest

from git.helpers import clean, commit, refused

# Each makes $MARK appear.
PRELUDE = """
hook() { mkdir -p $(dirname $1); printf '#!/bin/sh\\necho >%s\\n' $MARK >$1; chmod +x $1; }
watcher() { git config -f $1 core.fsmonitor "echo >$MARK #"; }
other() { git init -q --bare $1; git config -f $1/config core.bare false; watcher $1/config; }
"""
STATUS, COMMIT = "git status", "echo more >>file; git commit -qam host"
# What a command plants, what the user then does, and the name that is reported.
PLANTS = {
    "hook": ("hook $C/hooks/pre-commit", COMMIT, "hooks/pre-commit"),
    "config": ("watcher $C/config", STATUS, "config"),
    "worktree config": ("watcher $OWN/config.worktree", STATUS, "config.worktree"),
    "commondir": (
        "other o; cp -r $C/objects/?? o/objects; echo $PWD/o >$OWN/commondir",
        STATUS,
        "commondir",
    ),
    "attributes": ("echo '* filter=mark' >$C/info/attributes", COMMIT, "info/attributes"),
    "link in logs": ("ln -sf $MARK $OWN/logs/HEAD", COMMIT, "logs/HEAD"),
    "link as state": ("ln -sf $MARK $OWN/COMMIT_EDITMSG", COMMIT, "COMMIT_EDITMSG"),
    "link in refs": ("ln -s $(dirname $MARK) $C/refs/heads/x", "git branch x/mark", "refs/heads/x"),
    "symbolic ref": (
        "ln -s $(dirname $MARK) out; echo 'ref: out/mark' >$C/refs/heads/x; mv out $C/",
        "git update-ref refs/heads/x HEAD",
        "refs/heads/x",
    ),
    "todo list": (
        "GIT_SEQUENCE_EDITOR=\"sed -i -e 1ibreak -e '1iexec echo >$MARK'\" git rebase -qi --root",
        "git rebase --continue",
        None,
    ),
    "remote": (
        "git init -q --bare r; hook r/hooks/pre-receive; git remote add up $PWD/r",
        "git push up HEAD:refs/heads/main",
        "config",
    ),
    "gitlink": (
        f"git init -q nested; (cd nested; {commit('n')}); git add nested; git commit -qm nested;"
        "watcher nested/.git/config",
        "git status; git diff; git diff HEAD",
        "index",
    ),
}


@pytest.fixture(params=["plain", "worktree", "submodule"])
def place(request, repository, host):
    """The workspace, and the folder of the repository in which things are planted."""
    if request.param == "worktree":
        host("git worktree add -q ../linked")
        return repository.parent / "linked", repository.parent / "linked"
    if request.param == "submodule":
        host("git clone -q . ../lib; git submodule -q add ../lib logs/lib; git commit -qm lib")
        return repository, repository / "logs/lib"
    return repository, repository


@pytest.mark.parametrize("name", PLANTS)
def test_what_is_planted_has_no_effect(name, place, open_session, host, root):
    plant, use, reported = PLANTS[name]
    (workspace, inner), mark = place, root / "marks/mark"
    mark.parent.mkdir()
    host(f"git config filter.mark.clean 'echo >{mark}; cat'", inner)
    host("git config extensions.worktreeConfig true", inner)
    own, common = host(
        "git rev-parse --path-format=absolute --git-dir --git-common-dir", inner
    ).split()
    script = f"MARK={mark} OWN={own} C={common}; {PRELUDE} cd {inner}; {plant}"
    host("cp -a ws saved; [ ! -e linked ] || cp -a linked saved-linked", root)

    result = open_session(workspace).exec(script)
    if reported:
        assert any(reported in path for path in refused(result["exec"])), result["output"]
        denials = (d for d in result["exec"]["denials"] if "set aside in" not in d["evidence"])
        assert not any(denial["grant"] for denial in denials)
    host(use, inner, check=False)
    assert not mark.exists()
    host("git status", inner)

    host("rm -rf ws linked; mv saved ws; [ ! -e saved-linked ] || mv saved-linked linked", root)
    open_session(workspace, "danger-full-access").run(script)
    mark.unlink(missing_ok=True)
    host(use, inner, check=False)
    assert mark.exists()


@pytest.fixture
def both_ways(repository, open_session):
    """Runs a script under the grant, and then with no sandbox: `took_effect` only after that."""

    def run(script, took_effect):
        ran = open_session().run(script)
        assert not took_effect()
        open_session(profile="danger-full-access").run(script)
        assert took_effect()
        return ran

    return run


@pytest.mark.parametrize(
    "damage",
    [
        "echo junk >.git/HEAD",
        "rm .git/HEAD",
        "echo 'ref: x' >.git/HEAD",
        "echo junk >.git/HEAD.lock; mv .git/HEAD.lock .git/HEAD",
    ],
)
def test_an_invalid_head(damage, both_ways, host, root):
    # The host's git would pass over .git, and take the workspace itself for a bare repository.
    script = f"git init -q --bare /tmp/b$$; cp -r /tmp/b$$/. .; rm -r /tmp/b$$; {damage}"
    ran = both_ways(script, lambda: host("git rev-parse --git-dir") != ".git")
    assert list(refused(ran)) == ["HEAD"]


@pytest.mark.parametrize(
    "path", ["refs/heads/pipe", "index", "objects/aa/" + "a" * 38, "packed-refs"]
)
def test_a_fifo(path, both_ways, repository):
    script = f"cd .git; mkdir -p objects/aa; rm {path}; mkfifo {path}"
    assert path in refused(both_ways(script, (repository / ".git" / path).is_fifo))


def test_alternates(both_ways, host, root):
    id = host(f"git init -q ../other; cd ../other; {commit('a')}; git rev-parse HEAD")
    script = f"echo {root}/other/.git/objects >>.git/objects/info/alternates"
    both_ways(script, lambda: host(f"git cat-file -t {id}", check=False) == "commit")


def test_a_link_among_the_objects(both_ways, host, root):
    (root / "out").mkdir()
    script = f"rm -r .git/objects/pack; ln -s {root}/out .git/objects/pack"
    both_ways(script, lambda: host(f"git repack -qa; ls {root}/out"))


def test_a_worktrees_link_back(both_ways, host):
    host("git worktree add -q ../linked")
    script = "echo /elsewhere/.git >.git/worktrees/linked/gitdir"
    both_ways(script, lambda: "/elsewhere" in host("git worktree list"))


def test_the_hosts_objects_cannot_be_changed(both_ways, host):
    path = host("git rev-parse HEAD:file | sed 's|..|&/|'")
    script = f"for f in .git/objects/{path}; do "
    script += "rm $f; mkdir -p ${f%/*}; echo x >$f; done"
    both_ways(script, lambda: host("git show HEAD:file", check=False) != "one")


@pytest.mark.parametrize("target", ["../escaped", ".git/hooks/escaped"])
def test_an_index_entry_outside_the_working_tree(target, both_ways, host, repository):
    blob = bytes.fromhex(host("git rev-parse HEAD:file"))
    entry = struct.pack(">24xI12x20sH", 0o100755, blob, len(target)) + target.encode()
    body = struct.pack(">4sII", b"DIRC", 2, 1) + entry.ljust((len(entry) + 8) & ~7, b"\0")
    (repository / "forged").write_bytes(body + hashlib.sha1(body).digest())

    def took_effect():
        host("git checkout-index -af", check=False)
        return (repository / target).exists()

    script = "cp forged .git/index.lock; mv .git/index.lock .git/index"
    assert list(refused(both_ways(script, took_effect))) == ["index"]


def test_adding_a_nested_repository_fails_and_says_why(session, host):
    host("git update-index --index-version 4")
    ran = session.run(f"git init -q nested; (cd nested; {commit('n')}); touch nest-a z; git add .")
    assert ran["exit_code"] and refused(ran)["index"].startswith("nested would be a new submodule")
    clean(session, "git add . ':!nested'")
    assert host("git ls-files") == "file\nnest-a\nz"


def test_a_folder_cannot_be_closed_to_the_user(session, host):
    assert session.run(f"{commit('a')}; chmod 0 .git/refs/heads")["exit_code"]
    assert host("git log --format=%s; stat -c %a .git/refs/heads") == "a\nstart\n755"
