"""What the layers above may ask of the place where an environment's work runs.

A path means something only on the host that has it. Code that calls `realpath` or `stat` on a
workspace's path works for as long as that host is this one, and then silently judges the wrong
files. So whatever needs the disk or the kernel is a method here, and its arguments and results
could be sent over a wire: no descriptor, no `stat` result, nothing of the sandbox's inside.

tests/executor holds the contract that every implementation must keep.
"""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol
from urllib.parse import quote

from corral_daemon.executor.checkpoints import Checkpoints
from corral_daemon.executor.files import Files
from corral_daemon.executor.process import (
    ExecPlan,
    Finished,
    Observer,
    Running,
    Service,
    WaitCondition,
)
from corral_daemon.policy.denial import Denial
from corral_daemon.policy.limits import Limits
from corral_daemon.policy.paths import PathContext
from corral_daemon.policy.profile import Grant, Profile, ProfileTable
from corral_daemon.policy.requirements import Requirements


class Layers(NamedTuple):
    """A profile whose files have been read, so that another host can resolve it."""

    base: str  # The built-in profile at the bottom.
    tables: dict[str, ProfileTable]  # By origin, lowest first.


# A built-in profile's name, a file's name or path, or a table.
ProfileSource = str | Mapping[str, Any] | Layers
VIA = "/via:"
Explainable = Literal["read", "write", "connect", "env"]


class Explanation(NamedTuple):
    target: str  # With its links resolved.
    allowed: bool
    rule: str | None  # The path or host of the rule that decides.
    origin: str  # Where that rule comes from, or else the reason.
    grant: Grant | None = None  # The least that would allow it.
    private: bool = False  # The command gets the session's own, and not the host's.
    note: str | None = None  # What the verdict alone would leave out.


class Remark(NamedTuple):
    """About one entry of a profile."""

    key: str  # Such as `files.write`.
    value: str
    why: str


class ProfileEntry(NamedTuple):
    key: str  # Such as `files.write`.
    value: str


class Proposal(NamedTuple):
    entries: dict[ProfileEntry, list[Denial]]  # Each with what it would allow.
    left_out: dict[str, list[Denial]]  # By reason.


class Executor(Protocol):
    """One environment's workspace, variables and umask, on some host.

    It decides nothing: it runs under whichever profile it is given. Bad input raises a Refusal.
    """

    @property
    def path_context(self) -> PathContext: ...

    @property
    def checkpoints(self) -> Checkpoints: ...

    def shell(self, wanted: str = "") -> str:
        """The path of the shell of that name, or of the user's own."""

    async def start(
        self, plan: ExecPlan, profile: Profile, observer: Observer
    ) -> Finished | Running:
        """Like `spawn`, but may wait some milliseconds to see whether the command just ends."""

    async def spawn(
        self, plan: ExecPlan, profile: Profile, observer: Observer | None = None
    ) -> Running:
        """If this raises, nothing of the command is left.

        A command with no observer is Corral's own. It has no notices, proxy or undo.
        """

    async def spawn_service(self, plan: ExecPlan, profile: Profile) -> Service: ...

    async def load_login(self, profile: Profile, call_id: str) -> None:
        """Runs the user's login files, the first time only, for plans with `login`."""

    def check_condition(self, condition: WaitCondition) -> None:
        """Refuses what `Running.wait_for` would, before anything is started or sent."""

    def files(self, profile: Profile) -> AbstractAsyncContextManager[Files]: ...

    async def real_path(self, path: str) -> str: ...

    async def resolve(self, source: ProfileSource) -> Profile: ...

    async def without_writes(self, profile: Profile) -> Profile:
        """For a restricted session: it reads what `profile` does, and reaches nothing."""

    async def cap(self, profile: Profile, requirements: Requirements) -> Profile:
        """Refuses what the administrator forbids, and adds their denied paths and limits."""

    async def limits(self, profile: Profile) -> Limits:
        """With this host's defaults for those that the profile does not set."""

    async def pin_grant(self, wanted: Any) -> Grant:
        """The grant in its one spelling, with links resolved, as it is approved and applied."""

    async def widen(self, profile: Profile, grant: Grant, requirements: Requirements) -> Profile:
        """`grant` is pinned. The profile comes back equal if it allowed all of that already."""

    async def describe(self, profile: Profile, source: ProfileSource) -> dict[str, Any]:
        """Every rule with its origin, and what the host enforces, for `policy.show`."""

    async def secrets(self, profile: Profile) -> dict[str, str]:
        """The values that commands get stand-ins for, each with the name of its file."""

    async def risks(self, profile: Profile) -> list[Remark]:
        """What is risky, or probably a mistake."""

    async def compare(
        self, old: ProfileSource, new: ProfileSource
    ) -> tuple[list[Remark], list[Remark]]:
        """What only `new` allows, and what only `old` does."""

    async def explain(self, profile: Profile, operation: Explainable, target: str) -> Explanation:
        """`target` is a path as a profile would write it, `host:port`, or a variable's name."""

    async def propose(
        self, profile: Profile, denials: Iterable[Denial], requirements: Requirements
    ) -> Proposal:
        """The least that `profile` must add to allow these, less what is too risky to offer."""


class Runtime(Protocol):
    """One sandbox on one host. Its executors share a network, process ids and /tmp."""

    async def open_executor(self, cwd: str, variables: Mapping[str, str], umask: int) -> Executor:
        """Refuses a `cwd` that is not a folder."""

    def adopt_executor(self, model: Executor, variables: Mapping[str, str]) -> Executor:
        """One for the workspace of another runtime's executor. No path is resolved again."""

    async def prepare(self, profiles: Sequence[Profile]) -> None:
        """Warms the sandbox for these, and refuses now what the host cannot enforce."""

    async def aclose(self) -> None:
        """Returns once every process is gone."""


@dataclass(frozen=True, eq=False)
class Environment:
    """A named place to run, as a step freezes it."""

    name: str
    cwd: str
    umask: int
    path_context: PathContext
    profile: Profile  # Before any grant.
    limits: Limits
    executor: Executor
    via: tuple[str, ...] = ()  # The program that leads to its host, if that is another.

    @property
    def host(self) -> str:
        """Put before a path, it tells that path from the same one on another host."""
        return f"{VIA}{quote(shlex.join(self.via), safe=' @')}" if self.via else ""

    @property
    def via_field(self) -> dict[str, Any]:
        """For a record or a request that names a path of this environment."""
        return {"via": self.via} if self.via else {}
