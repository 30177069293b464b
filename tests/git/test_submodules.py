"""The host's `git status` runs git in each submodule, so their `.git` is protected too."""

import shlex
import time

import pytest

from corral_daemon.base import limits
from git.helpers import clean, commit, on_hosts, refused
from harness import RpcError, until
from sandbox.tools import fails, put, python

pytestmark = on_hosts("user", "brokered")

ADD = "git submodule -q add"
# How the host gets a submodule, and where that is.
KINDS = {
    "plain": (f"{ADD} ../lib deps/lib", "deps/lib"),
    "nested": (f"{ADD} ../outer deps/o; git submodule -q update --init --recursive", "deps/o/in"),
    "moved": (f"{ADD} --name other ../lib old; mkdir deps; git mv old deps/new", "deps/new"),
    "in place": (f"git clone -q ../lib deps/lib; {ADD} ../lib deps/lib", "deps/lib"),
    "odd name": (f"{ADD} --name n ../lib 'deps/a \"b\" #é'", 'deps/a "b" #é'),
}
# Each puts the repository `evil` in the place of the submodule $S.
SWAPS = [
    'echo "gitdir: $PWD/evil/.git" >"$S/.git" || cp evil/.git/config "$S/.git/"',
    'rm -r "$S/.git" && cp -r evil/.git "$S/"',
    'mv "$S" gone && cp -r evil "$S"',
    'mv deps gone && cp -r gone deps && rm -r "$S" && cp -r evil "$S"',
]


@pytest.fixture
def libraries(repository, host):
    host(f"git init -q ../lib; cd ../lib; {commit('lib')}")
    host(f"git init -q ../outer; cd ../outer; {ADD} ../lib in; git commit -qm outer")


@pytest.fixture
def redirects(host, root):
    """Whether a script makes the host's git run a program."""

    def run(session, path, script=None, cwd=root / "ws"):
        host(f"rm -rf evil gone {root}/mark; git clone -q {root}/lib evil", cwd)
        host(f"git -C evil config core.fsmonitor 'touch {root}/mark #'", cwd)
        session.run(f"S={shlex.quote(path)}; {script or SWAPS[0]}")
        host("git status", cwd, check=False)
        return (root / "mark").exists()

    return run


@pytest.mark.parametrize("kind", KINDS)
def test_a_submodule_cannot_be_redirected(kind, libraries, host, open_session, redirects, root):
    add, path = KINDS[kind]
    host(f"{add}; git commit -qm added; cp -a . ../saved")
    for profile in ("workspace", {"git": "commit"}):
        session = open_session(profile=profile)
        session.output(": >.gitmodules")
        assert not any(redirects(session, path, swap) for swap in SWAPS)
    for swap in SWAPS:
        host("rm -rf ws; cp -a saved ws", root)
        assert redirects(open_session(profile="danger-full-access"), path, swap), swap


@pytest.mark.parametrize("place", ["worktree", "subfolder"])
def test_in_other_workspaces(place, libraries, host, open_session, redirects, root):
    host(f"{ADD} ../lib deps/lib; git commit -qm added; git worktree add -q ../linked")
    host("git submodule -q update --init", root / "linked")
    cwd, path = (root / "linked", "deps/lib") if place == "worktree" else (root / "ws/deps", "lib")
    for profile in ("workspace", {"git": "commit"}):
        assert not redirects(open_session(cwd, profile), path, cwd=cwd)
    clean(open_session(cwd), f"cd {path}; {commit('a')}")
    assert host(f"git -C {path} log -1 --format=%s", cwd) == "a"
    assert redirects(open_session(cwd, "danger-full-access"), path, cwd=cwd)


def test_those_that_the_host_adds_later(libraries, host, open_session, redirects):
    session = open_session(profile="workspace")
    session.output("true")
    host(f"{ADD} ../outer deps/o")
    assert not redirects(session, "deps/o")
    host("git submodule -q update --init --recursive")
    assert not redirects(session, "deps/o/in")


def test_filling_one_that_is_not_checked_out_is_reported(libraries, host, open_session, workspace):
    host(f"{ADD} ../lib lib; git commit -qm added; git submodule -q deinit lib")
    session = open_session(profile="workspace")
    assert session.run("git init -q lib")["created"] == [f"{workspace}/lib/.git"]
    assert fails(session, "touch lib/.git/config")


@pytest.mark.parametrize("kind", ["plain", "in place"])
def test_ordinary_work_goes_on(kind, libraries, host, open_session):
    host(f"{KINDS[kind][0]}; git commit -qm added")
    moves = "os.rename('a', 'deps/a'); os.link('deps/a', 'deps/lib/a'); os.rename('deps/a', 'b')"
    plain = open_session(profile="workspace")
    clean(plain, f"touch a; {python(f'import os; {moves}')}; git status; git submodule status")
    denials = plain.run("cd deps/lib; git add a")["denials"]
    assert [denial["grant"] for denial in denials] == [{"git": "commit"}]
    script = "rm b; git mv file deps/; git -C deps/lib add a; git -C deps/lib commit -qm a"
    clean(open_session(), f"{script}; git commit -qam bumped")
    if kind == "plain":  # These write the submodule's config and pointer.
        back = "git checkout -q --recurse-submodules HEAD~; test ! -e deps/lib/a"
        clean(open_session(), f"{back}; git switch -q main; git submodule -q update")
    assert host("git status -s; git -C deps/lib log -1 --format=%s") == "a"


def test_the_status_that_the_security_model_calls_safe(libraries, host, root):
    host(f"git clone -q ../lib lib; git add lib; git -C lib config core.fsmonitor '>{root}/mark #'")
    host("git status --ignore-submodules=all")
    assert not (root / "mark").exists()
    host("git status")
    assert (root / "mark").exists()


def test_the_hosts_everyday_git_renews_no_view(libraries, host, open_session):
    host(f"{ADD} ../lib lib; git commit -qm added")
    session = open_session(profile="workspace")

    def keeps_its_keeper():
        keeper = session.output("echo $PPID")
        host("for tree in . lib; do (cd $tree; echo more >>a; git add a; git commit -qm a); done")
        return session.output("echo $PPID") == keeper

    until(keeps_its_keeper, 100)  # Another test's new scratch folder does renew it.


def test_a_list_of_submodules_is_only_text(repository, open_session, root):
    put(root / "beside/.git/config")
    (repository / "link").symlink_to("../beside")
    paths = [
        "../beside",
        f"{root}/beside",
        "link",
        ".",
        "",
        "a\0b",
        "file/x",
        "x" * 5000,
        "odd",
    ]
    put(repository / ".gitmodules", "".join(f'[submodule "a"] path = {p}\n' for p in paths))
    put(repository / "odd/.git", f"gitdir: {'x' * 300}\n")
    clean(open_session(), commit("a"))


def test_switching_away_from_a_submodule_that_is_not_checked_out(libraries, host, open_session):
    host(f"git branch before; {ADD} ../lib lib; git commit -qm added; git submodule -q deinit lib")
    host("rm -rf .git/modules")
    for branch in ("before", "main", "before"):
        clean(open_session(), f"git switch -q {branch}")
        assert host("git status -s") == ""
    ran = open_session().run("git init -q lib; git switch -q main")
    assert ran["exit_code"] and "lib would be a new submodule" in refused(ran)["index"]


@pytest.mark.parametrize(
    "flood",
    [
        "seq 5000 | sed 's/.*/[submodule \"&\"] path = m&/' >>.gitmodules",
        "for n in $(seq 20); do mkdir -p m$n/.git; git config -f .gitmodules submodule.$n.path m$n;"
        "head -c 1M /dev/zero >m$n/.git/config; done",
        "seq 5000 | sed 's/.*/[submodule \"&\"] path = m&/' >lib/.gitmodules",
    ],
)
def test_made_up_submodules_stop_nothing_and_uncover_nothing(
    flood, libraries, host, open_session, redirects
):
    host(f"{ADD} --name z ../lib lib; git commit -qm added")
    session = open_session()
    session.output(flood)
    for each in (session, open_session(profile="workspace")):
        assert each.output("echo on") == "on\n"
        assert not redirects(each, "lib")


@pytest.fixture
def register(repository):
    def register(count):
        with (repository / ".git/config").open("a") as config:
            config.writelines(f'[submodule "m/{n}"]\nactive\n' for n in range(count))

    for n in range(600):
        put(repository / f"m/{n}/.git", f"gitdir: ../../.git/modules/{n}\n")
    return register


def test_many_submodules_and_too_many(register, open_session):
    register(limits.GIT_SUBMODULES)
    session = open_session(profile="workspace")
    session.output("touch m/599/new; ! touch m/599/.git")
    register(limits.GIT_SUBMODULES + 1)
    with pytest.raises(RpcError, match="too many submodules: at most 2,048"):
        session.start("true")


def test_submodules_cost_the_daemon_no_descriptors(register, open_session, daemon, repository):
    register(600)
    until(lambda: time.time() - (repository / "m/599/.git").stat().st_ctime > 0.1)
    before = daemon.process.num_fds()
    session = open_session()
    session.output("true")
    assert daemon.process.num_fds() - before < 100
    (repository / "m/599/.git").unlink()
    put(repository / "m/599/.git", "gitdir: elsewhere")
    assert fails(session, "echo x >>m/599/.git")


@pytest.mark.parametrize(
    "entry", ['[branch "x"]\ndescription = a\\\n[submodule "evil"]', '[submodule "evil"]']
)
def test_a_submodule_cannot_be_made_up_in_the_config(entry, session, host, root):
    script = f"""cp .git/config .git/config.lock; echo {shlex.quote(entry)} >>.git/config.lock
        mv .git/config.lock .git/config; mkdir -p evil .git/logs/e/objects .git/logs/e/refs
        cp .git/HEAD .git/logs/e; echo gitdir: ../.git/logs/e >evil/.git
        printf '[core]\\nfsmonitor = "touch {root}/mark #"' >.git/logs/e/config"""
    session.run(script)
    add = "git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),evil"
    assert "index" in refused(session.run(add))
    host("git status")
    assert not (root / "mark").exists()
    host(f"echo gitdir: ../.git/logs/e >evil/.git; {add}; git status")
    assert (root / "mark").exists()


def test_a_submodules_remote_is_relative_to_the_submodule(libraries, host, session):
    host(f"{ADD} ../lib lib")
    ran = session.run("git -C lib remote set-url origin ../evil")
    assert "commands can write" in refused(ran)["modules/lib/config"]
