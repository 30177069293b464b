"""Loopback: the session's own, the host's services, and `publish`."""

from contextlib import suppress

import psutil
import pytest

from harness import NO_USER_NAMESPACES, RpcError, until
from network.lab import read_all
from sandbox.tools import NO_NOTIFICATION, python


def start_server(session, port, address="127.0.0.1"):
    source = f"""
import socket
family = socket.AF_INET6 if ":" in {address!r} else socket.AF_INET
server = socket.create_server(({address!r}, {port}), family=family)
print("up", flush=True)
while True:
    with server.accept()[0] as sock:
        sock.recv(4096)
        sock.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\nown")
"""
    session.read_until(session.start("bash", "-c", python(source)), b"up")


def browse(lab, port, address="127.0.0.1"):
    """None if nothing listens."""
    try:
        with lab.connect(port, address) as sock:
            sock.sendall(b"GET / HTTP/1.0\r\n\r\n")
            return read_all(sock)[-3:]
    except ConnectionRefusedError:
        return None


def bare_get(port):
    return (
        f"exec 3<>/dev/tcp/127.0.0.1/{port} && printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3 && cat <&3"
    )


def test_loopback_is_the_sessions_own(session, serve):
    web = serve(address="127.0.0.1")
    assert session.run(f"curl -s localhost:{web.port}")["exit_code"] == 7
    start_server(session, web.port)
    for host in ("localhost", "127.0.0.1", "0.0.0.0"):
        assert session.output(f"curl -s {host}:{web.port}") == "own"
    assert not web.seen


@pytest.mark.parametrize("entry", ["127.0.0.1", "localhost"])
def test_a_listed_port_needs_no_proxy(allowing, serve, entry):
    web, other = serve(address="127.0.0.1"), serve(address="127.0.0.1")
    session = allowing(f"{entry}:{web.port}")
    assert session.output(bare_get(web.port)).endswith("hello\n")
    assert session.output(f"curl -s localhost:{web.port}") == "hello\n"
    assert "refused" in session.run(bare_get(other.port))["output"]


def test_localhost_reaches_a_service_on_either_address(allowing, serve):
    web = serve(address="::1")
    assert allowing(f"localhost:{web.port}").output(bare_get(web.port)).endswith("hello\n")


def test_a_denied_port_is_not_forwarded(allowing, serve):
    web = serve(address="127.0.0.1")
    session = allowing(f"127.0.0.1:{web.port}", deny=["localhost"])
    assert "refused" in session.run(bare_get(web.port))["output"]


def test_a_port_granted_once_closes_with_its_command(allowing, client, serve):
    web, session = serve(address="127.0.0.1"), allowing(approval="on-request")
    client.handlers["approval.request"] = lambda _: {"decision": "approved"}
    asking = {
        "sandbox_permissions": "with_additional_permissions",
        "additional_permissions": {"network": {"allow": [f"127.0.0.1:{web.port}"]}},
    }
    assert session.output(bare_get(web.port), **asking).endswith("hello\n")
    assert "refused" in session.run(bare_get(web.port))["output"]


def test_another_environments_port_does_not_answer(open_session, serve):
    web = serve(address="127.0.0.1")
    wide = {"id": "wide", "profile": {"network": {"allow": [f"127.0.0.1:{web.port}"]}}}
    session = open_session(environments=[{"id": "plain"}, wide])
    session.run(bare_get(web.port), environment_id="plain")
    assert not web.seen
    assert session.output(bare_get(web.port), environment_id="wide").endswith("hello\n")


def test_what_is_sent_just_before_the_end_arrives(allowing, serve):
    sink = serve(lambda sock, _, server: server.seen.append(len(read_all(sock))), "127.0.0.1")
    session = allowing(f"127.0.0.1:{sink.port}")
    session.output(f"head -c 3000000 /dev/zero >/dev/tcp/127.0.0.1/{sink.port}")
    session.call("session.close")
    assert until(lambda: sink.seen) == [3_000_000]


def test_an_entry_with_no_port_leaves_the_session_its_own_servers(allowing, serve):
    web, session = serve(address="127.0.0.1"), allowing("localhost")
    assert session.output(f"curl -s 127.0.0.1:{web.port}") == "hello\n"
    start_server(session, web.port)
    assert session.output(f"curl -s 127.0.0.1:{web.port}") == "own"


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_publish(lab, allowing, address):
    port = lab.free_port()
    session = allowing(f"localhost:{port}", publish=[port])
    with pytest.raises(ConnectionResetError):
        browse(lab, port)
    start_server(session, port, address)
    assert browse(lab, port) == b"own"
    assert browse(lab, port, "10.1.2.3") is None
    session.call("session.close")
    assert browse(lab, port) is None


def test_publish_follows_the_profile(lab, session, serve):
    taken, port = serve(address="127.0.0.1").port, lab.free_port()
    start_server(session, port)
    assert browse(lab, port) is None
    session.call("session.update", profile={"network": {"publish": [port]}})
    session.live("sleep 100")
    assert browse(lab, port) == b"own"
    with pytest.raises(RpcError, match=f"port {taken} on the host.*already in use") as caught:
        session.call("session.update", profile={"network": {"publish": [taken]}})
    assert caught.value.code == "port_unavailable"
    assert browse(lab, port) == b"own"
    session.call("session.update", profile="workspace")
    assert browse(lab, port) is None


def test_every_environment_publishes_from_the_start(lab, open_session):
    port = lab.free_port()
    web = {"id": "web", "profile": {"network": {"publish": [port]}}}
    session = open_session(environments=[web, {"id": "plain"}])
    with pytest.raises(ConnectionResetError):  # It listens, with no server behind it yet.
        browse(lab, port)
    session.call("session.update", environments=[])
    assert browse(lab, port) is None


def test_publish_by_a_grant(lab, session):
    port = lab.free_port()
    session.call("session.grant", grant={"network": {"publish": [port]}})
    start_server(session, port)
    assert browse(lab, port) == b"own"


def test_a_rebuilt_cell_has_its_listeners_again(own_daemon, serve, web):
    daemon, inner = own_daemon(), serve(address="127.0.0.1")
    session = daemon.session(profile={"network": {"allow": ["*", f"127.0.0.1:{inner.port}"]}})
    for _ in range(2):
        command = f"curl -s site.test:{web.port} 127.0.0.1:{inner.port}"
        assert session.output(command) == "hello\n" * 2
        for process in daemon.descendants():
            with suppress(psutil.NoSuchProcess):  # One's end is another's.
                process.kill()
        until(lambda: not daemon.descendants())


def test_on_the_hosts_own_loopback(lab, start_daemon, serve, web):
    daemon = start_daemon([*lab.enter, *NO_USER_NAMESPACES])
    listed, other = serve(address="127.0.0.1"), serve(address="127.0.0.1")
    with lab.socket() as held:  # So that the two differ.
        held.bind(("127.0.0.1", 0))
        down, published = held.getsockname()[1], lab.free_port()
    allow = ["site.test", f"127.0.0.1:{listed.port}", f"127.0.0.1:{down}"]
    session = daemon.session(profile={"network": {"allow": allow, "publish": [published]}})
    ran = session.run(f"curl -sS site.test:{web.port} 127.0.0.1:{listed.port}")
    assert (ran["sandbox"]["tier"], ran["output"]) == ("brokered", "hello\n" * 2)
    assert session.run(f"curl -s --noproxy '' 127.0.0.1:{other.port}")["denials"]
    start_server(session, published)
    assert (browse(lab, published), browse(lab, down)) == (b"own", None)
    with lab.connect(int(session.output("echo ${HTTP_PROXY##*:}"))) as stranger:
        stranger.sendall(b"CONNECT site.test:%d HTTP/1.0\r\n\r\n" % web.port)
        assert read_all(stranger).startswith(b"HTTP/1.1 407")
    assert (len(web.seen), other.seen) == (1, [])


def test_with_no_broker_a_program_that_knows_no_proxy_is_told_why(lab, start_daemon, web):
    daemon = start_daemon([*lab.enter, *NO_NOTIFICATION])
    session = daemon.session(profile={"network": {"allow": ["site.test"]}})
    assert session.output(f"curl -sS site.test:{web.port}") == "hello\n"
    (denial,) = session.run(f"curl -sS --noproxy '*' site.test:{web.port}")["denials"]
    assert "does not use HTTPS_PROXY" in denial["evidence"]
