import ssl
import subprocess
from contextlib import ExitStack

import pytest

from harness import NO_USER_NAMESPACES, UNPRIVILEGED, Daemon
from network.lab import PUBLIC, Lab, Web


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("lab"))
    yield lab
    lab.close()


@pytest.fixture(autouse=True)
def names(lab):
    lab.names.clear()
    lab.lookups.clear()
    lab.names.update({"site.test": [PUBLIC], "other.test": [PUBLIC], "www.site.test": [PUBLIC]})
    return lab.names


@pytest.fixture
def tier():
    return "namespaces"


@pytest.fixture
def daemon(lab, shared_daemons, tier) -> Daemon:
    wrapper = NO_USER_NAMESPACES if tier == "brokered" else UNPRIVILEGED
    return shared_daemons([*lab.enter, *wrapper])


@pytest.fixture
def own_daemon(lab, start_daemon, tier):
    return lambda **variables: start_daemon(lab.enter, CORRAL_TIER=tier, **variables)


@pytest.fixture
def allowing(open_session):
    def open(*allow, deny=(), publish=(), **settings):
        network = {"allow": allow, "deny": deny, "publish": publish}
        return open_session(profile={"network": network}, **settings)

    return open


@pytest.fixture
def serve(lab):
    with ExitStack() as stack:
        yield lambda handler=Web, address=PUBLIC, **more: lab.serve(stack, handler, address, **more)


@pytest.fixture
def web(serve):
    return serve()


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """A server's context for site.test and proxy.test, and the text that makes clients trust it."""
    folder = tmp_path_factory.mktemp("tls")
    script = """openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 \
        -keyout key -out cert -subj /CN=test -addext subjectAltName=DNS:site.test,DNS:proxy.test"""
    subprocess.run(script, shell=True, cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert", folder / "key")
    return context, (folder / "cert").read_text()


@pytest.fixture
def tls(certificate, workspace):
    """The server's context. Clients trust it by `ca.pem` in the workspace."""
    (workspace / "ca.pem").write_text(certificate[1])
    return certificate[0]
