"""Which shell runs a script, and the variables that it starts with."""

import os

import pytest


@pytest.mark.parametrize(
    ("users", "wanted", "expected"),
    [
        (None, "", "bash"),
        ("/bin/sh", "", "sh"),
        ("/usr/bin/fish", "", "bash"),
        ("/absent/bash", "", "bash"),
        ("/bin/sh", "bash", "bash"),
        ("/bin/bash", "/bin/sh", "sh"),
        ("/bin/bash", "fish", "sh"),
        ("/bin/bash", "python3", "sh"),
    ],
)
def test_the_choice_of_shell(open_session, daemon, users, wanted, expected):
    session = open_session(env=daemon.env | ({"SHELL": users} if users else {}))
    assert os.path.basename(session.output("printf $0", shell=wanted)) == expected


def test_a_program_in_the_workspace_cannot_pose_as_the_shell(session, workspace):
    (workspace / "bash").write_text("#!/bin/sh\necho impostor")
    (workspace / "bash").chmod(0o755)
    assert session.output("echo real", shell=str(workspace / "bash")) == "real\n"


def test_a_models_commands_are_plain(open_session, daemon, tty):
    session = open_session(env=daemon.env | {"TERM": "xterm", "LANG": "", "MINE": "a=b c"})
    script = 'printf %s "$TERM|$NO_COLOR|$COLORTERM|$LANG|$PAGER|$MINE"'
    term = "xterm-256color|1" if tty else "dumb|"
    assert session.output(script, tty=tty) == f"{term}||C.UTF-8|cat|a=b c"


def test_a_command_knows_its_session_and_call(session):
    arguments = {"cmd": "echo $CORRAL_SESSION_ID $CORRAL_TOOL_CALL_ID"}
    result = session.tool("exec_command", arguments, call_id="mine")
    assert result["exec"]["output"] == f"{session.id} mine\n"


def test_umask(open_session):
    assert open_session(umask=0o027).output("umask") == "0027\n"


def test_no_signal_is_ignored_or_blocked(session, tty):
    id = session.start("grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status", tty=tty)
    session.call("process.wait", process_id=id)
    masks = session.call("process.read", process_id=id)["data"].split()[1::2]
    assert [int(mask, 16) & (2**31 - 1) for mask in masks] == [0, 0]


@pytest.fixture
def with_login(open_session, daemon, root, workspace):
    def with_login(script):
        (root / "home").mkdir()
        (root / "home/.profile").write_text(script)
        path = f"{workspace}/tools:/usr/bin:/bin"
        return open_session(env={"HOME": str(root / "home"), "PATH": path, "SHELL": "/bin/bash"})

    return with_login


def test_login_is_opt_in(with_login, workspace):
    session = with_login("export PATH=/bin")
    given = f"{workspace}/tools:/usr/bin:/bin\n"
    assert session.output("echo $PATH") == given
    assert session.output("echo $PATH", login=True) == "/bin\n"
    assert session.output("echo $PATH") == given


def test_login_files_run_once_and_unseen(with_login, workspace):
    session = with_login(
        "echo banner; export RUN=$(cat /proc/sys/kernel/random/uuid); sleep 600 &\n"
        "cd /; export LINES_OF='a\nb' API_KEY=hush TERM=xterm PAGER=less"
    )
    script = 'echo "$LINES_OF|$API_KEY|$TERM|$PAGER|$PWD|${RUN:?}"'
    first = session.output(script, login=True)
    assert first.startswith(f"a\nb||dumb|cat|{workspace}|")
    assert session.output(script, login=True) == first
    assert [event["type"] for event in session.client.events].count("exec.begin") == 2
    assert session.call("process.list")["processes"] == []


def test_a_broken_login_is_explained(with_login):
    session = with_login("exit 9")
    result = session.exec("true", login=True)
    assert result["status"] == "failed"
    assert "exited with code 9" in result["output"]
    session.output("true")


def test_a_login_that_hangs_can_be_cancelled(with_login, tree):
    session = with_login(tree.script)
    call = session.begin("exec_command", {"cmd": "true", "login": True}, "login")
    tree.grown()
    session.call("tool.cancel", call_id="login")
    assert not tree.survivors()
    assert session.client.answer(call)["status"] == "aborted"


@pytest.mark.parametrize("shell", ["bash", "sh", "zsh"])
def test_a_script_longer_than_the_kernel_lets_one_argument_be(shell, session, workspace):
    text = "é $1 `a` \\ \"'\n" * 60_000
    script = f"cat >long <<'END'\n{text}END\necho \"${{0##*/}} $#\"; exit 3"
    ran = session.run(script, shell=shell)
    assert (ran["exit_code"], ran["output"]) == (3, f"{shell} 0\n")
    assert (workspace / "long").read_text() == text
