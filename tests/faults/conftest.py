import pytest

from faults.census import TIERS, Census
from sandbox.tools import put

pytest.register_assert_rewrite("faults.tools")


@pytest.fixture(params=TIERS)
def tier(request):
    return request.param


@pytest.fixture
def start_census(start_daemon, root, tier):
    """Takes more mounts for the daemon."""
    started = []

    def start(*mounts):
        put(root / "home/.ssh/id_test")
        started.append(Census(start_daemon, tier, mounts))
        return started[-1]

    yield start
    for census in started:
        census.kill_what_is_left()


@pytest.fixture
def census(start_census):
    return start_census()


@pytest.fixture
def daemon(census):
    return census.daemon
