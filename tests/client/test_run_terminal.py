"""`corral run` on a real terminal."""

import os
import select
import shlex
import termios
from contextlib import contextmanager

import pytest


class Screen:
    def __init__(self, master, terminal):
        self.master, self.terminal = master, terminal
        self._unread = b""

    def type(self, keys):
        os.write(self.master, keys)

    def expect(self, text):
        while text not in self._unread:
            assert select.select([self.master], [], [], 30)[0], self._unread
            self._unread += os.read(self.master, 4096)
        self._unread = self._unread.partition(text)[2]

    def is_raw(self):
        return not termios.tcgetattr(self.terminal)[3] & termios.ICANON


@pytest.fixture
def screen():
    master, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (31, 97))
    yield Screen(master, terminal)
    os.close(master)
    os.close(terminal)


@contextmanager
def on(screen, user, *argv):
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), screen.terminal)
    with user.spawn("setsid", "--ctty", *argv, **streams) as process:
        yield process


def test_tty_is_raw_follows_the_size_and_is_restored(user, screen):
    before = termios.tcgetattr(screen.terminal)
    script = (
        "trap 'stty size' WINCH; stty size; until read -t 0; do sleep 0.02; done;"
        "read line; echo got $line; exec sleep 600"
    )
    with on(screen, user, *user.command, "run", "--tty", "--", "bash", "-c", script) as process:
        screen.expect(b"31 97\r\n")
        assert screen.is_raw()
        termios.tcsetwinsize(screen.terminal, (40, 120))
        screen.expect(b"40 120\r\n")
        screen.type(b"keys\r")
        screen.expect(b"got keys\r\n")
        screen.type(b"\x03")
        assert process.wait() == 130
    assert termios.tcgetattr(screen.terminal) == before


def test_the_terminal_is_restored_when_the_daemon_is_lost(newcomer, screen):
    argv = "run", "--tty", "--", "sh", "-c", "echo ready; sleep 600"
    with on(screen, newcomer, *newcomer.command, *argv) as process:
        screen.expect(b"ready")
        assert screen.is_raw()
        newcomer.daemons()[0].kill()
        assert process.wait() == 125
    assert not screen.is_raw()


def test_tty_needs_no_terminal_here(user):
    result = user.corral("run", "--tty", "--", "sh", "-c", "test -t 0 && wc -c", input=b"ab\n")
    assert (result.returncode, result.stdout) == (0, b"ab\r\n3\r\n")


@pytest.mark.parametrize("flags", [(), ("--tty",)])
def test_a_background_job_runs_on_and_gets_its_input_in_front(user, screen, flags):
    inner = "echo running; touch ran; read line; echo got $line"
    job = shlex.join([*user.command, "run", *flags, "--", "bash", "-c", inner])
    script = f"{job} & until [ -e ran ]; do sleep 0.02; done; read; jobs; fg >/dev/null"
    with on(screen, user, "bash", "-mc", script) as shell:
        screen.expect(b"running\r")
        assert not screen.is_raw()
        screen.type(b"\n")
        screen.expect(b"Running")
        screen.type(b"keys\n")
        screen.expect(b"got keys")
        assert shell.wait() == 0
