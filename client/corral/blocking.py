"""The blocking SDK: the classes of `corral.aio`, with each call run to its end.

Every object may be used from several threads at once.
"""

import functools
import os
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from ._core import agent, client, files, process, session, step, workspace
from ._core.blocking_connection import BlockingConnection, complete
from ._core.connection import Handler, Listener, Params
from ._core.files import OsText
from ._core.resource import Resource
from ._dial import dial
from .results import AgentMessage, CallResult, Resumed

__all__ = ["Agent", "Client", "Files", "Process", "Session", "Step", "Workspace", "connect"]

P = ParamSpec("P")
T = TypeVar("T")
Wrapped = TypeVar("Wrapped")
Core = TypeVar("Core", bound=Resource)


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def wrapper(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return complete(method(self._core, *args, **kwargs))

    return wrapper


def _opening(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]], wrap: Callable[[T], Wrapped]
) -> Callable[Concatenate[Any, P], Wrapped]:
    @functools.wraps(method)
    def wrapper(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Wrapped:
        return wrap(complete(method(self._core, *args, **kwargs)))

    return wrapper


def _as_coroutine(handler: Callable[[Params], object]) -> Handler:
    async def answer(params: Params) -> object:
        return handler(params)

    return answer


class _Blocking(Generic[Core]):
    def __init__(self, core: Core) -> None:
        self._core = core

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        complete(self._core.close())


class Process(_Blocking[process.Process]):
    """A command and all its descendants. Leaving its `with` block kills them."""

    write = _blocking(process.Process.write)
    close_stdin = _blocking(process.Process.close_stdin)
    read = _blocking(process.Process.read)
    expect = _blocking(process.Process.expect)
    screen = _blocking(process.Process.screen)
    wait = _blocking(process.Process.wait)
    resize = _blocking(process.Process.resize)
    signal = _blocking(process.Process.signal)
    kill = _blocking(process.Process.kill)
    close = _blocking(process.Process.close)

    @property
    def id(self) -> int:
        return self._core.id


class Files:
    """An environment's files, as its commands see them. Failures raise the usual `OSError`s."""

    def __init__(self, core: files.Files) -> None:
        self._core = core

    read = _blocking(files.Files.read)
    read_text = _blocking(files.Files.read_text)
    write = _blocking(files.Files.write)
    stat = _blocking(files.Files.stat)
    exists = _blocking(files.Files.exists)
    list = _blocking(files.Files.list)
    mkdir = _blocking(files.Files.mkdir)
    remove = _blocking(files.Files.remove)
    move = _blocking(files.Files.move)

    def of(self, environment_id: str) -> "Files":
        """Those of another of the session's environments."""
        return Files(self._core.of(environment_id))

    def stream(
        self, path: OsText, *, offset: int = 0, chunk_size: int = 1 << 20
    ) -> Iterator[bytes]:
        """The file in chunks, each of which is fetched when it is asked for."""
        chunks = self._core.stream(path, offset=offset, chunk_size=chunk_size)

        async def next_chunk() -> bytes:
            return await anext(chunks, b"")

        return iter(lambda: complete(next_chunk()), b"")


class Step(_Blocking[step.Step]):
    """The frozen tools and settings behind one model request."""

    dispatch = _blocking(step.Step.dispatch)
    close = _blocking(step.Step.close)

    @property
    def id(self) -> int:
        return self._core.id

    @property
    def tools(self) -> list[Any]:
        """The menu for the model."""
        return self._core.tools

    @property
    def results(self) -> list[CallResult]:
        """The details of the latest `dispatch`."""
        return self._core.results

    @property
    def items(self) -> list[Any]:
        """What the latest `dispatch` has for the history, even if it was interrupted."""
        return self._core.items


class Session(_Blocking[session.Session]):
    """One agent's conversation: a workspace, its sandbox and its processes."""

    exec = _blocking(session.Session.exec)
    call = _blocking(session.Session.call)
    cancel = _blocking(session.Session.cancel)
    run = _blocking(session.Session.run)
    start = _opening(session.Session.start, Process)
    step = _opening(session.Session.step, Step)
    processes = _blocking(session.Session.processes)
    explain = _blocking(session.Session.explain)
    agents = _blocking(session.Session.agents)
    receive = _blocking(session.Session.receive)
    grant = _blocking(session.Session.grant)
    patch_mark = _blocking(session.Session.patch_mark)
    patch_diff = _blocking(session.Session.patch_diff)
    checkpoint = _blocking(session.Session.checkpoint)
    checkpoints = _blocking(session.Session.checkpoints)
    checkpoint_diff = _blocking(session.Session.checkpoint_diff)
    restore = _blocking(session.Session.restore)
    login = _blocking(session.Session.login)
    logout = _blocking(session.Session.logout)
    update = _blocking(session.Session.update)
    close = _blocking(session.Session.close)

    @property
    def id(self) -> str:
        return self._core.id

    @functools.cached_property
    def files(self) -> Files:
        """The files of its first environment."""
        return Files(self._core.files)

    @property
    def resumed(self) -> Resumed | None:
        """What the session held when `Client.resume` took it over."""
        return self._core.resumed

    def process(self, process_id: int) -> Process:
        """One of the session's processes, however it was started."""
        return Process(self._core.process(process_id))

    def handle(self, method: str, handler: Callable[[Params], object]) -> None:
        """Answers the daemon's `method` requests for this session, each in its own thread."""
        self._core.handle(method, _as_coroutine(handler))


class Workspace(_Blocking[workspace.Workspace]):
    """`path` is a fresh folder, and `session` works in it. Closing removes both."""

    def __init__(self, core: workspace.Workspace) -> None:
        super().__init__(core)
        self.path = core.path
        self.session = Session(core.session)

    mark = _blocking(workspace.Workspace.mark)
    diff = _blocking(workspace.Workspace.diff)
    close = _blocking(workspace.Workspace.close)


class Agent:
    """A child agent, as `on_agent` gets it for each turn."""

    def __init__(self, core: agent.Agent) -> None:
        self._core = core
        self.session = Session(core.session)
        self.parent = core.parent
        self.path = core.path
        self.model = core.model
        self.reasoning_effort = core.reasoning_effort
        self.fork_turns = core.fork_turns
        self.history = core.history

    @property
    def task(self) -> str:
        """The latest that it was given."""
        return self._core.task

    @property
    def interrupted(self) -> bool:
        return self._core.interrupted

    def receive(self) -> list[AgentMessage]:
        """The messages that have come. Raises `aborted` if the turn was interrupted."""
        return complete(self._core.receive())


class Client(_Blocking[client.Client]):
    """A connection to the daemon."""

    session = _opening(client.Client.session, Session)
    workspace = _opening(client.Client.workspace, Workspace)
    resume = _opening(client.Client.resume, Session)
    status = _blocking(client.Client.status)
    processes = _blocking(client.Client.processes)
    request = _blocking(client.Client.request)
    close = _blocking(client.Client.close)

    def handle(self, method: str, handler: Callable[[Params], object]) -> None:
        """Answers the daemon's `method` requests for sessions with no handler of their own."""
        self._core.handle(method, _as_coroutine(handler))


def connect(
    socket: str | os.PathLike[str] | None = None,
    *,
    start: bool = True,
    private: bool = False,
    on_event: Listener | None = None,
) -> Client:
    """Connects to the daemon, which is started if need be, unless `start` is false.

    With `private`, the client gets a daemon of its own, which ends with it.
    """
    daemon = dial(None if socket is None else os.path.abspath(socket), private=private, start=start)
    return Client(client.Client(BlockingConnection(daemon), on_event, Agent))
