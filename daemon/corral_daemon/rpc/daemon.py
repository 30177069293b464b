"""The daemon's life: it takes clients, and stops when told to or when long idle.

A signal first begins a drain, in which work that has begun may finish and none may begin.
"""

import gc
import logging
import math
import os
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable, Container
from typing import Any

import trio

from corral.version import PROTOCOL, VERSION
from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.rpc.agent_methods import AgentMethods
from corral_daemon.rpc.checkpoint_methods import CheckpointMethods
from corral_daemon.rpc.connection import Connection, Method
from corral_daemon.rpc.file_methods import FileMethods
from corral_daemon.rpc.listener import Listener, is_own_user
from corral_daemon.rpc.params import Params, Stop
from corral_daemon.rpc.patch_methods import PatchMethods
from corral_daemon.rpc.policy_methods import PolicyMethods
from corral_daemon.rpc.process_methods import ProcessMethods, TerminalMethods
from corral_daemon.rpc.session_methods import SessionMethods
from corral_daemon.rpc.tool_methods import ToolMethods
from corral_daemon.rpc.writer import Writer
from corral_daemon.session.named import NamedSessions
from corral_daemon.session.session import Session
from corral_daemon.session.sessions import STOPPING, Sessions
from corral_daemon.session.shared import Shared
from corral_daemon.tools.spec import Json
from corral_native import cell, heap

log = logging.getLogger(__name__)

_LAST_ANSWERS_SECONDS = 1
_TRIM_AFTER_SECONDS = 1
_NEW_WORK = ("step.open", "step.dispatch", "tool.call", "process.start", "process.run")


class Daemon:
    def __init__(
        self,
        shared: Shared,
        source: Listener | socket.socket,
        idle_seconds: float,
        drain_seconds: float,
    ) -> None:
        """`source` is the shared socket, or the one client of a private daemon."""
        self._shared = shared
        self._source = source
        self._idle_seconds = idle_seconds
        self._drain_seconds = drain_seconds
        self._draining = trio.Event()
        self._began = time.monotonic()
        self._writer = Writer(shared.audit)
        self._connections: set[Connection] = set()
        self._trim_timer = trio.CancelScope()
        self._sessions = Sessions(shared, self._note_closed_session)
        self._named = NamedSessions(self._sessions)
        self._running = trio.CancelScope()
        self._methods = {
            "hello": Method(Params, self._hello),
            "daemon.status": Method(Params, self._status),
            "daemon.stop": Method(Stop, self._stop, urgent=True),
            **SessionMethods(self._sessions, self._named).table(),
            **ToolMethods(self._sessions).table(),
            **AgentMethods(self._sessions).table(),
            **PatchMethods(self._sessions).table(),
            **CheckpointMethods(self._sessions).table(),
            **PolicyMethods(self._sessions).table(),
            **ProcessMethods(self._sessions).table(),
            **FileMethods(self._sessions).table(),
            **TerminalMethods(self._sessions).table(),
        }

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Returns once every session is closed. The caller then cancels what is left."""
        self._shared.nursery.start_soon(self._writer.run)
        self._note_activity()
        # As under nohup. They are still caught, as commands would inherit their being ignored.
        ignored = {
            n for n in (signal.SIGINT, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_IGN
        }
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
            with self._running:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._accept)
                    nursery.start_soon(self._trim_memory_when_idle)
                    nursery.start_soon(self._handle_signals, signals, ignored)
                    on_ready()
                    await self._draining.wait()
                    with trio.move_on_after(self._drain_seconds):
                        while any(map(_is_working, self._sessions)):
                            await trio.sleep(0.02)
                    nursery.cancel_scope.cancel()
            if isinstance(self._source, Listener):
                self._source.close()
            await self._sessions.aclose()
            with trio.move_on_after(_LAST_ANSWERS_SECONDS):
                await trio.lowlevel.checkpoint()
                while self._shared.extensions.busy or any(
                    connection.backlog for connection in self._connections
                ):
                    await trio.sleep(0.01)
            self._writer.flush()

    async def _handle_signals(self, signals: AsyncIterator[int], ignored: Container[int]) -> None:
        async for number in signals:
            if number in ignored:
                continue
            if self._draining.is_set():
                self._running.cancel()
            self._begin_drain()

    def _begin_drain(self) -> None:
        if not self._draining.is_set():
            self._sessions.stopping = True
            # In the table itself, so that until now no call has paid for a check.
            for name in _NEW_WORK:
                self._methods[name] = _refusing_new_work(self._methods[name])
            self._draining.set()
            message = "stopping: what runs has %g s to finish. A further signal ends it at once"
            log.info(message, self._drain_seconds)

    def _note_activity(self) -> None:
        busy = self._connections or len(self._sessions)
        self._running.deadline = math.inf if busy else trio.current_time() + self._idle_seconds

    def _note_closed_session(self) -> None:
        self._trim_timer.deadline = trio.current_time() + _TRIM_AFTER_SECONDS
        self._note_activity()

    async def _trim_memory_when_idle(self) -> None:
        """A closed session is a cycle of objects, and an idle daemon allocates nothing that would
        set off a collection. Nor does malloc return pages from the middle of its heap."""
        while True:
            with self._trim_timer:
                await trio.sleep_forever()
            self._trim_timer = trio.CancelScope()
            if not len(self._sessions):
                gc.collect()
                gc.collect()  # What had a finalizer goes only in the second.
                heap.trim()

    async def _accept(self) -> None:
        if isinstance(self._source, Listener):
            await self._source.accept_forever(self._take)
        else:
            await self._take(self._source).wait()
            self._running.cancel()

    def _take(self, client: socket.socket) -> trio.Event:
        """The event is set when the client has gone."""
        client.setblocking(False)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, limits.STREAM_BACKLOG)
        nursery = self._shared.nursery
        connection = Connection(client, self._methods, nursery, self._shared.poller, self._writer)
        self._connections.add(connection)
        self._note_activity()
        ended = trio.Event()
        nursery.start_soon(self._serve, client, connection, ended)
        return ended

    async def _serve(
        self, client: socket.socket, connection: Connection, ended: trio.Event
    ) -> None:
        try:
            if len(self._connections) > limits.CONNECTIONS:
                message = f"the daemon has {limits.CONNECTIONS} connections"
                connection.close(Refusal("limit", message))
            elif is_own_user(client):
                await connection.serve()
        except Exception:
            log.exception("a connection failed")
        finally:
            connection.close()
            client.close()
            self._connections.discard(connection)
            self._sessions.disconnect(connection)
            self._named.disconnect(connection)
            self._note_activity()
            ended.set()

    async def _hello(self, connection: Connection, params: Params) -> Json:
        if not os.access(cell.PROGRAM, os.F_OK) and self._give_way():
            raise Refusal("stopping", "the daemon's own files have been deleted; connect again")
        return {"protocol": PROTOCOL, "version": VERSION, "pid": os.getpid()}

    def _give_way(self) -> bool:
        """With its environment gone, it cannot import what it has not used yet.

        So it leaves the socket to a daemon that the client starts, and ends with its last session.
        It stays if a session waits for a client, which could not find it again.
        """
        is_awaited = any(session.link.connection is None for session in self._sessions)
        if is_awaited or self._idle_seconds == math.inf or not isinstance(self._source, Listener):
            return False
        if not self._source.give_up_path():
            return False
        self._idle_seconds = 0
        return True

    async def _status(self, connection: Connection, params: Params) -> Json:
        host = self._shared.host
        return {
            "version": VERSION,
            "pid": os.getpid(),
            "uptime": time.monotonic() - self._began,
            "socket": self._source.path if isinstance(self._source, Listener) else None,
            "on_demand": self._idle_seconds < math.inf,
            "stopping": self._sessions.stopping,
            "host": {
                "tier": host.tier_name,
                "landlock_abi": host.abi,
                "problem": host.problem,
                "program": os.path.realpath(cell.PROGRAM),
            },
            "sessions": [
                {
                    "session": session.id,
                    "cwd": session.steps.context.outside.cwd,
                    "profile": ", ".join(
                        e.profile.name for e in session.steps.context.environments.values()
                    ),
                    "name": session.link.name,
                    "parent": session.agent.parent and session.agent.parent.id,
                    "connected": bool(session.link.connection or session.link.guests),
                    "processes": sum(not job.is_gone for job in session.jobs),
                }
                for session in self._sessions
            ],
            "tools": self._shared.stats.report(),
        }

    async def _stop(self, connection: Connection, params: Stop) -> Json:
        if params.if_idle and (len(self._sessions) or self._idle_seconds == math.inf):
            return {"stopping": False}
        if params.drain:
            self._begin_drain()
        else:
            self._sessions.stopping = True
            self._running.cancel()
        return {"stopping": True}


def _refusing_new_work(method: Method) -> Method:
    async def run(connection: Connection, params: Any) -> object:
        # That call is how the result of a command that has yielded is fetched.
        if getattr(params, "name", None) == "write_stdin" and not params.namespace:
            return await method.run(connection, params)
        raise Refusal("stopping", STOPPING)

    return method._replace(run=run)


def _is_working(session: Session) -> bool:
    link = session.link
    clients = [link.connection] if link.connection else link.guests
    # With no client, its results would be lost with the daemon anyway.
    return any(session.is_working or client.backlog > 0 for client in clients)
