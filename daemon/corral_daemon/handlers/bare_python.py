"""Runs a script of Corral's own in a sandbox that shows it little more than the interpreter."""

import os
import resource
import sys
from collections.abc import Iterator
from dataclasses import replace

import psutil

from corral_daemon.executor.interface import Runtime
from corral_daemon.executor.process import ExecPlan, Service
from corral_daemon.policy.profile import Rule, unconfined

_C_LIBRARY = ("ld-", "libc.", "libc-")


async def start(runtime: Runtime, script: str, arguments: list[str], needs: list[str]) -> Service:
    """It may also read the script's folder, and what it `needs`.

    Every path must be a real one: under /tmp, the sandbox would not show the links to it.
    """
    folder = os.path.dirname(script)
    # The interpreter behind any venv, whose packages and .pth files the script has no use for.
    python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    readable = sorted({python, *needs, *map(os.path.realpath, _libraries())})
    variables = {"TZ": "UTC0"}
    if os.environ.get("LD_LIBRARY_PATH"):
        variables["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]
    argv = [python, "-I", "-S", "-B", script, *arguments]
    plan = ExecPlan("", argv, folder, stdin=True, env=variables, inherit_env=False)
    executor = await runtime.open_executor(folder, {}, 0o077)
    profile = replace(
        await executor.without_writes(unconfined(folder)),
        name="script",
        read=tuple(Rule(path, "the script host") for path in readable),
    )
    return await executor.spawn_service(plan, profile)


def _libraries() -> Iterator[str]:
    """The daemon runs on the same interpreter, so it has loaded what that needs."""
    yield "/etc/ld.so.cache"
    yield os.path.dirname(os.__file__)
    if hasattr(resource, "__file__"):  # Unless it is built in.
        yield os.path.dirname(resource.__file__)
    for mapped in psutil.Process().memory_maps():
        folder, name = os.path.split(mapped.path)
        if name.startswith(_C_LIBRARY):
            yield folder  # With its other parts, such as libpthread.
        elif name.startswith("lib") and ".so" in name:
            yield mapped.path
