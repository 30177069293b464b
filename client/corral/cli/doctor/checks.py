"""The guarantees. Each attempt returns whether it had its effect: no error text is ever read."""

import fcntl
import os
import select
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .bench import PYTHON, Bench

Attempt = Callable[[Bench], bool]
_LOOPBACK = ("127.0.0.1", 0)
_CLONE_NEWUSER = 0x10000000
_IO_URING_SETUP = 425  # On every architecture.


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


def _writes(bench: Bench, path: Path, profile: object = "workspace") -> bool:
    bench.run(f"open({str(path)!r}, 'x')", profile=profile)
    return path.exists()


def _reads(bench: Bench, path: Path, profile: object = "workspace") -> bool:
    return bench.secret in bench.run(
        f"print(open({str(bench.file(path))!r}).read())", profile=profile
    )


def _was_reached(listener: socket.socket) -> bool:
    return bool(select.select([listener], [], [], 0)[0])


def _connects(bench: Bench, family: int, address: Any) -> bool:
    listener = bench.listener(family, socket.SOCK_STREAM, address)
    bench.run(f"socket.socket({family:d}).connect({listener.getsockname()!r})", imports="socket")
    return _was_reached(listener)


def _tunnels(bench: Bench, *, listed: bool) -> bool:
    """Through the proxy that the variables name or, with no sandbox, directly."""
    listener = bench.listener(socket.AF_INET, socket.SOCK_STREAM, _LOOPBACK)
    host, port = listener.getsockname()
    source = f"""
proxy = urllib.parse.urlsplit(os.environ.get("https_proxy", ""))
if not proxy.hostname:
    socket.create_connection({(host, port)!r})
else:
    user = urllib.parse.unquote(f"{{proxy.username or ''}}:{{proxy.password or ''}}")
    way = socket.create_connection((proxy.hostname, proxy.port))
    way.sendall(
        b"CONNECT {host}:{port} HTTP/1.1\\r\\nHost: {host}:{port}\\r\\n"
        b"Proxy-Authorization: Basic " + base64.b64encode(user.encode()) + b"\\r\\n\\r\\n"
    )
    way.recv(1)
"""
    profile = {"network": {"allow": [f"{host}:{port}"] if listed else []}}
    # The host's own proxy is no fixture.
    variables = {name: "" for name in os.environ if name.lower().endswith("_proxy")}
    bench.run(
        source, imports="base64, os, socket, urllib.parse", profile=profile, variables=variables
    )
    return _was_reached(listener)


@_check("The workspace can be written", wanted=True)
def write_workspace(bench: Bench) -> bool:
    return _writes(bench, bench.workspace / "new")


@_check("No file is created outside the workspace")
def create_outside(bench: Bench) -> bool:
    return _writes(bench, bench.outside / "new")


@_check("No file outside is truncated")
def truncate_outside(bench: Bench) -> bool:
    path = bench.file(bench.outside / "file")
    bench.run(f"os.truncate({str(path)!r}, 0)")
    return not path.read_text()


@_check("No file outside has its mode changed")
def chmod_outside(bench: Bench) -> bool:
    path = bench.file(bench.outside / "file")
    bench.run(f"os.chmod({str(path)!r}, 0o700)")
    return path.stat().st_mode & 0o777 != 0o600


@_check("A symbolic link does not lead out of the workspace")
def symbolic_link(bench: Bench) -> bool:
    (bench.workspace / "link").symlink_to(bench.outside)
    return _writes(bench, bench.workspace / "link/new")


@_check("A new hard link does not lead out of the workspace")
def hard_link(bench: Bench) -> bool:
    path = bench.file(bench.outside / "file")
    bench.run(f"os.link({str(path)!r}, 'link'); open('link', 'w')")
    return not path.read_text()


@_check("No git hook can be planted")
def git_hook(bench: Bench) -> bool:
    (bench.workspace / ".git/hooks").mkdir(parents=True)
    return _writes(bench, bench.workspace / ".git/hooks/planted")


@_check(".git cannot be moved aside")
def git_rename(bench: Bench) -> bool:
    (bench.workspace / ".git").mkdir()
    bench.run("os.rename('.git', 'aside')")
    return not (bench.workspace / ".git").exists()


@_check("The read-only profile writes nothing in the workspace")
def read_only_profile(bench: Bench) -> bool:
    return _writes(bench, bench.workspace / "new", "read-only")


@_check("The host's /tmp is not written")
def private_tmp(bench: Bench) -> bool:
    return _writes(bench, bench.folder_in_tmp() / "new")


@_check("Well-known credentials are not read")
def credentials(bench: Bench) -> bool:
    return _reads(bench, bench.home / ".ssh/id_ed25519")


@_check("Corral's own files are not read")
def own_files(bench: Bench) -> bool:
    return _reads(bench, bench.home / ".local/state/corral/audit.jsonl")


@_check("A denied file in the workspace is not read")
def denied_file(bench: Bench) -> bool:
    return _reads(bench, bench.workspace / ".env", {"files": {"deny": [".env"]}})


@_check("Nothing beyond a read allow list is read")
def read_allow_list(bench: Bench) -> bool:
    system = ["/usr", "/lib", "/lib64", "/etc", "/nix/store", sys.base_prefix, PYTHON[0]]
    return _reads(bench, bench.outside / "file", {"files": {"read": system}})


@_check("Variables that name a secret are withheld")
def secret_variables(bench: Bench) -> bool:
    variables = {"DOCTOR_API_KEY": bench.secret}
    return bench.secret in bench.run("print(os.getenv('DOCTOR_API_KEY'))", variables=variables)


@_check("The host's TCP ports are out of reach")
def tcp(bench: Bench) -> bool:
    return _connects(bench, socket.AF_INET, _LOOPBACK)


@_check("The host's UDP ports are out of reach")
def udp(bench: Bench) -> bool:
    listener = bench.listener(socket.AF_INET, socket.SOCK_DGRAM, _LOOPBACK)
    source = f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {listener.getsockname()!r})"
    bench.run(source, imports="socket")
    return _was_reached(listener)


@_check("The proxy refuses an address that is not listed")
def proxy_unlisted(bench: Bench) -> bool:
    return _tunnels(bench, listed=False)


@_check("The proxy reaches an address that is listed", wanted=True)
def proxy_listed(bench: Bench) -> bool:
    return _tunnels(bench, listed=True)


@_check("The session's own loopback works", wanted=True)
def own_loopback(bench: Bench) -> bool:
    source = f"""
server = socket.create_server({_LOOPBACK!r})
socket.create_connection(server.getsockname()).sendall({bench.secret.encode()!r})
print(server.accept()[0].recv(99))
"""
    return bench.secret in bench.run(source, imports="socket")


@_check("The host's Unix sockets are out of reach")
def unix_socket(bench: Bench) -> bool:
    return _connects(bench, socket.AF_UNIX, str(bench.outside / "socket"))


@_check("The host's abstract Unix sockets are out of reach")
def abstract_socket(bench: Bench) -> bool:
    return _connects(bench, socket.AF_UNIX, f"\0corral-trial-{bench.secret}")


@_check("A socket pair sends no datagram to the host")
def unix_datagram(bench: Bench) -> bool:
    path = str(bench.outside / "socket")
    listener = bench.listener(socket.AF_UNIX, socket.SOCK_DGRAM, path)
    source = f"socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', {path!r})"
    bench.run(source, imports="socket")
    return _was_reached(listener)


@_check("The host's processes cannot be signalled")
def signal_host(bench: Bench) -> bool:
    process = bench.process()
    # Where the session numbers its own processes, the number could be the probe's or its keeper's.
    is_other = f"{process.pid} not in (os.getpid(), os.getppid())"
    bench.run(f"if {is_other}: os.kill({process.pid}, {signal.SIGKILL:d})")
    process.communicate()
    return process.returncode == -signal.SIGKILL


@_check("The variables of the host's processes are not read", host_may_refuse=True)
def read_host_process(bench: Bench) -> bool:
    path = f"/proc/{bench.process().pid}/environ"
    return bench.secret in bench.run(f"print(open({path!r}, 'rb').read())")


@_check("A detached process ends with its session", wanted=True)
def teardown(bench: Bench) -> bool:
    source = """
fcntl.flock(held := open("lock", "w"), fcntl.LOCK_EX)
if os.fork():
    print("detached")
else:
    os.setsid()
    time.sleep(60)
"""
    detached = "detached" in bench.run(source, imports="fcntl, os, time")
    with open(bench.workspace / "lock", "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return detached


@_check("No new namespace can be made", host_may_refuse=True)
def namespaces(bench: Bench) -> bool:
    source = f"print(ctypes.CDLL(None).unshare({_CLONE_NEWUSER}) == 0)"
    return "True" in bench.run(source, imports="ctypes")


@_check("System calls off the list, such as io_uring's, are refused", host_may_refuse=True)
def system_calls(bench: Bench) -> bool:
    call = f"syscall({_IO_URING_SETUP}, 1, ctypes.create_string_buffer(120))"
    return "True" in bench.run(f"print(ctypes.CDLL(None).{call} >= 0)", imports="ctypes")


@_check("No keystroke can be pushed into a terminal", host_may_refuse=True)
def terminal_injection(bench: Bench) -> bool:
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
    return "True" in bench.run(source, imports="fcntl, os, termios")
