"""The connections that one command or one port is answerable for."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from corral_daemon.local.proxy import limits


class Connections:
    __slots__ = ("_deadline", "_scopes")

    def __init__(self) -> None:
        self._scopes: set[trio.CancelScope] = set()
        self._deadline = math.inf

    @contextmanager
    def serving(self) -> Iterator[None]:
        with trio.CancelScope(deadline=self._deadline) as scope:
            self._scopes.add(scope)
            try:
                yield
            finally:
                self._scopes.remove(scope)

    def end(self) -> None:
        """Not at once, or the last bytes of a command that sends and exits would be lost."""
        self._deadline = trio.current_time() + limits.LINGER_SECONDS
        for scope in self._scopes:
            scope.deadline = self._deadline
