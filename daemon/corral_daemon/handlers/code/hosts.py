"""A session's script hosts. Each live script has one to itself, so it can be killed alone."""

import importlib.util
import os
import signal
from collections import deque

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.settings import ScriptLimits
from corral_daemon.base.text import visible
from corral_daemon.executor.interface import Runtime
from corral_daemon.executor.process import Service
from corral_daemon.handlers import bare_python
from corral_daemon.handlers.code import protocol
from corral_daemon.handlers.code.catalog import Catalog
from corral_daemon.handlers.code.protocol import HostError, Message

_FOLDER = os.path.realpath(os.path.join(os.path.dirname(__file__), "host"))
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
        spec = importlib.util.find_spec("_quickjs")
        if not (spec and spec.origin):
            message = "code mode needs the quickjs-ng package, which is missing"
            raise Refusal("launch_failed", message)
        engine = os.path.realpath(spec.origin)
        arguments = [engine, str(allowed.memory_mib * limits.MIB), str(limits.SCRIPT_FRAME_BYTES)]
        service = await bare_python.start(self._runtime, f"{_FOLDER}/main.py", arguments, [engine])
        return ScriptHost(service, allowed)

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
