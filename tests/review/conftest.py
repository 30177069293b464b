import pytest

from harness import NO_USER_NAMESPACES, UNPRIVILEGED

TIERS = {
    "namespaces": (UNPRIVILEGED, {}),
    "namespaces-abi2": ((), {"CORRAL_LANDLOCK_MAX_ABI": "2"}),
    "brokered": (NO_USER_NAMESPACES, {}),
}


@pytest.fixture(params=TIERS)
def corral(request, shared_daemons, root, workspace):
    """The `corral` command on each tier, with the test's own workspace and home."""
    wrapper, variables = TIERS[request.param]
    daemon = shared_daemons(wrapper, **variables)
    assert request.param.startswith(daemon.connect().call("daemon.status")["host"]["tier"])
    (root / "home").mkdir(exist_ok=True)
    env = {**daemon.env, "CORRAL_SOCKET": str(daemon.socket), "HOME": str(root / "home")}
    return lambda *argv, **options: daemon.cli(*argv, cwd=workspace, env=env, **options)
