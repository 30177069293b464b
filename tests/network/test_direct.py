"""Programs that know no proxy, and UDP."""

import socketserver

import pytest

from harness import PYTHON, UNPRIVILEGED, until
from network.clients import script
from network.lab import PUBLIC, Web, echo
from sandbox.tools import CONTAINER, python

pytestmark = pytest.mark.parametrize("tier", ["namespaces", "brokered"])

DIRECT = "curl -sS --noproxy '*'"


def targets(ran):
    return [denial["target"] for denial in ran["denials"]]


def test_an_allowed_host_is_reached_and_recorded(daemon, allowing, serve, web):
    session = allowing("site.test", f"{PUBLIC}:{web.port}")
    assert session.output(f"{DIRECT} site.test:{web.port} {PUBLIC}:{web.port}") == "hello\n" * 2
    port = serve(echo).port
    source = f"""
import socket
address = socket.gethostbyname("site.test")
with socket.socket(socket.AF_INET6) as sock:  # As the JVM does.
    sock.connect(("::ffff:" + address, {port}))
    sock.sendall(b"ping")
    print(sock.recv(4))
"""
    assert session.output(f"env -i {python(source)}") == "b'ping'\n"
    (record,) = until(lambda: daemon.records(type="connect", session=session.id, port=port))
    assert (record["host"], record["bytes_sent"], record["bytes_received"]) == ("site.test", 4, 4)


@pytest.mark.parametrize("allow", [(), ("third.test",)])
def test_every_other_name_is_a_denial_and_is_not_looked_up(lab, allowing, web, allow):
    session = allowing(*allow, deny=["www.site.test"])
    bystander = session.live("sleep 100")
    hosts = ["site.test", "other.test", "www.site.test"]
    ran = session.run(f"for h in {' '.join(hosts)} $(uname -n); do getent hosts $h; done; true")
    assert (ran["output"], targets(ran)) == ("", hosts)
    grants = [denial["grant"] for denial in ran["denials"]]
    assert grants == [*({"network": {"allow": [host]}} for host in hosts[:2]), None]
    assert not (lab.lookups or session.write(bystander, "\3")["exec"]["denials"])
    session.call("session.grant", grant=grants[0])
    assert session.output(f"{DIRECT} site.test:{web.port}") == "hello\n"


def test_the_connect_itself_fails(lab, allowing, web):
    closed = lab.free_port()
    session = allowing(f"site.test:{closed}")
    ran = session.run(f""": </dev/tcp/site.test/{closed}; : </dev/tcp/site.test/{web.port}
        : </dev/tcp/{PUBLIC}/{web.port}""")
    for error in ("Connection refused", "Permission denied", "Network is unreachable"):
        assert f"connect: {error}" in ran["output"]
    assert targets(ran) == [f"site.test:{web.port}", f"{PUBLIC}:{web.port}"]


def test_an_address_is_named_where_no_host_is_allowed(allowing, web):
    session = allowing()
    source = f"import socket; socket.create_connection(('{PUBLIC}', {web.port}))"
    for cmd in (f": </dev/tcp/{PUBLIC}/{web.port}", f'{PYTHON} -Sc "{source}"'):
        [denial] = session.run(cmd)["denials"]
        assert denial["grant"] == {"network": {"allow": [f"{PUBLIC}:{web.port}"]}}
    session.call("session.grant", grant=denial["grant"])
    session.output(cmd)


def test_the_user_is_asked_about_the_port(lab, allowing, client, web):
    session = allowing(approval="on-request")
    arguments = {"cmd": f"{DIRECT} site.test:{web.port}", "yield_time_ms": 30_000}
    call = session.begin("exec_command", arguments)
    id, _, request = client.request()
    assert request["grant"]["network"]["allow"] == [f"site.test:{web.port}"]
    assert not lab.lookups
    client.reply(id, {"decision": "approved"})
    assert client.answer(call)["exec"]["output"] == "hello\n"


def test_ssh(allowing, serve):
    def greet(sock, _, server):
        sock.sendall(b"SSH-2.0-test\r\n")
        server.seen.append(sock.recv(15))

    server, session = serve(greet), allowing("site.test")
    ssh = f"ssh -F none -o BatchMode=yes -p {server.port}"
    assert targets(session.run(f"{ssh} site.test; {ssh} other.test")) == ["other.test"]
    assert server.seen == [b"SSH-2.0-OpenSSH"]


def test_a_websocket_in_plain_http(allowing, serve):
    class Socket(Web):
        def do_GET(self):
            assert self.headers["Upgrade"] == "websocket"
            self.wfile.write(
                b"HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\nhi "
            )
            self.wfile.write(self.rfile.read(5))
            self.close_connection = True

    source = f"""
sock = proxy()
sock.sendall(b"GET http://site.test:{serve(Socket).port}/ HTTP/1.1\\r\\n")
sock.sendall(b"Host: site.test\\r\\n" + AUTH)
sock.sendall(b"Connection: Upgrade\\r\\nUpgrade: websocket\\r\\n\\r\\nthere")
print(read_all(sock).decode())
"""
    assert allowing("site.test").output(script(source)).endswith("\r\n\r\nhi there\n")


UDP = """
from socket import *
setdefaulttimeout(20)
for family, bound, to in (
    (AF_INET, "", "127.0.0.1"), (AF_INET6, "::", "::1"), (AF_INET6, "::", "::ffff:127.0.0.1")
):
    with socket(family, SOCK_DGRAM) as server, socket(family, SOCK_DGRAM) as client:
        server.bind((bound, 0))
        client.sendto(b"ping", (to, server.getsockname()[1]))
        data, sender = server.recvfrom(9)
        server.sendmsg([data, b"pong"], [], 0, sender)
        assert client.recvfrom(9) == (b"pingpong", (to, server.getsockname()[1], *sender[2:]))
"""


def test_udp_works_in_the_session(session):
    session.output(python(UDP))
    session.output("""node -e 'const s = dgram.createSocket("udp4").on("message", () => s.close())
        s.bind(0, () => s.send("x", s.address().port, "127.0.0.1"))'""")


def test_the_hosts_udp_ports_stay_closed(session, open_session, serve, tier):
    def note(request, _, server):
        server.seen.append(request[0])

    server = serve(note, "0.0.0.0", kind=socketserver.UDPServer)
    source = f"""
import contextlib, ctypes, os, struct, sys
from socket import *
def unseen(sock, to):  # With this flag, the broker does not hear of the call.
    sock.sendmsg([sys.argv[1].encode()], [], MSG_CMSG_CLOEXEC, to)
def plain(sock, to):
    sock.sendto(sys.argv[1].encode(), to)
def connected(sock, to):
    sock.connect(to)
    os.write(sock.fileno(), sys.argv[1].encode())
def disconnected(sock, to):
    ctypes.CDLL(None).connect(sock.fileno(), bytes(16), 16)
    unseen(sock, to)
for send in (unseen, plain, connected, disconnected):
    for address in ("127.0.0.1", "{PUBLIC}"):
        with contextlib.suppress(OSError):
            send(socket(type=SOCK_DGRAM), (address, {server.port}))
sys.exit(1)
"""
    ran = session.run(f"{python(source)} in")
    open_session(profile="danger-full-access").run(f"{python(source)} out")
    until(lambda: server.seen.count(b"out") == 8)
    assert b"in" not in server.seen
    if tier == "brokered":
        assert f"udp://127.0.0.1:{server.port}" in targets(ran)


def test_on_an_older_kernel_or_in_a_container(lab, start_daemon, web, tier):
    wrapper = CONTAINER if tier == "brokered" else UNPRIVILEGED
    daemon = start_daemon([*lab.enter, *wrapper], CORRAL_LANDLOCK_MAX_ABI="2")
    session = daemon.session(profile={"network": {"allow": ["site.test"]}})
    ran = session.run(f"{python(UDP)} && {DIRECT} site.test:{web.port} other.test")
    assert ran["output"].startswith("hello\n") and targets(ran) == ["other.test"]
