"""One agent's conversation: puts the layers together, and owns all that they start."""

import os
import secrets
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

import msgspec
import trio

from corral.version import VERSION
from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.ostext import convert
from corral_daemon.base.poller import Poller
from corral_daemon.base.settings import Settings
from corral_daemon.handlers.shell.tools import ShellTools
from corral_daemon.orchestrator.orchestrator import Orchestrator
from corral_daemon.process.environment import check_names, open_environment
from corral_daemon.process.process import Surroundings
from corral_daemon.process.spill import Scratch, Spills
from corral_daemon.process.table import ProcessTable
from corral_daemon.sandbox.host import Host
from corral_daemon.sandbox.sandbox import Sandbox
from corral_daemon.server.connection import Connection
from corral_daemon.server.link import Link
from corral_daemon.tools.dispatch import Dispatcher
from corral_daemon.tools.plan import Step, plan
from corral_daemon.tools.stats import Stats


@dataclass(frozen=True)
class Shared:
    """What all sessions have in common."""

    nursery: trio.Nursery
    poller: Poller
    host: Host
    scratch: Scratch
    own_paths: tuple[str, ...]
    umask: int
    stats: Stats = field(default_factory=Stats)
    process_owners: dict[int, str] = field(default_factory=dict)


class Session:
    current: Step  # Set by the first `configure`.

    def __init__(self, shared: Shared, connection: Connection) -> None:
        self.id = secrets.token_hex(8)
        self.link = Link(self.id, connection)
        self.closed = trio.Event()
        self.closing = False
        self._shared = shared
        self._spills = Spills(shared.scratch)
        self._sandbox = Sandbox(shared.host, shared.poller, self._spills.path)
        around = Surroundings(self.link, shared.poller, shared.nursery, self._spills.open)
        self.processes = ProcessTable(self._sandbox, around, shared.process_owners, self.id)
        self.orchestrator = Orchestrator(self.processes)
        self.dispatcher = Dispatcher(self.link, shared.stats)
        self._shell = ShellTools(self.orchestrator, self.processes)
        self._given: dict[str, Any] = {}
        self._configuring = trio.StrictFIFOLock()
        self._steps: OrderedDict[int, Step] = OrderedDict()
        self._last_step = 0

    async def configure(self, changes: dict[str, Any]) -> None:
        """If this fails, the settings stay as they were."""
        async with self._configuring:
            given = self._given | changes
            try:
                settings = convert(given, Settings)
            except msgspec.ValidationError as error:
                raise Refusal("invalid_params", f"session settings: {error}") from None
            check_names(settings.env or {})
            variables: dict[str, str] = dict(
                (os.environ if settings.env is None else settings.env).items()
            )
            variables |= {"CORRAL_SESSION_ID": self.id, "CORRAL_VERSION": VERSION}
            umask = self._shared.umask if settings.umask is None else settings.umask
            environment = await open_environment(
                "default", settings.cwd, settings.profile, variables, umask, self._shared.own_paths
            )
            # Warms the cell, and refuses now what the host cannot enforce.
            (await self._sandbox.keeper(environment.profile)).release()
            self.current = plan(settings, environment, self._shell.tools(settings))
            self._given = given

    def open_step(self) -> int:
        self._last_step += 1
        self._steps[self._last_step] = self.current
        if len(self._steps) > limits.OPEN_STEPS:
            self._steps.popitem(last=False)
        return self._last_step

    def step(self, id: int | None) -> Step:
        if id is not None and id not in self._steps:
            raise Refusal("unknown_step", f"step {id} is closed, or was never opened")
        return self.current if id is None else self._steps[id]

    def close_step(self, id: int) -> None:
        self.step(id)
        del self._steps[id]

    async def aclose(self) -> None:
        """Returns once every call has its outcome and every process is gone."""
        with trio.CancelScope(shield=True):
            if self.closing:
                await self.closed.wait()
                return
            self.closing = True
            try:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self.dispatcher.cancel_all)
                    await trio.lowlevel.checkpoint()
                    await self.processes.aclose()
                await self._sandbox.aclose()
                self._spills.close()
            finally:
                self.closed.set()
