"""Real git on both sides of the sandbox, under a daemon that is root and one that is not."""

import subprocess

import pytest

from harness import UNPRIVILEGED


@pytest.fixture(params=[(), UNPRIVILEGED], ids=["root", "user"])
def daemon(request, shared_daemons):
    return shared_daemons(request.param)


@pytest.fixture
def env(daemon, root):
    (root / "home").mkdir()
    (root / "home/.gitconfig").write_text(
        "[user]\nname = n\nemail = n@example.invalid\n[init]\ndefaultBranch = main\n"
        '[protocol "file"]\nallow = always\n[core]\neditor = true\n'
    )
    return {**daemon.env, "HOME": str(root / "home"), "GIT_CONFIG_NOSYSTEM": "1"}


@pytest.fixture
def host(env, workspace):
    """Runs a script outside Corral, and returns its output."""

    def run(script, cwd=workspace, check=True):
        argv = ["bash", "-ec" if check else "-c", script]
        done = subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True, timeout=60)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture
def repository(host, workspace):
    host("git init -q; echo one >file; git add file; git commit -qm start")
    return workspace


@pytest.fixture
def open_session(daemon, client, workspace, env):
    def open(cwd=workspace, profile=None, **settings):
        profile = {"git": "commit"} if profile is None else profile
        return daemon.session(client, cwd=str(cwd), env=env, profile=profile, **settings)

    return open


@pytest.fixture
def session(repository, open_session):
    return open_session()
