import pytest

from sandbox.tools import put


@pytest.fixture
def outside(root):
    """A folder that commands can read and not write, with one file in it."""
    return put(root / "outside/old", "old\n").parent


@pytest.fixture
def own(start_daemon):
    """A daemon whose config and audit log are the test's alone."""
    return start_daemon()
