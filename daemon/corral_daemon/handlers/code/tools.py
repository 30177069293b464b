"""Runs `exec` and `wait`."""

import itertools
import time
from collections.abc import Awaitable, Callable, Iterator
from weakref import WeakKeyDictionary

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.handlers.code import specs
from corral_daemon.handlers.code.catalog import Catalog
from corral_daemon.handlers.code.cell import Cell, State
from corral_daemon.handlers.code.hosts import Hosts
from corral_daemon.handlers.code.nested import NestedCalls
from corral_daemon.handlers.code.specs import EXEC, WAIT
from corral_daemon.handlers.code.store import Store
from corral_daemon.handlers.code.transcript import Transcript, text_item
from corral_daemon.local.process.process import Surroundings
from corral_daemon.tools.arguments import parser
from corral_daemon.tools.context import Context
from corral_daemon.tools.dispatch import Dispatcher
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.plan import Step
from corral_daemon.tools.registry import Registry
from corral_daemon.tools.spec import Exposure, Kind, Outcome, Skipped, Status, Tool


class CodeTools:
    def __init__(
        self,
        dispatcher: Dispatcher,
        hosts: Hosts,
        around: Surroundings,
        prepared_step: Callable[[], Awaitable[Step]],
    ) -> None:
        """`prepared_step` gives the current step, with the tools that start on demand."""
        self._dispatcher = dispatcher
        self._hosts = hosts
        self._around = around
        self._prepared_step = prepared_step
        self._store = Store()
        self._cells: dict[str, Cell] = {}
        self._ids = map(str, itertools.count(1))
        self._catalogs: WeakKeyDictionary[Registry, Catalog] = WeakKeyDictionary()
        self._closed = False

    def tools(self, context: Context, registry: Registry) -> Iterator[Tool | Skipped]:
        if context.settings.code_mode == "off":
            yield from (Skipped(key, "core", "off", "code_mode is off") for key in (EXEC, WAIT))
            return
        self._catalogs[registry] = catalog = Catalog(
            tool for tool in registry if tool.surfaces.script and tool.key not in (EXEC, WAIT)
        )
        freeform = context.settings.provider.freeform
        yield Tool(
            key=EXEC,
            kind=Kind.FREEFORM if freeform else Kind.FUNCTION,
            description=specs.exec_description(catalog),
            parameters={"type": "text"} if freeform else specs.FUNCTION_SCHEMA,
            parse=specs.parse_script if freeform else specs.parse_function,
            run=self._exec,
            gated=False,
            exposure=Exposure.DIRECT_MODEL_ONLY,
        )
        yield Tool(
            key=WAIT,
            description=specs.WAIT_DESCRIPTION,
            parameters=specs.WAIT_SCHEMA,
            parse=parser(specs.WaitArguments),
            run=self._wait,
            gated=False,
            exposure=Exposure.DIRECT_MODEL_ONLY,
        )

    async def _exec(self, invocation: Invocation) -> Outcome:
        if not invocation.turn:
            step = await self._prepared_step()
            if step.context is invocation.step.context:
                invocation.step = step
        source, pragma = invocation.arguments
        cell = self._new_cell(invocation)
        allowed = invocation.step.context.settings.script_limits
        self._around.nursery.start_soon(cell.run, self._hosts, source, allowed)
        return await self._watch(invocation, cell, pragma.yield_time_ms, pragma.max_output_tokens)

    async def _wait(self, invocation: Invocation) -> Outcome:
        arguments: specs.WaitArguments = invocation.arguments
        if (cell := self._cells.get(arguments.cell_id)) is None:
            raise Refusal("invalid_params", f"no script has the cell ID {arguments.cell_id[:40]!r}")
        milliseconds = None if arguments.terminate else arguments.yield_time_ms
        return await self._watch(invocation, cell, milliseconds, arguments.max_tokens)

    def _new_cell(self, invocation: Invocation) -> Cell:
        if self._closed:
            raise Refusal("unknown_session", "the session has closed")
        ended = [cell for cell in self._cells.values() if cell.state is not State.RUNNING]
        if len(self._cells) - len(ended) >= limits.SCRIPTS:
            running = ", ".join(id for id, cell in self._cells.items() if cell not in ended)
            problem = f"{limits.SCRIPTS} scripts are running (cells {running})"
            raise Refusal("limit", f"{problem}; wait for one, or terminate it")
        for cell in ended[: -limits.SCRIPTS]:
            del self._cells[cell.id]
        id = next(self._ids)
        catalog = self._catalogs[invocation.step.registry]
        calls = NestedCalls(invocation, id, catalog, self._dispatcher, self._around.peer)
        self._cells[id] = Cell(id, calls, Transcript(self._around.open_spill), self._store)
        return self._cells[id]

    async def _watch(
        self, invocation: Invocation, cell: Cell, milliseconds: int | None, max_tokens: int
    ) -> Outcome:
        """With no time to wait, it terminates the script. So does a cancel."""
        began = time.monotonic()
        try:
            await (cell.terminate() if milliseconds is None else cell.wait(milliseconds / 1000))
        except trio.Cancelled:
            with trio.CancelScope(shield=True):
                await cell.terminate()
            self._cells.pop(cell.id, None)
            raise
        finally:
            invocation.notes += cell.calls.take_notes()
        seconds = time.monotonic() - began
        if cell.state is not State.RUNNING:
            self._cells.pop(cell.id, None)
            if cell.calls.aborted:
                return Outcome(f"aborted by user after {seconds:.1f}s", Status.ABORTED)
            if cell.refusal:
                raise cell.refusal
        return _report(cell, seconds, max_tokens)

    async def aclose(self) -> None:
        self._closed = True
        cells = list(self._cells.values())
        for cell in cells:
            cell.stop()
        for cell in cells:
            await cell.terminate()
        await self._hosts.aclose()


def _report(cell: Cell, seconds: float, max_tokens: int) -> Outcome:
    """A script that fails is like a command that exits with an error: hooks see its output."""
    items = cell.transcript.take(max_tokens)
    status = f"running with cell ID {cell.id}" if cell.state is State.RUNNING else cell.state
    if cell.state is State.FAILED:
        items.append(text_item(f"Script error:\n{cell.error}"))
    elif cell.state is State.COMPLETED and cell.abandoned:
        items.append(text_item(f"Calls cancelled, as the script ended first: {cell.abandoned}"))
    header = f"Script {status}\nWall time {seconds:.1f} seconds\nOutput:\n"
    details = {"script": {"cell_id": cell.id, "state": cell.state}}
    return Outcome([text_item(header), *items] if items else header, details=details)
