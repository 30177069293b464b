"""OAuth, proxies and restarts, against a server in the test's own process."""

import base64
import contextlib
import hashlib
import json
import os
import socketserver
import subprocess
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest

from harness import UNPRIVILEGED, RpcError
from mcp_client.helpers import begin, call, text


class Site(ThreadingHTTPServer):
    """An MCP server and its authorization server. Each refresh token works once."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.table = {"url": f"{self.origin}/mcp"}
        self.protected = True
        self.access = self.refresh = self.challenge = None
        self.grants, self.calls, self.session = [], 0, "first"
        self.error_code, self.echoes_id = -32000, False

    def issue(self, form):
        if form["grant_type"] == "refresh_token":
            is_valid = form["refresh_token"] == self.refresh
        else:
            digest = hashlib.sha256(form["code_verifier"].encode()).digest()
            is_valid = base64.urlsafe_b64encode(digest).decode().rstrip("=") == self.challenge
        self.grants.append(form["grant_type"])
        if not is_valid:
            return 400, {"error": "invalid_grant"}
        self.access, self.refresh = (f"{kind}-{len(self.grants)}" for kind in ("access", "refresh"))
        tokens = {"access_token": self.access, "refresh_token": self.refresh}
        return 200, {"token_type": "Bearer", "expires_in": 3600, **tokens}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def send(self, status, body=None, **headers):
        self.send_response(status)
        for name, value in {"content-type": "application/json", **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        site, url = self.server, urlsplit(self.path)
        if "protected-resource" in url.path:
            self.send(200, {"resource": site.table["url"], "authorization_servers": [site.origin]})
        elif "authorization-server" in url.path:
            names = ("authorization", "token", "registration")
            endpoints = {f"{name}_endpoint": f"{site.origin}/{name}" for name in names}
            abilities = {"code_challenge_methods_supported": ["S256"]}
            self.send(200, {"issuer": site.origin, **endpoints, **abilities})
        elif url.path == "/authorization":
            query = dict(parse_qsl(url.query))
            site.challenge = query["code_challenge"]
            answer = urlencode({"code": "c", "state": query["state"]})
            self.send(302, location=f"{query['redirect_uri']}?{answer}")
        else:
            self.send(405)

    def do_POST(self):
        site, body = self.server, self.rfile.read(int(self.headers["content-length"])).decode()
        if self.path == "/registration":
            self.send(201, {**json.loads(body), "client_id": "registered"})
        elif self.path == "/token":
            self.send(*site.issue(dict(parse_qsl(body))))
        elif site.protected and self.headers["authorization"] != f"Bearer {site.access}":
            self.send(401, www_authenticate="Bearer")
        elif self.headers["mcp-session-id"] not in (None, site.session):
            error = {"code": site.error_code, "message": "Bad Request"}
            id = json.loads(body).get("id") if site.echoes_id else None
            self.send(400, {"jsonrpc": "2.0", "id": id, "error": error})
        elif "id" in (message := json.loads(body)):
            site.calls += message["method"] == "tools/call"
            result = {
                "protocolVersion": "2025-11-25",
                "serverInfo": {"name": "site", "version": "1"},
                "capabilities": {"tools": {}},
                "tools": [{"name": "echo", "inputSchema": {"type": "object"}}],
                "content": [{"type": "text", "text": self.headers["host"]}],
            }
            answer = {"jsonrpc": "2.0", "id": message["id"], "result": result}
            self.send(200, answer, mcp_session_id=site.session)
        else:
            self.send(202)


@contextlib.contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    with server:
        yield server
        server.shutdown()


@pytest.fixture
def site():
    with serving(Site()) as site:
        yield site


def browse(request):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    threading.Thread(target=lambda: opener.open(request["url"]).close(), daemon=True).start()
    return {"action": "accept"}


def test_a_login_serves_every_session_and_no_command(connect, site, daemon, client):
    session = connect({"m": site.table}, profile={"files": {"read": ["/"]}})
    assert "run `corral login m`" in call(session)["output"]

    argv = [sys.executable, "-m", "corral", "login", "m"]
    env = daemon.env | {"CORRAL_SOCKET": str(daemon.socket)}
    with subprocess.Popen(argv, env=env, cwd=daemon.workspace, stdout=subprocess.PIPE) as login:
        assert b"Log in to the MCP server 'm'" in login.stdout.readline()
        page = login.stdout.readline().decode().strip()
        assert page.startswith(f"{site.origin}/authorization?")
        browse({"url": page})
        assert login.stdout.read() == b"Logged in.\n"
    assert text(call(session))

    [store] = daemon.state.glob("oauth/v1/*")
    assert store.stat().st_mode & 0o077 == 0 and site.refresh.encode() in store.read_bytes()
    assert session.run(f"cat {store}")["exit_code"]
    assert site.access not in daemon.log() + (daemon.state / "audit.jsonl").read_text()

    # All meet the dead token at once, and only one may spend the refresh token.
    sessions = [connect({"m": site.table}) for _ in range(4)]
    site.access = "revoked"
    assert all(text(client.answer(sent)) for sent in [begin(each) for each in sessions])
    assert site.grants == ["authorization_code", "refresh_token"]

    assert daemon.cli("logout", "m").stdout == "Logged out.\n"
    assert "corral login m" in call(session)["output"]


def test_a_session_that_can_ask_logs_in_by_itself(connect, site, client):
    client.handlers["elicitation.request"] = lambda _: {"action": "decline"}
    session = connect({"m": site.table}, features={"mcp_elicitation": True})
    assert "did not log in" in call(session)["output"]
    client.handlers["elicitation.request"] = browse
    assert text(call(connect({"m": site.table}, features={"mcp_elicitation": True})))
    with pytest.raises(RpcError, match="no MCP server 'other'"):
        session.call("mcp.login", server="other")


def test_a_login_that_fails_says_why(connect, site, client):
    def deny(request):
        query = dict(parse_qsl(urlsplit(request["url"]).query))
        answer = urlencode({"error": "access_denied", "state": query["state"]})
        return browse({"url": f"{query['redirect_uri']}?{answer}"})

    client.handlers["elicitation.request"] = deny
    busy = site.table | {"oauth": {"callback_port": site.server_port}}
    session = connect({"m": site.table, "busy": busy}, features={"mcp_elicitation": True})
    for server, why in {"m": "access was denied", "busy": "set oauth.callback_port"}.items():
        with pytest.raises(RpcError, match=why):
            session.call("mcp.login", server=server)
    assert "`corral login 'a b'`" in call(connect({"a b": site.table}), server="a_b")["output"]


def test_a_full_disk_loses_no_token(start_daemon, configure, site, root):
    store = root / "home/.local/state/corral/oauth"
    store.mkdir(parents=True)
    daemon = start_daemon([*UNPRIVILEGED, "--size", "262144", "--tmpfs", str(store)])
    configure({"m": site.table}, daemon)
    session = daemon.session(features={"mcp_elicitation": True})
    session.client.handlers["elicitation.request"] = browse
    assert text(call(session))
    filler = f"/proc/{daemon.process.pid}/root{store}/filler"
    with pytest.raises(OSError, match="No space"), open(filler, "wb") as file:
        file.write(bytes(1 << 20))
    assert text(call(session))
    site.access = "revoked"
    assert "disk is full" in call(session)["output"]
    os.unlink(filler)
    assert text(call(session)) and site.grants == ["authorization_code", "refresh_token"]


def test_a_restarted_server_that_answers_400(connect, site):
    site.protected = False
    session = connect({"m": site.table})
    assert text(call(session))
    site.session = "second"
    assert text(call(session)) and site.calls == 2
    site.session, site.echoes_id = "third", True
    assert text(call(session)) and site.calls == 3
    site.session, site.error_code = "fourth", -32602  # Bad arguments cost no session.
    assert call(session)["status"] == "failed" and site.calls == 3


def test_socks_is_used_but_not_for_loopback(start_daemon, configure, site):
    asked = []

    class Socks(socketserver.StreamRequestHandler):
        rbufsize = 0

        def handle(self):
            """It leads to the site, whatever the name."""
            self.request.recv(257)
            self.wfile.write(b"\5\0")
            asked.append(self.request.recv(300)[5:-2])
            self.wfile.write(b"\5\0\0\1" + bytes(6))
            Handler(self.request, self.client_address, site)

    site.protected = False
    with serving(socketserver.ThreadingTCPServer(("127.0.0.1", 0), Socks)) as proxy:
        daemon = start_daemon(all_proxy=f"socks5://127.0.0.1:{proxy.server_address[1]}")
        configure({"m": site.table, "far": {"url": "http://far.invalid/mcp"}}, daemon)
        session = daemon.session()
        assert text(call(session)) and not asked
        assert text(call(session, server="far")) == "far.invalid"
        assert set(asked) == {b"far.invalid"}
        session.call("session.close")
