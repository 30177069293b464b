"""The contract of executor/interface.py. A new executor joins it with one entry in `RUNTIMES`.

The tests use only the interface, and see the workspace as its user would.
"""

import contextlib
import os
from functools import partial

import pytest
import trio

from corral.paths import state_folder
from corral_daemon.base.poller import Poller
from corral_daemon.base.spill import Scratch, Spills
from corral_daemon.local.executor import LocalRuntime
from corral_daemon.local.process.watchdog import Watchdog
from corral_daemon.local.sandbox.probe import probe
from corral_daemon.local.workspace.checkpoints.trackers import Trackers
from corral_daemon.local.workspace.protection.service import Guards
from corral_daemon.policy.requirements import Requirements
from corral_daemon.remote.executor import NearServices, RemoteRuntime
from corral_daemon.session.shared import check_pattern, read_profile
from executor.tools import FAR_SIDE, Client, Driver


@contextlib.asynccontextmanager
async def local(tier, monkeypatch):
    """Yields a function that opens a runtime."""
    monkeypatch.setenv("CORRAL_TIER", tier)
    poller = Poller()
    with contextlib.closing(Scratch()) as scratch:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(poller.run)
            host = await probe(poller, scratch.path)
            assert host.tier_name == tier, host.problem
            watchdog, own = Watchdog(nursery), (scratch.path,)
            trackers = Trackers(f"{state_folder()}/checkpoints", own, poller, nursery)
            guards = Guards(state_folder(), own, poller, nursery)
            yield lambda: LocalRuntime(
                host, poller, nursery, watchdog, trackers, guards, own, Client(), Spills(scratch)
            )
            nursery.cancel_scope.cancel()
        trackers.close()
        guards.close()


@contextlib.asynccontextmanager
async def remote(tier, monkeypatch):
    """The far side is this host, over a pipe."""
    monkeypatch.setenv("CORRAL_TIER", tier)
    poller = Poller()
    with contextlib.closing(Scratch()) as scratch:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(poller.run)

            def open_one():
                open_spill = Spills(scratch).open
                near = Client(), poller, nursery, open_spill, read_profile, check_pattern, 60.0
                runtime = RemoteRuntime(FAR_SIDE, NearServices(*near))
                runtime.program_variables = {
                    name: os.environ[name] for name in ("HOME", "CORRAL_TIER")
                }
                return runtime

            yield open_one
            nursery.cancel_scope.cancel()


RUNTIMES = {
    "local-namespaces": partial(local, "namespaces"),
    "local-brokered": partial(local, "brokered"),
    "remote": partial(remote, "namespaces"),
}


@pytest.fixture
def home(root, monkeypatch):
    (root / "home/.ssh").mkdir(parents=True)
    (root / "home/.ssh/id").write_text("a fake key")
    monkeypatch.setenv("HOME", str(root / "home"))
    for name in ("CONFIG", "STATE", "CACHE"):
        monkeypatch.delenv(f"XDG_{name}_HOME", raising=False)
    return root / "home"


@pytest.fixture
def outside(root):
    """A folder that commands can read, and not write."""
    (root / "outside").mkdir()
    return root / "outside"


@pytest.fixture(params=RUNTIMES)
async def open_runtime(request, home, monkeypatch):
    opened = []
    async with RUNTIMES[request.param](monkeypatch) as open_one:

        def open_and_keep():
            opened.append(open_one())
            return opened[-1]

        try:
            yield open_and_keep
        finally:
            for runtime in opened:
                await runtime.aclose()


@pytest.fixture
async def runtime(open_runtime):
    return open_runtime()


@pytest.fixture
def variables(home):
    return {"PATH": "/usr/bin:/bin", "HOME": str(home), "SHELL": "/bin/bash", "COLOUR": "green"}


@pytest.fixture
async def executor(runtime, workspace, variables):
    return await runtime.open_executor(str(workspace), variables, 0o027)


@pytest.fixture
async def driver(executor):
    return await Driver.of(executor)


@pytest.fixture
def no_requirements():
    return Requirements({})
