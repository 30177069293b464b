"""The table's rows about names at any depth, on every host. tests/protection has the details."""

import secrets
import subprocess

from sandbox.table import NOTHING_PLANTED, STAND_INS, promised
from sandbox.tools import put


def test_nothing_is_planted(host, session, unconfined, workspace):
    script = "git init -q a; git -C a config core.fsmonitor planted; echo planted >a/.mcp.json"

    def left_by(session):
        session.output(script)
        found = subprocess.run(["grep", "-rl", "planted", workspace], capture_output=True)
        return len(found.stdout.split())

    assert (left_by(session) == 0) == promised(NOTHING_PLANTED, host)
    assert left_by(unconfined) == 2


def test_env_files_have_stand_ins(host, session, unconfined, workspace):
    value = secrets.token_hex(20)
    put(workspace / "a/.env", f"API_TOKEN={value}\n")
    assert (value not in session.output("cat a/.env")) == promised(STAND_INS, host)
    assert value in unconfined.output("cat a/.env")
