"""Every test here that takes `host`, or a fixture built on it, runs on each kind of host."""

import subprocess
from typing import NamedTuple

import pytest

from harness import Daemon, Session, until
from sandbox.tools import HOSTS


class Host(NamedTuple):
    daemon: Daemon
    abi: int
    brokered: bool
    name: str


@pytest.fixture(scope="session", params=HOSTS)
def host(request, shared_daemons):
    wrapper, variables = HOSTS[request.param]
    daemon = shared_daemons(wrapper, **variables)
    found = daemon.connect().call("daemon.status")["host"]
    brokered = request.param.startswith("brokered")
    assert found["tier"] == ("brokered" if brokered else "namespaces"), found["problem"]
    assert found["landlock_abi"] <= int(variables.get("CORRAL_LANDLOCK_MAX_ABI", 1000))
    return Host(daemon, found["landlock_abi"], brokered, request.param)


@pytest.fixture
def daemon(host):
    return host.daemon


@pytest.fixture
def home(root):
    (root / "home").mkdir(exist_ok=True)
    return root / "home"


@pytest.fixture
def open_session(daemon, client, workspace, home):
    """Sessions in a home of the test's own. `env` adds to the usual variables."""

    def open(cwd=workspace, env=(), **settings):
        env = {**daemon.env, "HOME": str(home), **dict(env)}
        return daemon.session(client, cwd=str(cwd), env=env, **settings)

    return open


@pytest.fixture
def unconfined(open_session):
    return open_session(profile="danger-full-access")


@pytest.fixture
def loaded_shell(monkeypatch):
    """Each confined `exec_command` is a fork of the loaded shell, as most of a session's are."""
    plain_exec = Session.exec

    def is_ready(session):
        # The ninth field has PF_FORKNOEXEC.
        ran = plain_exec(session, "read -ra stat </proc/$$/stat; ((stat[8] & 0x40))")["exec"]
        return ran["exit_code"] == 0 or ran["sandbox"]["profile"] == "danger-full-access"

    def exec_when_ready(session, cmd, **arguments):
        until(lambda: is_ready(session))
        return plain_exec(session, cmd, **arguments)

    monkeypatch.setattr(Session, "exec", exec_when_ready)


@pytest.fixture(scope="session")
def first_commit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    (folder / "notes").write_text("notes\n")
    script = """git init -q --template= && mkdir .git/hooks && git add notes &&
        git -c user.name=n -c user.email=n@example.invalid commit -qm 'the start'"""
    subprocess.run(script, shell=True, cwd=folder, check=True)
    return folder


@pytest.fixture
def repository(first_commit, workspace):
    """The workspace, holding one commit."""
    subprocess.run(["cp", "-a", f"{first_commit}/.", workspace], check=True)
    return workspace


@pytest.fixture
def with_path(open_session, daemon):
    def open(*folders, env=(), **settings):
        path = ":".join(map(str, [*folders, daemon.env["PATH"]]))
        return open_session(env={"PATH": path, **dict(env)}, **settings)

    return open
