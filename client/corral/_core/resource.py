"""Things that are opened and closed, with `await` or `async with`."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Generator
from typing import Any, ParamSpec, Self, TypeVar


class Resource(ABC):
    @abstractmethod
    async def close(self) -> None: ...

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


P = ParamSpec("P")
R = TypeVar("R", bound=Resource)


class Opening(Coroutine[Any, Any, R]):
    """A coroutine that `async with` also takes, and whose result it then closes."""

    def __init__(self, coroutine: Coroutine[Any, Any, R]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, None, R]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._coroutine.throw(*exception)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> R:
        self._resource = await self._coroutine
        return self._resource

    async def __aexit__(self, *exception: object) -> None:
        await self._resource.close()


def opening(function: Callable[P, Coroutine[Any, Any, R]]) -> Callable[P, Opening[R]]:
    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Opening[R]:
        return Opening(function(*args, **kwargs))

    return wrapper
