"""Counts and timings for each tool, for `corral status`."""

import time
from collections import Counter
from dataclasses import dataclass, field

from corral_daemon.base import limits
from corral_daemon.tools.invocation import Invocation
from corral_daemon.tools.spec import Json, Key, Outcome


@dataclass(slots=True)
class _Tally:
    seconds: float = 0
    outcomes: Counter[str] = field(default_factory=Counter)


class Stats:
    _OTHER = Key(None, "(other)")

    def __init__(self) -> None:
        self._tools: dict[Key, _Tally] = {}

    def started(self, invocation: Invocation) -> None:
        pass

    def finished(self, invocation: Invocation, outcome: Outcome) -> None:
        key = invocation.call.key
        if invocation.tool is None or (key not in self._tools and len(self._tools) >= limits.TOOLS):
            key = self._OTHER
        tally = self._tools.get(key) or self._tools.setdefault(key, _Tally())
        tally.seconds += time.monotonic() - invocation.began
        tally.outcomes[outcome.status] += 1

    def report(self) -> Json:
        return {
            str(key): {"calls": t.outcomes.total(), "seconds": t.seconds, "outcomes": t.outcomes}
            for key, t in self._tools.items()
        }
