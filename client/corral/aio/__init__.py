"""The SDK for trio and asyncio. Cancelling a task cancels its call in the daemon."""

import os
import sys
from functools import partial

from .._core.agent import Agent
from .._core.client import Client
from .._core.connection import Listener
from .._core.files import Files
from .._core.process import Process
from .._core.resource import opening
from .._core.session import Session
from .._core.step import Step
from .._core.workspace import Workspace
from .._dial import dial
from ._connection import AsyncConnection

__all__ = ["Agent", "Client", "Files", "Process", "Session", "Step", "Workspace", "connect"]


@opening
async def connect(
    socket: str | os.PathLike[str] | None = None,
    *,
    start: bool = True,
    private: bool = False,
    on_event: Listener | None = None,
) -> Client:
    """Connects to the daemon, which is started if need be, unless `start` is false.

    With `private`, the client gets a daemon of its own, which ends with it.
    """
    kind = _connection_class()
    path = None if socket is None else os.path.abspath(socket)
    daemon = await kind.in_thread(partial(dial, path, private=private, start=start))
    return Client(kind(daemon), on_event)


def _connection_class() -> type[AsyncConnection]:
    """Only the event loop that is in use is imported."""
    if "trio" in sys.modules and sys.modules["trio"].lowlevel.in_trio_task():
        from ._trio import TrioConnection

        return TrioConnection
    from ._asyncio import AsyncioConnection

    return AsyncioConnection
