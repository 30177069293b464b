"""`corral history`, `diff` and `undo`, and the SDK's calls."""

import json

import corral
from undo.tools import fill, tree


def test_from_the_command_line(daemon, workspace):
    def cli(*argv):
        return daemon.cli(*argv, cwd=workspace)

    fill(workspace, {"src/a": "a\n", "b": "b\n"})
    before = tree(workspace)
    assert "no call has changed anything" in cli("undo").stderr
    assert cli("run", "--", "rm", "-r", "src").returncode == 0
    assert cli("run", "--", "sh", "-c", "echo c >b").returncode == 0
    assert "rm -r src\n    D src/a\n" in cli("history").stdout
    assert cli("diff").stdout.endswith("-b\n+c\n")
    first = json.loads(cli("history", "--json").stdout)[0]["checkpoint"]

    fill(workspace, {"b": "the user's"})
    refused = cli("undo", first)
    assert refused.returncode == 1 and "    b\n" in refused.stderr and "--force" in refused.stderr
    assert "corral undo -- src" in cli("undo", "src").stderr
    assert cli("undo", "--dry-run", "--", "src").stdout == "Would restore src/a\n"
    assert cli("undo", first, "--force").returncode == 0
    assert tree(workspace) == before

    fill(workspace, {"node_modules/x": "x"})
    assert "node_modules" in cli("run", "--", "rm", "-r", "node_modules").stderr
    assert "! node_modules was not recorded" in cli("history").stdout


def test_from_the_sdk(daemon, workspace):
    with corral.connect(daemon.socket, start=False) as client:
        session = client.session(cwd=workspace, env=daemon.env)
        start = session.checkpoint("start")
        assert session.exec("echo 1 >a").changes == [corral.PathChange("add", "a")]
        assert [each.label for each in session.checkpoints()] == ["start", None]
        assert session.checkpoint_diff(start).diff.endswith(b"+1\n")
        assert session.restore(start, paths=["a"]).restored == ["a"]
    assert tree(workspace) == {}


def test_from_a_subfolder(daemon, workspace):
    fill(workspace, {"src/a": "a\n", "src/b": "b\n"})
    assert daemon.cli("run", "--", "rm", "src/a", "src/b", cwd=workspace).returncode == 0
    assert "D src/b" in daemon.cli("history", cwd=workspace / "src").stdout
    undone = daemon.cli("undo", "--", "a", cwd=workspace / "src")
    assert f"in the workspace {workspace}" in undone.stderr
    assert [path.name for path in (workspace / "src").iterdir()] == ["a"]
