import pytest


@pytest.fixture
def limited(open_session):
    return lambda extends="workspace", **limits: open_session(
        profile={"extends": extends, "limits": limits}
    )
