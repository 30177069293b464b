"""Where pyghostty is not installed, only the screen view is missing."""

import os
import re
import site
import subprocess
import sys
import venv
from pathlib import Path
from subprocess import PIPE

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral_daemon.base.errors import Refusal
from corral_daemon.local.terminal.fallback import CursorTracker
from corral_daemon.local.terminal.ghostty import Emulator
from harness import PYTHON, RpcError

REMEDY = "pip install pyghostty==0.1.3"
INSTALLED = [entry for folder in site.getsitepackages() for entry in Path(folder).glob("*")]
GHOSTTY = [entry for entry in INSTALLED if entry.name.startswith("pyghostty")]


@pytest.fixture
def packages(root):
    """The site-packages of an environment that has all that this one has, but pyghostty."""
    venv.create(root / "venv", symlinks=True)
    [folder] = root.glob("venv/lib/python*/site-packages")
    for entry in set(INSTALLED) - set(GHOSTTY):
        (folder / entry.name).symlink_to(entry)
    trial = subprocess.run([root / "venv/bin/python", "-c", "import pyghostty"], stderr=PIPE)
    assert b"No module named 'pyghostty'" in trial.stderr
    return folder


@pytest.fixture
def daemon(start_daemon, root, packages):
    return start_daemon(["sh", "-c", f'exec {root}/venv/bin/python "$@"'])


def test_a_repl_works(session):
    id = session.run(f"{PYTHON} -q", tty=True, wait_for="^>>> $")["process_id"]
    assert "\n42\r\n" in session.write(id, "6 * 7\n", wait_for="^>>> $")["exec"]["output"]
    assert session.write(id, "exit(3)\n", yield_time_ms=30_000)["exec"]["exit_code"] == 3


def test_corral_run_has_its_queries_answered(daemon):
    script = r"printf 'one\ntwo'; read -rs -t 20 -d R -p $'\e[6n' r; echo status $? ${r#?}"
    with subprocess.Popen(["sleep", "60"], stdout=PIPE) as silent:
        result = daemon.cli("run", "--tty", "--", "bash", "-c", script, stdin=silent.stdout)
        silent.kill()
    assert "status 0 [2;4" in result.stdout


def test_every_way_to_the_screen_names_the_remedy(daemon, session):
    id = session.run("echo up; cat", tty=True, wait_for="up")["process_id"]
    for result in (session.write(id, screen=True), session.exec("true", tty=True, screen=True)):
        assert result["status"] == "failed" and REMEDY in result["output"]
    with pytest.raises(RpcError, match=f"no_screen.*{REMEDY}"):
        session.call("process.screen", process_id=id)
    with pytest.raises(RpcError, match=f"no_screen.*{REMEDY}"):
        session.call("process.expect", process_id=id, pattern="up", screen=True)
    with pytest.raises(RpcError, match=f"no_screen.*{REMEDY}"):
        session.client.call("terminal.watch", process_id=id)
    main, terminal = os.openpty()
    with open(main), open(terminal):
        argv = [sys.executable, "-m", "corral", "attach", str(id)]
        env = daemon.env | {"CORRAL_SOCKET": str(daemon.socket)}
        attach = subprocess.run(argv, env=env, stdin=terminal, stdout=terminal, stderr=PIPE)
    assert attach.returncode == 1 and REMEDY in attach.stderr.decode()
    assert session.write(id, "still\n", wait_for="still")["exec"]["waited_until"] == "match"


def test_a_call_for_the_screen_sends_and_starts_nothing(session, workspace):
    id = session.live("cat", tty=True)
    session.exec("touch ran", tty=True, screen=True)
    session.write(id, "lost\n", screen=True)
    with pytest.raises(RpcError, match="no_screen"):
        session.call("process.expect", process_id=id, data="lost\n", quiet=0, screen=True)
    assert "lost" not in session.write(id, "next\n", wait_for="next")["exec"]["output"]
    assert not (workspace / "ran").exists()


def test_the_remedy_needs_no_restart(session, packages):
    assert REMEDY in session.exec("printf shown", tty=True, screen=True)["output"]
    for entry in GHOSTTY:
        (packages / entry.name).symlink_to(entry)
    assert session.output("printf shown", tty=True, screen=True) == "shown"


def test_another_release_is_not_loaded(session, packages):
    (packages / "pyghostty-9.0.dist-info").mkdir()
    (packages / "pyghostty-9.0.dist-info/METADATA").write_text("Name: pyghostty\nVersion: 9.0\n")
    refused = session.exec("true", tty=True, screen=True)["output"]
    assert re.search(f"version 9.0.*{REMEDY}", refused)


@pytest.mark.parametrize("flood", [r"b'\x1b[6n'", r"b'\x1b]52;c;' + b'A' * 9999"])
def test_a_flood_stalls_nobody(session, flood):
    script = f"import os, tty\ntty.setraw(0)\nwhile True: os.write(1, ({flood}) * 1000)"
    id = session.start(sys.executable, "-c", script, tty=True)
    session.call("process.read", process_id=id, wait=30)
    for _ in range(20):
        assert session.output("printf fine") == "fine"
    assert session.call("process.kill", process_id=id)["exit_code"] == 143


PIECES = st.sampled_from(
    [
        *("word", "a line that is longer than a row", "é", "\r漢", "\r", "\n", "\r\n", "\b", "\a"),
        *("\x1b[A", "\x1b[2B", "\x1b[3C", "\x1b[2D", "\x1b[E", "\x1b[F", "\x1b[4G", "\x1b[2d"),
        *("\x1b[H", "\x1b[3;7H", "\x1b[999;999H", "\x1b[;5f", "\r\t", "\r\x1b7", "\x1b8"),
        *("\x1b[1;38:5:1m", "\x1b(B", "\x1b[?25l", "\x1b]2;title\a", f"\x1b]2;{'x' * 99}\x1b\\"),
        *("\x1b[6n", "\x1b[5n", "\x1b[c", "\x1b[>c", "\x1b[14t", "\x1b[18t", "\x1b[21t"),
        *("\x1b]10;?\a", "\x1b]11;?\x1b\\", "\x1b]52;c;?\a", "\x1b[?9999$p"),
    ]
)


@settings(deadline=None)
@given(st.lists(PIECES), st.integers(1, 200))
def test_the_answers_are_the_emulators_however_the_output_is_cut(pieces, size):
    data = "".join([*pieces, "\x1b[6n"]).encode()
    tracker = CursorTracker(5, 12, Refusal("no_screen", ""))
    answers = [tracker.feed(data[start : start + size]) for start in range(0, len(data), size)]
    assert b"".join(map(b"".join, answers)) == b"".join(Emulator(5, 12).feed(data))
