"""`corral run` on a real terminal."""

import os
import select
import shlex
import socket
import tempfile
import termios
from contextlib import contextmanager
from pathlib import Path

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


@pytest.mark.parametrize("flags", [[], ["--tty"], ["--session", "asked"]], ids=str)
def test_it_asks_about_a_host(flags, user, screen):
    with socket.create_server(("127.0.0.2", 0)) as server:
        port = server.getsockname()[1]
        curl = f"curl -sS --noproxy '' 127.0.0.2:{port}; echo ended $?"
        argv = (*user.command, "run", *flags, "--", "sh", "-c", curl)
        for typed in (b"n", b"a", None):
            with on(screen, user, *argv) as process:
                if typed:
                    screen.expect(b"[N]o: ")
                    screen.type(typed if screen.is_raw() else typed + b"\n")
                if typed != b"n":
                    with server.accept()[0] as connection:
                        connection.recv(4096)
                        connection.sendall(b"HTTP/1.0 200 OK\r\n\r\nreached")
                    screen.expect(b"reached")
                screen.expect(b"ended")
                assert process.wait() == 0


@pytest.mark.parametrize(("typed", "status"), [(b"y\n", 0), (b"\n", 1), (b"\x03", 1)])
def test_it_offers_to_run_again_with_a_denied_path(typed, status, user, screen):
    outside = Path(tempfile.mkdtemp(dir=user.root))
    with on(screen, user, *user.command, "run", "--", "touch", outside / "a") as process:
        screen.expect(f"with --write {outside}?".encode())
        screen.type(typed)
        assert process.wait() == status
    assert (outside / "a").exists() == (status == 0)
