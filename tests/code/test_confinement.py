"""A script cannot reach the host's own rights, so a stand-in host runs Python in its place."""

import importlib.util
import shlex
import shutil
import socket
import tempfile
from pathlib import Path

import pytest

import corral_daemon
from harness import NO_USER_NAMESPACES, PYTHON
from sandbox.tools import HOSTS

STAND_IN = """
import json, os, sys
source = next(line for line in sys.stdin if line.startswith("run ")).split(" ", 2)[2]
def send(type, **fields):
    print(json.dumps({"type": type, **fields}), flush=True)
send("Started")
try:
    exec(json.loads(source)["source"])
except OSError as error:
    send("End", error=error.strerror, last=True)
send("End", error=None, last=True)
"""


def install(folder):
    """A copy of the daemon's package and of the engine, ahead of those that are installed."""
    shutil.copytree(Path(corral_daemon.__file__).parent, Path(folder, "corral_daemon"))
    shutil.copy(importlib.util.find_spec("_quickjs").origin, folder)


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-in")
    install(folder)
    (folder / "corral_daemon/handlers/code/host/main.py").write_text(STAND_IN)
    return str(folder)


@pytest.mark.parametrize("host", HOSTS)
def test_scripts_run_from_an_install_under_tmp(open_scripts, start_daemon, host):
    wrapper, variables = HOSTS[host]
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        install(Path(folder, "real"))
        Path(folder, "link").symlink_to("real")
        scripts = open_scripts(start_daemon(wrapper, **variables, PYTHONPATH=f"{folder}/link"))
        assert scripts.value("(await tools.exec_command({cmd: 'echo hi'})).output") == "hi\n"


@pytest.mark.parametrize("host", HOSTS)
def test_the_host_has_no_files_network_or_secrets(
    open_scripts, start_daemon, stand_in, workspace, host
):
    wrapper, variables = HOSTS[host]
    daemon = start_daemon(wrapper, **variables, PYTHONPATH=stand_in, PLAIN="private")
    scripts = open_scripts(daemon, profile="danger-full-access")
    (workspace / "file").write_text("private")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for action in (
            f"open('{workspace}/file').read()",
            f"import os; os.listdir('{daemon.home}')",
            f"open('{workspace}/new', 'w')",
            f"open('{stand_in}/corral_daemon/handlers/code/host/prelude.js', 'a')",
            f"import socket; socket.socket().connect({listener.getsockname()})",
        ):
            assert "unexpectedly" not in scripts.error(action)
            scripts.output(f"{PYTHON} -c {shlex.quote(action)}")
    (shown,) = scripts.texts("send('Text', text=str(os.environ))")
    assert "private" not in shown and str(daemon.home) not in shown


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("print('nonsense', flush=True)", "malformed"),
        ("send('Text', text=7)", "malformed"),
        ("send('Started')", "out of turn"),
        ("while True: os.write(1, bytes(1 << 20))", "too long"),
        ("send('Call', id=1, name='exec', input='\"1\"')", "may not make"),
        ("while True: send('Call', id=1, name='shared', input='{}')", "may not make"),
    ],
)
def test_a_host_that_breaks_the_protocol_is_ended(
    open_scripts, shared_daemons, stand_in, source, expected
):
    scripts = open_scripts(shared_daemons(PYTHONPATH=stand_in))
    assert expected in scripts.error(source)
    assert scripts.texts("send('Text', text='next')") == ["next"]


def test_no_script_runs_where_nothing_can_confine_it(open_scripts, start_daemon):
    daemon = start_daemon(NO_USER_NAMESPACES, CORRAL_LANDLOCK_MAX_ABI="1")
    result = open_scripts(daemon, profile="danger-full-access").script("text(1)").result
    assert result["status"] == "failed"
    assert result["output"].startswith("exec failed: this host cannot confine")
