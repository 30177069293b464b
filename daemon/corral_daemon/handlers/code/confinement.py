"""The command that starts a script host, and the little that it may read."""

import importlib.util
import os
import resource
import sys
from collections.abc import Iterator
from dataclasses import replace

import psutil

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.local.process.command import Command
from corral_daemon.local.process.environment import pack_variables
from corral_daemon.policy.built_in import built_in
from corral_daemon.policy.place import Place
from corral_daemon.policy.profile import Rule

_FOLDER = os.path.realpath(os.path.join(os.path.dirname(__file__), "host"))
_C_LIBRARY = ("ld-", "libc.", "libc-")


def host_command(memory_bytes: int, own_paths: tuple[str, ...]) -> Command:
    """Every path is a real one: under /tmp, the sandbox would not show the links to it."""
    spec = importlib.util.find_spec("_quickjs")
    if not (spec and spec.origin):
        raise Refusal("launch_failed", "code mode needs the quickjs-ng package, which is missing")
    engine = os.path.realpath(spec.origin)
    # The interpreter behind any venv, whose packages and .pth files the host has no use for.
    python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    paths = sorted({python, engine, *map(os.path.realpath, _libraries())})
    profile = replace(
        built_in("read-only", Place(_FOLDER, {}, own_paths)),
        name="script",
        read=tuple(Rule(path, "the script host") for path in paths),
    )
    variables = {"TZ": "UTC0"}
    if search_path := os.environ.get("LD_LIBRARY_PATH"):
        variables["LD_LIBRARY_PATH"] = search_path
    argv = [python, "-I", "-S", "-B", os.path.join(_FOLDER, "main.py"), engine]
    argv += [str(memory_bytes), str(limits.SCRIPT_FRAME_BYTES)]
    packed = pack_variables(variables)
    return Command("", argv, _FOLDER, profile, packed, 0o077, stdin=True, silent=True)


def _libraries() -> Iterator[str]:
    """The daemon runs on the same interpreter, so it has loaded what that needs."""
    yield "/etc/ld.so.cache"
    yield os.path.dirname(os.__file__)
    if extension := getattr(resource, "__file__", None):  # Unless it is built in.
        yield os.path.dirname(extension)
    for mapped in psutil.Process().memory_maps():
        folder, name = os.path.split(mapped.path)
        if name.startswith(_C_LIBRARY):
            yield folder  # With its other parts, such as libpthread.
        elif name.startswith("lib") and ".so" in name:
            yield mapped.path
