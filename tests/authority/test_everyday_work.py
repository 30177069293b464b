"""Ordinary work either succeeds in the sandbox, or its result says what stood in the way."""

import re
import shlex
import socket
import subprocess
import sys
from contextlib import closing

import pytest

from harness import NO_USER_NAMESPACES, PYTHON
from sandbox.tools import put

both_tiers = pytest.mark.parametrize(
    "daemon", [(), NO_USER_NAMESPACES], ids=["namespaces", "brokered"], indirect=True
)
CORRAL = shlex.join([sys.executable, "-m", "corral"])


@pytest.fixture
def daemon(request, shared_daemons):
    return shared_daemons(getattr(request, "param", ()))


def on_host(script, folder, env):
    options = {"capture_output": True, "text": True, "stdin": subprocess.DEVNULL}
    return subprocess.run(["bash", "-c", script], cwd=folder, env=env, **options)


@pytest.fixture
def own_home(root, daemon):
    """Variables for a home that only this test uses."""
    put(root / "me/.bashrc", "echo read\n")
    put(root / "me/.profile", "")
    return {**daemon.env, "HOME": str(root / "me")}


@both_tiers
def test_under_ssh_bash_does_not_look_for_its_start_up_file(open_session, own_home):
    session = open_session(env={**own_home, "SSH_CLIENT": "192.0.2.1 1 22", "SHLVL": "0"})
    assert session.output("echo a; bash -c 'echo b'") == "a\nb\n"


@both_tiers
def test_a_login_shell_in_a_command_keeps_its_path(open_session, own_home, workspace):
    put(workspace / "my tools/tool", "#!/bin/sh\necho found\n").chmod(0o755)
    session = open_session(env={**own_home, "PATH": f"{workspace}/my tools:/usr/bin:/bin"})
    assert session.output("bash -lc tool") == "found\n"


@both_tiers
def test_git_status_is_not_blamed_for_a_later_failure(open_session, daemon, workspace):
    on_host("git init -q; touch f; git add f; touch -d 2001-01-01 f", workspace, daemon.env)
    session = open_session()
    assert session.run("git status -s; git diff; false")["denials"] == []
    assert [d["grant"] for d in session.run("git add f")["denials"]] == [{"git": "commit"}]


@both_tiers
@pytest.mark.parametrize("pointer", ["ln -s ~/store .git", "echo gitdir: ~/store >.git"])
def test_a_git_folder_in_the_private_home_is_named(pointer, open_session, own_home, workspace):
    on_host(f"git init -q; mv .git ~/store; {pointer}", workspace, own_home)
    session = open_session(env=own_home)
    grant = {"files": {"read": [f"{own_home['HOME']}/store"]}}
    assert grant in [denial["grant"] for denial in session.run("git status")["denials"]]
    session.call("session.grant", grant=grant)
    session.output("git status")


@both_tiers
def test_a_missing_terminal_is_explained(session):
    assert "The command has no terminal" in session.exec("read answer </dev/tty")["output"]
    assert session.run("echo >/dev/tty", tty=True)["notices"] == []


def test_a_hard_link_out_of_tmp_is_explained(session):
    assert "set TMPDIR to a folder" in session.exec("ln $(mktemp) kept")["output"]
    session.output("mkdir t; ln $(TMPDIR=$PWD/t mktemp) kept")


@both_tiers
def test_an_interrupted_call_is_explained_only_with_a_broker(session):
    ran = session.run(f"{PYTHON} -Sc 'import os; raise OSError(4, os.strerror(4))'")
    assert bool(ran["notices"]) == (ran["sandbox"]["tier"] == "brokered")


PAIR = """
import os, socket, sys
near, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
near.send(b"one"), near.send(b"two")
print(far.recv(9), far.recv(9), os.get_blocking(far.fileno()), far.get_inheritable())
for reach in (lambda: near.sendto(b"x", sys.argv[1]), lambda: near.connect(sys.argv[1])):
    try:
        reach(), near.send(b"x")
    except OSError:
        pass
"""


@pytest.mark.parametrize("wrapper", [(), NO_USER_NAMESPACES], ids=["namespaces", "brokered"])
def test_datagram_sockets_on_an_older_kernel(wrapper, shared_daemons, root, workspace):
    daemon = shared_daemons(wrapper, CORRAL_LANDLOCK_MAX_ABI="6")
    script = f"{PYTHON} -S {put(workspace / 'pair.py', PAIR)} {root}/log"
    with (
        closing(daemon.connect()) as client,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as log,
    ):
        log.bind(f"{root}/log")
        for trace in (True, False):
            session = daemon.session(client, cwd=str(workspace), trace=trace)
            assert session.output(script) == "b'one' b'two' False False\n"
        with pytest.raises(BlockingIOError):
            log.recv(1, socket.MSG_DONTWAIT)
        on_host(script, workspace, daemon.env)
        assert log.recv(1, socket.MSG_DONTWAIT) == b"x"

        alone = f"{PYTHON} -Sc 'import socket as s; s.socket(s.AF_UNIX, s.SOCK_DGRAM)'"
        assert "Use SOCK_STREAM" in session.exec(alone)["output"]
        assert session.run("touch f; ./f")["notices"] == []


def test_a_script_with_crlf_is_not_called_missing(daemon, workspace):
    put(workspace / "build", "#!/bin/sh\r\n").chmod(0o755)
    ran = daemon.cli("run", "--", "./build", cwd=workspace)
    assert ran.returncode == 127 and "its interpreter was not found" in ran.stderr
    assert "command not found" in daemon.cli("run", "--", "./absent", cwd=workspace).stderr


def test_a_descriptor_of_the_callers_is_explained(daemon, workspace):
    env = {**daemon.env, "CORRAL_SOCKET": str(daemon.socket)}
    ran = on_host(f"{CORRAL} run -- cat <(echo a)", workspace, env)
    assert ran.returncode == 1 and "only stdin, stdout and stderr" in ran.stderr


def test_a_person_hears_that_a_server_was_ended(daemon, workspace):
    env = {**daemon.env, "CORRAL_SOCKET": str(daemon.socket)}
    command = shlex.quote(f"{CORRAL} run -- sh -c 'sleep 600 &'")
    ran = on_host(f"script -qec {command} /dev/null", workspace, env)
    assert "To keep it, add --session NAME" in ran.stdout


@both_tiers
def test_no_grant_is_proposed_that_would_not_help(session):
    saved = session.call(
        "tool.call", call_id="long", name="exec_command", arguments={"cmd": "seq 99999"}
    )
    [log] = re.findall(r"/\S+\.log", saved["output"])
    for script in (f"rm {log}", "touch /dev/null"):
        ran = session.run(script)
        assert ran["exit_code"] and not any(denial["grant"] for denial in ran["denials"]), script
