"""A command as it crosses the executor: the plan that goes in, and what comes back.

Most commands are over in a few milliseconds, and a live process costs more to set up than they do
to run. So a start gives either `Finished`, which is a value, or `Running`, which is a handle.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol

import trio

from corral_daemon.base.errors import Refusal
from corral_daemon.executor.checkpoints import ChangeObserver
from corral_daemon.policy.denial import Denial
from corral_native.output import PEEK_BYTES, Excerpt, Output

STREAMS = ("stdout", "stderr")
NO_USAGE: Mapping[str, Any] = {"cpu_time": 0.0, "peak_memory": 0, "limit": None}
# What a real terminal must copy: cursor keys, the cursor's visibility, the mouse, and pasting.
SHARED_MODES = (1, 25, 1000, 1002, 1003, 1006, 2004)

WaitedUntil = Literal["match", "quiet", "exit", "timeout"]


class ExecPlan(NamedTuple):
    """What to run. The profile is given beside it, as a retry runs one plan under two."""

    call_id: str
    argv: Sequence[str]
    cwd: str
    # For a model, stderr joins stdout, a cleaned copy is kept, and plain text is asked for.
    for_model: bool = False
    stdin: bool = False
    tty: bool = False
    timeout: float | None = None
    stream: bool = False  # Send the output to the client as it comes.
    login: bool = False  # Add the variables that `Executor.load_login` found.
    env: Mapping[Any, str] | None = None  # Added to the environment's variables, as given.
    session_env: Mapping[Any, str] | None = None  # In place of those, and as little trusted.
    inherit_env: bool = True  # If not, `env` is all that the command gets.
    rows: int = 24
    cols: int = 80
    relayed: bool = False  # To a real terminal, which answers the command's queries itself.
    programs: Mapping[str, str] | None = None  # Scripts, by name, to put last on its PATH.
    paced: bool = False  # Like `stream`, unless the command comes back `Finished`.


class ProcessStatus(NamedTuple):
    """A command at one moment."""

    exit_code: int | None
    wall_time: float
    gone: bool  # Its whole tree has ended, and all output has been read.
    usage: Mapping[str, Any] = NO_USAGE
    created: Sequence[str] = ()  # Protected names that did not exist when it started, and now do.
    timed_out: bool = False
    lost: bool = False  # It was ended because a process of its sandbox had died.
    cut_off: bool = False  # The link to its host was lost before it exited.


class WaitCondition(NamedTuple):
    pattern: str | None = None
    quiet_seconds: float | None = None
    on_screen: bool = False  # Search the terminal's screen, and not the output.


class Connection(NamedTuple):
    """One that the proxy made for a command."""

    host: str
    port: int
    bytes_sent: int
    bytes_received: int
    credentials: Sequence[str]  # The names of those that the proxy put into its requests.


class Observer(ChangeObserver, Protocol):
    """Hears what happens to one command. Only `may_connect` may block."""

    @property
    def id(self) -> int:
        """The process id that its streamed output carries."""

    async def may_connect(self, host: str, port: int, entry: str) -> bool:
        """A connection to a host that the profile does not list is waiting for the answer.

        A yes is for `entry` of `network.allow`: that host and port, or a set that has them.
        """

    def connecting(self, host: str, port: int) -> None:
        """Told when the proxy has reached a host, before it passes anything on."""

    def connected(self, connection: Connection) -> None:
        """Told when the connection has closed, which may be after the exit."""

    def denied(self, denial: Denial) -> None:
        """Each denial is told once."""

    def exited(self, status: ProcessStatus) -> None:
        """It comes after the changes and the denials, and before any waiter wakes."""

    def background_ended(self, status: ProcessStatus) -> None:
        """What the command left running has gone too."""


class Buffer(Protocol):
    """What one stream has brought so far. `corral_native.output.Output` describes the methods."""

    @property
    def size(self) -> int: ...

    def read(self, offset: int, max_bytes: int) -> tuple[int, bytes]: ...

    def take(self, max_tokens: int | None) -> Excerpt: ...

    def peek(self) -> str: ...


class Input(Protocol):
    async def write(self, data: bytes, *, close: bool, deadline: float = math.inf) -> int:
        """How many bytes were accepted by the deadline. Closes only if that is all of them."""

    def close(self) -> None: ...


class Picture(Protocol):
    @property
    def rows(self) -> int: ...

    @property
    def cols(self) -> int: ...

    @property
    def cursor(self) -> tuple[int, int]: ...

    @property
    def lines(self) -> list[str]: ...

    @property
    def text(self) -> str: ...


class Screen(Protocol):
    @property
    def alternate(self) -> bool:
        """Whether a full-screen program has it."""

    def plain(self) -> Picture: ...


class Terminal(Protocol):
    @property
    def screen(self) -> Screen: ...

    @property
    def holder(self) -> object:
        """Whoever has taken it over, or None."""

    def resize(self, rows: int, cols: int, by: object = None) -> None: ...

    async def settle(self) -> None:
        """Brings the screen up to the output."""

    def taken_over(self, by: object) -> AbstractContextManager[None]: ...

    async def wait_until_free(self, deadline: float) -> bool: ...


class Finished(NamedTuple):
    """A command that ended, with all its descendants, before its start returned."""

    status: ProcessStatus
    outputs: Sequence[Buffer]
    sandbox: Mapping[str, Any]  # What was enforced.


class Running(Protocol):
    """A command and all its descendants. It can still be read once they are gone."""

    exited: trio.Event  # The command itself.
    gone: trio.Event  # Its whole tree, with all output read.
    exit_code: int | None

    @property
    def status(self) -> ProcessStatus: ...

    @property
    def outputs(self) -> Sequence[Buffer]:
        """In the order of `STREAMS`. There is only one for a model, or on a terminal."""

    @property
    def sandbox(self) -> Mapping[str, Any]: ...

    @property
    def stdin(self) -> Input | None: ...

    @property
    def terminal(self) -> Terminal | None: ...

    def require_terminal(self) -> Terminal: ...

    def signal(self, number: int) -> None: ...

    async def kill(self) -> None:
        """SIGTERM, a grace period, SIGKILL. Returns once the tree is gone, even if cancelled."""

    def collect_denials(self) -> None:
        """Tells the observer of those that are known before the exit."""

    async def collect_changes(self) -> None:
        """Tells the observer what the command has changed so far."""

    async def changed(self) -> None:
        """Returns at the next output, at the exit, or when the tree has gone."""

    async def wait_for(
        self, condition: WaitCondition, stream: int, offset: int, deadline: float
    ) -> WaitedUntil:
        """Only what `outputs[stream]` has from `offset` on counts."""

    async def next_picture(self, seen: int | None) -> dict[str, Any]:
        """The terminal's screen in colour, once its version is not `seen` or the tree has gone."""


class Service(NamedTuple):
    """A program that Corral talks to. No stdout is dropped, and `outputs` has only stderr."""

    process: Running
    stdout: trio.abc.ReceiveStream


def check_variable_names(variables: Mapping[Any, Any]) -> None:
    for name in variables:
        if not name or "=" in name:
            raise Refusal("invalid_params", f"env: {name!r} cannot be the name of a variable")


def cleaned(data: bytes, max_tokens: int | None = None) -> Excerpt:
    """As a model would read it."""
    output = Output(clean=True, open_spill=lambda: None, ring_bytes=PEEK_BYTES)
    output.feed(data)
    return output.take(max_tokens)
