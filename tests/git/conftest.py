"""Real git on both sides of the sandbox, on both tiers."""

import subprocess

import pytest

from sandbox.tools import HOSTS


@pytest.fixture(params=["root", "user", "brokered"])
def kind_of_host(request):
    return request.param


@pytest.fixture
def brokered(kind_of_host):
    return kind_of_host.startswith("brokered")


@pytest.fixture
def daemon(kind_of_host, shared_daemons):
    wrapper, variables = HOSTS[kind_of_host]
    return shared_daemons(wrapper, **variables)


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
