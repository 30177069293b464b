"""A session's script hosts. Each live script has one to itself, so it can be killed alone."""

import signal
import time
from collections import deque

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.settings import ScriptLimits
from corral_daemon.base.visible import visible
from corral_daemon.handlers.code import protocol
from corral_daemon.handlers.code.catalog import Catalog
from corral_daemon.handlers.code.confinement import host_command
from corral_daemon.handlers.code.protocol import HostError, Message
from corral_daemon.local.process.launch import launch
from corral_daemon.local.process.process import Process, Surroundings
from corral_daemon.local.sandbox.sandbox import Sandbox

_STDERR_LENGTH = 500


class Host:
    def __init__(self, process: Process, stdout: int, allowed: ScriptLimits) -> None:
        self.allowed = allowed
        self.unsent = 0  # Messages that are not yet wholly in its pipe.
        self._process = process
        self._stdout = trio.lowlevel.FdStream(stdout)
        self._open = bytearray()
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
            if not (data := await self._stdout.receive_some()):
                raise HostError(await self._cause_of_end())
            first, *others = data.split(b"\n")
            self._open += first
            if len(self._open) > limits.SCRIPT_FRAME_BYTES:
                raise HostError("the script's process sent too long a message")
            for part in others:
                self._lines.append(self._open)
                self._open = bytearray(part)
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


class Hosts:
    def __init__(self, sandbox: Sandbox, around: Surroundings, own_paths: tuple[str, ...]) -> None:
        """The sandbox is for these alone: commands must not see or signal a host."""
        self._sandbox = sandbox
        self._around = around
        self._own_paths = own_paths
        self._warm: Host | None = None

    async def start(self, source: str, catalog: Catalog, allowed: ScriptLimits) -> Host:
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

    async def _launch(self, allowed: ScriptLimits) -> Host:
        command = host_command(allowed.memory_mib * limits.MIB, self._own_paths)
        launched = await launch(self._sandbox, command)
        stdout = launched.outputs.pop(0)
        return Host(Process(0, command, launched, time.monotonic(), self._around), stdout, allowed)

    async def release(self, host: Host, *, reusable: bool) -> None:
        if reusable and not host.unsent and self._warm is None:
            self._warm = host
        else:
            await host.aclose()

    async def aclose(self) -> None:
        """Once every host has been released."""
        if self._warm:
            await self._warm.aclose()
        await self._sandbox.aclose()
