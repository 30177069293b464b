import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from harness import INSTALLED_IN_TMP, Daemon

# A shell's background job ignores these, and so would every program that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)
# A sandbox shows a virtual environment in /tmp only if it is on the client's PATH.
if INSTALLED_IN_TMP:
    os.environ["PATH"] += f":{os.path.dirname(sys.executable)}"


@contextmanager
def scratch_folder():
    # Not under /tmp, which a sandbox replaces: "outside" must be a place that it can see.
    folder = Path(tempfile.mkdtemp(prefix="corral-test-", dir="/var/tmp"))
    try:
        yield folder
    finally:
        subprocess.run(["chmod", "-R", "u+rwX", folder], check=False)
        subprocess.run(["rm", "-rf", folder], check=True)


@pytest.fixture
def root():
    with scratch_folder() as folder:
        yield folder


@pytest.fixture
def start_daemon(root):
    """Starts a daemon of the test's own, in `root`. Takes a wrapper and variables."""
    with ExitStack() as stack:

        def start(wrapper=(), **variables):
            daemon = Daemon(root, wrapper, **variables)
            stack.callback(daemon.stop)
            return daemon

        yield start


@pytest.fixture(scope="session")
def shared_daemons():
    """Daemons by how they were started, for tests that leave them as they found them."""
    with ExitStack() as stack:
        started = {}

        def get(wrapper=(), **variables):
            key = (tuple(wrapper), tuple(variables.items()))
            if key not in started:
                started[key] = Daemon(stack.enter_context(scratch_folder()), wrapper, **variables)
                stack.callback(started[key].stop)
            return started[key]

        yield get


@pytest.fixture
def daemon(shared_daemons):
    return shared_daemons()


@pytest.fixture
def workspace(root):
    (root / "ws").mkdir(exist_ok=True)
    return root / "ws"


@pytest.fixture
def client(daemon):
    client = daemon.connect()
    yield client
    client.close()


@pytest.fixture
def open_session(daemon, client, workspace):
    return lambda **settings: daemon.session(client, **{"cwd": str(workspace), **settings})


@pytest.fixture
def session(open_session):
    return open_session()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI a skip is a failure: a guarantee that was not tested must not look kept."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr}"
    return report
