"""Real git on the host's side, on both tiers, with the default profile."""

import pytest

from git.conftest import daemon, env, host, open_session, repository, search_path, small_disk

__all__ = ["daemon", "env", "host", "open_session", "repository", "search_path", "small_disk"]


@pytest.fixture(params=["user", "brokered"])
def kind_of_host(request):
    return request.param


@pytest.fixture
def session(repository, open_session):
    return open_session(profile="workspace")
