import json
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness import until

HERE = Path(__file__).parent


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k)} = {toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value)


class Mock:
    def __init__(self, folder, tools, orders):
        self.folder = folder
        folder.mkdir()
        self.orders = {}
        self.order(tools, **orders)
        self.argv = [sys.executable, "-IS", str(HERE / "mock_server.py"), str(folder)]

    def table(self, **keys):
        return {"command": self.argv[0], "args": self.argv[1:], **keys}

    def order(self, tools=None, **orders):
        """A tool is a name, or its whole entry."""
        if tools is not None:
            schema = {"type": "object"}
            orders["tools"] = [
                {"name": tool, "inputSchema": schema} if isinstance(tool, str) else tool
                for tool in tools
            ]
        self.orders |= orders
        (self.folder / "next").write_text(json.dumps(self.orders))
        (self.folder / "next").rename(self.folder / "orders.json")

    def heard(self, method):
        log = self.folder / "log"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["method"] == method]

    def wait(self, method, count=1):
        until(lambda: len(self.heard(method)) >= count)
        return self.heard(method)[count - 1]

    def release(self, name="go"):
        (self.folder / name).touch()


@pytest.fixture
def daemon(shared_daemons):
    """One that has loaded the SDK already, and whose config no other folder's tests read."""
    return shared_daemons(CORRAL_TEST_FOLDER="mcp_client")


@pytest.fixture
def mock(root):
    def make(*tools, name="mock", **orders):
        return Mock(root / name, tools or ["echo"], orders)

    return make


@pytest.fixture
def configure(daemon):
    def write(servers, daemon=daemon):
        daemon.config.mkdir(parents=True, exist_ok=True)
        lines = (f"{json.dumps(name)} = {toml(table)}\n" for name, table in servers.items())
        (daemon.config / "config.toml").write_text("[mcp_servers]\n" + "".join(lines))

    write({})
    return write


@pytest.fixture
def connect(configure, open_session):
    """A session with these servers, whose tools are in the menu unless it says otherwise."""

    def open(servers, **settings):
        configure(servers)
        return open_session(**{"provider": {"tool_search": False}, **settings})

    return open


@pytest.fixture
def sdk_server(root):
    """Gives a server's table. Over HTTP it also gives the process, which a second call replaces."""
    with ExitStack() as stack, socket.create_server(("127.0.0.1", 0)) as listener:

        def start(transport, version):
            argv = [sys.executable, str(HERE / "sdk_server.py"), str(root)]
            if transport == "stdio":
                return {"command": argv[0], "args": [*argv[1:], "stdio", version]}, None
            fd = listener.fileno()
            child = stack.enter_context(subprocess.Popen([*argv, str(fd), version], pass_fds=[fd]))
            stack.callback(child.kill)
            return {
                "url": f"http://127.0.0.1:{listener.getsockname()[1]}/mcp",
                "bearer_token_env_var": "SAMPLE_TOKEN",
                "http_headers": {"X-Team": "blue"},
            }, child

        yield start
