"""Failures that do not look like the sandbox's: behind an exit with 0, or as something absent."""

import os
import socket
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from authority.tools import answer, writing
from harness import NO_USER_NAMESPACES, PYTHON
from sandbox.tools import put

pytestmark = pytest.mark.parametrize(
    "daemon", [(), NO_USER_NAMESPACES], ids=["namespaces", "brokered"], indirect=True
)


@pytest.fixture
def daemon(request, shared_daemons):
    return shared_daemons(request.param)


@pytest.fixture
def host_tmp():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        put(Path(folder, "file"), "")
        yield folder


def denied(session, cmd):
    return [(d["operation"], d["target"], d["grant"]) for d in session.run(cmd)["denials"]]


def git_init(folder, daemon):
    subprocess.run(["git", "init", "-q", folder], env=daemon.env, check=True)


def test_a_failure_behind_an_exit_with_0_is_named_and_not_retried(
    open_session, daemon, workspace, outside
):
    git_init(workspace, daemon)
    put(workspace / "n", "")
    session = open_session(approval="on-failure")
    asked = answer(session, "approved")
    ran = session.run("git add n 2>&1 | tail")
    assert (ran["exit_code"], [d["grant"] for d in ran["denials"]]) == (0, [{"git": "commit"}])
    for cmd in (
        "touch @/new; true",
        "echo >@/new | cat",
        "touch @/new >log 2>&1; tail log",
        "cat n; touch @/new 2>&1 | grep 'touch'",
        f'{PYTHON} -Sc \'open("@/new", "w")\' 2>&1 | tail -n 1',
        'node -e \'fs.writeFileSync("@/new", "")\' || :',
    ):
        found = denied(session, cmd.replace("@", str(outside)))
        assert found == [("write", f"{outside}/new", writing(outside))], cmd
    assert asked == []


def test_a_quoted_error_is_no_denial(session, daemon, workspace, outside):
    lines = [
        f"touch: cannot touch '{outside}/new': Read-only file system",
        f"bash: line 1: {outside}/old: Read-only file system",
        f"cat: {put(daemon.home / 'diary')}: Permission denied",
        f"OSError: [Errno 30] Read-only file system: '{outside}/new'",
        "unshare: unshare failed: Operation not permitted",
    ]
    put(workspace / "old.log", "\n".join(lines))
    for cmd in (
        "cat old.log",
        "cat <old.log",
        "ls; tail -n 9 old.log | sort",
        "grep -rn : .; ls",
        "sed -n 1,9p old.log; exit 1",
        "git diff --no-index /dev/null old.log | head -n 20",
        f'echo "{lines[0]}"',
        f'{PYTHON} -Sc "print(\\"{lines[0]}\\")"',
    ):
        ran = session.run(cmd)
        assert "Read-only" in ran["output"] and ran["denials"] == [], cmd


def test_a_file_in_the_hosts_tmp(open_session, host_tmp):
    session = open_session(approval="on-failure")
    assert denied(session, f"cat {host_tmp}-absent") == []
    asked = answer(session, "approved")
    session.output(f"echo >{host_tmp}/new")
    session.output(f"cat {host_tmp}/file")
    reading = {"files": {"read": [f"{host_tmp}/file"]}}
    assert [request["grant"] for request in asked] == [writing(host_tmp), reading]


def test_a_port_on_the_host(session):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        target = f"127.0.0.1:{port}"
        for cmd in (
            f"curl -sS localhost:{port} | head",
            f"node -e 'net.connect({port}, \"127.0.0.1\")'",
            f"{PYTHON} -Sc 'import socket; socket.create_connection((\"localhost\", {port}))'",
        ):
            assert denied(session, cmd) == [("connect", target, {"network": {"allow": [target]}})]
    assert denied(session, f"curl -sS localhost:{port}") == []


def test_a_port_that_no_message_names(session, workspace):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        target = f"127.0.0.1:{port}"
        put(workspace / "url", f"http://localhost:{port}/")
        found = denied(session, "curl -s $(cat url)")
        assert found == [("connect", target, {"network": {"allow": [target]}})]
        assert denied(session, "curl -s $(cat url); true") == []
        assert denied(session, "false") == []
    assert denied(session, "curl -s $(cat url)") == []


def test_a_port_that_the_proxy_reached_is_no_denial(open_session):
    session = open_session(profile={"network": {"allow": ["localhost"]}})
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        ran = session.run(f"curl -fsS localhost:{server.server_port}")
    assert "501" in ran["output"] and ran["denials"] == []


def test_waiting_for_the_sessions_own_server_is_no_denial(session):
    if session.run("true")["sandbox"]["tier"] == "brokered":
        return  # It shares the host's port numbers, so the server could not start.
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = f"""import socket
at = {server.getsockname()}
assert socket.socket().connect_ex(at)
with socket.create_server(at) as own, socket.create_connection(at), own.accept()[0]:
    raise SystemExit(3)"""
        ran = session.run(f'{PYTHON} -Sc "{source}"')
    assert (ran["exit_code"], ran["denials"]) == (3, [])


def test_a_socket_on_the_host(session, host_tmp):
    path = f"{host_tmp}/socket"
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path)
        server.listen()
        found = denied(session, f"curl -sS -m 5 --unix-socket {path} http://localhost/")
    assert found == [("connect", path, {"network": {"unix_sockets": [path]}})]


def test_a_process_on_the_host(session, root):
    program = root / f"sleep{os.getpid()}"
    program.symlink_to("/bin/cat")
    with subprocess.Popen([program], stdin=subprocess.PIPE) as process:
        pid = str(process.pid)
        assert denied(session, f"kill -0 {pid}") == [("signal", pid, None)]
        assert denied(session, f"ps -p {pid}") == [("process", pid, None)]
        assert denied(session, f"pgrep {program.name}") == [("process", program.name, None)]
    assert denied(session, f"kill -0 {pid}; pgrep {program.name}") == []


def test_a_privilege(session):
    result = session.exec("unshare --user true")
    assert "Sandbox denied: privilege unshare: in the sandbox, no new" in result["output"]
    assert denied(session, "bwrap --dev-bind / / true | cat") == [("privilege", "unshare", None)]
    if os.geteuid() == 0:
        for cmd in ("chown 12 f", f"{PYTHON} -Sc 'import os; os.chown(\"f\", 12, 12)'"):
            assert denied(session, f"touch f; {cmd}") == [("privilege", "chown", None)]


def test_no_hint_gives_away_the_home(session, daemon):
    for folder in (daemon.home, daemon.home.parent):
        [denial] = session.run(f"mkdir -p {folder}/made/here")["denials"]
        assert denial["grant"] is None and f"Create {folder}/made outside" in denial["evidence"]


def test_no_hint_is_given_for_the_lock_of_gits_global_config(open_session, daemon):
    config = put(daemon.home / ".gitconfig", "[user]\nname = a\n")
    try:
        [denial] = open_session().run("git config --global user.name b")["denials"]
    finally:
        config.unlink()
    assert denial["grant"] is None and "Do it outside" in denial["evidence"]


def test_an_error_with_no_path_and_no_reason(session, outside):
    for cmd, name in (
        (f"curl -sSo {outside}/page file:///etc/passwd", "page"),
        (f"""{PYTHON} -Sc 'import sqlite3; sqlite3.connect("{outside}/a.db")'""", "a.db"),
    ):
        assert denied(session, cmd) == [("write", f"{outside}/{name}", writing(outside))]
    assert denied(session, f"""{PYTHON} -Sc 'import sqlite3; sqlite3.connect("no/a.db")'""") == []


def test_a_name_that_is_kept_for_the_real_home(session, daemon):
    for cmd in ("mkdir -p ~/.ssh", "echo >~/.ssh/known_hosts"):
        assert denied(session, cmd) == [("write", f"{daemon.home}/.ssh", None)]
    assert denied(session, "cat ~/.ssh/config") == []


def test_a_denial_is_found_among_long_lines_of_junk(session, workspace, outside):
    put(workspace / "junk", f"x: {'/a b ' * 300}: Permission denied\n" * 20)
    put(workspace / "tool", f"cat junk; touch {outside}/new; cat junk; exit 1")
    assert ("write", f"{outside}/new", writing(outside)) in denied(session, ". ./tool 2>&1")


@pytest.mark.parametrize(
    ("message", "name"),
    [
        ("error: could not open %s for writing: %s", "new"),
        ("java.io.FileNotFoundException: %s (%s)", "new"),
        ("java.nio.file.FileSystemException: %s: %s", "a b/my file"),
        ("Failed to write 'cache' at %s: %s (os error 30)", "a b/new"),
        ('{"error": "write %s: %s"}', "new"),
        ("Cannot create %s. %s", "new"),
    ],
)
def test_the_words_around_a_path_are_no_part_of_it(message, name, session, workspace, outside):
    (outside / "a b").mkdir()
    path = outside / name
    source = f"try: open({str(path)!r}, 'w')\nexcept OSError as e: exit({message!r} % "
    put(workspace / "tool.py", source + "(e.filename, e.strerror))")
    assert denied(session, f"{PYTHON} -S tool.py") == [("write", str(path), writing(path.parent))]


def test_from_a_subfolder_the_repository_is_proposed(open_session, daemon, workspace):
    git_init(workspace, daemon)
    put(workspace / ".ruff_cache/CACHEDIR.TAG", "")
    (workspace / "sub").mkdir()
    session = open_session(cwd=str(workspace / "sub"), approval="on-failure")
    asked = answer(session, "approved")
    session.output("echo >../.ruff_cache/CACHEDIR.TAG && mkdir ../.pytest_cache")
    assert [request["grant"] for request in asked] == [writing(workspace)]


def test_a_long_script_has_its_denial(session, outside):
    cmd = f"cd {outside}\n" + ": some words\n" * 8_000 + "touch new"
    assert denied(session, cmd) == [("write", f"{outside}/new", writing(outside))]
