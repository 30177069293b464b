"""Programs that people use, with nothing set but the certificate to trust."""

import http.server
import io
import json
import os
import subprocess
import tarfile
import zipfile
from functools import partial

import pytest

from harness import PYTHON
from network.lab import Web
from sandbox.tools import put

pytestmark = pytest.mark.parametrize("tier", ["namespaces", "brokered"])


@pytest.fixture(params=["http", "https"])
def publish(request, serve, tls):
    """Serves a handler, and gives its URL."""

    def start(handler):
        server = serve(handler, tls=tls if request.param == "https" else None)
        return f"{request.param}://site.test:{server.port}"

    return start


@pytest.fixture
def session(allowing):
    return allowing("site.test")


class Files(http.server.SimpleHTTPRequestHandler):
    log_message = Web.log_message


def test_curl(session, publish):
    assert session.output(f"curl -sS --cacert ca.pem {publish(Web)}") == "hello\n"


def test_python_clients(session, publish):
    source = f"""
import httpx2, urllib.request
url = "{publish(Web)}"
print(httpx2.get(url).text + urllib.request.urlopen(url).read().decode(), end="")
"""
    assert session.output(f"SSL_CERT_FILE=ca.pem {PYTHON} -c '{source}'") == "hello\n" * 2


def test_git_clones_and_pushes(session, publish, root):
    class Git(Web):
        def do_GET(self):
            path, _, query = self.path.partition("?")
            env = {
                "PATH": os.environ["PATH"],
                "GIT_PROJECT_ROOT": str(root),
                "GIT_HTTP_EXPORT_ALL": "1",
                "REMOTE_USER": "me",
                "REQUEST_METHOD": self.command,
                "PATH_INFO": path,
                "QUERY_STRING": query,
                "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            }
            made = subprocess.check_output(["git", "http-backend"], input=self.body(), env=env)
            head, _, body = made.decode("latin-1").partition("\r\n\r\n")
            headers = dict(line.split(": ", 1) for line in head.split("\r\n"))
            self.answer(body.encode("latin-1"), **headers)

        do_POST = do_GET

    subprocess.run(["git", "init", "-q", "--bare", "-b", "main", root / "r.git"], check=True)
    url = f"{publish(Git)}/r.git"
    session.output(f"""set -e; export GIT_SSL_CAINFO=$PWD/ca.pem
        git init -q -b main a; head -c 2000000 /dev/urandom >a/big; git -C a add big
        git -C a -c user.name=n -c user.email=n@example.invalid commit -qm big
        git -C a push -q {url} main; git clone -q {url} b; cmp a/big b/big""")


def test_pip_installs(session, publish, root, workspace):
    path = put(root / "index/tiny/tiny-1.0-py3-none-any.whl")
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("tiny.py", "answer = 42\n")
        info = "tiny-1.0.dist-info"
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    url = publish(partial(Files, directory=root / "index"))
    trust = "--cert ca.pem" if url.startswith("https") else "--trusted-host site.test"
    pip = f"PIP_CONFIG_FILE=/dev/null {PYTHON} -m pip --disable-pip-version-check"
    session.output(f"{pip} install {trust} --index-url {url} --target lib tiny")
    assert (workspace / "lib/tiny.py").read_text() == "answer = 42\n"


def test_npm_installs(session, publish, root, workspace):
    url = publish(partial(Files, directory=root / "registry"))
    package = {"name": "tiny", "version": "1.0.0"}
    versions = {"1.0.0": {**package, "dist": {"tarball": f"{url}/tiny.tgz"}}}
    listing = {"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": versions}
    put(root / "registry/tiny", json.dumps(listing))
    with tarfile.open(root / "registry/tiny.tgz", "w:gz") as archive:
        member, text = tarfile.TarInfo("package/package.json"), json.dumps(package).encode()
        member.size = len(text)
        archive.addfile(member, io.BytesIO(text))
    put(workspace / "package.json", "{}")
    flags = "--no-audit --no-fund --no-update-notifier --cafile ca.pem"
    session.output(f"npm install {flags} --registry {url} tiny")
    assert json.loads((workspace / "node_modules/tiny/package.json").read_text()) == package


def test_nodes_fetch(session, publish):
    """Before 22.21 and 24 it knows no proxy, and gets nowhere."""
    source = f'fetch("{publish(Web)}").then(r => r.text()).then(console.log)'
    ran = session.run(f"NODE_EXTRA_CA_CERTS=ca.pem node -e '{source}'")
    able = "--use-env-proxy" in session.output("node --help | grep proxy; true")
    assert ("hello" if able else "fetch failed") in ran["output"]
