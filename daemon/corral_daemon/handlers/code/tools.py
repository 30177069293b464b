"""`exec` and `wait`: what the model is told, the arguments that they take, and how they run."""

import itertools
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Annotated, NamedTuple
from weakref import WeakKeyDictionary

import msgspec
import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.peer import Peer
from corral_daemon.handlers.code.catalog import Catalog
from corral_daemon.handlers.code.hosts import ScriptHosts
from corral_daemon.handlers.code.script import NestedCalls, Script, ScriptState, Store
from corral_daemon.handlers.code.transcript import MAX_TOKENS, Transcript, text_item
from corral_daemon.tools.arguments import parser
from corral_daemon.tools.context import Context
from corral_daemon.tools.dispatch import Dispatcher
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.plan import Registry, Step
from corral_daemon.tools.spec import (
    Exposure,
    Json,
    Key,
    Kind,
    Outcome,
    Skipped,
    Status,
    Tool,
    object_schema,
    typed,
)

_EXEC, _WAIT = Key(None, "exec"), Key(None, "wait")

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
_PRAGMA = re.compile(r"\s*// *@exec:(.*)")
_NAMED_NAMESPACES = 40


class _Pragma(msgspec.Struct, forbid_unknown_fields=True):
    yield_time_ms: _Count = 30_000
    max_output_tokens: _Count = MAX_TOKENS


class _ExecArguments(NamedTuple):
    source: str
    pragma: _Pragma


class _WaitArguments(msgspec.Struct):
    cell_id: str
    yield_time_ms: _Count = 10_000
    max_tokens: _Count = MAX_TOKENS
    terminate: bool = False


class _AsFunction(msgspec.Struct):
    input: str


_FUNCTION_SCHEMA = object_schema(["input"], input=typed("string", "The JavaScript source."))


def _parse_function(arguments: Json) -> _ExecArguments:
    """For a provider with no freeform tools."""
    return _parse_script(parser(_AsFunction)(arguments).input)


def _parse_script(source: str) -> _ExecArguments:
    source = source.removeprefix("\ufeff")
    if not source.strip():
        raise ValueError("the script is empty")
    if source.lstrip().startswith("```"):
        raise ValueError("the script is in a Markdown fence; send the source alone")
    if "\0" in source:
        raise ValueError("the script holds a NUL character; write it as \\0")
    found = _PRAGMA.match(source)
    if not found:
        return _ExecArguments(source, _Pragma())
    try:
        return _ExecArguments(source, msgspec.json.decode(found[1], type=_Pragma))
    except ValueError as error:
        wanted = "a JSON object with yield_time_ms or max_output_tokens"
        raise ValueError(f"the @exec line takes {wanted}: {error}") from None


_EXEC_DESCRIPTION = """\
Runs JavaScript that calls tools and picks what you see of their results. The input is plain \
source, with no Markdown fence around it. It runs as a module with top-level await and fresh \
globals. It has no imports, console, files or network of its own, and its last value is ignored.

- `await tools.NAME(args)` calls a tool. A failure throws a string. Use Promise.all to run calls \
together. Calls and timers that are left when the script ends are cancelled.
- `text(value)` shows you a value, as JSON unless it is a string. `image(value)` shows you a data: \
URL, a result of view_image or an MCP image block.
- `store(key, value)` and `load(key)` keep JSON values from one script to the next.
- `ALL_TOOLS` lists every tool as {name, description}, with its signature in the description.
- `setTimeout` and `clearTimeout` are as usual. `exit()` ends the script at once. \
`yield_control()` returns the output so far, while the script goes on.

A script that is still running after 30 seconds returns a cell ID for `wait`. An optional first \
line changes that time and the size of the output:
// @exec: {"yield_time_ms": 30000, "max_output_tokens": 10000}"""


def _exec_description(catalog: Catalog) -> str:
    parts = [_EXEC_DESCRIPTION]
    deferred = [tool for tool in catalog.tools.values() if tool.surfaces.search]
    if deferred:
        names = sorted({tool.key.namespace for tool in deferred if tool.key.namespace})
        among = f", among them those of {', '.join(names[:_NAMED_NAMESPACES])}" if names else ""
        parts.append(f"More tools are only in ALL_TOOLS{among}. Filter it to find them.")
    declarations = catalog.declarations()
    if declarations:
        parts.append(f"```ts\n{declarations}\n```")
    return "\n\n".join(parts)


_WAIT_DESCRIPTION = "Waits for a script that `exec` left running, or stops it. Returns new output."
_WAIT_SCHEMA = object_schema(
    ["cell_id"],
    cell_id=typed("string", "The cell ID that exec returned."),
    yield_time_ms=typed("integer", "How long to wait for its end. Default: 10000."),
    max_tokens=typed("integer", "The most output to return. The middle is cut. At most 10000."),
    terminate=typed("boolean", "Stop the script and its calls."),
)


class CodeTools:
    def __init__(
        self,
        dispatcher: Dispatcher,
        hosts: ScriptHosts,
        peer: Peer,
        nursery: trio.Nursery,
        open_spill: Callable[[], tuple[int, str]],
        prepared_step: Callable[[], Awaitable[Step]],
    ) -> None:
        """`prepared_step` gives the current step, with the tools that start on demand."""
        self._dispatcher = dispatcher
        self._hosts = hosts
        self._peer = peer
        self._nursery = nursery
        self._open_spill = open_spill
        self._prepared_step = prepared_step
        self._store = Store()
        self._scripts: dict[str, Script] = {}
        self._ids = map(str, itertools.count(1))
        self._catalogs: WeakKeyDictionary[Registry, Catalog] = WeakKeyDictionary()
        self._closed = False

    def tools(self, context: Context, registry: Registry) -> Iterator[Tool | Skipped]:
        if context.settings.code_mode == "off":
            yield from (Skipped(key, "core", "off", "code_mode is off") for key in (_EXEC, _WAIT))
            return
        self._catalogs[registry] = catalog = Catalog(
            tool for tool in registry if tool.surfaces.script and tool.key not in (_EXEC, _WAIT)
        )
        freeform = context.settings.provider.freeform
        yield Tool(
            key=_EXEC,
            kind=Kind.FREEFORM if freeform else Kind.FUNCTION,
            description=_exec_description(catalog),
            parameters={"type": "text"} if freeform else _FUNCTION_SCHEMA,
            parse=_parse_script if freeform else _parse_function,
            run=self._exec,
            gated=False,
            exposure=Exposure.DIRECT_MODEL_ONLY,
        )
        yield Tool(
            key=_WAIT,
            description=_WAIT_DESCRIPTION,
            parameters=_WAIT_SCHEMA,
            parse=parser(_WaitArguments),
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
        script = self._new_script(invocation)
        allowed = invocation.step.context.settings.script_limits
        self._nursery.start_soon(script.run, self._hosts, source, allowed)
        return await self._watch(invocation, script, pragma.yield_time_ms, pragma.max_output_tokens)

    async def _wait(self, invocation: Invocation) -> Outcome:
        arguments: _WaitArguments = invocation.arguments
        script = self._scripts.get(arguments.cell_id)
        if script is None:
            raise Refusal("invalid_params", f"no script has the cell ID {arguments.cell_id[:40]!r}")
        milliseconds = None if arguments.terminate else arguments.yield_time_ms
        return await self._watch(invocation, script, milliseconds, arguments.max_tokens)

    def _new_script(self, invocation: Invocation) -> Script:
        if self._closed:
            raise Refusal("unknown_session", "the session has closed")
        ended = [
            script for script in self._scripts.values() if script.state is not ScriptState.RUNNING
        ]
        if len(self._scripts) - len(ended) >= limits.SCRIPTS:
            running = ", ".join(id for id, script in self._scripts.items() if script not in ended)
            problem = f"{limits.SCRIPTS} scripts are running (cells {running})"
            raise Refusal("limit", f"{problem}; wait for one, or terminate it")
        for script in ended[: -limits.SCRIPTS]:
            del self._scripts[script.id]
        id = next(self._ids)
        catalog = self._catalogs[invocation.step.registry]
        calls = NestedCalls(invocation, id, catalog, self._dispatcher, self._peer)
        self._scripts[id] = Script(id, calls, Transcript(self._open_spill), self._store)
        return self._scripts[id]

    async def _watch(
        self, invocation: Invocation, script: Script, milliseconds: int | None, max_tokens: int
    ) -> Outcome:
        """With no time to wait, it terminates the script. So does a cancel."""
        began = time.monotonic()
        try:
            await (script.terminate() if milliseconds is None else script.wait(milliseconds / 1000))
        except trio.Cancelled:
            with trio.CancelScope(shield=True):
                await script.terminate()
            self._scripts.pop(script.id, None)
            raise
        finally:
            invocation.notes += script.calls.take_notes()
        seconds = time.monotonic() - began
        if script.state is not ScriptState.RUNNING:
            self._scripts.pop(script.id, None)
            if script.calls.aborted:
                return Outcome(f"aborted by user after {seconds:.1f}s", Status.ABORTED)
            if script.refusal:
                raise script.refusal
        return _report(script, seconds, max_tokens)

    async def aclose(self) -> None:
        self._closed = True
        scripts = list(self._scripts.values())
        for script in scripts:
            script.stop()
        for script in scripts:
            await script.terminate()
        await self._hosts.aclose()


def _report(script: Script, seconds: float, max_tokens: int) -> Outcome:
    """A script that fails is like a command that exits with an error: hooks see its output."""
    items = [*map(text_item, script.calls.notices), *script.transcript.take(max_tokens)]
    script.calls.notices.clear()
    status = (
        f"running with cell ID {script.id}" if script.state is ScriptState.RUNNING else script.state
    )
    if script.state is ScriptState.FAILED:
        items.append(text_item(f"Script error:\n{script.error}"))
    elif script.state is ScriptState.COMPLETED and script.abandoned:
        items.append(text_item(f"Calls cancelled, as the script ended first: {script.abandoned}"))
    header = f"Script {status}\nWall time {seconds:.1f} seconds\nOutput:\n"
    details = {"script": {"cell_id": script.id, "state": script.state}}
    return Outcome([text_item(header), *items] if items else header, details=details)
