"""A session's extensions, as a source of tools and as a listener to its calls."""

import copy
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import msgspec
import trio

from corral_daemon.base import config, limits, spelling
from corral_daemon.base.config import invalid
from corral_daemon.handlers.extensions.loading import Extensions, LoadedExtension
from corral_daemon.tools.context import Context
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.outside import checked_output, outside_tool
from corral_daemon.tools.plan import WEB_RUN, ToolSource
from corral_daemon.tools.spec import Exposure, Key, Outcome, Skipped, Status, Tool, key_of

if TYPE_CHECKING:
    from corral import functions


def _turns_off(key: str, value: bool) -> bool:
    """Whether an option reads like `enabled = false`."""
    if value:
        return spelling.folded(key) in ("disabled", "disable")
    return spelling.folded(key) == "enabled" or spelling.is_slip(key, "enabled")


def _why_off(key: Key, context: Context) -> str | None:
    """Two names, as in Codex, stand for abilities that a session's settings govern."""
    settings = context.settings
    if key == WEB_RUN and settings.web_search == "disabled":
        return "web_search is disabled"
    if key.namespace == "image_gen":
        blind = None if settings.provider.images else "provider.images is false"
        return context.why_off("image_generation") or blind
    return None


@dataclass
class _Choice:
    """What one extension has for one step."""

    tools: Sequence["functions.Tool[..., Any]"] = ()
    store: dict[Any, Any] = field(default_factory=dict)


class ExtensionTools:
    def __init__(self, session_id: str, extensions: Extensions, nursery: trio.Nursery) -> None:
        self._session_id = session_id
        self._extensions = extensions
        self._nursery = nursery
        self._enabled: WeakKeyDictionary[Context, list[LoadedExtension]] = WeakKeyDictionary()
        self._listening: dict[Invocation, list[LoadedExtension]] = {}

    async def prepare(self, context: Context) -> None:
        """Loads what `context` enables, and waits for each only so long."""
        enabled = []
        for name, section in context.config.extensions.items():
            options = dict(section)
            is_on = options.pop("enabled", True)
            if not isinstance(is_on, bool):
                raise invalid(config.path(), f"extensions.{name}.enabled must be true or false")
            for key, value in options.items():
                if is_on and isinstance(value, bool) and _turns_off(key, value):
                    problem = f"{key!r} does not turn it off; write `enabled = false`"
                    raise invalid(config.path(), f"extensions.{name}: {problem}")
            if is_on:
                enabled.append(self._extensions.get(name, options, self._nursery))
        for loaded in enabled:
            with trio.move_on_at(loaded.deadline):
                await loaded.settled.wait()
        self._enabled[context] = enabled

    def watch(self, context: Context, on_change: Callable[[], None]) -> None:
        """`on_change` hears of each that finishes loading from now on."""
        for loaded in self._enabled[context]:
            if not loaded.settled.is_set():
                loaded.on_settled.add(on_change)

    async def choose(self, context: Context) -> ToolSource | None:
        """What takes the place of `tools` in one step, if any extension chooses for each."""
        choosing = [e for e in self._enabled[context] if e.extension and e.extension.choose_tools]
        if not choosing:
            return None
        choices = {loaded: _Choice() for loaded in choosing}
        async with trio.open_nursery() as nursery:
            for loaded, choice in choices.items():
                nursery.start_soon(self._ask, loaded, context, choice)
        return partial(self.tools, choices=choices)

    async def _ask(self, loaded: LoadedExtension, context: Context, choice: _Choice) -> None:
        from corral import extension

        def choose() -> list[extension.Tool[..., Any]]:
            assert loaded.extension and loaded.extension.choose_tools
            settings = msgspec.to_builtins(context.settings, enc_hook=str, builtin_types=[bytes])
            step = extension.StepInfo(self._session_id, settings, choice.store)
            tools = list(loaded.extension.choose_tools(step))
            if not all(isinstance(tool, extension.Tool) for tool in tools):
                raise TypeError("one of the tools is not decorated with `tool`")
            return tools

        try:
            with trio.fail_after(limits.EXTENSION_LOAD_SECONDS):
                choice.tools = await trio.to_thread.run_sync(
                    choose, abandon_on_cancel=True, limiter=loaded.threads
                )
        except BaseException as error:
            await loaded.log_failure("to choose its tools", error)

    def tools(
        self, context: Context, choices: Mapping[LoadedExtension, _Choice] = {}
    ) -> Iterator[Tool | Skipped]:
        for name, section in context.config.extensions.items():
            if section.get("enabled") is False:
                yield Skipped(Key(None, name), f"the extension {name}", "off", "it is not enabled")
        for loaded in self._enabled[context]:
            if loaded.extension is None:
                yield Skipped(Key(None, loaded.name), loaded.origin, "unavailable", loaded.problem)
                continue
            choice = choices.get(loaded)
            if loaded.extension.choose_tools and not choice:
                reason = "it chooses more tools as each step opens"
                yield Skipped(Key(None, "*"), loaded.origin, "off", reason)
            for tool in (*loaded.extension.tools, *(choice.tools if choice else ())):
                declared = tool.declaration
                key = key_of(declared.get("namespace"), declared["name"])
                off = _why_off(key, context)
                if off:
                    yield Skipped(key, loaded.origin, "off", off)
                    continue
                yield outside_tool(
                    key,
                    loaded.origin,
                    declared["description"],
                    declared["parameters"],
                    partial(self._run, loaded, tool, choice),
                    namespace_description=declared.get("namespace_description", ""),
                    exposure=Exposure(declared.get("exposure", "direct")),
                    parallel=declared.get("parallel", False),
                    searches_web=key == WEB_RUN,
                )

    async def _run(
        self,
        loaded: LoadedExtension,
        tool: "functions.Tool[..., Any]",
        choice: _Choice | None,
        invocation: Invocation,
    ) -> Outcome:
        from corral.functions import ToolCall, output_of

        made, cwd = invocation.call, invocation.step.context.outside.cwd
        store = choice.store if choice else {}
        call = ToolCall(self._session_id, made.call_id, made.extra or {}, cwd=cwd, store=store)

        def bound() -> Any:
            # Listeners and hooks have yet to read the arguments, as they were.
            return tool.bind(copy.deepcopy(invocation.arguments), call)()

        try:
            if tool.is_async:
                output = output_of(await bound())
            else:
                output = await trio.to_thread.run_sync(
                    lambda: output_of(bound()), abandon_on_cancel=True, limiter=loaded.threads
                )
        except BaseException as error:
            if invocation.is_cancelled:
                call.cancelled.set()
            return Outcome(await loaded.log_failure(f"in {made.key}", error), Status.FAILED)
        return Outcome(checked_output(output))

    def started(self, invocation: Invocation) -> None:
        if not invocation.step.context.config.extensions:
            return
        from corral.extension import CallStarted

        call = invocation.call
        event = CallStarted(self._session_id, call.call_id, call.key.name, call.key.namespace)
        # Whoever hears of a call's start hears of its finish, and nobody else does.
        self._listening[invocation] = listening = []
        for loaded in self._enabled[invocation.step.context]:
            if loaded.extension and loaded.has_room():
                listening.append(loaded)
                if loaded.extension.on_start:
                    loaded.post(partial(loaded.extension.on_start, event))

    def finished(self, invocation: Invocation, outcome: Outcome) -> None:
        for loaded in self._listening.pop(invocation, ()):
            if loaded.extension and loaded.extension.on_finish:
                from corral.extension import CallFinished

                call = invocation.call
                event = CallFinished(
                    self._session_id,
                    call.call_id,
                    call.key.name,
                    call.key.namespace,
                    invocation.input,
                    outcome.status.value,
                    time.monotonic() - invocation.began,
                )
                loaded.post(partial(loaded.extension.on_finish, event))
