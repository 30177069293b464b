"""Other sandboxes, each running `bash -c true` with a writable workspace and no network."""

import importlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial

from measure import Bench, run

TRUE = ("bash", "-c", "true")


def bubblewrap(bench: Bench) -> Callable[[], None] | None:
    if not shutil.which("bwrap"):
        return None
    workspace = str(bench.workspace)
    mounts = ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp"]
    confine = ["--bind", workspace, workspace, "--unshare-all", "--cap-drop", "ALL"]
    return partial(run, "bwrap", *mounts, *confine, *TRUE)


def _sandlock(bench: Bench) -> Callable[[], None] | None:
    if not importlib.util.find_spec("sandlock"):
        return None
    make = importlib.import_module("sandlock").Sandbox
    sandbox = make(fs_readable=["/"], fs_writable=[str(bench.workspace)])

    def once() -> None:
        if not (result := sandbox.run(list(TRUE))).success:
            raise RuntimeError(result)

    return once


def _nono(bench: Bench) -> Callable[[], None] | None:
    if not importlib.util.find_spec("nono_py"):
        return None
    nono = importlib.import_module("nono_py")
    allowed = nono.CapabilitySet()
    allowed.allow_path("/", nono.AccessMode.READ)
    allowed.allow_path(str(bench.workspace), nono.AccessMode.READ_WRITE)
    allowed.block_network()

    def once() -> None:
        result = nono.sandboxed_exec(allowed, list(TRUE), inherit_env=True)
        if result.exit_code != 0:
            raise RuntimeError(result.stderr)

    return once


def _offline(bench: Bench, *argv: str) -> Callable[[], None] | None:
    """In an empty network namespace, where it can call nobody. That adds about 1 ms.

    These write placeholders in the workspace and state in the home, so each has its own of both.
    Otherwise Corral's next command would be timed while it records those changes.
    """
    if not shutil.which(argv[0]):
        return None
    workspace = shutil.copytree(bench.workspace, bench.root / argv[0] / "workspace")
    (home := bench.root / argv[0] / "home").mkdir()
    loopback = 'ip link set lo up && exec "$@"'
    offline = "unshare", "--map-root-user", "--net", "sh", "-c", loopback, "sh"
    return partial(run, *offline, *argv, cwd=workspace, env=os.environ | {"HOME": str(home)})


def _sandbox_runtime(bench: Bench) -> Callable[[], None] | None:
    settings = bench.root / "srt.json"
    network: dict[str, list[str]] = {"allowedDomains": [], "deniedDomains": []}
    files = {"allowWrite": ["."], "denyRead": [], "denyWrite": []}
    settings.write_text(json.dumps({"network": network, "filesystem": files}))
    return _offline(bench, "srt", "--settings", str(settings), "-c", "true")


def installed(bench: Bench) -> dict[str, Callable[[], None]]:
    candidates = {
        "bubblewrap": bubblewrap(bench),
        "nono": _nono(bench),
        "sandlock": _sandlock(bench),
        "codex sandbox": _offline(
            bench, "codex", "sandbox", "-c", 'sandbox_mode="workspace-write"', "--", *TRUE
        ),
        "sandbox-runtime": _sandbox_runtime(bench),
    }
    working = {}
    for name, action in candidates.items():
        try:
            if action:
                action()
                working[name] = action
        except (subprocess.CalledProcessError, RuntimeError, OSError) as error:
            print(f"{name} does not run here: {getattr(error, 'stderr', error)}", file=sys.stderr)
    return working
