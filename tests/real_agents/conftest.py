"""Real agents as a user runs them, each with a scratch home, a fake key and no daemon yet."""

import fcntl
import os
import socket
import struct
import subprocess
import sys

import pytest

from real_agents.mock_model import MockModel

_SET_FLAGS, _UP = 0x8914, 1


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    with open("/proc/net/route") as routes:
        if len(routes.readlines()) > 1:
            pytest.exit("these tests need an empty network namespace: use `make test-agents`")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))


@pytest.fixture
def model():
    with MockModel() as mock:
        yield mock


class User:
    def __init__(self, root, tier, model):
        self.home, self.outside = root / "home", root / "outside"
        self.workspace = self.home / "project"
        self.key = "fake-" + os.urandom(16).hex()
        for folder in (self.workspace / "sub", self.outside, root / "run", self.home / ".codex"):
            folder.mkdir(parents=True)
        self.env = {
            "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
            "HOME": str(self.home),
            "SHELL": "/bin/bash",
            "XDG_RUNTIME_DIR": str(root / "run"),
            "CORRAL_TIER": tier,
            "IS_SANDBOX": "1",  # Or Claude Code refuses to skip its questions for root.
            **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"), self.key),
            **dict.fromkeys(("ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"), model.url),
        }
        (self.home / ".codex/config.toml").write_text(
            'model = "gpt-5.5"\nmodel_provider = "mock"\n[model_providers.mock]\nname = "mock"\n'
            f'base_url = "{model.url}/v1"\nenv_key = "OPENAI_API_KEY"\n'
        )
        (self.home / "diary").write_text("dear diary")
        self.run("git", "init", "-q")

    def run(self, *argv, cwd=None):
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
        ran = subprocess.run(argv, cwd=cwd or self.workspace, env=self.env, timeout=100, **options)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        print(ran.stdout, ran.stderr)
        return ran.stdout

    def set_up(self, *arguments):
        self.run("corral", "setup", *arguments)
        self.run("corral", "stop")


@pytest.fixture(params=["namespaces", "brokered"])
def user(request, root, model):
    made = User(root, request.param, model)
    yield made
    subprocess.run(["corral", "stop"], env=made.env, capture_output=True, check=False)
