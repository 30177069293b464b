"""Counts and timings for each tool, for `corral status`."""

from collections import Counter
from dataclasses import dataclass, field

from corral_daemon.tools.spec import Json, Key


@dataclass(slots=True)
class _Tally:
    seconds: float = 0
    outcomes: Counter[str] = field(default_factory=Counter)


class Stats:
    _MAX_TOOLS = 4096
    _OTHER = Key(None, "(other)")

    def __init__(self) -> None:
        self._tools: dict[Key, _Tally] = {}

    def record(self, key: Key | None, status: str, seconds: float) -> None:
        """`key` is None for a name that no tool has."""
        if key is None or (key not in self._tools and len(self._tools) >= self._MAX_TOOLS):
            key = self._OTHER
        tally = self._tools.get(key) or self._tools.setdefault(key, _Tally())
        tally.seconds += seconds
        tally.outcomes[status] += 1

    def report(self) -> Json:
        return {
            str(key): {"calls": t.outcomes.total(), "seconds": t.seconds, "outcomes": t.outcomes}
            for key, t in self._tools.items()
        }
