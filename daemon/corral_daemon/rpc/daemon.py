"""Accepts clients, and stops when told to or when long idle."""

import logging
import math
import os
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable, Container

import trio

from corral.version import PROTOCOL, VERSION
from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal, shortage
from corral_daemon.rpc import drain, wire
from corral_daemon.rpc.agent_methods import AgentMethods
from corral_daemon.rpc.connection import Connection, Method
from corral_daemon.rpc.flusher import Flusher
from corral_daemon.rpc.listener import Listener, is_own_user
from corral_daemon.rpc.outbox import Outbox
from corral_daemon.rpc.params import Params
from corral_daemon.rpc.patch_methods import PatchMethods
from corral_daemon.rpc.policy_methods import PolicyMethods
from corral_daemon.rpc.process_methods import ProcessMethods
from corral_daemon.rpc.session_methods import SessionMethods
from corral_daemon.rpc.shared import Shared
from corral_daemon.rpc.terminal_methods import TerminalMethods
from corral_daemon.rpc.tidying import Tidying
from corral_daemon.rpc.tool_methods import ToolMethods
from corral_daemon.session.sessions import Sessions
from corral_daemon.tools.spec import Json
from corral_native import cell

log = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 1


class Stop(Params):
    if_idle: bool = False
    drain: bool = False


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
        self._flusher = Flusher(shared.audit)
        self._connections: set[Connection] = set()
        self._tidying = Tidying()
        self._sessions = Sessions(shared, self._note_closed_session)
        self._running = trio.CancelScope()
        self._methods = {
            "hello": Method(Params, self._hello),
            "daemon.status": Method(Params, self._status),
            "daemon.stop": Method(Stop, self._stop, urgent=True),
            **SessionMethods(self._sessions).table(),
            **ToolMethods(self._sessions).table(),
            **AgentMethods(self._sessions).table(),
            **PatchMethods(self._sessions).table(),
            **PolicyMethods(self._sessions).table(),
            **ProcessMethods(self._sessions).table(),
            **TerminalMethods(self._sessions).table(),
        }

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Returns once every session is closed. The caller then cancels what is left."""
        trio.lowlevel.add_instrument(self._flusher)
        self._note_activity()
        # As under nohup. They are still caught, as commands would inherit their being ignored.
        ignored = {
            n for n in (signal.SIGINT, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_IGN
        }
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
            with self._running:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._accept)
                    nursery.start_soon(self._tidying.run, self._sessions)
                    nursery.start_soon(self._heed, signals, ignored)
                    on_ready()
                    await self._draining.wait()
                    with trio.move_on_after(self._drain_seconds):
                        await drain.wait_for_work(self._sessions)
                    nursery.cancel_scope.cancel()
            if isinstance(self._source, Listener):
                self._source.close()
            await self._sessions.aclose()
            with trio.move_on_after(_LAST_WORDS_SECONDS):
                await trio.lowlevel.checkpoint()
                while self._shared.extensions.busy or any(
                    c.outbox.backlog for c in self._connections
                ):
                    await trio.sleep(0.01)

    async def _heed(self, signals: AsyncIterator[int], ignored: Container[int]) -> None:
        async for number in signals:
            if number in ignored:
                continue
            if self._draining.is_set():
                self._running.cancel()
            self._begin_drain()

    def _begin_drain(self) -> None:
        if not self._draining.is_set():
            self._sessions.stopping = True
            drain.refuse_new_work(self._methods)
            self._draining.set()
            message = "stopping: what runs has %g s to finish. A further signal ends it at once"
            log.info(message, self._drain_seconds)

    def _note_activity(self) -> None:
        busy = self._connections or len(self._sessions)
        self._running.deadline = math.inf if busy else trio.current_time() + self._idle_seconds

    def _note_closed_session(self) -> None:
        self._tidying.put_off()
        self._note_activity()

    async def _accept(self) -> None:
        if not isinstance(self._source, Listener):
            await self._take(self._source).wait()
            self._running.cancel()
            return
        while True:
            await trio.lowlevel.wait_readable(self._source.socket)
            self._source.renew_spare()
            client = None
            try:
                self._take(client := self._source.socket.accept()[0])
            except (BlockingIOError, ConnectionAbortedError):
                continue
            except OSError as error:  # Out of descriptors or memory, until a client leaves.
                log.warning("cannot accept a client: %s", error)
                refusal = shortage(error) or Refusal("internal", str(error))
                self._source.turn_away(client, wire.error(None, refusal))
                await trio.sleep(0.01)

    def _take(self, client: socket.socket) -> trio.Event:
        client.setblocking(False)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, limits.STREAM_BACKLOG)
        outbox = Outbox(client, self._shared.poller, self._flusher)
        connection = Connection(
            client, outbox, self._methods, self._shared.nursery, self._shared.poller
        )
        self._connections.add(connection)
        self._note_activity()
        ended = trio.Event()
        self._shared.nursery.start_soon(self._serve, client, connection, ended)
        return ended

    async def _serve(
        self, client: socket.socket, connection: Connection, ended: trio.Event
    ) -> None:
        try:
            if len(self._connections) > limits.CONNECTIONS:
                refusal = Refusal("limit", f"the daemon has {limits.CONNECTIONS} connections")
                connection.outbox.put(wire.error(None, refusal))
            elif is_own_user(client):
                await connection.serve()
        except Exception:
            log.exception("a connection failed")
        finally:
            connection.outbox.close()
            client.close()
            self._connections.discard(connection)
            self._sessions.disconnect(connection)
            self._note_activity()
            ended.set()

    async def _hello(self, connection: Connection, params: Params) -> Json:
        return {"protocol": PROTOCOL, "version": VERSION, "pid": os.getpid()}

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
                "tier": host.tier,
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
                    "parent": session.agent.parent and session.agent.parent.id,
                    "connected": session.link.connection is not None,
                    "processes": sum(not p.gone.is_set() for p in session.processes),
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
