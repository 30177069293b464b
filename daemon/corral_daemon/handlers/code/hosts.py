"""A session's script hosts. Each live script has one to itself, so it can be killed alone."""

import importlib.util
import os
import resource
import signal
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

import psutil
import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.settings import ScriptLimits
from corral_daemon.base.text import visible
from corral_daemon.executor.interface import Runtime
from corral_daemon.executor.process import ExecPlan, Service
from corral_daemon.handlers.code import protocol
from corral_daemon.handlers.code.catalog import Catalog
from corral_daemon.handlers.code.protocol import HostError, Message
from corral_daemon.policy.profile import Rule, unconfined

_FOLDER = os.path.realpath(os.path.join(os.path.dirname(__file__), "host"))
_C_LIBRARY = ("ld-", "libc.", "libc-")
_STDERR_LENGTH = 500


class ScriptHost:
    def __init__(self, service: Service, allowed: ScriptLimits) -> None:
        self.allowed = allowed
        self.unsent = 0  # Messages that are not yet wholly in its pipe.
        self._process, self._stdout = service
        self._partial_line = bytearray()
        self._lines: deque[bytearray] = deque()
        self._catalog: Catalog | None = None

    async def begin(self, source: str, catalog: Catalog) -> None:
        """If this fails, the script has done nothing."""
        request = {"source": source, "most_calls": limits.SCRIPT_CALLS}
        tools = b"" if catalog is self._catalog else catalog.messages
        self._catalog = catalog
        with trio.move_on_after(limits.SETUP_SECONDS):
            await self.send(tools + protocol.encode(f"run {self.allowed.cpu_seconds}", request))
            if isinstance(await self.receive(), protocol.Started):
                return
        raise HostError("the script's process did not answer")

    async def send(self, data: bytes) -> None:
        """That the host has gone is for `receive` to report."""
        assert self._process.stdin
        self.unsent += 1
        try:
            await self._process.stdin.write(data, close=False)
        except Refusal:
            return
        self.unsent -= 1

    async def receive(self) -> Message:
        while not self._lines:
            data = await self._stdout.receive_some()
            if not data:
                raise HostError(await self._cause_of_end())
            first, *others = data.split(b"\n")
            self._partial_line += first
            if len(self._partial_line) > limits.SCRIPT_FRAME_BYTES:
                raise HostError("the script's process sent too long a message")
            for part in others:
                self._lines.append(self._partial_line)
                self._partial_line = bytearray(part)
        return protocol.decode(self._lines.popleft())

    async def _cause_of_end(self) -> str:
        with trio.move_on_after(limits.SWEEP_SECONDS):
            await self._process.exited.wait()
        await self._process.kill()
        code = self._process.exit_code
        if code == 128 + signal.SIGPROF:
            return f"the script used up its {self.allowed.cpu_seconds:g} s of processor time"
        last_line = self._process.outputs[0].peek().strip().rpartition("\n")[2]
        words = f": {visible(last_line[:_STDERR_LENGTH])}" if last_line else ""
        return f"the script's process ended unexpectedly, with code {code}{words}"

    async def aclose(self) -> None:
        await self._process.kill()
        await trio.aclose_forcefully(self._stdout)


class ScriptHosts:
    def __init__(self, runtime: Runtime) -> None:
        """The runtime is for these alone: commands must not see or signal a host."""
        self._runtime = runtime
        self._warm: ScriptHost | None = None

    async def start(self, source: str, catalog: Catalog, allowed: ScriptLimits) -> ScriptHost:
        """A host that is running the script. It must be passed to `release`."""
        while True:
            warm, self._warm = self._warm, None
            if warm and warm.allowed != allowed:
                await warm.aclose()
                continue
            host = warm or await self._launch(allowed)
            try:
                await host.begin(source, catalog)
            except BaseException as error:
                await host.aclose()
                if not isinstance(error, HostError):
                    raise
                if not warm:  # A warm one may have been killed as it waited.
                    raise Refusal("launch_failed", str(error)) from None
            else:
                return host

    async def _launch(self, allowed: ScriptLimits) -> ScriptHost:
        plan, readable = _host_plan(allowed.memory_mib * limits.MIB)
        executor = await self._runtime.open_executor(_FOLDER, {}, 0o077)
        profile = replace(
            await executor.without_writes(unconfined(_FOLDER)),
            name="script",
            read=tuple(Rule(path, "the script host") for path in readable),
        )
        return ScriptHost(await executor.spawn_service(plan, profile), allowed)

    async def release(self, host: ScriptHost, *, reusable: bool) -> None:
        if reusable and not host.unsent and self._warm is None:
            self._warm = host
        else:
            await host.aclose()

    async def aclose(self) -> None:
        """Once every host has been released."""
        if self._warm:
            await self._warm.aclose()
        await self._runtime.aclose()


def _host_plan(memory_bytes: int) -> tuple[ExecPlan, list[str]]:
    """With the little that it may read.

    Every path is a real one: under /tmp, the sandbox would not show the links to it.
    """
    spec = importlib.util.find_spec("_quickjs")
    if not (spec and spec.origin):
        raise Refusal("launch_failed", "code mode needs the quickjs-ng package, which is missing")
    engine = os.path.realpath(spec.origin)
    # The interpreter behind any venv, whose packages and .pth files the host has no use for.
    python = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    paths = sorted({python, engine, *map(os.path.realpath, _libraries())})
    variables = {"TZ": "UTC0"}
    if os.environ.get("LD_LIBRARY_PATH"):
        variables["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]
    argv = [python, "-I", "-S", "-B", os.path.join(_FOLDER, "main.py"), engine]
    argv += [str(memory_bytes), str(limits.SCRIPT_FRAME_BYTES)]
    return ExecPlan("", argv, _FOLDER, stdin=True, env=variables, inherit_env=False), paths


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
