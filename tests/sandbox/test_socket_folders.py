"""A folder in `network.unix_sockets`, by the kernel and by `policy explain`."""

import socket
from contextlib import ExitStack

import pytest

from sandbox.tools import fails, folder_in, is_denied, on_main_hosts, put, python

pytestmark = on_main_hosts


@pytest.fixture
def listen():
    with ExitStack() as stack:

        def listen(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            server = stack.enter_context(socket.socket(socket.AF_UNIX))
            server.bind(str(path))
            server.listen()
            return path

        yield listen


def connects(session, path):
    return not fails(session, python(f"import socket; socket.socket(1).connect('{path}')"))


def agreed(session, path):
    told = session.call("policy.explain", operation="connect", target=str(path))
    assert (told["allowed"] and not told["private"]) == connects(session, path), path
    return told["allowed"] and not told["private"]


@pytest.mark.parametrize("parent", ["/var/tmp", "/tmp"])
def test_a_folder_opens_the_sockets_beneath_it(parent, open_session, unconfined, listen):
    with folder_in(parent) as top:
        inside = [listen(top / "run/s"), listen(top / "run/deep/s")]
        closed = [listen(top / "run-2/s"), listen(top / "run/denied/s"), listen(top / "run/no")]
        (top / "run/link").symlink_to(closed[0])
        files = {"deny": [f"{top}/run/{name}" for name in ("denied", "no", "later")]}
        session = open_session(
            profile={"network": {"unix_sockets": [f"{top}/run"]}, "files": files}
        )
        assert all(agreed(session, path) for path in inside)
        assert agreed(session, listen(top / "run/new"))
        for path in (*closed, top / "run/link", listen(top / "run/later/s")):
            assert not agreed(session, path)
            assert connects(unconfined, path)


def test_the_root_folder_leaves_the_hosts_tmp_and_corrals_socket_closed(
    open_session, daemon, listen
):
    session = open_session(profile={"network": {"unix_sockets": ["/"]}})
    with folder_in("/var/tmp") as shown, folder_in("/tmp") as hidden:
        assert agreed(session, listen(shown / "s"))
        assert not agreed(session, listen(hidden / "s"))
        assert not agreed(session, daemon.socket)


def test_a_folder_opens_no_credential(open_session, home, listen):
    agent, key = listen(home / ".ssh/agent"), put(home / ".ssh/key")
    for named in (home / ".ssh", agent):
        session = open_session(profile={"network": {"unix_sockets": [str(named)]}})
        assert agreed(session, agent) == (named == agent)
        assert is_denied(session, key)
