"""Real git on both sides of the sandbox, on both tiers."""

import os
import subprocess

import pytest

from git.helpers import CURRENT_GIT
from sandbox.tools import HOSTS


# Both tiers, kinds of user and releases of git. `make test-git` pairs them the other way.
@pytest.fixture(params=os.environ.get("TEST_GIT_HOSTS", "root brokered").split())
def kind_of_host(request):
    return request.param


@pytest.fixture
def search_path(kind_of_host, daemon):
    """Root gets a current git, and the others the system's."""
    if not kind_of_host.endswith("root"):
        return daemon.env["PATH"]
    if not CURRENT_GIT.exists():
        pytest.skip("`make test-servers` installs a current git, and needs micromamba")
    return f"{CURRENT_GIT}:{daemon.env['PATH']}"


@pytest.fixture
def daemon(kind_of_host, shared_daemons):
    wrapper, variables = HOSTS[kind_of_host]
    return shared_daemons(wrapper, **variables)


@pytest.fixture
def env(daemon, root, search_path):
    (root / "home").mkdir(exist_ok=True)
    (root / "home/.gitconfig").write_text(
        "[user]\nname = n\nemail = n@example.invalid\n[init]\ndefaultBranch = main\n"
        '[protocol "file"]\nallow = always\n[core]\neditor = true\n'
        # Otherwise a current git goes on working in .git after a commit has returned.
        "[maintenance]\nautoDetach = false\n"
    )
    own = {"HOME": str(root / "home"), "PATH": search_path, "GIT_CONFIG_NOSYSTEM": "1"}
    return daemon.env | own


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


@pytest.fixture
def small_disk(workspace):
    if os.geteuid():
        pytest.skip("mounting a small file system needs root")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "small", workspace], check=True)
    yield workspace
    subprocess.run(["umount", "--lazy", workspace], check=True)
