"""The host's own proxy."""

import base64

import pytest

from network.clients import WAYS
from network.lab import Web

PASSWORD, QUOTED = "s3cret/@", "s3cret%2F%40"
AUTH = "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode()
PROFILE = {"network": {"allow": ["*.test"]}}


class Proxy(Web):
    """It answers for the server itself, so that its answer shows which way a request went."""

    def do_GET(self):
        if self.path.startswith("/"):
            self.answer(b"tunnelled\n")
        elif self.admits():
            self.answer(b"forwarded\n")

    def do_CONNECT(self):
        if self.admits():
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")

    def admits(self):
        self.server.seen.append(self.path)
        given = self.headers["Proxy-Authorization"]
        if given != AUTH or "broken" in self.path:
            status, headers = (503, {"X_Squid_Error": "x"}) if given == AUTH else (407, {})
            self.answer(f"you sent {given}".encode(), status, **headers)
            return False
        return True


def socks_proxy(sock, client, server):
    with sock.makefile("rb") as file:
        assert 2 in file.read(file.read(2)[1])
        sock.sendall(b"\5\2")
        given = file.read(file.read(2)[1]), file.read(file.read(1)[0])
        assert given == (b"me", PASSWORD.encode())
        sock.sendall(b"\1\0")
        server.seen.append(file.read(file.read(5)[4] + 2)[:-2].decode())
        sock.sendall(b"\5\0\0\1" + bytes(6))
    Proxy(sock, client, server)


@pytest.mark.parametrize("scheme", ["http", "https", "socks5h"])
def test_every_way_goes_through_it(own_daemon, serve, names, tls, workspace, scheme):
    names["proxy.test"] = ["10.0.0.9"]
    handler = socks_proxy if scheme == "socks5h" else Proxy
    proxy = serve(handler, "10.0.0.9", tls=tls if scheme == "https" else None)
    url = f"{scheme}://me:{QUOTED}@proxy.test:{proxy.port}"
    daemon = own_daemon(ALL_PROXY=url, SSL_CERT_FILE=str(workspace / "ca.pem"))
    session = daemon.session(profile=PROFILE)
    for way, curl in WAYS.items():
        expected = "forwarded\n" if way == "http" and scheme != "socks5h" else "tunnelled\n"
        # Only the upstream proxy knows the second name.
        assert session.output(f"{curl} site.test outside.test") == expected * 2
    assert len(proxy.seen) == 6
    assert all("site.test" in target for target in proxy.seen[::2])
    assert "s3cret" not in session.output("env; cat /proc/*/environ; true")


def test_the_list_and_no_proxy_still_hold(own_daemon, serve, names, web):
    names["inner.test"], proxy = ["10.1.2.3"], serve(Proxy, "127.0.0.1")
    url = f"me:{QUOTED}@127.0.0.1:{proxy.port}"
    session = own_daemon(http_proxy=url, no_proxy="x, .site.test").session(profile=PROFILE)
    assert session.output(f"curl -s www.site.test:{web.port}") == "hello\n"
    assert len(session.run("curl -s unlisted.example inner.test")["denials"]) == 2
    assert not proxy.seen
    assert session.output(f"curl -s other.test:{web.port}") == "forwarded\n"


def test_it_cannot_be_made_to_quote_its_credentials(own_daemon, serve):
    proxy = serve(Proxy, "127.0.0.1")
    daemon = own_daemon(http_proxy=f"http://me:{QUOTED}@127.0.0.1:{proxy.port}")
    output = daemon.session(profile=PROFILE).output("curl -s broken.test; curl -sX TRACE a.test")
    assert output.splitlines() == [
        "Corral: the host's upstream proxy refused (status 503)",
        "Corral: TRACE is not sent to the upstream proxy",
    ]


@pytest.mark.parametrize(
    ("url", "why"),
    [
        ("http://me:wrong@127.0.0.1:PORT", "upstream proxy refused (status 407)"),
        ("http://me:wrong@127.0.0.1:1", "upstream proxy: Connection refused"),
        ("gopher://me:wrong@127.0.0.1:PORT", "all_proxy is not an http, https or socks5 URL"),
    ],
)
def test_one_that_fails_is_not_gone_round(own_daemon, serve, web, url, why):
    daemon = own_daemon(all_proxy=url.replace("PORT", str(serve(Proxy, "127.0.0.1").port)))
    target = f"site.test:{web.port}"
    output = daemon.session(profile=PROFILE).output(f"curl -si {target}; curl -sip {target}; true")
    assert [why in line for line in output.split("\n") if line[:12] == "HTTP/1.1 502"] == [True] * 2
    assert "wrong" not in output
    assert not web.seen
