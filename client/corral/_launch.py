"""Starts a daemon that owes nothing to the client that started it."""

import fcntl
import os
import select
import socket
import subprocess
import sys

from .errors import CorralError

DIED = "the daemon exited as it started; `corral serve` shows why"

# Forking is unsafe in a client with threads, so a bare interpreter does it. Its exit hands the
# daemon to init, which leaves no zombie. Ignored and blocked signals would outlast the exec.
_DETACH = """
import _signal, os, sys
if os.fork():
    os._exit(0)
os.setsid()
for number in _signal.valid_signals():
    if _signal.getsignal(number) == _signal.SIG_IGN:
        _signal.signal(number, _signal.SIG_DFL)
_signal.pthread_sigmask(_signal.SIG_SETMASK, ())
os.execv(sys.argv[1], sys.argv[1:])
"""


def daemon_command() -> list[str]:
    # -P keeps the current folder, which may be a workspace, off the import path.
    return [sys.executable, "-P", "-m", "corral_daemon"]


def start_shared(path: str, patience: float) -> None:
    """Returns once a daemon listens on `path`: this one, or the winner of a race."""
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as ready:
        try:
            _spawn(["--socket", path, "--on-demand", "--ready-fd"], writer)
        finally:
            os.close(writer)
        poll = select.poll()
        poll.register(ready, select.POLLIN)
        if not poll.poll(patience * 1000):
            raise CorralError("start_failed", f"the daemon was not ready in {patience:g} seconds")
        answer = ready.read(select.PIPE_BUF).decode(errors="replace").strip()
    if answer != "ready":
        raise CorralError("start_failed", f"cannot start the daemon: {answer}" if answer else DIED)


def start_private() -> socket.socket:
    """The only connection to a new daemon, which exits when it closes."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        _spawn(["--private-fd"], theirs.fileno())
        return ours.dup()


def _spawn(flags: list[str], descriptor: int) -> None:
    """Starts the daemon with `descriptor` as the value of the last flag."""
    # In a client with a closed standard stream it may be below 3, where /dev/null goes.
    passed = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
    try:
        subprocess.run(
            [sys.executable, "-I", "-S", "-c", _DETACH, *daemon_command(), *flags, str(passed)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[passed],
            cwd="/",
            start_new_session=True,
            check=False,
        )
    except OSError as error:
        raise CorralError("start_failed", f"cannot start the daemon: {error}") from error
    finally:
        os.close(passed)
