"""`corral exec-server`. tests/real_agents holds Codex's own server to the same answers."""

import sys

import pytest

from harness import until
from ways.exec_client import (
    ExecClient,
    check_files,
    check_http,
    check_processes,
    echo_server,
    sandbox,
)

ROOT = ("read", "root")


@pytest.fixture
def serve(daemon, workspace):
    def start(*flags, daemon=daemon, cwd=workspace):
        argv = [sys.executable, "-m", "corral", "exec-server", *map(str, flags)]
        return ExecClient(argv, cwd, daemon.env | {"CORRAL_SOCKET": str(daemon.socket)})

    return start


@pytest.fixture
def outside(root):
    (root / "outside").mkdir()
    return root / "outside"


def test_it_answers_as_codex_expects(serve):
    with serve() as client:
        check_files(client)
        check_processes(client)
    assert client.returncode == 0


def test_an_http_request_reaches_only_what_the_profile_allows(serve):
    with (
        echo_server() as allowed,
        echo_server() as other,
        serve("--allow-host", f"127.0.0.1:{allowed.server_port}") as client,
    ):
        check_http(client, allowed)
        url = f"http://127.0.0.1:{other.server_port}"
        refused = client.call("http/request", method="GET", url=url, requestId="r")
        assert f"--allow-host 127.0.0.1:{other.server_port}" in refused["message"]


def test_no_request_gets_more_than_the_profile(serve, daemon, workspace, outside):
    (workspace / ".vscode").mkdir()
    secret = daemon.home / "exec-server-diary"
    secret.write_text("dear diary")
    named = [("write", outside), ("write", workspace / ".vscode"), ("read", secret)]
    wider = [sandbox(workspace, ("write", "root")), sandbox(workspace, ROOT, *named)]
    with serve() as client:
        for asked in (None, *wider, sandbox(outside, ROOT, ("write", "project_roots"))):
            code, output, denied = client.run(f"touch {outside}/a", sandbox=asked)
            assert code and denied and f"corral setup codex --write {outside}" in output
            assert client.run(f"touch .vscode/a || cat {secret}", sandbox=asked)[0]
            path = (outside / "a").as_uri()
            error = client.call("fs/writeFile", path=path, dataBase64="", sandbox=asked)
            assert f"denied: write {outside}/a" in error["message"]
            assert "denied" in client.call("fs/readFile", path=secret.as_uri())["message"]
    assert list(outside.iterdir()) == []
    with serve("--profile", "danger-full-access") as client:
        assert client.run(f"touch {outside}/a", sandbox=sandbox(workspace, ROOT))[0]
        assert client.run(f"touch {outside}/b")[0] == 0
        assert client.run(f"touch {outside}/c", sandbox=sandbox(workspace, ROOT, named[0]))[0] == 0


def test_no_request_gets_more_than_it_asks_for(serve, workspace, outside):
    (workspace / "sub").mkdir()
    (workspace / "key.pem").write_text("key")
    (outside / "file").write_text("text")
    project = ("write", "project_roots")
    with echo_server() as server:
        port = server.server_port
        connect = f"curl -psm30 --noproxy '' -w %{{http_connect}} 127.0.0.1:{port} | grep 200"
        with serve("--write", outside, "--allow-host", "127.0.0.1") as client:

            def allowed(script, *entries, **options):
                return client.run(script, sandbox=sandbox(workspace, *entries, **options))[0] == 0

            assert allowed("touch a", ROOT, project) and not allowed("touch a", ROOT)
            assert allowed(f"touch {outside}/a", ROOT, ("write", outside))
            assert not allowed(f"touch {outside}/a", ROOT, project)
            assert allowed("touch sub/a && ! touch a", ROOT, ("write", workspace / "sub"))
            assert not allowed("touch sub/a", ROOT, project, ("read", workspace / "sub"))
            assert allowed("cat key.pem", ROOT)
            assert not allowed("cat key.pem", ROOT, ("deny", "**/*.pem"))
            assert allowed(connect, ROOT, network="enabled") and not allowed(connect, ROOT)
            assert (
                client.run("echo 1 >$TMPDIR/a", sandbox=sandbox(workspace, ROOT, project))[0] == 0
            )
            assert client.run("cat $TMPDIR/a")[1] == "1\n"
    with serve() as client:
        minimal = sandbox(workspace, ("read", "minimal"), project)
        assert client.run(f"touch b && ! cat {outside}/file", sandbox=minimal)[0] == 0
        assert client.run(f"cat {outside}/file")[1] == "text"


def test_started_in_the_home_it_takes_the_project_from_the_request(serve, daemon, workspace):
    with serve(cwd=daemon.home) as client:
        assert client.call("fs/getMetadata", path=(workspace / ".git").as_uri())["code"] == -32004
        assert "holds the home" in client.start("refused", "true")["message"]
        asked = sandbox(workspace, ROOT, ("write", "project_roots"))
        assert client.run("touch a", cwd=workspace.as_uri(), sandbox=asked)[0] == 0
        assert client.run("touch b", cwd=workspace.as_uri())[0] == 0


def test_it_outlives_the_daemon_and_leaves_nothing(serve, start_daemon):
    first = start_daemon()
    with serve(daemon=first) as client:
        client.start("lost", "sleep", "100")
        first.process.kill()
        assert client.finish("lost")[0] == 137
        second = start_daemon()
        client.start("left", "sleep", "101")
        until(lambda: second.descendants("sleep", "101"))
    assert second.descendants("sleep", "101") == []
