"""`[[credentials]]`: the server gets the value, and no command does."""

import base64
import gzip
import json
import os
import threading
import zlib
from contextlib import suppress
from functools import partial
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral_daemon.local.proxy.echoes import Echoes, Scrubber
from corral_daemon.policy.credentials import Credential, CredentialTable
from harness import PYTHON, RpcError, Session, until
from network.clients import script
from network.lab import Web, echo
from network.mirrors import Files, git_server, put_npm_package, put_wheel
from sandbox.tools import put, python

SECRET = "fake_" + "Zq7/Lm2+Xv9Rk4Tb8Wn3Yc6Hd1Jf5"
BEARER = 'curl -sS -H "Authorization: Bearer $ACCESS"'

both_tiers = pytest.mark.parametrize("tier", ["namespaces", "brokered"])


def basic(user):
    return f"Basic {base64.b64encode(f'{user}:{SECRET}'.encode()).decode()}"


@pytest.fixture
def holding(daemon, open_session, certificate, root):
    """Opens a session with SECRET in a variable whose name does not give it away."""
    roots = str(put(root / "roots.pem", certificate[1]))

    def open(hosts=("site.test",), env=(), profile=(), settings=(), **entry):
        variables = {**daemon.env, "ACCESS": SECRET, "SSL_CERT_FILE": roots, **dict(env)}
        table = {"credentials": [{"env": "ACCESS", "hosts": hosts, **entry}], **dict(profile)}
        return open_session(profile=table, env=variables, **dict(settings))

    return open


@pytest.fixture
def secure(serve, certificate):
    def start(handler=Web):
        server = serve(handler, tls=certificate[0])
        server.url = f"https://site.test:{server.port}"
        return server

    return start


def heard(server, name="Authorization"):
    return [headers[name] for _, _, headers in server.seen]


def private(handler, *accepted):
    class Private(handler):
        def parse_request(self):
            if not super().parse_request():
                return False
            if self.headers["Authorization"] in accepted:
                return True
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="r"')
            self.send_header("Connection", "close")
            self.end_headers()
            return False

    return Private


@both_tiers
def test_only_the_server_gets_the_value(daemon, holding, secure):
    server = secure()
    copies = {"COPY": SECRET, "URL": f"https://site.test/?t={quote(SECRET, safe='')}"}
    session = holding(env=copies, profile={"env": {"pass": ["*"]}})
    stand_in = session.output("printf %s $ACCESS")
    assert stand_in != SECRET and len(stand_in) == len(SECRET)
    assert SECRET[-12:] not in session.output("env")
    session.output(f"""set -e; {BEARER} {server.url} {server.url}
        curl -sS -u "me:$ACCESS" -H "X-Key: k=$COPY" -A "$ACCESS" {server.url}""")
    assert heard(server) == [f"Bearer {SECRET}"] * 2 + [basic("me")]
    assert (heard(server, "X-Key")[2], heard(server, "User-Agent")[2]) == (f"k={SECRET}", stand_in)
    for process in daemon.descendants():
        gone = suppress(FileNotFoundError, ProcessLookupError)  # Earlier sessions are still ending.
        with gone, open(f"/proc/{process.pid}/environ", "rb") as file:
            assert SECRET.encode() not in file.read()

    def records():
        return daemon.records(type="connect", session=session.id)

    until(lambda: len(records()) == 2)
    for record in records():
        assert (record["host"], record["port"]) == ("site.test", server.port)
        assert record["credentials"] == ["ACCESS"]
        assert record["bytes_sent"] > 0 < record["bytes_received"]
    assert SECRET not in json.dumps(daemon.records()) + daemon.log()


class Echo(Web):
    """Sends the request's Authorization back, in the way that the path names."""

    def do_GET(self):
        header = self.headers["Authorization"]
        text = header.encode()
        if header.startswith("Basic"):
            text += b" " + base64.b64decode(header[6:])
        if self.path == "/plain":
            self.answer(text, Location=header, Set_Cookie=quote(header, safe=""))
        elif self.path == "/encoded":
            self.answer(b" ".join(base64.b64encode(b"." * n + text) for n in range(3)))
        elif self.path in ("/gzip", "/archive", "/br"):
            kind = "application/gzip" if self.path == "/archive" else "application/json"
            coding = "br" if self.path == "/br" else "gzip"
            body = gzip.compress(text[:20]) + gzip.compress(text[20:])
            self.answer(body, Content_Encoding=coding, Content_Type=kind)
        elif self.path == "/deflate":
            self.answer(zlib.compress(text), Content_Encoding="deflate")
        elif self.path == "/broken":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nno header %b\r\n\r\n" % text)
        else:
            self.wfile.write(b"HTTP/1.1 200 %b\r\nTransfer-Encoding: chunked\r\n\r\n" % text)
            self.wfile.write(b"".join(b"1\r\n%c\r\n" % byte for byte in text))
            self.wfile.write(b"0\r\nTrailer: %b\r\n\r\n" % text)


@both_tiers
def test_an_echo_has_the_stand_in(holding, secure):
    session, url = holding(), secure(Echo).url
    stand_in = session.output("printf %s $ACCESS")
    for curl in (BEARER, 'curl -sS -u "me:$ACCESS"'):
        for path in ("plain", "gzip", "deflate", "split"):
            output = session.output(f"{curl} -i --compressed {url}/{path}")
            assert stand_in in output, path
            assert SECRET[-12:] not in output and basic("me")[-16:] not in output
    for word in session.output(f"{BEARER} {url}/encoded").split():
        assert stand_in[1:-1].encode() in base64.b64decode(word)
    for path in ("br", "broken"):
        output = session.output(f"{BEARER} -i {url}/{path}")
        assert "502 Corral" in output and SECRET not in output
    ran = session.run(f"{BEARER} -o got {url}/archive")
    assert ran["exit_code"] and session.run("test -s got")["exit_code"]


@given(st.lists(st.sampled_from([b"secret-value", b"sec", b"secret-valu", b" "])), st.data())
def test_chunks_make_no_difference(parts, data):
    echoes = Echoes({b"secret-value": b"public-thing"})
    text, scrubber = b"".join(parts), Scrubber(echoes)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    pieces = [scrubber.feed(text[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    assert b"".join(pieces) + scrubber.feed(b"", last=True) == text.replace(
        b"secret-value", b"public-thing"
    )


def test_what_is_held_back_does_not_confirm_a_guess():
    echoes = Echoes({b"secret-value": b"public-thing"})
    assert echoes.safe_length(b"> secret-v") == echoes.safe_length(b"> secret-x") == 2


def test_bodies_stream_and_arrive_whole(holding, secure, workspace):
    has_first, archive = threading.Event(), gzip.compress(os.urandom(300_000))

    class Slow(Web):
        def do_GET(self):
            if self.path == "/archive":
                return self.answer(
                    archive, Content_Encoding="gzip", Content_Type="application/gzip"
                )
            self.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\ndata: first\n\n")
            self.close_connection = has_first.wait(30)
            return self.wfile.write(b"data: last\n\n")

    session, url = holding(), secure(Slow).url
    id = session.start("bash", "-c", f"{BEARER} -N {url}")
    session.read_until(id, b"first\n\n")
    has_first.set()
    session.read_until(id, b"last\n\n")
    (workspace / "in").write_bytes(os.urandom(8 << 20))
    session.output(f"""set -e; {BEARER} -o archive {url}/archive
        {BEARER} --data-binary @in {url} | cmp - in; {BEARER} -T - {url}/x <in | cmp - in""")
    assert (workspace / "archive").read_bytes() == archive


def test_a_websocket_is_signed_and_scrubbed(holding, secure):
    class Socket(Web):
        def do_GET(self):
            text = self.headers["Authorization"].encode()
            self.server.seen.append(text)
            self.wfile.write(
                b"HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n"
            )
            self.rfile.read(2)
            self.wfile.write(b"\x01\x14%b\x80%c%b" % (text[:20], len(text) - 20, text[20:]))
            self.close_connection = True

    server = secure(Socket)
    source = f"""
import base64, http.client, os
secret, proxy = os.environ["HTTP_PROXY"][7:].split("@")
client = http.client.HTTPSConnection(proxy)
auth = "Basic " + base64.b64encode(secret.encode()).decode()
client.set_tunnel("site.test", {server.port}, {{"Proxy-Authorization": auth}})
token = os.environ["ACCESS"]
headers = dict(Upgrade="websocket", Connection="upgrade", Authorization=token)
client.request("GET", "/", None, headers)
frames = (response := client.getresponse()).fp
client.sock.sendall(b"\\x89\\x00")
print(response.status, b"".join(frames.read(frames.read(2)[1]) for _ in "ab") == token.encode())
"""
    assert holding().output(python(source)) == "101 True\n"
    assert server.seen == [SECRET.encode()]


def test_names_must_agree_and_the_server_is_verified(holding, secure, workspace, certificate):
    server = secure()
    session, port = holding(["site.test", "other.test"]), server.port
    assert "400 Corral" in session.output(f"{BEARER} -i -H 'Host: other.test' {server.url}")
    fronted = f"--connect-to other.test:{port}:site.test:{port} -H 'Host: site.test'"
    (denial,) = session.run(f"{BEARER} -k {fronted} https://other.test:{port}")["denials"]
    assert "must ask for site.test" in denial["evidence"]
    (denial,) = session.run(f"{BEARER} -k https://other.test:{port}")["denials"]
    assert "mismatch" in denial["evidence"]
    writable = holding(env={"SSL_CERT_FILE": str(put(workspace / "ca.pem", certificate[1]))})
    (denial,) = writable.run(f"{BEARER} {server.url}")["denials"]
    assert "is not trusted" in denial["evidence"]
    assert not server.seen


def test_no_authority_that_commands_can_change_is_trusted(
    holding, own_daemon, secure, workspace, certificate, root
):
    server, inside = secure(), put(workspace / "ca.pem", certificate[1])
    (workspace / "link").symlink_to(root / "roots.pem")
    (root / "alias").symlink_to(workspace)
    table = {"credentials": [{"env": "ACCESS", "hosts": ["site.test"]}]}
    daemon = own_daemon(SSL_CERT_FILE=str(inside))
    for session in (
        holding(env={"SSL_CERT_FILE": f"{root}/alias/link"}),
        daemon.session(profile=table, env=daemon.env | {"ACCESS": SECRET}),
    ):
        (denial,) = session.run(f"{BEARER} {server.url}")["denials"]
        assert "is not trusted" in denial["evidence"]
    assert not server.seen


def test_a_login_leaves_no_stand_in_for_a_command_with_no_sandbox(holding):
    session = holding(env={"COPY": f"is {SECRET}"}, profile={"env": {"pass": ["ACCESS", "COPY"]}})
    script = 'echo "$ACCESS $COPY $SSL_CERT_FILE"'
    assert SECRET not in session.output(script, login=True)
    session.call("session.update", profile="danger-full-access")
    assert session.output(script, login=True) == session.output(script)
    assert session.output(script).count(SECRET) == 2


def test_a_redirect_carries_no_value_elsewhere(holding, secure, web):
    class Moved(Web):
        def do_GET(self):
            where = f"http://other.test:{web.port}/?t={self.headers['X-Key']}"
            self.answer(b"", 302, Location=where)

    session = holding(profile={"network": {"allow": ["other.test"]}})
    stand_in = session.output("printf %s $ACCESS")
    session.output(f'curl -sSL -H "X-Key: $ACCESS" {secure(Moved).url}')
    assert [(path, headers["X-Key"]) for _, path, headers in web.seen] == [
        (f"/?t={stand_in}", stand_in)
    ]


def test_other_hosts_and_protocols_are_not_opened(holding, secure, serve, root):
    session = holding(["other.test"], profile={"network": {"allow": ["site.test"]}})
    assert session.output(f"{BEARER} --cacert {root}/roots.pem {secure().url}") == "hello\n"

    def greet(sock, *_):
        sock.sendall(b"220 ready\n")

    curl = "curl -sS --proxytunnel -m 20 telnet://other.test"
    assert session.output(f"{curl}:{serve(greet).port}") == "220 ready\n"
    source = (
        f"sock = tunnel('other.test:{serve(echo).port}'); sock.send(b'SSH-2'); print(sock.recv(9))"
    )
    assert session.output(script(source)) == "b'SSH-2'\n"


@both_tiers
def test_plain_http_is_only_for_loopback(holding, web, serve):
    local = serve(address="127.0.0.1")
    session = holding(["site.test", f"localhost:{local.port}"])
    for way in ("", "--proxytunnel"):
        (denial,) = session.run(f"{BEARER} {way} site.test:{web.port}")["denials"]
        assert "not sent over plain HTTP" in denial["evidence"]
    assert not web.seen
    assert session.output(f"curl -sS site.test:{web.port}") == "hello\n"
    session.output(f"{BEARER} localhost:{local.port}; {BEARER} --noproxy '' 127.0.0.1:{local.port}")
    assert heard(local) == [f"Bearer {SECRET}"] * 2


@both_tiers
@pytest.mark.parametrize("published", [False, True])
def test_a_commands_own_server_gets_no_value(lab, holding, published):
    port = lab.free_port()
    session = holding(["localhost"], profile={"network": {"publish": [port] * published}})
    listener = f"""
import socket
server = socket.create_server(("127.0.0.1", {port}))
print("up", flush=True)
while True:
    with server.accept()[0] as sock:
        open("heard", "ab").write(sock.recv(4096))
"""
    session.read_until(session.start("bash", "-c", python(listener)), b"up")
    (denial,) = session.run(f"{BEARER} localhost:{port}")["denials"]
    assert "a sandboxed command runs" in denial["evidence"]
    assert SECRET not in session.run("cat heard")["output"]


def test_methods_and_paths(holding, secure):
    server, session = secure(), holding(methods=["get"], paths=["/repos/me"])
    ran = session.run(f"""{BEARER} {server.url}/repos/me/x {server.url}/repos/you
        curl -sS -d x {server.url}/open; {BEARER} -d x {server.url}/repos/me""")
    assert heard(server) == [f"Bearer {SECRET}", None]
    assert "only for the paths /repos/me" in ran["denials"][0]["evidence"]
    assert "only for the methods GET" in ran["output"]


@pytest.mark.parametrize(
    ("target", "covered"),
    [
        *((t, True) for t in ("/a", "/a/b?c=/..", "/@s%2fname", "/x/1/y/z")),
        *((t, False) for t in ("/ab", "/a/../b", "/a/%2e%2E/b", "/a/%252e%252e/b", "/a/..;/b")),
        *((t, False) for t in ("/a/..%5cb", "/x/1#/y", "/x?/y", "/a?_method=PUT")),
    ],
)
def test_a_path_cannot_be_disguised(target, covered):
    table = CredentialTable("A", ("a.test",), paths=("/a", "/@s/", "/x/*/y"))
    credential = Credential.parse(table, "")
    assert (credential.objection("GET", target, []) is None) == covered
    assert credential.objection("GET", "/a", ["x-http-method-override"])


@both_tiers
def test_real_clients_need_no_setup(holding, secure, root, workspace):
    accepted = basic("x-access-token"), basic("me"), f"Bearer {SECRET}"
    git = secure(private(git_server(root), *accepted)).url
    files = secure(partial(private(Files, *accepted), directory=root / "served"))
    put_wheel(root / "served/tiny")
    put_npm_package(root / "served/npm", f"{files.url}/npm")
    put(workspace / "package.json", "{}")
    put(workspace / ".npmrc", f"{files.url[6:]}/:_authToken=${{ACCESS}}\n")
    fetch = f"""
import os, urllib.request as u
u.urlopen(u.Request("{files.url}", headers=dict(Authorization="Bearer " + os.environ["ACCESS"])))"""
    node = f"""const headers = {{authorization: "Bearer " + process.env.ACCESS}}
        const check = status => status == 200 || process.exit(1)
        fetch("{files.url}", {{headers}}).then(answer => check(answer.status))
        require("https").get("{files.url}", {{headers}}, r => check(r.resume().statusCode))"""
    holding().output(f"""set -e
        node -e '{node}'
        git init -q -b main a; head -c 2000000 /dev/urandom >a/big; git -C a add big
        git -C a -c user.name=n -c user.email=n@example.invalid commit -qm big
        git -C a push -q {git}/r.git main; git clone -q {git}/r.git b; cmp a/big b/big
        {python(fetch)}
        PIP_CONFIG_FILE=/dev/null {PYTHON} -m pip --disable-pip-version-check install --target lib \
            --index-url https://me:${{ACCESS//\\//%2F}}@{files.url[8:]} tiny
        npm install --no-audit --no-update-notifier --fetch-retries 0 \
            --registry {files.url}/npm tiny""")
    assert (workspace / "lib/tiny.py").exists() and (workspace / "node_modules/tiny").exists()


def test_an_unset_variable_is_named_once(holding):
    session = holding(env={"ACCESS": ""})
    (notice,) = session.run("true")["notices"]
    assert "ACCESS, which is empty or not set" in notice
    assert not session.run("true")["notices"]
    assert "ACCESS has fewer than 8" in holding(env={"ACCESS": "a\nb"}).exec("true")["output"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hosts": []}, "hosts is empty"),
        ({"hosts": ["*"]}, "anyone's server"),
        ({"hosts": ["https://site.test"]}, "give only a host"),
        ({"methods": ["GET,POST"]}, "is not one of"),
        ({"paths": ["repos"]}, "must begin with"),
        ({"profile": {"env": {"set": {"ACCESS": "x"}}}}, "not from env.set"),
        ({"profile": {"extends": "danger-full-access"}}, "has no proxy"),
    ],
)
def test_a_mistaken_entry_is_refused(holding, settings, message):
    with pytest.raises(RpcError, match=message):
        holding(**settings)


def test_no_grant_adds_one_and_a_restricted_session_has_no_value(holding, secure):
    with pytest.raises(RpcError, match="credentials"):
        holding().call("session.grant", grant={"credentials": [{"env": "HOME", "hosts": ["a.b"]}]})
    server, session = secure(), holding(settings={"restricted": True})
    assert SECRET not in session.run(f"echo $ACCESS; {BEARER} {server.url}")["output"]
    assert not server.seen


def test_a_child_has_it_only_while_its_parent_does(holding, secure, client):
    server, runs = secure(), []
    client.handlers["agent.run"] = lambda request: runs.append(request) or {}
    parent = holding(settings={"features": {"collaboration": True}})
    parent.tool("spawn_agent", {"task_name": "a", "message": "go"}, namespace="collaboration")
    child, command = Session(client, runs[0]["agent"]), f"echo $ACCESS; {BEARER} {server.url}"
    assert SECRET not in child.output(command)
    entry = {"env": "ACCESS", "hosts": ["site.test"], "methods": ["PUT"]}
    with pytest.raises(RpcError, match="cannot change profile"):
        child.call("session.update", profile={"credentials": [entry]})
    parent.call("session.update", profile={"credentials": [entry]})
    assert "only for the methods PUT" in child.output(command)
    assert heard(server) == [f"Bearer {SECRET}"]


def test_the_variable_is_not_called_withheld(daemon, open_session):
    profile = {"credentials": [{"env": "API_TOKEN", "hosts": ["site.test"]}]}
    session = open_session(profile=profile, env={**daemon.env, "API_TOKEN": SECRET})
    ran = session.run("echo API_TOKEN is wrong: $API_TOKEN; false")
    assert (len(ran["output"].split()[-1]), ran["denials"]) == (len(SECRET), [])


def test_the_administrator_must_allow_the_variable(own_daemon, root):
    ceiling = put(root / "requirements.toml", '[ceiling.network]\nallow = ["site.test"]\n')
    daemon = own_daemon(CORRAL_REQUIREMENTS=str(ceiling))
    entry = {"env": "ACCESS", "hosts": ["site.test"]}
    with pytest.raises(RpcError, match="sending the credential ACCESS"):
        daemon.session(profile={"credentials": [entry]})
    ceiling.write_text(ceiling.read_text() + '[ceiling.env]\npass = ["ACCESS"]\n')
    daemon.session(profile={"credentials": [entry]})
    with pytest.raises(RpcError, match=r"the host other\.test"):
        daemon.session(profile={"credentials": [{**entry, "hosts": ["other.test"]}]})


@both_tiers
@pytest.mark.parametrize("file", ["ws/.env", "ws/.npmrc", "own-home/.npmrc"])
def test_a_refused_login_names_the_file_that_has_the_secret(
    file, daemon, allowing, serve, root, workspace
):
    token = "fake_" + "Zq7Lm2Xv9Rk4Tb8Wn3Yc6Hd1Jf5"
    server = serve(partial(private(Files, f"Bearer {token}"), directory=root / "served"))
    url = f"http://site.test:{server.port}"
    put_npm_package(root / "served", url)
    put(workspace / "package.json", "{}")
    real = put(workspace / ".env", f"ACCESS_TOKEN={token}\n")
    command = f'. ./.env; curl -fsS -H "Authorization: Bearer $ACCESS_TOKEN" {url}/tiny'
    if file.endswith(".npmrc"):
        real = put(root / file, f"{url[5:]}/:_authToken={token}\n")
        command = f"npm install --no-audit --no-update-notifier --registry {url} tiny"
    session = allowing("site.test", env={**daemon.env, "HOME": str(root / "own-home")})
    [denial] = session.run(command)["denials"]
    assert denial["grant"] == {"files": {"read": [str(real)]}}
    assert not session.run("echo 'assert 401 == 200, bad token'; false")["denials"]
    session.call("session.grant", grant=denial["grant"])
    session.output(command)
