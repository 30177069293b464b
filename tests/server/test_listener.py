"""The daemon's socket."""

import stat
import subprocess
import sys


def serve(daemon, path):
    argv = [sys.executable, "-m", "corral_daemon", "--socket", path]
    return subprocess.run(argv, env=daemon.env, capture_output=True, text=True, timeout=60)


def test_the_socket_is_private(daemon):
    assert stat.S_IMODE(daemon.socket.stat().st_mode) == 0o600
    assert stat.S_IMODE(daemon.socket.parent.stat().st_mode) == 0o700


def test_a_second_daemon_leaves_the_first_alone(daemon):
    second = serve(daemon, daemon.socket)
    assert second.returncode == 1
    assert "already running" in second.stderr
    assert daemon.connect().call("hello")["pid"] == daemon.process.pid


def test_a_file_in_the_sockets_place_is_kept(daemon, root):
    (root / "notes").write_text("mine")
    assert "is not a socket" in serve(daemon, root / "notes").stderr
    assert (root / "notes").read_text() == "mine"
