"""A session's processes."""

import random
import time
from collections.abc import Iterator

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.local.process.command import Command
from corral_daemon.local.process.launch import launch
from corral_daemon.local.process.meter import UNUSED
from corral_daemon.local.process.process import Process, Surroundings
from corral_daemon.local.sandbox.sandbox import Sandbox


class ProcessTable:
    def __init__(self, sandbox: Sandbox, around: Surroundings, ids: dict[int, str], owner: str):
        """`ids` gives the owner of every id in the daemon, so that `corral kill` needs only one."""
        self._sandbox = sandbox
        self._around = around
        self._ids = ids
        self._owner = owner
        self._processes: dict[int, Process] = {}
        self._starting = 0
        self._closed = False

    def __iter__(self) -> Iterator[Process]:
        return iter(list(self._processes.values()))

    def get(self, id: int) -> Process:
        if id not in self._processes:
            raise Refusal("unknown_process", f"Unknown process id {id}")
        return self._processes[id]

    async def start(self, command: Command) -> Process:
        """A launch that fails has its begin and end events too."""
        began = time.monotonic()
        while (id := random.getrandbits(16) + 1000) in self._ids:
            continue
        peer = self._around.peer
        if announced := not (command.silent or peer.quiet):
            fields = {"process_id": id, "command": command.argv, "cwd": command.cwd}
            peer.emit(command.call_id, "exec.begin", fields)
        self._ids[id] = self._owner
        self._starting += 1
        try:
            self._make_room()
            launched = await launch(self._sandbox, command, peer)
        except BaseException as error:
            del self._ids[id]
            fields = {
                "process_id": id,
                "exit_code": None,
                "wall_time": time.monotonic() - began,
                "timed_out": False,
                "background": False,
                "denials": [],
                "created": [],
                "notices": [],
                **UNUSED,
                "error": error.message if isinstance(error, Refusal) else "aborted",
            }
            if announced:
                peer.emit(command.call_id, "exec.end", fields)
            raise
        finally:
            self._starting -= 1
        if self._sandbox.notices and not command.silent:
            command.notices = self._sandbox.take_notices()
        self._processes[id] = process = Process(id, command, launched, began, self._around)
        if self._closed:  # During the launch, so `aclose` has missed it.
            await process.kill()
            self.forget(process)
            self._require_open()
        return process

    def _require_open(self) -> None:
        if self._closed:
            raise Refusal("unknown_session", "the session has closed")

    def _make_room(self) -> None:
        self._require_open()
        if len(self._ids) > limits.PROCESSES_IN_DAEMON:
            raise Refusal("limit", f"the daemon has {limits.PROCESSES_IN_DAEMON} processes")
        if len(self._processes) + self._starting <= limits.PROCESSES:
            return
        if finished := [process for process in self if process.gone.is_set()]:
            # Not the first to start: that may be a long build whose result is yet to be read.
            self.forget(min(finished, key=lambda process: process.gone_at))
            return
        raise Refusal(
            "limit",
            f"this session has {limits.PROCESSES} live processes. End one before starting another",
        )

    def kill_soon(self, command: Command) -> None:
        for process in self:
            if process.command is command:
                self._around.nursery.start_soon(process.kill)

    def forget(self, process: Process) -> None:
        """Drop a process that is gone. Calls that still hold it can read what it wrote."""
        if self._processes.pop(process.id, None):
            del self._ids[process.id]

    async def aclose(self) -> None:
        self._closed = True
        with trio.CancelScope(shield=True):
            if live := [process for process in self if not process.gone.is_set()]:
                async with trio.open_nursery() as nursery:
                    for process in live:
                        nursery.start_soon(process.kill)
        for process in self:
            self.forget(process)
