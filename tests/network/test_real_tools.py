"""Programs that people use, with nothing set but the certificate to trust."""

import json
from functools import partial

import pytest

from harness import PYTHON
from network.lab import Web
from network.mirrors import Files, git_server, put_npm_package, put_wheel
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
    url = f"{publish(git_server(root))}/r.git"
    session.output(f"""set -e; export GIT_SSL_CAINFO=$PWD/ca.pem
        git init -q -b main a; head -c 2000000 /dev/urandom >a/big; git -C a add big
        git -C a -c user.name=n -c user.email=n@example.invalid commit -qm big
        git -C a push -q {url} main; git clone -q {url} b; cmp a/big b/big""")


def test_pip_installs(session, publish, root, workspace):
    put_wheel(root / "index/tiny")
    url = publish(partial(Files, directory=root / "index"))
    trust = "--cert ca.pem" if url.startswith("https") else "--trusted-host site.test"
    pip = f"PIP_CONFIG_FILE=/dev/null {PYTHON} -m pip --disable-pip-version-check"
    session.output(f"{pip} install {trust} --index-url {url} --target lib tiny")
    assert (workspace / "lib/tiny.py").read_text() == "answer = 42\n"


def test_npm_installs(session, publish, root, workspace):
    url = publish(partial(Files, directory=root / "registry"))
    package = put_npm_package(root / "registry", url)
    put(workspace / "package.json", "{}")
    flags = "--no-audit --no-fund --no-update-notifier --cafile ca.pem"
    session.output(f"npm install {flags} --registry {url} tiny")
    assert json.loads((workspace / "node_modules/tiny/package.json").read_text()) == package


def test_nodes_fetch(session, publish):
    """Before 22.21 and 24 it knows no proxy."""
    source = f'fetch("{publish(Web)}").then(r => r.text()).then(console.log)'
    assert "hello" in session.output(f"NODE_EXTRA_CA_CERTS=ca.pem node -e '{source}'")
