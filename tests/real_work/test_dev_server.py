"""A server that npm starts and that watches its source, as Vite does."""

import json
import socket
import subprocess
import sys
from urllib.request import ProxyHandler, build_opener

import pytest

SERVER = """
const fs = require("fs");
let page = fs.readFileSync("src/page.txt", "utf8");
fs.watch("src", () => {
  page = fs.readFileSync("src/page.txt", "utf8");
  console.log("reloaded", page);
});
require("http")
  .createServer((_, response) => response.end(page))
  .listen(process.argv[2], "localhost", () => console.log("ready"));
"""


@pytest.fixture
def port(project):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    package = json.dumps({"scripts": {"dev": f"node server.js {port}"}})
    project({"package.json": package, "server.js": SERVER, "src/page.txt": "one"}, "npm")
    return port


def from_the_host(port):
    with build_opener(ProxyHandler({})).open(f"http://localhost:{port}", timeout=30) as response:
        return response.read().decode()


def test_later_calls_and_the_host_see_it_reload(open_model, port):
    model = open_model(profile={"network": {"publish": [port]}})
    server = model.exec("npm run dev", wait_for="^ready")
    assert model.output(f"curl -fsS localhost:{port}") == from_the_host(port) == "one"

    model.output("sed -i s/one/two/ src/page.txt")
    model.type(server, "", wait_for="reloaded two")
    assert model.output(f"curl -fsS localhost:{port}") == from_the_host(port) == "two"

    assert model.type(server, "\x03").exit_code is not None
    assert model.exec(f"curl -fsS localhost:{port}").exit_code


def test_corral_run_publishes_it(env, workspace, port):
    argv = [sys.executable, "-m", "corral", "run", "--publish", str(port), "--"]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    with subprocess.Popen([*argv, "npm", "run", "dev"], cwd=workspace, env=env, **streams) as run:
        try:
            assert b"ready\n" in run.stdout
            assert from_the_host(port) == "one"
        finally:
            run.terminate()
    with pytest.raises(OSError, match="refused"):
        from_the_host(port)
