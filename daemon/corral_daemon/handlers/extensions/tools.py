"""A session's extensions, as a source of tools and as a listener to its calls."""

import copy
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import trio

from corral_daemon.base import config, spelling
from corral_daemon.base.config import invalid
from corral_daemon.handlers.extensions.loading import Extensions, LoadedExtension
from corral_daemon.tools.context import Context
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.outside import checked_output, outside_tool
from corral_daemon.tools.spec import Exposure, Key, Outcome, Skipped, Status, Tool, key_of

if TYPE_CHECKING:
    from corral import functions


def _turns_off(key: str, value: bool) -> bool:
    """Whether an option reads like `enabled = false`."""
    if value:
        return spelling.folded(key) in ("disabled", "disable")
    return spelling.folded(key) == "enabled" or spelling.is_slip(key, "enabled")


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

    def tools(self, context: Context) -> Iterator[Tool | Skipped]:
        for name, section in context.config.extensions.items():
            if section.get("enabled") is False:
                yield Skipped(Key(None, name), f"the extension {name}", "off", "it is not enabled")
        for loaded in self._enabled[context]:
            if loaded.extension is None:
                yield Skipped(Key(None, loaded.name), loaded.origin, "unavailable", loaded.problem)
                continue
            for tool in loaded.extension.tools:
                declared = tool.declaration
                yield outside_tool(
                    key_of(declared.get("namespace"), declared["name"]),
                    loaded.origin,
                    declared["description"],
                    declared["parameters"],
                    partial(self._run, loaded, tool),
                    namespace_description=declared.get("namespace_description", ""),
                    exposure=Exposure(declared.get("exposure", "direct")),
                    parallel=declared.get("parallel", False),
                )

    async def _run(
        self, loaded: LoadedExtension, tool: "functions.Tool[..., Any]", invocation: Invocation
    ) -> Outcome:
        from corral.functions import ToolCall, output_of

        made, cwd = invocation.call, invocation.step.context.outside.cwd
        call = ToolCall(self._session_id, made.call_id, made.extra or {}, cwd=cwd)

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
