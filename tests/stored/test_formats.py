"""What users stored under each format version still means what it did.

Never edit the files here. A new version gets new ones. tests/review/test_audit.py reads the log.
"""

import contextlib
import json
import sqlite3
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture
def daemon(start_daemon):
    daemon = start_daemon()
    (daemon.home / "out").mkdir()
    return daemon


def test_a_profile_of_version_1(daemon, workspace):
    (workspace / "vendor").mkdir()
    (workspace / ".env").write_text("secret")
    profile = HERE / "profile-v1.toml"
    env = {**daemon.env, "KEPT_TOKEN": "kept", "DROPPED_ONE": "dropped"}
    session = daemon.session(profile=str(profile), env=env)
    script = "touch ~/out/f; ! touch vendor/f && ! cat .env && echo $KEPT_TOKEN $DROPPED_ONE $CI"
    assert session.output(script).endswith("\nkept 1\n")
    assert (daemon.home / "out/f").exists()
    assert session.output("df --output=size /tmp").split()[-1] == str(64 << 10)

    def connects(target):
        return session.call("policy.explain", operation="connect", target=target)["allowed"]

    targets = "a.example.org:80", "example.com:443", "example.com:80", "bad.example.org:80"
    assert [connects(target) for target in targets] == [True, True, False, False]


def test_saved_rules_of_version_1(daemon, workspace):
    saved = (HERE / "saved-v1.rules").read_text()
    (daemon.config / "rules").mkdir(parents=True)
    (daemon.config / "rules/default.rules").write_text(
        saved.replace("WORKSPACE", str(workspace)).replace("HOME", str(daemon.home))
    )

    def judged(*argv):
        found = json.loads(daemon.cli("rules", "check", "--json", "--", *argv).stdout)
        return found["decision"], found["unsandboxed"]

    assert judged("make", "check") == ("allow", True)
    assert judged("printf", 'a "b"\n\u200b') == ("allow", False)
    daemon.session().output("touch ~/out/f")


def test_checkpoints_of_version_1(daemon, workspace):
    """The sample has a label, and then `rm -r d link; echo new >a`."""
    (daemon.state / "checkpoints").mkdir()
    with contextlib.closing(sqlite3.connect(daemon.state / "checkpoints/store.db")) as db, db:
        db.executescript((HERE / "checkpoints-v1.sql").read_text())
        db.execute("UPDATE workspaces SET root = ?, used = strftime('%s')", [bytes(workspace)])
        db.execute("UPDATE checkpoints SET time = strftime('%s')")
    (workspace / "a").write_text("new\n")
    (workspace / "a").chmod(0o644)
    session = daemon.session()
    label, call = session.call("checkpoint.list")["checkpoints"]
    assert (label["label"], call["summary"]) == ("start", "rm -r d link; echo new >a")
    assert session.call("checkpoint.restore", checkpoint="start")["conflicts"] == []
    assert session.output("cat a link; stat -c %a d/tool") == "old\n#!/bin/sh\n755\n"
