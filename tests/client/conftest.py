"""A scratch user for each test: a home, a workspace and a socket that nobody else has."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Queue

import msgpack
import psutil
import pytest

import corral
from corral.version import PROTOCOL, VERSION

PATIENCE = 30


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return value


class User:
    command = (sys.executable, "-m", "corral")

    def __init__(self, root):
        self.root = root
        self.workspace = root / "work"
        self.socket = root / "run/corral/daemon.sock"
        for name in ("work", "home", "run"):
            (root / name).mkdir(mode=0o700)
        self.env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("CORRAL_S", "CORRAL_IDLE", "XDG_"))
        }
        self.env.update(HOME=str(root / "home"), XDG_RUNTIME_DIR=str(root / "run"))

    def _options(self, options):
        env = {**self.env, **options.pop("env", {})}
        defaults = {"cwd": self.workspace, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        if "input" not in options:
            defaults["stdin"] = subprocess.DEVNULL
        return {**defaults, **options, "env": env}

    def corral(self, *arguments, **options):
        return subprocess.run([*self.command, *arguments], **self._options(options))

    @contextmanager
    def spawn(self, *argv, **options):
        with subprocess.Popen(argv, **self._options(options)) as process:
            try:
                yield process
            finally:
                process.kill()

    def start(self, *arguments, **options):
        return self.spawn(*self.command, *arguments, **options)

    def processes(self, *words):
        """The live processes that have this user's home and these words among their arguments."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                matches = set(words) <= set(process.cmdline())
                if matches and process.environ().get("HOME", "").startswith(self.env["HOME"]):
                    found.append(process)
        return found

    def daemons(self):
        return self.processes("corral_daemon")

    def become(self, monkeypatch):
        for name in os.environ.keys() - self.env.keys() - {"PYTEST_CURRENT_TEST"}:
            monkeypatch.delenv(name)
        for name in ("HOME", "XDG_RUNTIME_DIR"):
            monkeypatch.setenv(name, self.env[name])
        monkeypatch.chdir(self.workspace)


@contextmanager
def scratch_user():
    # Not in /tmp, which the sandbox replaces.
    user = User(Path(tempfile.mkdtemp(prefix="corral-", dir="/var/tmp")))
    try:
        yield user
    finally:
        for daemon in user.daemons():
            with suppress(psutil.NoSuchProcess):
                daemon.terminate()
        wait_until(lambda: not user.daemons())
        shutil.rmtree(user.root)


@pytest.fixture
def until():
    return wait_until


@pytest.fixture
def newcomer(monkeypatch):
    """A user with no daemon."""
    with scratch_user() as user:
        user.become(monkeypatch)
        yield user


@pytest.fixture(scope="module")
def regular():
    with scratch_user() as user:
        yield user


@pytest.fixture
def user(regular, monkeypatch):
    """A user whose daemon lasts for the test module, in a new workspace."""
    regular.workspace = Path(tempfile.mkdtemp(dir=regular.root))
    regular.become(monkeypatch)
    return regular


@pytest.fixture
def client(user):
    with corral.connect() as client:
        yield client


@pytest.fixture
def session(client):
    with client.session() as session:
        yield session


class MockDaemon:
    """Plays what the real daemon cannot: another version, or one that makes requests.

    `answers` maps a method to its result, or to a function of the params that gives it. Other
    requests, and the client's responses, go to `received`.
    """

    def __init__(self, path):
        self.path = path
        self.answers = {"hello": {"protocol": PROTOCOL, "version": VERSION, "pid": 0}}
        self.methods = []
        self.received = Queue()
        self.exit_after = None
        self._sending = threading.Lock()
        self._connection = None
        path.parent.mkdir(mode=0o700)
        self._listener = socket.create_server(str(path), family=socket.AF_UNIX)
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def send(self, *message):
        with self._sending:
            self._connection.sendall(msgpack.packb(message))

    def next(self):
        return self.received.get(timeout=PATIENCE)

    def hang_up(self):
        with suppress(OSError, AttributeError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self.hang_up()
        self._thread.join()

    def _serve(self):
        with self._listener, suppress(OSError):
            while True:
                self._connection = self._listener.accept()[0]
                with self._connection, suppress(ConnectionError):
                    if not self._converse():
                        self._listener.close()
                        return

    def _converse(self):
        unpacker = msgpack.Unpacker()
        while data := self._connection.recv(65536):
            unpacker.feed(data)
            for message in unpacker:
                method = message[2] if message[0] == 0 else None
                self.methods.append(method)
                if method in self.answers:
                    answer = self.answers[method]
                    result = answer(*message[3]) if callable(answer) else answer
                    self.send(1, message[1], None, result)
                else:
                    self.received.put(message)
                if method and method == self.exit_after:
                    return False
        return True


@pytest.fixture
def mock(newcomer):
    daemon = MockDaemon(newcomer.socket)
    yield daemon
    daemon.close()
