import json

import pytest

import corral
from ways.model import ScriptedModel


@pytest.fixture
def model():
    with ScriptedModel() as scripted:
        yield scripted


@pytest.fixture
def sdk(daemon):
    with corral.connect(daemon.socket, start=False) as client:
        yield client


@pytest.fixture
def sdk_session(sdk, daemon, workspace):
    return lambda **settings: sdk.session(workspace, env=daemon.env, **settings)


@pytest.fixture
def hooked(start_daemon):
    """A daemon whose hook adds a note to every command."""
    daemon = start_daemon()
    note = {"hookEventName": "PostToolUse", "additionalContext": "mind the gap"}
    hook = {"type": "command", "command": f"echo '{json.dumps({'hookSpecificOutput': note})}'"}
    daemon.config.mkdir(parents=True, exist_ok=True)
    hooks = {"hooks": {"PostToolUse": [{"matcher": "Bash", "hooks": [hook]}]}}
    (daemon.config / "hooks.json").write_text(json.dumps(hooks))
    return daemon
