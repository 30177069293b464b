"""The real frameworks, on both tiers. `make test-frameworks` installs them, and runs these."""

import os
import subprocess
import sys
import tempfile

import pytest

from docs.pages import examples
from harness import UNPRIVILEGED
from programs.conftest import daemon

__all__ = ["daemon"]

# mini-swe-agent makes this folder, and loads the user's keys from it, as it is imported.
_config = tempfile.TemporaryDirectory()
os.environ.update(MSWEA_GLOBAL_CONFIG_DIR=_config.name, MSWEA_SILENT_STARTUP="1")


def pytest_unconfigure():
    _config.cleanup()


@pytest.fixture
def project(daemon, workspace, monkeypatch):
    """A folder with a bug in it. The adapters find the test's daemon."""
    (workspace / "add.py").write_text("print(1 - 1)\n")
    monkeypatch.setenv("CORRAL_SOCKET", str(daemon.socket))
    monkeypatch.setenv("HOME", str(daemon.home))
    return workspace


@pytest.fixture
def run_example(daemon, project):
    """Runs one of the guide's between two pieces of code, with no network, and gives its output."""

    def run(number, before, after=""):
        text = dict(examples("python"))[f"guide/frameworks python {number}"]
        argv = [*UNPRIVILEGED, "--unshare-net", sys.executable, "-c", before + text + after]
        ran = subprocess.run(argv, cwd=project, env=daemon.env, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        assert (project / "add.py").read_text() == "print(1 - 1)\n"
        return ran.stdout

    return run
