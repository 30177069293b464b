"""One server of one session: started on demand, and again after it has died.

A server can take half a minute to start, and a step must not wait for that. So its last known tools
are offered at once, a task of its own holds the connection, and only a call waits for it. The SDK
is slow to import, so that too is left to the first start, in a thread.
"""

import importlib
import logging
import math
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal, shortage
from corral_daemon.handlers.mcp.config import Remote
from corral_daemon.handlers.mcp.listing import Listing, recall, remember
from corral_daemon.handlers.mcp.program import Launcher
from corral_daemon.handlers.mcp.questions import Questions
from corral_daemon.handlers.mcp.sdk import ConnectionLost, SessionEnded
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.spec import Json

if TYPE_CHECKING:
    from corral_daemon.handlers.mcp.sdk.client import Client

log = logging.getLogger(__name__)

Request = Callable[["Client"], Awaitable[Json]]

_RETRY_SECONDS = 30
_RELIST_PAUSE = 0.05


class _Run:
    """From a start to the end of that connection."""

    def __init__(self) -> None:
        self.scope = trio.CancelScope()
        self.client: Client | None = None
        self.problem = "it was stopped"
        self.over = False  # From here on a call starts another, though this one still clears up.
        self.loaded = trio.Event()  # The SDK has been imported.
        self.loaded_at = 0.0
        self.settled = trio.Event()  # It has listed its tools, or failed.
        self.ended = trio.Event()
        self.stale = trio.Event()  # It has said that its list has changed.
        self.fresh = trio.Event()  # Its list has been read since.
        self.fresh.set()

    def note_change(self) -> None:
        self.stale.set()
        if self.fresh.is_set():
            self.fresh = trio.Event()


class Server:
    def __init__(
        self,
        name: str,
        identity: bytes,
        endpoint: Launcher | Remote,
        questions: Questions,
        startup_seconds: float,
        nursery: trio.Nursery,
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` hears of a change to `listing` or `problem`."""
        self.name = name
        self.listing = recall(identity)
        self.problem: str | None = None  # Why the latest start failed.
        self.has_started = False
        self._identity = identity
        self._endpoint = endpoint
        self._questions = questions
        self._startup_seconds = startup_seconds
        self._nursery = nursery
        self._on_change = on_change
        self._run: _Run | None = None
        self._first: _Run | None = None
        self._unfinished: set[_Run] = set()
        self._retry_at = -math.inf
        self._queue = trio.StrictFIFOLock()
        self._closed = False

    def warm_up(self) -> None:
        """With no list there is no tool whose call would start it, so it is tried now and then."""
        if not self._first or (self.listing is None and trio.current_time() >= self._retry_at):
            self._start()

    async def wait_for_list(self) -> None:
        """Only briefly, and only while the first start is young."""
        if self.listing is None and self._first:
            await _wait_briefly(self._first)

    async def ready(self) -> None:
        await self._connected()

    async def ready_soon(self) -> None:
        run = self._start()
        await _wait_briefly(run)
        if run.client is None:
            raise self._refusal(run.problem if run.over else "it is still starting")

    async def ready_for(self, invocation: Invocation) -> None:
        """For a call that has passed the gate, and must not hold it through a start."""
        if not self._is_up():
            async with invocation.standing_aside():
                await self._connected()

    async def request(self, ask: Request, seconds: float, call_id: str = "") -> Json:
        try:
            return await self._ask(ask, seconds, call_id)
        except SessionEnded:
            # Only then is it certain that the server did nothing, so that asking again is safe.
            return await self._ask(ask, seconds, call_id)

    async def set_login(self, *, wanted: bool) -> None:
        if not isinstance(self._endpoint, Remote):
            raise self._refusal("only a server with a URL has a login")
        await _import_sdk()
        from corral_daemon.handlers.mcp.sdk.client import set_login

        try:
            await set_login(self._endpoint, self._questions, wanted=wanted)
        except Refusal as refusal:
            raise Refusal(refusal.code, self._about(refusal.message)) from None
        self._retry_at = -math.inf

    def stop(self) -> None:
        self._closed = True
        for run in self._unfinished:
            run.scope.cancel()

    @property
    def gone(self) -> bool:
        return self._closed and not self._unfinished

    async def wait_until_gone(self) -> None:
        for run in list(self._unfinished):
            await run.ended.wait()

    def _is_up(self) -> bool:
        run = self._run
        return bool(run and run.client and not run.over) and not self._queue.locked()

    def _start(self) -> _Run:
        if self._closed:
            raise self._refusal("it was stopped")
        if self._run is None or self._run.over:
            previous, self._run = self._run, _Run()
            self._first = self._first or self._run
            self._unfinished.add(self._run)
            self._nursery.start_soon(self._serve, self._run, previous)
        return self._run

    async def _connected(self) -> tuple[_Run, "Client"]:
        run = self._start()
        if not self._is_up():
            # An event wakes its waiters in any order, and calls must reach the gate in theirs.
            async with self._queue:
                await run.settled.wait()
        if run.client is None:
            raise self._refusal(run.problem)
        return run, run.client

    async def _ask(self, ask: Request, seconds: float, call_id: str) -> Json:
        run, client = await self._connected()
        try:
            with trio.fail_after(seconds) as timeout, self._questions.timing(timeout, call_id):
                result = await ask(client)
        except trio.TooSlowError:
            raise self._refusal(f"it did not answer in {seconds:g} s (tool_timeout_sec)") from None
        except SessionEnded as ended:
            run.over = True
            run.scope.cancel()
            raise SessionEnded(self._about(ended.message)) from None
        except ConnectionLost as lost:
            problem = lost.message
            # Over HTTP, one request can be lost while the connection lives on.
            with trio.move_on_after(1 if isinstance(self._endpoint, Remote) else math.inf):
                await run.ended.wait()
                problem = run.problem
            raise ConnectionLost(self._about(problem)) from None
        except Refusal as refusal:
            raise Refusal(refusal.code, self._about(refusal.message)) from None
        # So that the tools which a call adds are in the very next step.
        with trio.move_on_after(1):
            await run.fresh.wait()
        return result

    def _about(self, problem: str) -> str:
        return f"MCP server {self.name!r}: {problem}"

    def _refusal(self, problem: str) -> Refusal:
        return Refusal("mcp_failed", self._about(problem))

    async def _serve(self, run: _Run, previous: _Run | None) -> None:
        try:
            with run.scope:
                if previous:  # Two at once might fight over a port or a file.
                    await previous.ended.wait()
                await self._connect(run)
        except Exception as error:
            refusal = error if isinstance(error, Refusal) else shortage(error)
            if not refusal:
                log.exception("the MCP client failed")
            problem = refusal.message if refusal else repr(error)
            log.warning("MCP server %r: %r", self.name, problem)
            run.problem = problem + (
                self._endpoint.last_words() if isinstance(self._endpoint, Launcher) else ""
            )
            if not run.settled.is_set():
                self._publish(self.listing, run.problem)
        finally:
            run.over, run.client = True, None
            self._retry_at = trio.current_time() + _RETRY_SECONDS
            self._unfinished.discard(run)
            for event in (run.loaded, run.settled, run.fresh, run.ended):
                event.set()

    async def _connect(self, run: _Run) -> None:
        await _import_sdk()
        from corral_daemon.handlers.mcp.sdk.client import connect

        run.loaded_at = trio.current_time()
        run.loaded.set()
        with (
            trio.move_on_after(self._startup_seconds) as starting,
            self._questions.timing(starting),
        ):
            async with connect(self._endpoint, self._questions, run.note_change) as client:
                self._publish(await client.list_tools(), None)
                self._questions.stop_timing(starting)
                starting.deadline = math.inf
                run.client, self.has_started = client, True
                run.settled.set()
                try:
                    await self._follow_changes(run, client)
                finally:
                    run.over = True
        if starting.cancel_called:
            problem = f"it did not start in {self._startup_seconds:g} s (startup_timeout_sec)"
            raise Refusal("mcp_failed", problem)

    async def _follow_changes(self, run: _Run, client: "Client") -> None:
        while True:
            await run.stale.wait()
            run.stale = trio.Event()
            try:
                with trio.fail_after(self._startup_seconds):
                    self._publish(await client.list_tools(), None)
            except (Refusal, trio.TooSlowError) as error:
                log.warning("MCP server %r keeps its old tools: %r", self.name, error)
            if not run.stale.is_set():
                run.fresh.set()
            await trio.sleep(_RELIST_PAUSE)

    def _publish(self, listing: Listing | None, problem: str | None) -> None:
        if listing is not None and problem is None:
            remember(self._identity, listing)
        if (listing, problem) != (self.listing, self.problem):
            self.listing, self.problem = listing, problem
            self._on_change()


async def _import_sdk() -> None:
    sdk = f"{__package__}.sdk.client"
    await trio.to_thread.run_sync(importlib.import_module, sdk, abandon_on_cancel=True)


async def _wait_briefly(run: _Run) -> None:
    if not run.settled.is_set():
        await run.loaded.wait()
        with trio.move_on_at(run.loaded_at + limits.MCP_FIRST_LIST_SECONDS):
            await run.settled.wait()
