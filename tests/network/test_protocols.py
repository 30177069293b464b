"""The proxy as a server: credentials, framing, floods and limits."""

import os
import socket
import struct
import threading

import pytest
import trio

from corral_daemon.base import limits
from corral_daemon.local.proxy.server import serve as serve_client
from harness import until
from network.clients import WAYS, raw, script
from network.lab import Web, echo


@pytest.fixture
def session(allowing):
    return allowing("site.test")


@pytest.mark.parametrize("curl", WAYS.values(), ids=WAYS)
def test_a_token_is_needed_and_ends_with_its_command(session, web, curl):
    old = session.output("printf %s $HTTP_PROXY")
    for proxy in (old, f"http://{old.partition('@')[2]}"):
        command = f"export HTTP_PROXY={proxy} http_proxy={proxy}; {curl} -f site.test:{web.port}"
        assert session.run(command)["exit_code"] in (22, 56, 97)
    assert not web.seen


def test_a_client_may_wait_to_be_asked_for_credentials(session, web):
    for curl in (WAYS["http"], WAYS["connect"]):
        assert session.output(f"{curl} --proxy-anyauth site.test:{web.port}") == "hello\n"


def test_the_clients_proxy_variables_give_way(open_session):
    theirs = dict.fromkeys(("https_proxy", "FTP_PROXY", "npm_config_proxy", "NO_PROXY"), "theirs")
    env = {"PATH": os.environ["PATH"], "GOPROXY": "kept", **theirs}
    profile = {"env": {"set": {"no_proxy": "set"}}}
    session = open_session(env=env, profile=profile)
    lines = session.call("process.read", process_id=session.start("env"), wait=30)["data"].split()
    assert not [line for line in lines if b"theirs" in line]
    assert [line for line in lines if line.startswith(b"no_proxy=")] == [b"no_proxy=set"]
    assert b"GOPROXY=kept" in lines
    assert open_session(env=env, profile="danger-full-access").output("env").count("theirs") == 4


def test_the_server_sees_nothing_of_the_proxy(session, web):
    session.output(f"curl -s -H 'Connection: x-hop' -H 'X-Hop: 1' 'site.test:{web.port}/a?b'")
    ((_, path, headers),) = web.seen
    assert path == "/a?b"
    assert set(headers) == {"Host", "User-Agent", "Accept", "Connection"}


@pytest.mark.parametrize("how", ["--data-binary @in", "-T - <in", "-0 --data-binary @in"])
def test_bodies_arrive_whole(session, web, workspace, how):
    (workspace / "in").write_bytes(os.urandom(3 << 20))
    session.output(f"curl -sS {how} site.test:{web.port}/x | cmp - in")


def test_each_request_on_a_connection_is_judged(session, web):
    request = b"%b http://%b.test:%d/ HTTP/1.1\r\nHost: %b.test\r\n@AUTH\r\n"
    asked = ((b"GET", b"site"), (b"HEAD", b"site"), (b"GET", b"other"))
    answer = raw(session, b"".join(request % (verb, host, web.port, host) for verb, host in asked))
    assert [line[9:12] for line in answer.split("\n") if line[:5] == "HTTP/"] == [
        "200",
        "200",
        "403",
    ]
    assert len(web.seen) == 2


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (b"GET URL HTTP/1.1\r\nHost: other.test\r\n", "400 Corral: the Host header"),
        (
            b"PUT URL HTTP/1.0\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n",
            "400 Corral: a request cannot have both",
        ),
        (b"PUT URL HTTP/1.0\r\nTransfer-Encoding: chunked\r\n", "400 Corral: HTTP/1.0 has no"),
        (b"PUT URL HTTP/1.1\r\nHost: site.test\r\nTransfer-Encoding: gzip\r\n", "501 Corral: "),
        (b"TRACE URL HTTP/1.0\r\nMax-Forwards: 0\r\n", "501 Corral: Max-Forwards"),
        (b"GET / HTTP/1.0\r\n", "400 Corral: the proxy takes a whole http:// URL"),
        (b"CONNECT site.test HTTP/1.0\r\n", "400 Corral: 'site.test' needs a port"),
        (b"CONNECT 0x7f.1:80 HTTP/1.0\r\n", "400 Corral: '0x7f.1:80' is not a host"),
        (b"\x16\x03\x01\x1b[31m\r\n", "400 Corral: that is not HTTP"),
        (
            b"GET URL HTTP/1.0\r\nX: " + b"x" * limits.PROXY_HEADER_BYTES + b"\r\n",
            "431 Corral: the head",
        ),
    ],
    ids=["host", "framing", "old", "coding", "hops", "relative", "port", "number", "junk", "long"],
)
def test_bad_requests(session, web, request_, expected):
    request = request_.replace(b"URL", b"http://site.test:%d/" % web.port) + b"@AUTH\r\n"
    assert raw(session, request).startswith(f"HTTP/1.1 {expected}")
    assert not web.seen


def test_options_about_a_whole_server(session, serve):
    class Options(Web):
        do_OPTIONS = Web.do_GET

    web = serve(Options)
    raw(session, b"OPTIONS http://site.test:%d HTTP/1.0\r\nMax-Forwards: 3\r\n@AUTH\r\n" % web.port)
    ((_, path, headers),) = web.seen
    assert (path, headers["Max-Forwards"]) == ("*", "2")


def test_socks_tells_a_closed_port_from_a_lost_host(allowing):
    session, curl = allowing("site.test", "lost.test"), WAYS["socks"]
    assert "(5)" in session.run(f"{curl} site.test:1")["output"]
    assert "(4)" in session.run(f"{curl} lost.test:1")["output"]


def test_a_broken_answer_does_not_pass_for_a_whole_one(session, serve):
    class Cut(Web):
        def do_GET(self):
            head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n"
            self.wfile.write(head if self.path == "/cut" else b"nonsense\r\n\r\n")
            self.close_connection = True

    url = f"site.test:{serve(Cut).port}"
    assert session.run(f"curl -0 {url}/cut")["exit_code"] == 56
    assert "502 Corral: the server's answer" in session.output(f"curl -si {url}")


@pytest.mark.parametrize("surplus", [0, 1000, -1000])
def test_a_long_body_ends_at_its_length(session, serve, workspace, surplus):
    body = os.urandom(5_000_000)
    length = len(body) - surplus

    def answer(sock, *_):
        sock.recv(65536)
        sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (length, body))

    url = f"site.test:{serve(answer).port}"
    ran = session.run(f"curl -s --fail-early -w '%{{num_connects}}' -o a {url} -o b {url}")
    if surplus < 0:
        assert ran["exit_code"] in (18, 56)
    else:
        assert (ran["exit_code"], ran["output"]) == (0, "10")  # Both on one connection.
        assert (workspace / "a").read_bytes() == (workspace / "b").read_bytes() == body[:length]


def test_a_tunnel_passes_on_a_reset(session, serve):
    def reset(sock, *_):
        sock.recv(1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        sock.close()

    source = f"sock = tunnel('site.test:{serve(reset).port}'); sock.send(b'.'); read_all(sock)"
    assert "ConnectionResetError" in session.run(script(source))["output"]


def test_a_tunnel_carries_early_bytes_and_a_half_close(session, serve):
    answer = raw(session, b"CONNECT site.test:%d HTTP/1.0\r\n@AUTH\r\nearly" % serve(echo).port)
    assert answer == "HTTP/1.1 200 Connection established\n\nearly\n"


def test_floods_both_ways_arrive_whole_past_readers_that_stall(session, serve):
    source = f"""
import concurrent.futures, threading, time
data = os.urandom(16 << 20)
def one(_):
    sock = tunnel("site.test:{serve(echo).port}")
    threading.Thread(target=lambda: (sock.sendall(data), sock.shutdown(socket.SHUT_WR))).start()
    time.sleep(0.3)
    return read_all(sock) == data
print(*concurrent.futures.ThreadPoolExecutor(6).map(one, range(6)))
"""
    assert session.output(script(source)).split() == ["True"] * 6


def test_a_session_ends_cleanly_in_a_flood(own_daemon, serve):
    flowing = threading.Event()

    def flood(sock, _, server):
        try:
            for count in range(1 << 30):
                sock.sendall(bytes(1 << 20))
                if count == 64:
                    flowing.set()
        except OSError:
            server.seen.append("closed")

    daemon, server = own_daemon(), serve(flood)
    client = daemon.connect()
    profile = {"network": {"allow": ["site.test"]}}
    daemon.session(client, profile=profile).call("session.close")  # Its filter is kept for good.
    before = len(daemon.descriptors())
    session = daemon.session(client, profile=profile)
    session.live(script(f"sock = tunnel('site.test:{server.port}')\nwhile sock.recv(1 << 20): 0"))
    assert flowing.wait(30)
    assert session.output("echo served") == "served\n"
    session.call("session.close")
    until(lambda: server.seen and len(daemon.descriptors()) <= before)


def test_connections_are_limited(session, web):
    source = f"""
held = [proxy() for _ in range({limits.PROXY_CONNECTIONS})]
print(proxy().recv(1000))
"""
    assert f"503 Corral: this session has {limits.PROXY_CONNECTIONS}" in session.output(
        script(source)
    )
    until(lambda: session.run(f"curl -s site.test:{web.port}")["output"] == "hello\n")


@pytest.mark.parametrize(("sent", "answer"), [(b"", b""), (b"\5\2", b""), (b"GE", b"HTTP/1.1 408")])
async def test_a_handshake_has_a_deadline(autojump_clock, sent, answer):
    near, far = map(trio.SocketStream, trio.socket.socketpair())
    async with near, far:
        await far.send_all(sent)
        await serve_client(near, {}, None)
        assert (
            limits.PROXY_HANDSHAKE_SECONDS
            <= trio.current_time()
            < 2 * limits.PROXY_HANDSHAKE_SECONDS
        )
        await near.aclose()
        assert (await far.receive_some())[:12] == answer
