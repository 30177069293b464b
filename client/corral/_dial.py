"""Finds the daemon that a client should talk to, and starts one if need be.

The daemon is shared, and outlives the client that starts it, so it must take nothing from that
client: not its signal settings, its folder or, above all, a sandbox that the client runs in.
Every `corral run` imports this, so what only a start needs is imported there.
"""

import _socket  # `socket` would bring enum and selectors.
import os
import sys
import time

from . import paths
from ._wire import SimpleConnection
from .errors import CorralError
from .version import PROTOCOL, VERSION

Hello = dict[str, object]

PATIENCE = 60.0
# What a client sees of a daemon that is on its way out.
EXITING = ("disconnected", "stopping")
_DIED = "the daemon exited as it started; `corral serve` shows why"

# Forking is unsafe in a client with threads, so a bare interpreter does it. Its exit hands the
# daemon to init, which leaves no zombie. Ignored and blocked signals would outlast the exec.
_DETACH = """
import os, signal, sys
if os.fork():
    os._exit(0)
os.setsid()
for number in signal.valid_signals():
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, signal.SIG_DFL)
signal.pthread_sigmask(signal.SIG_SETMASK, ())
os.execv(sys.argv[1], sys.argv[1:])
"""


def dial(
    socket: str | None = None, *, private: bool = False, start: bool = True
) -> SimpleConnection:
    """A connection to a daemon of this version."""
    if private:
        return _private()
    if start and not is_confined():
        return _shared(socket or paths.socket_path())
    # A daemon started from inside a sandbox would pass that sandbox on to everyone's commands.
    if found := find(socket):
        daemon, hello = found
        if _is_current(hello):
            return daemon
        daemon.socket.close()
        raise _other_version(hello)
    if start:
        return _private()
    raise not_running(socket)


def find(socket: str | None = None) -> tuple[SimpleConnection, Hello] | None:
    """A connection to the running daemon, of any version, and its `hello`. Starts nothing."""
    if not is_confined():
        return _reach(socket or paths.socket_path())
    if not is_named(socket):
        return None
    try:
        return _reach(socket or paths.socket_path())
    except CorralError as error:
        if isinstance(error.__cause__, PermissionError):  # The sandbox hides it.
            return None
        raise


def running_daemon() -> SimpleConnection | None:
    """For commands that only look. Another version will do, if it speaks this protocol."""
    found = find()
    if found is None:
        return None
    daemon, hello = found
    if hello.get("protocol") != PROTOCOL:
        with daemon:
            raise _other_version(hello)
    return daemon


def require_daemon() -> SimpleConnection:
    daemon = running_daemon()
    if daemon is None:
        raise not_running()
    return daemon


def is_named(socket: str | None = None) -> bool:
    return bool(socket or os.environ.get("CORRAL_SOCKET"))


def not_running(socket: str | None = None) -> CorralError:
    if is_confined() and not is_named(socket):
        message = "no daemon is in reach: a confined client uses only one that CORRAL_SOCKET names"
    else:
        message = f"no daemon is running on {socket or paths.socket_path()}"
    return CorralError("not_running", message)


def _other_version(hello: Hello) -> CorralError:
    return CorralError(
        "version_mismatch",
        f"the daemon (pid {hello.get('pid')}) is version {hello.get('version')} and this client is "
        f"{VERSION}. Run `corral stop`, which ends its sessions, and try again; or set "
        "CORRAL_SOCKET to another path to run both",
    )


def _is_current(hello: Hello) -> bool:
    return (hello.get("protocol"), hello.get("version")) == (PROTOCOL, VERSION)


def _shared(path: str) -> SimpleConnection:
    deadline = time.monotonic() + PATIENCE
    # A client older than the installed package starts a daemon of another version every time.
    replacements_left = 2
    pause = 0.0
    while time.monotonic() < deadline:
        if found := _reach(path):
            daemon, hello = found
            if _is_current(hello):
                return daemon
            with daemon:
                if not (replacements_left and _stop_if_idle(daemon)):
                    raise _other_version(hello)
            replacements_left -= 1
        else:
            _start_shared(path)
            time.sleep(pause)
            pause = 0.05
    raise CorralError("start_failed", f"no daemon came to answer on {path}")


def _private() -> SimpleConnection:
    """The only connection to a new daemon, which exits when it closes."""
    import socket

    ours, theirs = socket.socketpair()
    with ours, theirs:
        _spawn(["--private-fd"], theirs.fileno())
        daemon = SimpleConnection(ours.dup())
    if _greet(daemon) is None:
        raise CorralError("start_failed", _DIED)
    return daemon


def _stop_if_idle(daemon: SimpleConnection) -> bool:
    daemon.socket.settimeout(PATIENCE)
    try:
        if not daemon.call("daemon.stop", if_idle=True)["stopping"]:
            return False
        daemon.wait_closed()
    except CorralError as error:
        return error.code in EXITING
    return True


def _reach(path: str) -> tuple[SimpleConnection, Hello] | None:
    daemon = _connect(path)
    if daemon is None:
        return None
    hello = _greet(daemon)
    return None if hello is None else (daemon, hello)


def _connect(path: str) -> SimpleConnection | None:
    socket = None
    try:
        socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        socket.settimeout(None)
        socket.connect(path)
        credentials = socket.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    except OSError as error:
        if socket:
            socket.close()
        if isinstance(error, FileNotFoundError | ConnectionError):
            return None
        message = f"cannot connect to {path}: {error.strerror or error}"
        raise CorralError("connect_failed", message) from error
    pid, uid, _ = memoryview(credentials).cast("I")
    if uid != os.geteuid():
        socket.close()
        raise CorralError("wrong_user", f"{path} is served by another user (uid {uid})")
    return SimpleConnection(socket, pid)


def _greet(daemon: SimpleConnection) -> Hello | None:
    """The daemon's `hello`. Closes the connection if there is none."""
    daemon.socket.settimeout(PATIENCE)
    try:
        hello: Hello = daemon.call("hello")
    except BaseException as error:
        daemon.socket.close()
        if isinstance(error, CorralError) and error.code in EXITING:
            return None
        raise
    daemon.socket.settimeout(None)
    return hello


def daemon_command() -> list[str]:
    # -P keeps the current folder, which may be a workspace, off the import path.
    return [sys.executable, "-P", "-m", "corral_daemon"]


def _start_shared(path: str) -> None:
    """Returns once a daemon listens on `path`: this one, or the winner of a race."""
    import select

    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as ready:
        try:
            _spawn(["--socket", path, "--on-demand", "--ready-fd"], writer)
        finally:
            os.close(writer)
        poll = select.poll()
        poll.register(ready, select.POLLIN)
        if not poll.poll(PATIENCE * 1000):
            raise CorralError("start_failed", f"the daemon was not ready in {PATIENCE:g} seconds")
        answer = ready.read(select.PIPE_BUF).decode(errors="replace").strip()
    if answer != "ready":
        raise CorralError("start_failed", f"cannot start the daemon: {answer}" if answer else _DIED)


def _spawn(flags: list[str], descriptor: int) -> None:
    """Starts the daemon with `descriptor` as the value of the last flag."""
    import fcntl
    import subprocess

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


def umask() -> int:
    # os.umask reads only by writing, which other threads would see.
    return int(_status(b"Umask"), 8)


def is_confined() -> bool:
    return "CORRAL_SANDBOX" in os.environ or _status(b"NoNewPrivs") != b"0"


def _status(field: bytes) -> bytes:
    """What the kernel says of this process."""
    with open("/proc/self/status", "rb", buffering=0) as file:
        return file.read().partition(b"\n" + field + b":")[2].split(None, 1)[0]
