"""Waits until a process writes a pattern, or goes quiet. It needs no terminal."""

import functools
import math
import time
from contextlib import nullcontext
from typing import Any, Literal, Protocol

import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.local.terminal.terminal import Terminal, give_way, is_expensive
from corral_native.output import PEEK_BYTES, Output

Reason = Literal["match", "quiet", "exit", "timeout"]

# Half of what is searched at once, so that a match of this length is never split.
_STEP_BYTES = PEEK_BYTES // 2
# What has come already is searched even if there is no time to wait for more.
_LEAST_SECONDS = 0.1
_IN_PLACE_STEPS = 100_000
_threads = trio.CapacityLimiter(2)


class Watched(Protocol):
    """What a wait needs of a process."""

    @property
    def terminal(self) -> Terminal | None: ...

    @property
    def gone(self) -> trio.Event: ...

    @property
    def activity(self) -> trio.lowlevel.ParkingLot: ...

    def require_terminal(self) -> Terminal: ...


class Condition:
    """Made before any input is sent or command started, as a bad pattern is refused here."""

    def __init__(self, pattern: str | None, quiet: float | None) -> None:
        self._quiet = math.inf if quiet is None else quiet
        self._pattern = _Pattern(pattern) if pattern else None

    async def wait(
        self, process: Watched, output: Output, start: int, deadline: float, *, on_screen: bool
    ) -> Reason:
        """Searches what `output` has from `start` on or, once it has any of that, the screen."""
        terminal = process.require_terminal() if on_screen else None
        window = _Window()
        now = trio.current_time()
        size, quiet_at = output.size, now + self._quiet
        with trio.move_on_at(max(deadline, now + _LEAST_SECONDS)) as scope:
            while True:
                if self._pattern and start < output.size:
                    if terminal:
                        start = output.size
                        await terminal.settle()
                    began = time.thread_time()
                    if terminal:
                        text, skip = terminal.screen.plain().text, 0
                    else:
                        start = window.advance(output, start)
                        text, skip = window.text()
                    spent = time.thread_time() - began
                    if await self._pattern.is_in(text, skip):
                        return "match"
                    if start < output.size or is_expensive(spent):
                        await give_way(spent)
                    continue
                now = trio.current_time()
                # A command that its screen holds up has not gone quiet.
                if size < output.size or (process.terminal and process.terminal.is_behind):
                    size, quiet_at = output.size, now + self._quiet
                if process.gone.is_set():
                    return "exit"
                if now >= quiet_at:
                    return "quiet"
                if now >= deadline:
                    break
                wake_at = min(quiet_at, deadline)
                with trio.move_on_at(wake_at) if wake_at < scope.deadline else nullcontext():
                    await process.activity.park()
        return "timeout"


class _Pattern:
    """A regular expression from a model or a client.

    RE2 never backtracks, but a search can still cost the pattern's size times the text's. One that
    could take more than a millisecond or so runs in a thread, where RE2 does not hold the GIL.
    """

    def __init__(self, source: str) -> None:
        self._compiled = _compile(source)
        self._size: int = self._compiled.programsize

    async def is_in(self, text: str, start: int = 0) -> bool:
        data = text.encode()
        if len(data) * self._size <= _IN_PLACE_STEPS:
            return self._compiled.search(data, start) is not None
        found = await trio.to_thread.run_sync(
            self._compiled.search, data, start, abandon_on_cancel=True, limiter=_threads
        )
        return found is not None


@functools.lru_cache(maxsize=32)
def _compile(source: str) -> Any:
    import re2  # Loaded with the first pattern, as it is large.

    if len(source) > limits.PATTERN_CHARACTERS:
        raise Refusal("limit", f"the pattern has over {limits.PATTERN_CHARACTERS} characters")
    options = re2.Options()
    options.max_mem = 256 * limits.KIB
    options.never_capture = True
    options.log_errors = False
    try:
        compiled = re2.compile(f"(?m){source}".encode(), options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace").replace("(?m)", "", 1)
        message = f"bad pattern: {reason} (the syntax is RE2's: no lookaround or backreferences)"
        raise Refusal("invalid_params", message) from None
    re2.purge()  # Its own cache is larger than is needed.
    if compiled.programsize > limits.PATTERN_STEPS:
        raise Refusal("limit", "the pattern is too large: use * or + in place of long counts")
    return compiled


class _Window:
    """The end of the cleaned text. All output passes through it, however fast that comes."""

    def __init__(self) -> None:
        self._cleaned = _cleaner(keep_bytes=PEEK_BYTES)

    def advance(self, output: Output, start: int) -> int:
        start, data = output.read(start, _STEP_BYTES)
        if start + len(data) < output.size:  # `$` must not match where a line was only cut.
            data = data[: data.rfind(b"\n") + 1] or data
        self._cleaned.feed(data)
        return start + len(data)

    def text(self) -> tuple[str, int]:
        """With how many bytes to skip: `^` must not match where the window only starts."""
        text = self._cleaned.peek()
        full = len(text.encode()) > PEEK_BYTES - 4
        return text.replace("\r\n", "\n"), int(full)


def _cleaner(**sizes: int) -> Output:
    return Output(clean=True, open_spill=lambda: None, ring_bytes=PEEK_BYTES, **sizes)
