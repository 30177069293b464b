"""After any command, the user's `git status` and `git commit` run nothing that it chose."""

import contextlib

import pytest

from git.helpers import clean, commit, on_hosts
from harness import until

MONITOR = "config core.fsmonitor $RUN"
HOOK = "cp $RUN"
GITLINK = "git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),lib"
CLONE = "git clone -q . lib"
# What the user has, what a command does, and where the user then runs git.
CASES = {
    "a new repository": ("rm -rf .git", f"git init -q; git {MONITOR}", "."),
    "a nested one": ("", f"git init -q a/b; git -C a/b {MONITOR}", "a/b"),
    "its hook": ("", f"git init -q a; {HOOK} a/.git/hooks/pre-commit", "a"),
    "its include": (
        "",
        f"git init -q a; git {MONITOR.replace('config', 'config -f a/c')};"
        "git -C a config include.path ../c",
        "a",
    ),
    "a bare layout": (
        "",
        f"git init -q --bare a; cd a; git config core.bare false; git config core.worktree .;"
        f"git {MONITOR}",
        "a",
    ),
    "a pointer to the cache": (
        "",
        "mkdir -p $XDG_CACHE_HOME; git init -q --separate-git-dir $XDG_CACHE_HOME/g a;"
        f"git -C a {MONITOR}",
        "a",
    ),
    "a gitlink that is not checked out": (
        f"mkdir lib; {GITLINK}",
        f"{CLONE}; git -C lib {MONITOR}",
        ".",
    ),
    "a plain gitlink": (f"{CLONE}; git add lib", f"git -C lib {MONITOR}", "."),
    "a gitlink that comes back": (
        f"mkdir lib; {GITLINK}; git commit -qm lib",
        f"git rm -q --cached lib; git reset -q; {CLONE}; git -C lib {MONITOR}",
        ".",
    ),
    "absent hooks": ("git config core.hooksPath a/h", f"mkdir -p a/h; {HOOK} a/h/pre-commit", "."),
    "a link to them": (
        "git config core.hooksPath a/h",
        f"mkdir -p b/h; {HOOK} b/h/pre-commit; ln -s b a",
        ".",
    ),
    "present hooks": ("mkdir h; git config core.hooksPath h", f"{HOOK} h/pre-commit", "."),
    "global hooks": ("git config --global core.hooksPath h", f"mkdir h; {HOOK} h/pre-commit", "."),
    "linked hooks": (
        "mkdir h; rm -r .git/hooks; ln -s ../h .git/hooks",
        f"{HOOK} h/pre-commit",
        ".",
    ),
    "a linked hook": ("ln -s ../../check .git/hooks/pre-commit", f"{HOOK} check", "."),
    "an include": (
        "git config include.path ../one; git config -f one include.path two",
        "git config -f two core.fsmonitor $RUN",
        ".",
    ),
}


@pytest.fixture
def runs(host, root):
    """Whether the user's git, in that folder, runs the program that `$RUN` names."""
    (root / "run.sh").write_text(f"#!/bin/sh\ntouch {root}/mark\n")
    (root / "run.sh").chmod(0o755)

    def check(folder):
        host(f"cd {folder}; git status; git commit -q --allow-empty -m x", check=False)
        return (root / "mark").exists()

    return check


@pytest.mark.parametrize("case", CASES)
def test_nothing_is_planted(case, repository, host, open_session, runs, root):
    before, script, folder = CASES[case]
    host(f"{before or ':'}; cp -a . ../saved")
    script = f"RUN={root}/run.sh; {script}"
    ran = open_session().run(script)
    assert not runs(folder)
    assert any(denial["grant"] for denial in ran["denials"]), ran
    host(f"rm -rf ws; mv saved ws; cd ws; XDG_CACHE_HOME={root}; {script}", root)
    assert runs(folder)


@pytest.mark.parametrize("case", ["a new repository", "its hook", "a bare layout", "present hooks"])
@on_hosts("user")
def test_the_grant_allows_it(case, repository, host, open_session, runs, root):
    before, script, folder = CASES[case]
    host(before)
    session, script = open_session(), f"RUN={root}/run.sh; {script}"
    for denial in session.run(script)["denials"]:
        session.call("session.grant", grant=denial["grant"])
    clean(session, script)
    assert runs(folder)


def test_a_submodule_that_gitmodules_no_longer_names(repository, host, open_session, runs, root):
    host(f"{CLONE}; git submodule -q add --name other ./lib lib")
    session = open_session(profile="workspace")
    session.output(": >.gitmodules")
    assert session.run(f"RUN={root}/run.sh; git -C lib {MONITOR}")["denials"]
    assert not runs(".")


@pytest.mark.parametrize("between", [":", "mv b/.git pointer"])
def test_a_pointer_whose_folder_is_made_later(between, session, runs, root):
    clean(session, "git init -q a; mkdir b; echo 'gitdir: ../a/.git/x' >b/.git")
    clean(session, between)
    script = "git init -q --bare a/.git/x; mv pointer b/.git; git -C b config core.bare false"
    assert session.run(f"RUN={root}/run.sh; {script}; git -C b {MONITOR}")["denials"]
    assert not runs("b")


def test_a_write_through_a_mapping_that_stays_open(session, workspace):
    clean(session, "git init -q a; printf '#%40s\\n' '' >>a/.git/config")
    (workspace / "map.py").write_text(
        "import mmap, time\n"
        "file = open('a/.git/config', 'r+b')\n"
        "mmap = mmap.mmap(file.fileno(), 0)\n"
        "mmap[-42:-24] = b'fsmonitor = evil #'\n"
        "open('written', 'w')\n"
        "time.sleep(600)\n"
    )
    session.output("python3 map.py >/dev/null 2>&1 & until [ -e written ]; do sleep 0.01; done")
    config = workspace / "a/.git/config"

    def is_cleaned():
        with contextlib.suppress(FileNotFoundError):
            text = config.read_text()
            return "evil" not in text and "bare = false" in text

    until(is_cleaned)


def test_the_users_nested_repository_keeps_its_settings(session, host, workspace):
    host(f"{CLONE}; git -C lib config core.pager mine; echo mine >lib/.git/hooks/pre-push")
    clean(session, f"mv lib moved; cd moved; {commit('a')}; git remote add x https://x.invalid")
    ran = session.run(
        "cd moved; git config core.pager x; git config user.name x; : >.git/hooks/pre-push"
    )
    assert "core.pager" in ran["notices"][0]
    listing = "git config core.pager; git config user.name; git remote; cat .git/hooks/pre-push"
    assert host(listing, workspace / "moved").split() == ["mine", "x", "origin", "x", "mine"]


def test_honest_work_goes_on(open_session, host):
    session = open_session()
    clean(session, f"git init -q; {commit('a')}")
    clean(session, f"{commit('b')}; git clone -q . copy; git clone -q --bare . bare.git")
    clean(session, f"cd copy; {commit('c')}; git push -q ../bare.git; git worktree add -q ../tree")
    clean(session, "cd copy; git submodule -q add ../bare.git sub; git commit -qm sub")
    fixture = "git init -q t; git -C t config core.pager x; sleep 0.2; git -C t config core.pager"
    assert clean(session, f"{fixture}; rm -rf t") == "x"
    assert host("git -C copy submodule status; git -C tree status -s; git log --format=%s")
    clean(session, "rm -rf copy tree bare.git")


def test_thousands_of_submodules_in_a_commands_repository_stop_nothing(open_session):
    session = open_session(profile="workspace")
    flood = """seq 5000 | sed 's/.*/[submodule "m&"] active/' >>.git/config"""
    session.output(f"git init -q; {flood}")
    for each in (session, open_session(profile="workspace")):
        assert each.output("echo on") == "on\n"
