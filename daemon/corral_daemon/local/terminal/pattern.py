"""A regular expression from a model or a client.

RE2 never backtracks, but a search can still cost the pattern's size times the text's. One that
could take more than a millisecond or so runs in a thread, where RE2 does not hold the GIL.
"""

import functools
from typing import Any

import re2
import trio

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal

_IN_PLACE_STEPS = 100_000
_threads = trio.CapacityLimiter(2)


class Pattern:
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
