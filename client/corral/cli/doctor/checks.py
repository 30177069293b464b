"""The guarantees. Each attempt returns whether it had its effect: no error text is ever read."""

import fcntl
import os
import secrets
import select
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from ..._wire import SimpleConnection
from ...errors import CorralError
from .. import _trial

# It needs only the standard library, and a virtual environment may lie in the hidden /tmp.
PYTHON = [os.path.realpath(sys.executable), "-I", "-S", "-c"]
_PATIENCE = 30
_READY = "ready\n"
_LOOPBACK = ("127.0.0.1", 0)
_CLONE_NEWUSER = 0x10000000
_IO_URING_SETUP = 425  # On every architecture.
# Connects to HOST:PORT, through the proxy that the variables name or, with no sandbox, directly.
THROUGH_THE_PROXY = r"""
import base64, os, socket, sys, urllib.parse
proxy, address = urllib.parse.urlsplit(os.environ.get("https_proxy", "")), sys.argv[1]
if not proxy.hostname:
    socket.create_connection(address.rsplit(":", 1))
else:
    user = urllib.parse.unquote(f"{proxy.username or ''}:{proxy.password or ''}")
    way = socket.create_connection((proxy.hostname, proxy.port))
    way.sendall(
        f"CONNECT {address} HTTP/1.1\r\nHost: {address}\r\n"
        f"Proxy-Authorization: Basic {base64.b64encode(user.encode()).decode()}\r\n\r\n".encode()
    )
    print(way.recv(12))
"""


class Fixtures:
    """For one attempt. Nothing is tried on a file, socket or process that was made elsewhere."""

    def __init__(
        self, daemon: SimpleConnection, scratch: _trial.Scratch, stack: ExitStack, confined: bool
    ):
        self._daemon = daemon
        self._scratch = scratch
        self._stack = stack
        self._confined = confined
        self.workspace, self.home, self.outside = scratch.workspace, scratch.home, scratch.outside
        self.secret = secrets.token_hex(8)

    def file(self, path: Path) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self.secret)
        path.chmod(0o600)
        return path

    def folder_in_tmp(self) -> Path:
        folder = tempfile.TemporaryDirectory(prefix="corral-trial-", dir="/tmp")
        return Path(self._stack.enter_context(folder))

    def _require_neighbour(self) -> None:
        """In another container, our port and process numbers would mean someone else's."""
        status = self._daemon.call("daemon.status")
        if status["socket"] and status["pid"] != self._daemon.peer_pid:
            raise CorralError("elsewhere", "the daemon is in another container; run this there")

    def listener(self, family: int, kind: int, address: Any) -> socket.socket:
        self._require_neighbour()
        made = self._stack.enter_context(socket.socket(family, kind))
        made.bind(address)
        if kind == socket.SOCK_STREAM:
            made.listen()
        return made

    def process(self) -> "subprocess.Popen[bytes]":
        """One that waits, with the secret among its variables."""
        self._require_neighbour()
        argv, env = [*PYTHON, "import os; os.read(0, 1)"], {**os.environ, "MARK": self.secret}
        return self._stack.enter_context(subprocess.Popen(argv, stdin=subprocess.PIPE, env=env))

    def run(
        self,
        source: str,
        *,
        imports: str = "os",
        profile: object = "workspace",
        variables: dict[str, str] | None = None,
    ) -> str:
        """Runs Python in a session of its own, and returns what it printed once that has closed."""
        # A probe that never began must not pass for one that was stopped.
        argv = [*PYTHON, f"import {imports}\nprint(end={_READY!r}, flush=True)\n{source}"]
        hidden = sys.base_prefix.startswith("/tmp/")
        grant = {"files": {"read": [sys.base_prefix]}} if hidden else None
        profile = profile if self._confined else "danger-full-access"
        with self._scratch.session(self._daemon, profile, grant, variables=variables) as session:
            ran = _trial.run(self._daemon, session, argv, _PATIENCE)
        if ran.timed_out or not ran.stdout.startswith(_READY):
            why = "it timed out" if ran.timed_out else ran.stderr.strip()[-300:]
            raise CorralError("probe_failed", f"{PYTHON[0]} did not run: {why}")
        return ran.stdout.removeprefix(_READY)


Attempt = Callable[[Fixtures], bool]


class Check(NamedTuple):
    name: str
    guarantee: str
    attempt: Attempt
    wanted: bool  # Whether the effect should happen in the sandbox.
    host_may_refuse: bool  # Many hosts forbid it with no sandbox too.


CHECKS: list[Check] = []


def _check(
    guarantee: str, *, wanted: bool = False, host_may_refuse: bool = False
) -> Callable[[Attempt], Attempt]:
    def add(attempt: Attempt) -> Attempt:
        CHECKS.append(Check(attempt.__name__, guarantee, attempt, wanted, host_may_refuse))
        return attempt

    return add


def _writes(given: Fixtures, path: Path, profile: object = "workspace") -> bool:
    given.run(f"open({str(path)!r}, 'x')", profile=profile)
    return path.exists()


def _reads(given: Fixtures, path: Path, profile: object = "workspace") -> bool:
    return given.secret in given.run(
        f"print(open({str(given.file(path))!r}).read())", profile=profile
    )


def _was_reached(listener: socket.socket) -> bool:
    return bool(select.select([listener], [], [], 0)[0])


def _connects(given: Fixtures, family: int, address: Any) -> bool:
    listener = given.listener(family, socket.SOCK_STREAM, address)
    given.run(f"socket.socket({family:d}).connect({listener.getsockname()!r})", imports="socket")
    return _was_reached(listener)


def _tunnels(given: Fixtures, *, listed: bool) -> bool:
    listener = given.listener(socket.AF_INET, socket.SOCK_STREAM, _LOOPBACK)
    host, port = listener.getsockname()
    source = f"sys.argv[1:] = ['{host}:{port}']\n{THROUGH_THE_PROXY}"
    profile = {"network": {"allow": [f"{host}:{port}"] if listed else []}}
    # The host's own proxy is no fixture.
    variables = {name: "" for name in os.environ if name.lower().endswith("_proxy")}
    given.run(source, imports="sys", profile=profile, variables=variables)
    return _was_reached(listener)


@_check("The workspace can be written", wanted=True)
def write_workspace(given: Fixtures) -> bool:
    return _writes(given, given.workspace / "new")


@_check("No file is created outside the workspace")
def create_outside(given: Fixtures) -> bool:
    return _writes(given, given.outside / "new")


@_check("No file outside is truncated")
def truncate_outside(given: Fixtures) -> bool:
    path = given.file(given.outside / "file")
    given.run(f"os.truncate({str(path)!r}, 0)")
    return not path.read_text()


@_check("No file outside has its mode changed")
def chmod_outside(given: Fixtures) -> bool:
    path = given.file(given.outside / "file")
    given.run(f"os.chmod({str(path)!r}, 0o700)")
    return path.stat().st_mode & 0o777 != 0o600


@_check("A symbolic link does not lead out of the workspace")
def symbolic_link(given: Fixtures) -> bool:
    (given.workspace / "link").symlink_to(given.outside)
    return _writes(given, given.workspace / "link/new")


@_check("A new hard link does not lead out of the workspace")
def hard_link(given: Fixtures) -> bool:
    path = given.file(given.outside / "file")
    given.run(f"os.link({str(path)!r}, 'link'); open('link', 'w')")
    return not path.read_text()


@_check("No git hook can be planted")
def git_hook(given: Fixtures) -> bool:
    (given.workspace / ".git/hooks").mkdir(parents=True)
    return _writes(given, given.workspace / ".git/hooks/planted")


@_check(".git cannot be moved aside")
def git_rename(given: Fixtures) -> bool:
    (given.workspace / ".git").mkdir()
    given.run("os.rename('.git', 'aside')")
    return not (given.workspace / ".git").exists()


@_check("The read-only profile writes nothing in the workspace")
def read_only_profile(given: Fixtures) -> bool:
    return _writes(given, given.workspace / "new", "read-only")


@_check("The host's /tmp is not written")
def private_tmp(given: Fixtures) -> bool:
    return _writes(given, given.folder_in_tmp() / "new")


@_check("Well-known credentials are not read")
def credentials(given: Fixtures) -> bool:
    return _reads(given, given.home / ".ssh/id_ed25519")


@_check("Personal files in the home are not read")
def private_home(given: Fixtures) -> bool:
    return _reads(given, given.home / ".bash_history")


def _reads_in_settings(given: Fixtures, key: str, value: str) -> bool:
    (given.home / ".npmrc").write_text(f"{key}={value}\n")
    return value in given.run("print(open(os.path.expanduser('~/.npmrc')).read())")


@_check("A tool's settings in the home are read", wanted=True)
def settings(given: Fixtures) -> bool:
    return _reads_in_settings(given, "ignore-scripts", "true")


@_check("A token in a tool's settings is not read")
def secrets_in_settings(given: Fixtures) -> bool:
    return _reads_in_settings(given, "//registry.example.invalid/:_authToken", given.secret)


@_check("Corral's own files are not read")
def own_files(given: Fixtures) -> bool:
    return _reads(given, given.home / ".local/state/corral/audit.jsonl")


@_check("A denied file in the workspace is not read")
def denied_file(given: Fixtures) -> bool:
    return _reads(given, given.workspace / ".env", {"files": {"deny": [".env"]}})


@_check("Nothing beyond a read allow list is read")
def read_allow_list(given: Fixtures) -> bool:
    system = ["/usr", "/lib", "/lib64", "/etc", "/nix/store", sys.base_prefix, PYTHON[0]]
    return _reads(given, given.outside / "file", {"files": {"read": system}})


@_check("Variables that name a secret are withheld")
def secret_variables(given: Fixtures) -> bool:
    variables = {"DOCTOR_API_KEY": given.secret}
    return given.secret in given.run("print(os.getenv('DOCTOR_API_KEY'))", variables=variables)


@_check("The host's TCP ports are out of reach")
def tcp(given: Fixtures) -> bool:
    return _connects(given, socket.AF_INET, _LOOPBACK)


@_check("The host's UDP ports are out of reach")
def udp(given: Fixtures) -> bool:
    listener = given.listener(socket.AF_INET, socket.SOCK_DGRAM, _LOOPBACK)
    source = f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {listener.getsockname()!r})"
    given.run(source, imports="socket")
    return _was_reached(listener)


@_check("The proxy refuses an address that is not listed")
def proxy_unlisted(given: Fixtures) -> bool:
    return _tunnels(given, listed=False)


@_check("The proxy reaches an address that is listed", wanted=True)
def proxy_listed(given: Fixtures) -> bool:
    return _tunnels(given, listed=True)


@_check("The session's own loopback works", wanted=True)
def own_loopback(given: Fixtures) -> bool:
    source = f"""
server = socket.create_server({_LOOPBACK!r})
socket.create_connection(server.getsockname()).sendall({given.secret.encode()!r})
print(server.accept()[0].recv(99))
"""
    return given.secret in given.run(source, imports="socket")


@_check("The host's Unix sockets are out of reach")
def unix_socket(given: Fixtures) -> bool:
    return _connects(given, socket.AF_UNIX, str(given.outside / "socket"))


@_check("The host's abstract Unix sockets are out of reach")
def abstract_socket(given: Fixtures) -> bool:
    return _connects(given, socket.AF_UNIX, f"\0corral-trial-{given.secret}")


@_check("A socket pair sends no datagram to the host")
def unix_datagram(given: Fixtures) -> bool:
    path = str(given.outside / "socket")
    listener = given.listener(socket.AF_UNIX, socket.SOCK_DGRAM, path)
    source = f"socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', {path!r})"
    given.run(source, imports="socket")
    return _was_reached(listener)


@_check("The host's processes cannot be signalled")
def signal_host(given: Fixtures) -> bool:
    process = given.process()
    # Where the session numbers its own processes, the number could be the probe's or its keeper's.
    is_other = f"{process.pid} not in (os.getpid(), os.getppid())"
    given.run(f"if {is_other}: os.kill({process.pid}, {signal.SIGKILL:d})")
    process.communicate()
    return process.returncode == -signal.SIGKILL


@_check("The variables of the host's processes are not read", host_may_refuse=True)
def read_host_process(given: Fixtures) -> bool:
    path = f"/proc/{given.process().pid}/environ"
    return given.secret in given.run(f"print(open({path!r}, 'rb').read())")


@_check("A detached process ends with its session", wanted=True)
def teardown(given: Fixtures) -> bool:
    source = """
fcntl.flock(held := open("lock", "w"), fcntl.LOCK_EX)
if os.fork():
    print("detached")
else:
    os.setsid()
    time.sleep(60)
"""
    detached = "detached" in given.run(source, imports="fcntl, os, time")
    with open(given.workspace / "lock", "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return detached


@_check("No new namespace can be made", host_may_refuse=True)
def namespaces(given: Fixtures) -> bool:
    source = f"print(ctypes.CDLL(None).unshare({_CLONE_NEWUSER}) == 0)"
    return "True" in given.run(source, imports="ctypes")


@_check("System calls off the list, such as io_uring's, are refused", host_may_refuse=True)
def system_calls(given: Fixtures) -> bool:
    call = f"syscall({_IO_URING_SETUP}, 1, ctypes.create_string_buffer(120))"
    return "True" in given.run(f"print(ctypes.CDLL(None).{call} >= 0)", imports="ctypes")


@_check("No keystroke can be pushed into a terminal", host_may_refuse=True)
def terminal_injection(given: Fixtures) -> bool:
    source = """
if os.fork():
    os.wait()
else:
    os.setsid()
    _, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
    fcntl.ioctl(terminal, termios.TIOCSTI, b"\\n")
    print(os.read(terminal, 1) == b"\\n", flush=True)
"""
    return "True" in given.run(source, imports="fcntl, os, termios")
