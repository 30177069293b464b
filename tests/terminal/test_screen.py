"""The emulated screen, and real programs on it."""

import ctypes
import re
import subprocess
import sys
import time

import pytest

from harness import NO_USER_NAMESPACES, PYTHON, UNPRIVILEGED, RpcError, until


def show(session, cmd, wait_for, **arguments):
    ran = session.run(cmd, tty=True, screen=True, wait_for=wait_for, **arguments)
    assert ran["waited_until"] == "match", ran["output"]
    return ran


def press(session, id, keys, wait_for):
    ran = session.write(id, keys, screen=True, wait_for=wait_for)["exec"]
    assert ran["waited_until"] == "match", ran["output"]
    return ran


@pytest.mark.parametrize(
    "host", [(), UNPRIVILEGED, NO_USER_NAMESPACES], ids=["own", "user", "broker"]
)
def test_vim_edits_a_file(shared_daemons, host, workspace):
    session = shared_daemons(host).session(cwd=str(workspace))
    (workspace / "notes").write_text("first\nsecond\n")
    opened = show(session, "vim -u NONE -N -i NONE notes", "^~")
    assert opened["output"].splitlines()[:3] == ["first", "second", "~"]
    id = opened["process_id"]
    edited = press(session, id, "jAn 漢字\x1b:set ruler\r", r"2,\d")
    assert edited["output"].splitlines()[:2] == ["first", "secondn 漢字"]
    assert edited["screen"]["cursor"][0] == 1
    assert session.write(id, ":wq\r", yield_time_ms=30_000)["exec"]["exit_code"] == 0
    assert (workspace / "notes").read_text() == "first\nsecondn 漢字\n"
    session.call("session.close")


def test_less_pages_and_searches(session):
    first = show(session, "seq 500 >numbers; less numbers", "^numbers")
    assert first["output"].splitlines()[:23] == [str(n) for n in range(1, 24)]
    id = first["process_id"]
    assert press(session, id, " ", "^46\n:")["output"].startswith("24\n25\n")
    assert press(session, id, "/^400\r", "^422\n:")["output"].startswith("400\n")
    assert "pass screen=true" in session.write(id, quiet_ms=1)["output"]
    assert session.write(id, "q", yield_time_ms=30_000)["exec"]["exit_code"] == 0


def test_top_shows_one_picture_however_often_it_draws(session):
    id = show(session, "top -d 0.1", r"PID +USER[\s\S]* top$")["process_id"]
    later = session.write(id, screen=True)["exec"]["output"]
    assert later.startswith("top - ") and later.count("load average") == 1
    press(session, id, "h", "Help for Interactive Commands")
    press(session, id, "q", "load average")
    assert session.write(id, "q", yield_time_ms=30_000)["exec"]["exit_code"] == 0


def test_a_python_repl(session):
    id = session.run(f"{PYTHON} -q", tty=True, wait_for="^>>> $")["process_id"]
    session.write(id, "def twice(n):\n    return n * 2\n\n", wait_for="^>>> $")
    assert "\n42\r\n" in session.write(id, "twice(21)\n", wait_for="^>>> $")["exec"]["output"]
    assert press(session, id, "twice('a')\n", "'aa'\n>>> $")["screen"]["cursor"][1] == 4


def test_the_result_says_that_it_is_a_screen(session):
    result = session.exec(r"printf 'wrong\e[2J\e[2;3Hright\e[5;1H'", tty=True, screen=True)
    assert result["exec"]["output"] == "\n  right"
    assert result["exec"]["screen"] == {"rows": 24, "cols": 80, "cursor": [4, 0]}
    assert "\nScreen: 24 rows, 80 columns, cursor at row 5, column 1\n" in result["output"]


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("seq 100000", "\n".join(map(str, range(99978, 100001)))),
        (r"printf 'old\n\e[22J\e[Hnew'", "new"),
        (r"printf 'main\e[?1049hother\e[?1049l'", "main"),
        (r"printf '\e(0lqk\e(B \e[31mred\177'", "┌─┐ red"),
        ("stty cols 5; printf 1234567", "12345\n67"),
    ],
    ids=["scrolled", "cleared into history", "alternate", "styles", "resized inside"],
)
def test_what_is_shown(session, script, expected):
    assert session.output(script, tty=True, screen=True).rstrip() == expected


def test_the_screen_stands_for_its_output_and_keeps_the_budget(session):
    # A terminal passes on a line's end separately, so that could come after the match.
    ran = show(session, "seq 1000 1019; printf 1020; cat", "1020", max_output_tokens=5)
    assert ran["omitted_bytes"] and "1010" not in ran["output"]
    assert session.write(ran["process_id"], quiet_ms=1)["exec"]["output"] == ""


def test_a_screen_needs_a_terminal(session, workspace):
    result = session.exec("touch ran", screen=True)
    assert result["status"] == "failed" and "tty=true" in result["output"]
    assert not (workspace / "ran").exists()
    with pytest.raises(RpcError, match="not_a_terminal"):
        session.call("process.screen", process_id=session.start("true"))


def test_the_screen_follows_a_resize_within_its_limit(session):
    id = session.start("sh", "-c", "printf 12345678; exec cat", tty=True, rows=5, cols=20)
    session.read_until(id, b"8")
    session.call("process.resize", process_id=id, rows=3, cols=5)
    shown = session.call("process.screen", process_id=id)
    assert shown == {"rows": 3, "cols": 5, "cursor": [1, 3], "lines": ["12345", "678"]}
    with pytest.raises(RpcError, match=r"1000.*cols"):
        session.call("process.resize", process_id=id, rows=3, cols=1001)
    huge = session.run("stty rows 60000 cols 60000; echo", tty=True, screen=True)["screen"]
    assert (huge["rows"], huge["cols"]) == (500, 1000)


ASK = r"""stty -echo -icanon; printf "$0"; IFS= read -rs -t "$2" -d "$1" r; echo "<${r#?}>" """


@pytest.mark.parametrize(
    ("query", "last", "answer"),
    [
        (r"\e[3;7H\e[6n", "R", b"<[3;7>"),
        (r"\e[c", "c", b"<[?62;22>"),
        (r"\e[18t", "t", b"<[8;24;80>"),
        (r"\e]11;?\a", "\a", b"<]11;rgb:0000/0000/0000>"),
        (r"\e]2;title\a\e[21t\e]52;c;?\a\e[5n", "n", b"<[0>"),  # No text is typed back.
    ],
)
def test_queries_are_answered(session, query, last, answer):
    id = session.start("bash", "-c", ASK, query, last, "20", tty=True)
    assert answer in session.read_until(id, b">\r\n")


def test_queries_are_left_to_a_real_terminal(session):
    id = session.start("bash", "-c", ASK, r"\e[6n", "R", "20", tty=True, relayed=True)
    session.read_until(id, b"[6n")
    session.call("process.write", process_id=id, data="\x1b[9;9R")
    assert b"<[9;9>" in session.read_until(id, b">\r\n")


def test_corral_run_with_no_terminal_has_its_queries_answered(daemon):
    script = r"read -rs -t 20 -d R -p $'\e[6n' r; echo status $?"
    with subprocess.Popen(["sleep", "60"], stdout=subprocess.PIPE) as silent:
        result = daemon.cli("run", "--tty", "--", "bash", "-c", script, stdin=silent.stdout)
        silent.kill()
    assert "status 0" in result.stdout


FLOODS = {
    "lines": r"b'a line of text\n'",
    "queries": r"b'\x1b[6n'",
    "repeats": r"b'\x1b[4ha\x1b[65535b'",
    "history": r"b'text\x1b[22J'",
    "endless string": r"b'\x1b]52;c;' + b'A' * 9999",
}


@pytest.mark.parametrize("flood", FLOODS)
def test_a_flood_stalls_nobody_and_fills_no_memory(daemon, session, open_session, flood):
    other = open_session()
    other.output("true", tty=True, wait_for="loaded")
    before = daemon.process.memory_info().rss
    script = f"import os, tty\ntty.setraw(0)\nwhile True: os.write(1, ({FLOODS[flood]}) * 1000)"
    id = session.start(sys.executable, "-c", script, tty=True)
    session.call("process.read", process_id=id, wait=30)
    for _ in range(20):
        assert other.output("printf fine") == "fine"
    assert session.call("process.screen", process_id=id)["rows"] == 24
    assert daemon.process.memory_info().rss - before < 24 << 20
    assert session.call("process.kill", process_id=id)["exit_code"] == 143


def test_a_client_that_does_not_read_still_pauses_its_terminal(daemon, workspace):
    session = daemon.session(cwd=str(workspace))
    argv = "yes", "\x1b[?25l" * 100
    session.start(*argv, tty=True, stream=True)
    [flooder] = until(lambda: daemon.descendants(*argv))

    def has_stopped():
        before = flooder.io_counters().write_chars
        time.sleep(0.2)
        return before and before == flooder.io_counters().write_chars

    until(has_stopped)
    assert flooder.io_counters().write_chars < 8 << 20
    session.client.close()


def test_the_emulator_is_loaded_only_for_a_terminal(start_daemon):
    daemon = start_daemon()
    session = daemon.session()

    def loaded():
        paths = " ".join(region.path for region in daemon.process.memory_maps())
        return set(re.findall("libghostty|_re2", paths))

    session.output("true")
    assert loaded() == set()
    session.output("true", tty=True)
    assert loaded() == {"libghostty"}


def test_our_declarations_are_the_librarys():
    from pyghostty._ffi import ffi, lib

    from corral_daemon.local.terminal import ghostty

    for prefix, members in (("OPT", ghostty.Option), ("DATA", ghostty.Data)):
        for member in members:
            assert getattr(lib, f"GHOSTTY_TERMINAL_{prefix}_{member.name}") == member
    ours = [
        kind for kind in ctypes.Structure.__subclasses__() if kind.__module__ == ghostty.__name__
    ]
    assert ours
    for kind in ours:
        name = f"Ghostty{kind.__name__}"
        assert ffi.sizeof(name) == ctypes.sizeof(kind)
        for field, _ in kind._fields_:
            assert ffi.offsetof(name, field) == getattr(kind, field).offset
