"""Every test here that takes `daemon` runs on both tiers, as an ordinary user."""

import pytest

from harness import UNPRIVILEGED

pytest.register_assert_rewrite("undo.tools")


@pytest.fixture(scope="session", params=["namespaces", "brokered"])
def tier(request):
    return request.param


@pytest.fixture
def daemon(shared_daemons, tier):
    return shared_daemons(UNPRIVILEGED, CORRAL_TIER=tier)


@pytest.fixture
def own_daemon(start_daemon, tier):
    """Starts one that the test may kill. They all share a store. Takes mounts and variables."""
    return lambda *mounts, **more: start_daemon([*UNPRIVILEGED, *mounts], CORRAL_TIER=tier, **more)
