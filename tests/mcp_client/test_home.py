"""A server that has a profile, and lives in the private home."""

import shutil

from mcp_client.helpers import seen
from sandbox.tools import put


def test_a_server_runs_from_its_project_in_the_home(connect, mock, daemon, root):
    server, project = mock(), root / "home/servers/mine"
    put(project / "pyproject.toml", "")
    put(project / ".env")
    script = shutil.copy(server.argv[2], project)
    reads = f"cat {project}/pyproject.toml && ! cat {project}/.env 2>&-"
    argv = ["-c", f'{reads} && exec "$@"', "sh", *server.argv[:2], script, str(server.folder)]
    profile = {"files": {"write": [str(server.folder)]}}
    table = {"command": "/bin/sh", "args": argv, "profile": profile}
    assert seen(connect({"m": table}, env=daemon.env | {"HOME": str(root / "home")}))
