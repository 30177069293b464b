"""Small projects, worked on through the SDK and `corral run` by an ordinary user, on each tier."""

import os
import shutil

import pytest

import corral
from harness import NO_USER_NAMESPACES, UNPRIVILEGED
from sandbox.tools import put

TIERS = {"namespaces": UNPRIVILEGED, "brokered": NO_USER_NAMESPACES}
GIT_CONFIG = "[user]\nname = n\nemail = n@example.invalid\n[init]\ndefaultBranch = main\n"


@pytest.fixture(params=TIERS)
def tier(request):
    return request.param


@pytest.fixture
def daemon(tier, shared_daemons):
    daemon = shared_daemons(TIERS[tier])
    assert daemon.connect().call("daemon.status")["host"]["tier"] == tier
    return daemon


@pytest.fixture
def env(daemon, root):
    put(root / "home/.gitconfig", GIT_CONFIG)
    return {
        **daemon.env,
        "HOME": str(root / "home"),
        "CORRAL_SOCKET": str(daemon.socket),
        "RUSTUP_HOME": os.getenv("RUSTUP_HOME", os.path.expanduser("~/.rustup")),
        "npm_config_update_notifier": "false",
    }


@pytest.fixture
def project(workspace):
    """Writes the files of a project that needs these programs."""

    def write(files, *programs):
        if missing := [program for program in programs if not shutil.which(program)]:
            pytest.skip(f"not installed: {missing}")
        for name, text in files.items():
            put(workspace / name, text)

    return write


@pytest.fixture
def run(daemon, env, workspace):
    """`corral run`. Returns both streams of a command that ends with this status."""

    def run(*arguments, status=0):
        result = daemon.cli("run", *arguments, cwd=workspace, env=env)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr

    return run


class Model:
    """Calls the shell tools as a model does."""

    def __init__(self, session):
        self.session = session

    def exec(self, cmd, **arguments):
        return self._call("exec_command", cmd=cmd, **arguments)

    def type(self, running, chars, **arguments):
        return self._call("write_stdin", session_id=running.process_id, chars=chars, **arguments)

    def output(self, cmd):
        ran = self.exec(cmd)
        assert ran.exit_code == 0, ran.output
        return ran.output

    def _call(self, name, **arguments):
        result = self.session.call(name, {"yield_time_ms": 30_000, **arguments})
        assert result.status == "completed", result.text
        assert "wait_for" not in arguments or result.exec.waited_until == "match", result.text
        return result.exec


@pytest.fixture
def open_model(daemon, env, workspace):
    with corral.connect(daemon.socket, start=False) as client:
        yield lambda **settings: Model(client.session(cwd=workspace, env=env, **settings))
