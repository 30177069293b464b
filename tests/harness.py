"""A real daemon in a scratch home, and a client that knows only the wire protocol."""

import contextlib
import itertools
import json
import os
import select
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import msgpack
import psutil

# The same user, seen as an ordinary one with no capabilities.
UNPRIVILEGED = ["bwrap", "--dev-bind", "/", "/", "--unshare-user", "--uid", "1000", "--gid", "1000"]
NO_USER_NAMESPACES = [*UNPRIVILEGED, "--disable-userns"]
PYTHON = shlex.quote(sys.executable)
# What a daemon runs from, if that lies in /tmp. A wrapper that replaces /tmp must bind these back.
INSTALLED_IN_TMP = sorted(
    folder
    for folder in map(os.path.realpath, {Path(__file__).parents[1], sys.prefix, sys.base_prefix})
    if folder.startswith("/tmp/")
)
# NAME=VALUE words, for every daemon's own process and not for its sessions.
_BENEATH = dict(
    word.split("=", 1) for word in shlex.split(os.environ.get("TEST_DAEMON_VARIABLES", ""))
)
# What a daemon with no session may keep open, by part of its name. tests/undo sees undo's go.
# SQLite keeps the descriptor of each connection that closed beside another, for the next.
_WARM = {
    "inotify": 17,
    "/mountinfo": 1,
    "corral-filter": 16,  # Each seccomp program is compiled once, when it is first needed.
    "/protection/": 8,
    "/corral/writable": 1,  # A thread tidies it up just after the start.
    "/checkpoints/running/": 8,
    "/store.db-": 3,
    "/store.db": 100,
}


class RpcError(Exception):
    def __init__(self, error):
        super().__init__(f"{error['code']}: {error['message']}")
        self.code, self.message = error["code"], error["message"]


def until(condition, seconds=20):
    """Poll until `condition` gives something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


class Client:
    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(60)
        try:
            self.socket.connect(str(path))
        except OSError:
            self.socket.close()
            raise
        self.events = []
        self.requests = []  # From the daemon: (id, method, params).
        self.handlers = {}  # By method. Each answers a request at once.
        self._ids = itertools.count(1)
        self._answers = {}
        self._unpacker = msgpack.Unpacker(max_buffer_size=1 << 30)

    def send(self, method, /, **params):
        id = next(self._ids)
        self.socket.sendall(msgpack.packb([0, id, method, [params]]))
        return id

    def reply(self, id, result=None, error=None):
        self.socket.sendall(msgpack.packb([1, id, error, result]))

    def pump(self):
        data = self.socket.recv(1 << 20)
        if not data:
            raise EOFError
        self._unpacker.feed(data)
        for kind, *rest in self._unpacker:
            if kind == 1:
                assert rest[0] not in self._answers, "a request was answered twice"
                self._answers[rest[0]] = rest[1:]
            elif kind == 2:
                self.events.append(rest[1][0])
            elif rest[1] in self.handlers:
                self.reply(rest[0], self.handlers[rest[1]](rest[2][0]))
            else:
                self.requests.append((rest[0], rest[1], rest[2][0]))

    def answer(self, id):
        while id not in self._answers:
            self.pump()
        error, result = self._answers[id]
        if error:
            raise RpcError(error)
        return result

    def answered(self, id, within=0.0):
        deadline = time.monotonic() + within
        while id not in self._answers:
            if not select.select([self.socket], [], [], max(deadline - time.monotonic(), 0))[0]:
                break
            self.pump()
        return id in self._answers

    def call(self, method, /, **params):
        return self.answer(self.send(method, **params))

    def event(self, type, **fields):
        """Wait for the first event with these fields."""
        wanted = {"type": type, **fields}.items()
        while not (found := [event for event in self.events if wanted <= event.items()]):
            self.pump()
        return found[0]

    def request(self):
        """Wait for the daemon's next request."""
        while not self.requests:
            self.pump()
        return self.requests.pop(0)

    def close(self):
        self.socket.close()


class Session:
    _calls = itertools.count(1)

    def __init__(self, client, id):
        self.client, self.id = client, id

    def send(self, method, /, **params):
        return self.client.send(method, session=self.id, **params)

    def call(self, method, /, **params):
        return self.client.answer(self.send(method, **params))

    def begin(self, name, arguments, call_id=None, **params):
        call_id = call_id or f"call-{next(self._calls)}"
        return self.send("tool.call", call_id=call_id, name=name, arguments=arguments, **params)

    def tool(self, name, arguments, **params):
        return self.client.answer(self.begin(name, arguments, **params))

    def exec(self, cmd, **arguments):
        return self.tool("exec_command", {"cmd": cmd, "yield_time_ms": 30_000, **arguments})

    def run(self, cmd, **arguments):
        """The `exec` part of a command's result."""
        result = self.exec(cmd, **arguments)
        assert result["status"] == "completed", result["output"]
        return result["exec"]

    def output(self, cmd, **arguments):
        """The output of a command that must succeed."""
        ran = self.run(cmd, **arguments)
        assert ran["exit_code"] == 0, ran["output"]
        return ran["output"]

    def live(self, cmd, **arguments):
        """The id of a command that must still be running."""
        ran = self.run(cmd, yield_time_ms=0, **arguments)
        assert ran["exit_code"] is None, ran["output"]
        return ran["process_id"]

    def write(self, process_id, chars="", **arguments):
        return self.tool("write_stdin", {"session_id": process_id, "chars": chars, **arguments})

    def start(self, *argv, **params):
        return self.call("process.start", argv=argv, **params)["process_id"]

    def read_until(self, process_id, wanted, **params):
        data = b""
        while wanted not in data:
            read = self.call(
                "process.read", process_id=process_id, offset=len(data), wait=30, **params
            )
            data += read["data"]
            assert wanted in data or not read["eof"], data
        return data


class Daemon:
    """`root` holds its home, its socket and the default workspace."""

    def __init__(self, root: Path, wrapper=(), **variables):
        self.root, self.home, self.workspace = root, root / "home", root / "ws"
        self.socket = root / "run/corral/daemon.sock"
        self.config = self.home / ".config/corral"
        self.state = self.home / ".local/state/corral"
        for folder in (self.home, self.workspace):
            folder.mkdir(exist_ok=True)
        self.env = {
            "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
            "HOME": str(self.home),
            "XDG_RUNTIME_DIR": str(root / "run"),
            **variables,
        }
        self._clients = []
        ready, write = os.pipe()
        with open(ready) as reader:
            argv = [*wrapper, sys.executable, "-m", "corral_daemon", "--ready-fd", str(write)]
            self._child = subprocess.Popen(argv, env=_BENEATH | self.env, pass_fds=[write], cwd="/")
            os.close(write)
            assert reader.readline() == "ready\n"
        self.process = psutil.Process(self.connect().call("hello")["pid"])

    def connect(self):
        self._clients.append(Client(self.socket))
        return self._clients[-1]

    def session(self, client=None, **settings):
        client = client or self.connect()
        settings = {"cwd": str(self.workspace), "env": self.env, **settings}
        return Session(client, client.call("session.open", **settings)["session"])

    def descendants(self, *argv):
        """The live processes beneath the daemon, or those of them with this command line."""
        found = []
        for process in self.process.children(recursive=True):
            try:
                if process.status() != psutil.STATUS_ZOMBIE and process.cmdline()[
                    : len(argv)
                ] == list(argv):
                    found.append(process)
            except psutil.NoSuchProcess:
                continue
        return found

    def descriptors(self):
        """What it has open, but for the few that keep a workspace warm for undo."""
        names = []
        for fd in Path(f"/proc/{self.process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                names.append(os.readlink(fd).partition(":[")[0])
        allowed, found = dict(_WARM), []
        for name in names:
            kind = next((part for part in allowed if part in name), None)
            if allowed.get(kind):
                allowed[kind] -= 1
            else:
                found.append(name)
        return found

    def cli(self, *argv, **options):
        """Run the `corral` command against this daemon."""
        env = {**self.env, "CORRAL_SOCKET": str(self.socket)}
        options = {"cwd": self.workspace, "env": env, "stdin": subprocess.DEVNULL, **options}
        argv = [sys.executable, "-m", "corral", *map(str, argv)]
        return subprocess.run(argv, capture_output=True, text=True, timeout=100, **options)

    def records(self, **fields):
        """The audit records with these fields, up to those of the last call that was answered."""
        # A record is written just after its answer, and so before the next one.
        with contextlib.closing(Client(self.socket)) as client:
            client.call("hello")
        lines = (self.state / "audit.jsonl").read_text().split("\n")[:-1]
        return [record for record in map(json.loads, lines) if fields.items() <= record.items()]

    def log(self):
        return (self.state / "daemon.log").read_text()

    def stop(self):
        for client in self._clients:
            client.close()
        if self._child.poll() is None and is_alive(self.process):
            with contextlib.suppress(psutil.NoSuchProcess):  # It was on its way out already.
                self.process.terminate()
        self._child.wait(30)
        assert "Traceback" not in self.log(), self.log()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
