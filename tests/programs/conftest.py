"""The SDK against a shared daemon on each tier."""

import pytest

import corral
from harness import NO_USER_NAMESPACES, UNPRIVILEGED

TIERS = {"namespaces": UNPRIVILEGED, "brokered": NO_USER_NAMESPACES}


@pytest.fixture(params=TIERS)
def daemon(request, shared_daemons):
    return shared_daemons(TIERS[request.param])


@pytest.fixture
def home(root):
    (root / "home/.ssh").mkdir(parents=True)
    (root / "home/.ssh/id").write_text("a fake key")
    return root / "home"


@pytest.fixture
def outside(root):
    (root / "outside").mkdir()
    return root / "outside"


@pytest.fixture
def settings(daemon, workspace, home):
    return {"cwd": workspace, "env": {**daemon.env, "HOME": str(home)}, "umask": 0o022}


@pytest.fixture
def open_sdk(daemon, settings):
    with corral.connect(daemon.socket, start=False) as client:
        yield lambda **more: client.session(**settings | more)


@pytest.fixture
def sdk(open_sdk):
    return open_sdk()
