import http.server
import threading

import pytest

from harness import NO_USER_NAMESPACES, UNPRIVILEGED

TIERS = {
    "namespaces": (UNPRIVILEGED, {}),
    "namespaces-abi2": ((), {"CORRAL_LANDLOCK_MAX_ABI": "2"}),
    "brokered": (NO_USER_NAMESPACES, {}),
}


@pytest.fixture(params=TIERS)
def corral(request, shared_daemons, root, workspace):
    """The `corral` command on each tier, with the test's own workspace and home."""
    wrapper, variables = TIERS[request.param]
    daemon = shared_daemons(wrapper, **variables)
    assert request.param.startswith(daemon.connect().call("daemon.status")["host"]["tier"])
    (root / "home").mkdir(exist_ok=True)
    env = {**daemon.env, "CORRAL_SOCKET": str(daemon.socket), "HOME": str(root / "home")}
    return lambda *argv, **options: daemon.cli(*argv, cwd=workspace, env=env, **options)


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as made:
        threading.Thread(target=made.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{made.server_port}"
        made.shutdown()
