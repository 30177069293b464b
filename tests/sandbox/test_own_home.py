"""The workspace's own home, where tools write, and the upkeep of the caches."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import corral_native
from harness import Client, Session, is_alive, until
from sandbox.tools import SECRET, fails, is_denied, on_hosts, put, python, snapshot

on_both_tiers = on_hosts("user", "brokered")


def cache_of(session):
    return Path(session.call("policy.show")["cache"])


@on_both_tiers
def test_any_tool_can_write_in_the_home_and_the_real_one_is_spared(open_session, home):
    for name in (".m2/repository/a/b", ".config/other/c", ".local/share/other/d", "go/bin/e"):
        put(home / name)
    put(home / ".gradle/init.d/mirror.gradle", "// settings\n")
    before = snapshot(home)
    places = ".new .config/new .local/share/new .local/state/x .m2/repository/new go/pkg/sumdb"
    places += " .gradle/caches"
    session = open_session()
    ran = session.run(f"cd; set -e; for d in {places}; do mkdir -p $d; echo -n . >$d/f; done")
    assert (ran["exit_code"], ran["notices"]) == (0, [])
    assert open_session().output(f"cd; for d in {places}; do cat $d/f; done") == "." * 7
    assert session.output("cat ~/.gradle/init.d/*") == "// settings\n"
    assert is_denied(session, "~/.config/other/c")
    own = session.output("echo $HOME")
    assert session.output(python("import os, pwd; print(pwd.getpwuid(os.getuid()).pw_dir)")) == own
    assert snapshot(home) == before


@on_both_tiers
def test_variables_lead_to_writable_folders_unless_they_do_already(open_session, root, workspace):
    put(root / "models/hub/model/weights", "shared\n")
    put(root / "runtime/busy/lock")
    put(root / "jdk/bin/java")
    moved = ("HF_HOME", "PRE_COMMIT_HOME", "UNKNOWN_HOME", "SOME_CACHE_DIR", "XDG_RUNTIME_DIR")
    env = {name: f"{root}/{name}" for name in moved}
    env |= {"HF_HOME": f"{root}/models", "XDG_RUNTIME_DIR": f"{root}/runtime"}
    kept = {"CARGO_HOME": f"{workspace}/.cargo", "JAVA_HOME": f"{root}/jdk"}
    session = open_session(env=env | kept)
    session.output("set -e; " + "; ".join(f"mkdir ${name}/busy" for name in moved))
    assert session.output("cat $HF_HOME/hub/model/weights") == "shared\n"
    assert session.output("stat -c %a $XDG_RUNTIME_DIR") == "700\n"
    assert session.output("echo $CARGO_HOME $JAVA_HOME").split() == list(kept.values())


@on_both_tiers
def test_what_misses_the_real_home_is_said(open_session, home):
    put(home / "documents/letter")
    put(home / ".config/other")
    session = open_session()
    [denial] = session.run('touch "$HOME/report"')["denials"]
    assert (denial["operation"], denial["target"]) == ("write", f"{home}/report")
    assert fails(session, "cp -a /etc/group ~/report") and fails(session, "echo >~/report")
    for name in (".bashrc", ".profile", ".config/autostart"):
        [denial] = session.run(f"mkdir ~/{name}" if "/" in name else f"echo >>~/{name}")["denials"]
        assert denial["target"] == f"{home}/{name}"
    session.output("test -e ~/report || mkdir ~/.tool")
    [notice] = session.run("cd; echo text >report")["notices"]
    assert notice.startswith(f"{home}/report was not written") and not (home / "report").exists()
    assert Path(notice.partition("went to ")[2].partition(",")[0]).read_text() == "text\n"
    [notice] = session.run("rm -r ~/documents")["notices"]
    assert notice.startswith(f"{home}/documents was not removed")
    assert is_denied(session, "~/documents/letter")


@on_both_tiers
def test_a_write_grant_reaches_the_real_folder(open_session, home):
    (home / ".cache/tool").mkdir(parents=True)
    open_session().output("mkdir -p ~/.cache/tool; touch ~/.cache/tool/own")
    for granted, name in (("~/.cache/tool", "one"), ("~", "two")):
        open_session(profile={"files": {"write": [granted]}}).output(f"touch ~/.cache/tool/{name}")
    assert sorted(os.listdir(home / ".cache/tool")) == ["one", "two"]


@on_both_tiers
def test_nothing_is_planted_for_git_or_a_shell(open_session, home):
    put(home / ".profile"), put(home / ".gitconfig", "")
    session = open_session()
    for name in (".gitconfig", ".config/git/config", ".ssh/config", ".zshenv", ".bash_profile"):
        remove = f"cd; rm -rf {name.removesuffix('/config')}; mkdir -p $(dirname {name})"
        assert fails(session, f"{remove}; echo x >{name}")
    [denial] = session.run("git config --global a.b c")["denials"]
    assert denial["target"].startswith(f"{home}/.gitconfig")
    assert fails(session, "mv ~/.config ~/.moved") and fails(session, "mv ~ ~.moved")
    assert session.output("bash -lc 'echo quiet; exit'") == "quiet\n"


@on_both_tiers
def test_a_large_store_costs_only_what_the_workspace_locks(open_session, home, workspace):
    for number in range(200):
        put(home / f"go/pkg/mod/example.invalid/!m{number}@v1.0.0/go.mod", "module\n")
        put(home / f"go/pkg/mod/cache/download/example.invalid/!m{number}/@v/v1.0.0.mod")
    assert len(list(cache_of(open_session()).rglob("*"))) < 25
    put(workspace / "part/go.mod", "")
    put(workspace / "part/go.sum", "example.invalid/M7 v1.0.0 h1:x=\n../../../.. v1 h1:x=\n")
    session = open_session()
    assert session.output("cat ~/go/pkg/mod/example.invalid/*/go.mod") == "module\n"
    assert len(list(cache_of(session).rglob("*"))) < 35


def test_caches_are_listed_and_pruned(start_daemon, root):
    daemon, caches = start_daemon(), {}
    for name in ("old", "deleted", "new", "busy"):
        (root / name).mkdir()
        session = daemon.session(cwd=str(root / name))
        session.output("mkdir ~/.c; head -c 2000000 /dev/urandom >~/.c/data; chmod 500 ~/.c")
        caches[name] = cache_of(session)
        if name != "busy":
            session.call("session.close")
    put(root / "home/kept")
    (root / "deleted").rmdir()

    def cache(*argv, **variables):
        result = daemon.cli("cache", *argv, "--json", env=daemon.env | variables)
        return json.loads(result.stdout)

    def left():
        return [name for name, path in caches.items() if path.exists()]

    listed = {Path(each["workspace"]).name: each for each in cache("list")["caches"]}
    assert [each["state"] for each in listed.values()] == ["in use", "idle", "deleted", "idle"]
    assert 2e6 < listed["old"]["bytes"] < 2.2e6
    assert str(root / "old") in daemon.cli("cache", "list").stdout
    assert len(cache("prune")["removed"]) == 1 and left() == ["old", "new", "busy"]
    assert cache("prune", CORRAL_CACHE_GIB="0.005") and left() == ["new", "busy"]
    assert cache("prune", "--all") and left() == ["busy"]
    session.output("test -s ~/.c/data")
    assert (root / "home/kept").read_text() == SECRET
    assert (
        "CORRAL_CACHE_GIB"
        in daemon.cli("cache", "list", env=daemon.env | {"CORRAL_CACHE_GIB": "x"}).stderr
    )

    daemon.stop()
    (root / "busy").rmdir()
    start_daemon()
    until(lambda: not os.listdir(caches["busy"].parent))


@pytest.mark.parametrize("lingers", [False, True])
def test_clients_carry_on_when_the_daemons_environment_is_deleted(lingers, root, workspace):
    copy = shutil.copytree(os.path.dirname(corral_native.__file__), root / "env/corral_native")
    env = {"HOME": str(root / "home"), "XDG_RUNTIME_DIR": str(root), "PATH": os.environ["PATH"]}

    def corral(*argv, **variables):
        argv = [sys.executable, "-m", "corral", *argv]
        return subprocess.check_output(argv, cwd=workspace, env=env | variables, text=True)

    try:
        corral("run", "--", "true", PYTHONPATH=str(copy.parent))
        first = json.loads(corral("status", "--json"))
        assert first["host"]["program"].startswith(str(copy))
        client = Client(root / "corral/daemon.sock")
        settings = {"cwd": str(workspace), "env": env, "linger": 60 if lingers else 0}
        session = Session(client, client.call("session.open", **settings)["session"])
        if lingers:
            client.close()
            until(lambda: '"connected": false' in corral("status", "--json"))
        shutil.rmtree(copy)
        assert corral("run", "--", "echo", "ran") == "ran\n"
        assert (json.loads(corral("status", "--json"))["pid"] == first["pid"]) == lingers
        if not lingers:
            assert session.output("echo still") == "still\n"
            old = psutil.Process(first["pid"])
            client.close()
            until(lambda: not is_alive(old))
    finally:
        corral("stop")
