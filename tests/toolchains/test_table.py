"""Each toolchain installs, builds and tests a project through `corral run`, with one flag.

conftest.py writes the outcomes into the manual.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from functools import partial

import pytest

from harness import NO_USER_NAMESPACES, UNPRIVILEGED
from network.conftest import lab, names, serve  # noqa: F401
from network.mirrors import Files
from sandbox.tools import put
from toolchains.projects import PROJECTS, Site
from toolchains.table import TIERS

# ruff: noqa: F811


@pytest.fixture
def daemon(start_daemon, lab, root, tier):
    """An ordinary user's. PostgreSQL and the JVM look the account up."""
    accounts = put(root / "passwd", f"me:x:1000:1000::{root}/home:/bin/bash\n")
    user = NO_USER_NAMESPACES if tier == "brokered" else UNPRIVILEGED
    wrapper = [*lab.enter, *user, "--ro-bind", accounts, "/etc/passwd"]
    rustup = os.getenv("RUSTUP_HOME", os.path.expanduser("~/.rustup"))
    return start_daemon(wrapper, CORRAL_TIER=tier, RUSTUP_HOME=rustup, LANG="C.UTF-8")


def version_of(program, lab, env):
    argv = [*lab.enter, program, "version" if program == "go" else "--version"]
    printed = subprocess.check_output(argv, env=env, cwd="/", text=True, stderr=subprocess.DEVNULL)
    return re.search(r"\d+(\.\d+)+", printed)[0]


def corral_run(daemon, arguments):
    """A first build can take longer than `daemon.cli` waits."""
    argv = [sys.executable, "-m", "corral", "run", *shlex.split(arguments)]
    options = {"cwd": daemon.workspace, "env": daemon.env, "stdin": subprocess.DEVNULL}
    return subprocess.run(argv, capture_output=True, text=True, **options)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("name", PROJECTS)
def test_project(name, tier, daemon, lab, serve, root, record_property):
    project = PROJECTS[name]
    if not shutil.which(project.program):
        pytest.skip(f"{project.program} is not installed")
    # Asked with another home, so that the project's has nothing but settings.
    (root / "other").mkdir()
    env = {**daemon.env, "HOME": str(root / "other")}
    record_property("Version", version_of(project.program, lab, env))

    server = serve(partial(Files, directory=root / "served"))
    url = f"http://site.test:{server.port}"
    project.prepare(Site(daemon.workspace, daemon.home, root / "served", url))
    subprocess.run(["git", "init", "-q", daemon.workspace], env=env, check=True)
    for command in project.commands:
        ran = corral_run(daemon, f"{project.flag} -- {command}")
        print(f"$ {command}\n{ran.stdout}{ran.stderr}")
        if ran.returncode:
            break
    if ran.returncode and project.denial:
        assert re.search(f"(?m)^corral: denied: .*{project.denial}", ran.stderr)
        record_property(tier, "**fails**, with a denial")
    else:
        assert ran.returncode == 0, command
        assert project.success in ran.stdout
