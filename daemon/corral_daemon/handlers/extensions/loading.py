"""Loads each enabled extension once for the whole daemon, in a thread.

An extension is someone else's code inside the daemon. It may hang or raise anything, so its loading
and its listeners get threads that can be abandoned. `corral.extension` is imported late, as most
daemons never need it.
"""

import copy
import dataclasses
import importlib
import inspect
import logging
import traceback
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal

if TYPE_CHECKING:
    from corral.extension import Extension

log = logging.getLogger(__name__)

GROUP = "corral.extensions"


class LoadedExtension:
    """An extension with one set of options. It has `extension`, or `problem` says why not."""

    def __init__(self, name: str, options: dict[str, Any], nursery: trio.Nursery) -> None:
        self.name = name
        self.options = options
        self.origin = f"the extension {name}"
        self.extension: Extension | None = None
        self.problem = "it is still loading"
        self.settled = trio.Event()
        self.deadline = trio.current_time() + limits.EXTENSION_LOAD_SECONDS
        self.on_settled: set[Callable[[], None]] = set()
        # Its own, so that one that hangs takes no thread from anything else.
        self.threads = trio.CapacityLimiter(limits.EXTENSION_THREADS)
        self.backlog: deque[Callable[[], object]] = deque()
        self._dropping = False
        self._nursery = nursery
        nursery.start_soon(self._load)

    async def log_failure(self, doing: str, error: BaseException) -> str:
        """Logs what its code raised, which may be anything, and returns that in a line."""
        from corral.functions import describe_error

        await trio.lowlevel.checkpoint_if_cancelled()  # A cancellation is not its failure.
        frames = "".join(traceback.format_tb(error.__traceback__, limit=-8)).rstrip()
        log.warning("%s failed %s: %s\n%s", self.origin, doing, describe_error(error), frames)
        return describe_error(error)

    def has_room(self) -> bool:
        """Whether its listeners can be told of another call."""
        if len(self.backlog) < limits.EXTENSION_BACKLOG:
            return True
        if not self._dropping:
            log.warning("the listeners of %s are too slow, and are missing calls", self.origin)
            self._dropping = True
        return False

    def post(self, notification: Callable[[], object]) -> None:
        self.backlog.append(notification)
        if len(self.backlog) == 1:
            self._nursery.start_soon(self._deliver)

    async def _deliver(self) -> None:
        while self.backlog:
            try:
                await _in_own_thread(self.backlog[0])
            except BaseException as error:
                await self.log_failure("in a listener", error)
            self.backlog.popleft()
        self._dropping = False

    async def _load(self) -> None:
        try:
            self.extension = await _in_own_thread(lambda: _set_up(self.name, self.options))
        except Refusal as refusal:
            self.problem = refusal.message
            log.warning("skipped %s: %s", self.origin, self.problem)
        except BaseException as error:
            self.problem = f"it failed to load: {await self.log_failure('to load', error)}"
        self.settled.set()
        while self.on_settled:
            self.on_settled.pop()()


class Extensions:
    def __init__(self) -> None:
        self._loaded: dict[str, LoadedExtension] = {}

    def get(self, name: str, options: dict[str, Any], nursery: trio.Nursery) -> LoadedExtension:
        """One that failed is tried again: it may have been installed or mended since."""
        known = self._loaded.get(name)
        if (
            not known
            or known.options != options
            or (known.settled.is_set() and not known.extension)
        ):
            known = self._loaded[name] = LoadedExtension(name, options, nursery)
        return known

    @property
    def busy(self) -> bool:
        """Whether some listener has yet to hear of a call."""
        return any(loaded.backlog for loaded in self._loaded.values())


async def _in_own_thread(function: Callable[[], Any]) -> Any:
    limiter = trio.CapacityLimiter(1)
    return await trio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=limiter)


def _set_up(name: str, options: dict[str, Any]) -> "Extension":
    from importlib.metadata import entry_points

    from corral.extension import Extension, Tool

    def refuse(problem: str) -> Refusal:
        return Refusal("invalid_config", problem)

    importlib.invalidate_caches()
    found = {point.value: point for point in entry_points(group=GROUP, name=name)}
    if not found:
        raise refuse(f"it is not installed: the daemon's Python has no such entry point in {GROUP}")
    if len(found) > 1:
        raise refuse(f"several packages have that entry point: {', '.join(sorted(found))}")
    extension = found.popitem()[1].load()(copy.deepcopy(options))
    if not isinstance(extension, Extension):
        raise refuse(f"its entry point returned {type(extension).__name__}, not an Extension")
    tools = tuple(extension.tools)
    if not all(isinstance(tool, Tool) for tool in tools):
        raise refuse("one of its tools is not decorated with `tool`")
    if any(map(inspect.iscoroutinefunction, (extension.on_start, extension.on_finish))):
        raise refuse("a listener must be a plain function, not an async one")
    if inspect.iscoroutinefunction(extension.choose_tools):
        raise refuse("choose_tools must be a plain function, not an async one")
    return dataclasses.replace(extension, tools=tools)
