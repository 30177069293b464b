"""`corral attach`, in a real tmux."""

import re
import subprocess

import pytest

from harness import PYTHON, RpcError, until


class Person:
    """Sits at a shell, in a tmux server of the test's own."""

    def __init__(self, daemon, socket):
        self._socket = socket
        self._env = daemon.env | {"CORRAL_SOCKET": str(daemon.socket), "LANG": "C.UTF-8"}
        self.tmux("new-session", "-d", "-x", "100", "-y", "30", "PS1='me$ ' sh")

    def tmux(self, *argv):
        argv = ["tmux", "-S", self._socket, "-f", "/dev/null", *argv]
        return subprocess.check_output(argv, env=self._env, text=True)

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def corral(self, arguments):
        self.press(f"{PYTHON} -m corral {arguments}; echo status $?", "Enter")

    def sees(self, text):
        return until(lambda: text in (shown := self.tmux("capture-pane", "-p")) and shown)

    def flags(self):
        names = "#{alternate_on}#{keypad_cursor_flag}#{mouse_any_flag}#{wrap_flag}#{cursor_flag}"
        return self.tmux("display-message", "-p", names).strip()


@pytest.fixture
def person(daemon, root):
    person = Person(daemon, root / "tmux")
    yield person
    person.tmux("kill-server")


@pytest.fixture
def shell(session):
    return session.run("PS1='agent$ ' sh", tty=True, wait_for=r"agent\$ ")["process_id"]


def size_of(session, id):
    shown = session.call("process.screen", process_id=id)
    return shown["rows"], shown["cols"]


def test_watch_take_over_and_hand_back(daemon, session, person, shell):
    session.write(shell, "echo before$((1+1))\n", wait_for="before2")
    person.corral(f"attach {shell}")
    person.sees("before2")
    session.write(shell, "echo live$((1+2))\n", wait_for="live3")
    assert "watching" in person.sees("live3")

    person.press("stty size", "Enter")
    assert "you have taken over" in person.sees("29 100")
    refused = session.write(shell, "echo intruder\n")
    assert refused["status"] == "failed" and "taken over" in refused["output"]
    read = session.write(shell, wait_for="29 100")
    assert "has taken over" in read["output"] and "intruder" not in read["output"]
    waiting = session.send("process.write", process_id=shell, data="echo late$((2+2))\n")
    person.tmux("resize-window", "-x", "60", "-y", "20")
    until(lambda: size_of(session, shell) == (19, 60))
    assert not session.client.answered(waiting)

    person.press("echo last$((2+3))", "Enter", "C-]")
    assert "detached" in person.sees("status 0")
    session.read_until(shell, b"late4")
    session.read_until(shell, b"last5")
    assert session.write(shell, "stty size\n", wait_for="24 80")["exec"]["waited_until"] == "match"
    assert daemon.records(type="takeover", process_id=shell)


def test_a_watcher_sends_no_key(session, person, shell):
    person.corral(f"attach --watch {shell}")
    person.sees("agent$")
    person.press("exit", "Enter", "C-c")
    person.sees("status 0")
    ran = session.write(shell, quiet_ms=50)["exec"]
    assert (ran["exit_code"], ran["output"]) == (None, "")


def test_vim_is_taken_over_and_the_terminal_restored(session, person, workspace):
    (workspace / "f").write_text("one\ntwo\n")
    vim = "vim -u NONE -N -i NONE -c 'set mouse=a number' f; echo bye; exit 7"
    id = session.run(vim, tty=True, screen=True, wait_for="2 two")["process_id"]
    person.corral(f"attach {id}")
    person.sees("2 two")
    assert re.search(r"\[38;5;\d+m  1 ", person.tmux("capture-pane", "-pe"))
    until(lambda: person.flags() == "11001")
    person.press("Down", "A", "!")
    person.sees("two!")
    until(lambda: person.flags() == "11101")
    person.press("Escape", ":wq", "Enter")
    assert "bye\ncorral: process" in person.sees("exited with code 7")
    assert person.flags() == "00011"
    assert (workspace / "f").read_text() == "one\ntwo!\n"


def test_only_text_and_colour_reach_the_person(session, person, shell):
    person.corral(f"attach {shell}")
    person.sees("agent$")
    session.write(shell, r"printf '\033]2;%s\007\033[6nend%s\n' planted 1" + "\n", wait_for="end1")
    assert "watching" in person.sees("end1")  # An answer from tmux would have taken over.
    assert "planted" not in person.tmux("display-message", "-p", "#{pane_title}")


def test_corral_run_on_a_real_terminal_gets_one_answer(person, workspace):
    (workspace / "ask").write_text(
        r"stty -echo -icanon; printf '\e[6n'; read -d R _; read -t .3 -d R _ || echo only once"
    )
    person.press(f"cd {workspace}", "Enter")
    person.corral("run --tty -- bash ask")
    assert "only once" in person.sees("status 0")


def test_one_holder_at_a_time_until_its_connection_closes(daemon, session, shell):
    first, second = daemon.connect(), daemon.connect()
    first.send("terminal.take", process_id=shell)
    first.call("terminal.resize", process_id=shell, rows=5, cols=50)
    with pytest.raises(RpcError, match="taken_over"):
        second.call("terminal.take", process_id=shell)
    with pytest.raises(RpcError, match="not_taken"):
        second.call("terminal.type", process_id=shell, data=b"x")
    session.call("process.resize", process_id=shell, rows=7, cols=70)
    assert size_of(session, shell) == (5, 50)
    first.close()
    until(lambda: size_of(session, shell) == (7, 70))


def test_what_cannot_be_attached(daemon, session, shell):
    cases = {
        7: "Unknown process",
        session.live("sleep 60"): "without tty",
        shell: "needs a terminal",
    }
    for id, cause in cases.items():
        result = daemon.cli("attach", id)
        assert result.returncode == 1 and cause in result.stderr
