"""The user units, and the daemon under systemd's own socket activator."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from harness import Client, Session, until

UNITS = Path(__file__).parents[2] / "systemd"
CORRAL = Path(sys.executable).with_name("corral")

pytestmark = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")


@contextmanager
def activated(root, *addresses, **variables):
    variables |= {"HOME": root / "home", "XDG_RUNTIME_DIR": root / "run"}
    flags = [f"--listen={address}" for address in addresses]
    flags += [f"--setenv={name}={value}" for name, value in variables.items()]
    argv = ["systemd-socket-activate", *flags, CORRAL, "serve"]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as manager:
        try:
            for _ in addresses:
                assert "Listening on" in manager.stderr.readline()
            yield manager
        finally:
            manager.terminate()


def test_the_units_are_valid(root):
    (root / ".local/bin").mkdir(parents=True)
    (root / ".local/bin/corral").symlink_to(CORRAL)
    env = {"PATH": os.environ["PATH"], "HOME": str(root), "XDG_RUNTIME_DIR": str(root)}
    argv = ["systemd-analyze", "--user", "verify", *UNITS.iterdir()]
    checked = subprocess.run(argv, env=env, capture_output=True, text=True)
    assert (checked.returncode, "corral" in checked.stderr) == (0, False), checked.stderr


def test_a_connection_starts_the_daemon_and_it_says_when_it_is_ready(root, workspace):
    path = root / "elsewhere.sock"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices:
        notices.bind(str(root / "notify"))
        notices.settimeout(60)
        with (
            activated(root, path, NOTIFY_SOCKET=root / "notify") as manager,
            closing(Client(path)) as client,
        ):
            assert notices.recv(100) == b"READY=1"
            assert client.call("daemon.status")["socket"] == str(path)
            session = Session(client, client.call("session.open", cwd=str(workspace))["session"])
            assert session.output("env | grep -cE 'LISTEN_|NOTIFY_' || true") == "0\n"
            connect = f"import socket; socket.socket(socket.AF_UNIX).connect({str(path)!r})"
            python = os.path.realpath(sys.executable)  # No PATH here leads to a venv in /tmp.
            assert "PermissionError" in session.run(f'{python} -c "{connect}"')["output"]
            client.call("daemon.stop")
            assert manager.wait(30) == 0
    assert path.is_socket()  # It is the manager's, for the next start.


def test_a_socket_with_no_path_is_refused(root):
    with activated(root, f"@{root}") as manager, closing(Client(f"\0{root}")):
        assert manager.wait(60) == 1
        assert "one ListenStream, a path" in manager.stderr.read()


def test_a_daemon_started_by_hand_leaves_the_managers_socket(root, start_daemon):
    first = start_daemon()
    first.socket.unlink()
    with socket.socket(socket.AF_UNIX) as managers:
        managers.bind(str(first.socket))
        managers.listen()
        first.process.terminate()
        until(lambda: first._child.poll() is not None)
        assert "already running" in first.cli("serve").stderr
        Client(first.socket).close()
