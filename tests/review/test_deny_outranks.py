"""`files.deny` against the rules that name a path beneath it."""

import socket

import pytest

from harness import RpcError
from sandbox.tools import HOSTS, SECRET, fails, folder_in, put, python


@pytest.fixture(params=["user", "abi2", "brokered", "brokered-abi2"])
def open_with(request, shared_daemons, root, workspace):
    wrapper, variables = HOSTS[request.param]
    daemon = shared_daemons(wrapper, **variables)
    client, env = daemon.connect(), {**daemon.env, "HOME": str(root / "home")}
    (root / "home").mkdir(exist_ok=True)
    yield lambda **profile: daemon.session(client, cwd=str(workspace), env=env, profile=profile)
    client.close()


@pytest.mark.parametrize("parent", ["/var/tmp", "/tmp"])
def test_a_listed_socket_in_a_denied_folder_is_closed(open_with, parent):
    with folder_in(parent) as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{folder}/s")
        server.listen()
        connect = python(f"import socket; socket.socket(socket.AF_UNIX).connect('{folder}/s')")
        network = {"unix_sockets": [f"{folder}/s"]}
        assert not fails(open_with(network=network), connect)
        assert fails(open_with(network=network, files={"deny": [str(folder)]}), connect)


@pytest.mark.parametrize("open_with", ["user", "brokered"], indirect=True)
@pytest.mark.parametrize("listed", ["", "/inner/s"])
def test_it_takes_no_datagram_either(open_with, listed):
    with folder_in("/var/tmp") as top, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server:
        (top / "inner").mkdir()
        server.bind(f"{top}/inner/s")
        send = python(f"import socket; socket.socket(1, 2).sendto(b'x', '{top}/inner/s')")
        network = {"unix_sockets": [f"{top}{listed}"]}
        allowed = open_with(network=network).run(send)
        assert allowed["exit_code"] == 0 or allowed["sandbox"]["landlock_abi"] < 9
        assert fails(open_with(network=network, files={"deny": [f"{top}/inner"]}), send)


@pytest.mark.parametrize("denied", ["~/.ssh", "~/.ssh/a/b", "~/.ssh/a/b/key"])
def test_naming_a_credential_does_not_lift_a_denial(open_with, root, denied):
    key = put(root / "home/.ssh/a/b/key")
    read = ["/", "~/.ssh/a", str(key)]
    assert SECRET in open_with(files={"read": read}).run(f"cat {key}")["output"]
    assert fails(open_with(files={"read": read, "deny": [denied]}), f"cat {key}")
    assert fails(open_with(files={"read": ["/", str(key)], "deny": [denied]}), "ls ~/.ssh")


def test_a_denied_folder_in_tmp_closes_the_roots_in_it(open_with):
    with folder_in("/tmp") as folder:
        file, deny = put(folder / "inner/file"), [str(folder)]
        read = ["/", str(file.parent)]
        assert SECRET in open_with(files={"read": read}).run(f"cat {file}")["output"]
        assert fails(open_with(files={"read": read, "deny": deny}), f"cat {file}")
        with pytest.raises(RpcError, match="which is denied"):
            open_with(files={"write": [str(file.parent)], "deny": deny}).start("true")


@pytest.mark.parametrize("open_with", ["user"], indirect=True)
def test_a_named_credential_can_be_listed_around_a_denied_file(open_with, root):
    key = put(root / "home/.ssh/a/key")
    files = {"read": ["/usr", "/lib", "/lib64", "~/.ssh/a"], "deny": [str(key)]}
    output = open_with(files=files).run(f"ls {key.parent}; cat {key}")["output"]
    assert output.startswith("key\n") and "Permission denied" in output
