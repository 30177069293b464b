"""The tools that a session's searches have found, for providers that cannot load them."""

from collections.abc import Container

from corral_daemon.tools.spec import Key

# The most that Chat Completions takes.
MENU_LENGTH = 128
_LEAST_ROOM = 16


class Found:
    def __init__(self) -> None:
        self.searches = 0
        # In the order that they were first found. Each has its latest search, and its rank there.
        self._claims: dict[Key, tuple[int, int]] = {}

    def add(self, keys: list[Key]) -> None:
        self.searches += 1
        self._claims |= {key: (self.searches, -rank) for rank, key in enumerate(keys)}
        self._claims = {key: self._claims[key] for key in self._best(self._claims, MENU_LENGTH)}

    def beside(self, listed: int, deferred: Container[Key]) -> list[Key]:
        """Those that join a menu of `listed` tools. Their order holds, so that prompt caches do."""
        return self._best(deferred, MENU_LENGTH - listed if listed < MENU_LENGTH else _LEAST_ROOM)

    def _best(self, among: Container[Key], count: int) -> list[Key]:
        keys = [key for key in self._claims if key in among]
        best = set(sorted(keys, key=self._claims.__getitem__, reverse=True)[:count])
        return [key for key in keys if key in best]
